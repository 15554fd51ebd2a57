package keeper

import (
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/internal/syncx"
)

// maxPacedLag is how far a task may get ahead of a follower that it waits for.
const maxPacedLag = 256 << 10

// follower is a connection's place in the step's history. Each has a goroutine
// that sends it what it has yet to hear, so a slow one delays no other.
type follower struct {
	frames      *wire.Conn
	wantsOutput bool
	isMuted     bool
	wakeup      syncx.Wakeup
	frame       []byte // room for an output frame, once there is output

	// The Keeper's mu guards these.
	paces   bool
	lease   *time.Timer // ends paces; nil before the first
	gone    bool
	behind  []*task // tasks with news
	cursors map[*task]*cursor
	replies []wire.Reply // to follow the news that is due
}

// cursor is how much of one task a follower has heard.
type cursor struct {
	listed              bool // in the follower's behind
	toldStart, toldExit bool
	toldOrphans         proc.Rusage
	offsets             [2]int64 // of stdout and stderr
}

func (k *Keeper) follow(c *connection, req *wire.Request) {
	f := &follower{frames: c.frames, wantsOutput: req.Output, isMuted: req.Muted, wakeup: syncx.NewWakeup(), cursors: map[*task]*cursor{}}
	k.mu.Lock()
	defer k.mu.Unlock()
	c.follower, k.followers[f] = f, true
	k.pace(f, req.Time)
	for _, t := range k.started {
		f.note(t)
	}
}

func (k *Keeper) unfollow(f *follower) {
	k.mu.Lock()
	defer k.mu.Unlock()
	f.gone = true
	k.pace(f, 0)
	f.wakeup.Send()
	delete(k.followers, f)
}

// pace has the tasks wait for f until the lease is over. It needs mu.
func (k *Keeper) pace(f *follower, lease time.Duration) {
	if f.lease != nil {
		f.lease.Stop()
	}
	f.paces = lease > 0 && f.wantsOutput
	if f.paces {
		var timer *time.Timer
		timer = time.AfterFunc(lease, func() {
			k.change(func() { f.paces = f.paces && f.lease != timer })
		})
		f.lease = timer
	}
	k.changed.Broadcast()
}

// note needs the Keeper's mu.
func (f *follower) note(t *task) {
	if f.cursors[t] == nil {
		f.cursors[t] = new(cursor)
	}
	if c := f.cursors[t]; !c.listed {
		c.listed = true
		f.behind = append(f.behind, t)
		f.wakeup.Send()
	}
}

// taskChanged needs mu.
func (k *Keeper) taskChanged(t *task) {
	for f := range k.followers {
		f.note(t)
	}
}

// keepOutput adds to a stream's buffer, once the followers that set the pace have room.
func (k *Keeper) keepOutput(t *task, stream int, data []byte) {
	k.mu.Lock()
	defer k.mu.Unlock()
	ring := t.recent[stream]
	for len(data) > 0 {
		room := k.room(t, stream)
		if room == 0 {
			k.changed.Wait()
			continue
		}
		piece := data[:min(room, len(data))]
		ring.Append(piece)
		data = data[len(piece):]
		for f := range k.followers {
			if f.wantsOutput {
				f.note(t)
			}
		}
	}
}

// room needs mu.
func (k *Keeper) room(t *task, stream int) int {
	allowed := int64(min(t.recent[stream].Limit(), maxPacedLag))
	var lag int64
	for f := range k.followers {
		if f.paces {
			lag = max(lag, t.recent[stream].End()-f.cursors[t].offsets[stream])
		}
	}
	return int(allowed - min(lag, allowed))
}

// tell works in rounds, so that a task that prints without pause cannot hold
// back the news of the others or of the step.
func (k *Keeper) tell(f *follower) {
	defer f.frames.Close()
	var told *wire.StepState
	for ; ; <-f.wakeup {
		k.mu.Lock()
		gone, tasks, step, replies := f.gone, f.behind, k.step, f.replies
		f.behind, f.replies = nil, nil
		k.mu.Unlock()
		if gone {
			return
		}
		for _, t := range tasks {
			if err := k.tellOfTask(f, t); err != nil {
				return
			}
		}
		if told == nil || step != *told {
			if err := f.frames.WriteStep(step); err != nil {
				return
			}
			told = &step
		}
		for _, reply := range replies {
			if err := f.frames.WriteReply(reply); err != nil {
				return
			}
		}
	}
}

func (k *Keeper) tellOfTask(f *follower, t *task) error {
	k.mu.Lock()
	c, state := f.cursors[t], t.state
	c.listed = false
	outputComesFirst := f.wantsOutput || f.isMuted
	exitIsDue := state.Exit != nil && (t.unflushed == 0 || !outputComesFirst)
	var ends [2]int64
	for stream, ring := range t.recent {
		if f.wantsOutput && ring != nil {
			ends[stream] = ring.End()
		}
	}
	k.mu.Unlock()

	if !c.toldStart {
		c.toldStart = true
		start := wire.TaskState{Task: state.Task, Process: state.Process, Program: state.Program}
		if err := f.frames.WriteTask(start); err != nil {
			return err
		}
	}
	for stream, end := range ends {
		for c.offsets[stream] < end {
			if err := k.tellOfOutput(f, t, stream); err != nil {
				return err
			}
		}
	}
	if !exitIsDue || (c.toldExit && c.toldOrphans == state.Orphans) {
		return nil
	}
	c.toldExit, c.toldOrphans = true, state.Orphans
	return f.frames.WriteTask(state)
}

// tellOfOutput sends the oldest output that the follower lacks and the buffer still has.
func (k *Keeper) tellOfOutput(f *follower, t *task, stream int) error {
	if f.frame == nil {
		f.frame = make([]byte, wire.OutputRoom+wire.MaxOutputSize)
		// What is on its way dies with the manager, so the buffer must reach well beyond that.
		if k.plan.BufferSize >= 4*wire.WideSize {
			f.frames.Widen()
		}
	}
	k.mu.Lock()
	ring, c := t.recent[stream], f.cursors[t]
	offset := max(c.offsets[stream], ring.Start())
	n := copy(f.frame[wire.OutputRoom:], ring.Peek(offset, wire.MaxOutputSize))
	c.offsets[stream] = offset + int64(n)
	if f.paces {
		k.changed.Broadcast()
	}
	k.mu.Unlock()
	return f.frames.WriteOutput(t.plan.Task, stream+1, uint64(offset), f.frame[:wire.OutputRoom+n])
}
