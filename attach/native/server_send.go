package native

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
)

const (
	// sendBatch is the size at which no more output is added to a write.
	sendBatch = 64 << 10
	// farewellWait is how long Close gives a viewer to take its last frames.
	farewellWait = 500 * time.Millisecond
)

// send writes what happens in the step, and reports whether it got to the end.
func (v *viewer) send(gone <-chan struct{}) (finished bool) {
	heartbeat := time.NewTicker(v.heartbeat)
	defer heartbeat.Stop()
	for {
		v.out = v.out[:0]
		finished = v.collect()
		if len(v.out) == 0 && !finished {
			select {
			case <-gone:
				return false
			case <-v.wakeup:
				continue
			case <-heartbeat.C:
				v.out = wire.AppendEmpty(v.out, wire.TypeHeartbeat)
			}
		}
		if err := v.flush(); err != nil {
			return false
		}
		if finished {
			return true
		}
	}
}

func (v *viewer) flush() error {
	n, err := v.conn.Write(v.out)
	if !errors.Is(err, os.ErrDeadlineExceeded) { // only dismiss sets one
		return err
	}
	if err := v.raw.SetWriteDeadline(time.Time{}); err != nil {
		return err
	}
	_, err = v.conn.Write(v.out[n:])
	return err
}

// dismiss gives a viewer of a closed step a moment to be told what it missed.
// The caller holds Step.mu.
func (v *viewer) dismiss() {
	v.farewell = time.AfterFunc(farewellWait, func() { v.raw.Close() })
	if !v.isLocal() {
		return
	}
	// A Unix socket keeps its data after we have gone. With a larger buffer the
	// last frames fit even if the viewer is stopped, and it reads them when it
	// continues. The deadline makes a blocked write try again.
	err := withSocket(v.raw, func(fd int) error {
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 1<<20)
	})
	if err == nil {
		_ = v.raw.SetWriteDeadline(time.Now())
	}
}

// collect appends the frames that are due, and reports whether they are the last.
func (v *viewer) collect() (finished bool) {
	step := v.step
	step.mu.Lock()
	defer step.mu.Unlock()
	v.collectInputProgress()
	// Streams take turns, so that a loud task cannot crowd out the others.
	for range step.streams {
		if len(v.out) >= sendBatch && !step.isEndedHere() {
			break
		}
		v.collectStream(v.nextStream)
		v.nextStream = (v.nextStream + 1) % len(step.streams)
	}
	if v.lossless {
		step.changed.Broadcast()
	}
	toldAllExits := true
	for i := range step.tasks {
		v.collectTask(i)
		toldAllExits = toldAllExits && v.told[i] == toldExit
	}
	switch {
	case toldAllExits:
		return true
	case step.handedOver:
		// The connection just ends, and the viewer redials.
		return len(v.out) == 0 && !v.record.delivering
	case step.closed:
		text := "the manager closed step " + step.id.String() + " before its tasks ended"
		v.out = wire.Refusal{Reason: wire.StepClosed, Text: text}.Append(v.out)
		return true
	}
	return false
}

// isEndedHere reports whether viewers are getting the last that they will ever hear of the step.
func (s *Step) isEndedHere() bool { return s.closed && !s.handedOver }

func (v *viewer) collectInputProgress() {
	record := v.record
	if v.acked != record.delivered {
		v.acked = record.delivered
		v.out = wire.InputAck{Frames: v.acked}.Append(v.out)
	}
	isCountFinal := v.step.handedOver && !record.delivering && !record.inDoubt
	if isCountFinal && !v.toldHandover {
		v.toldHandover = true
		v.out = wire.AppendEmpty(v.out, wire.TypeHandover)
	}
}

func (v *viewer) collectStream(index int) {
	at, kept := v.cursors[index], v.step.streams[index].kept
	if at == unsubscribed || at >= kept.End() {
		return
	}
	available := kept.Start()
	fitsLastBatch := kept.End()-at <= int64(sendBatch-len(v.out))
	if v.step.isEndedHere() && !fitsLastBatch {
		available = kept.End()
	}
	if at < available {
		v.out = wire.Gap{Stream: streamID(index), Size: available - at}.Append(v.out)
		at = available
	}
	for left := wire.MaxOutput; left > 0 && at < kept.End(); {
		data := kept.Peek(at, left)
		v.out = wire.Output{Stream: streamID(index), Data: data}.Append(v.out)
		at += int64(len(data))
		left -= len(data)
	}
	v.cursors[index] = at
}

func (v *viewer) collectTask(index int) {
	task := v.step.tasks[index]
	if v.told[index] < toldStart && task.pid != 0 {
		v.describeTask(index, [2]int64{})
	}
	if v.told[index] == toldExit || !task.isOver() {
		return
	}
	for _, stream := range task.streams {
		at := v.cursors[stream.index]
		if at != unsubscribed && at < stream.kept.End() {
			return
		}
	}
	status := task.status
	if status.Code < 0 || status.Code > 255 { // must not wrap around to success
		status.Code = 255
	}
	v.told[index] = toldExit
	v.out = wire.Exit{
		Task: uint16(index), Known: status.Known, OutOfMemory: status.OutOfMemory,
		Code: uint8(status.Code), Signal: uint8(status.Signal),
	}.Append(v.out)
}
