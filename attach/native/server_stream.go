package native

import (
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
)

// A stream moves one output of a task to the manager's writer and into a ring.
type stream struct {
	task  *Task
	index int // in Step.streams
	file  *os.File
	copy  io.Writer // may be nil
	buf   []byte

	// Guarded by Step.mu.
	kept    ring
	settled bool // viewers will get no more
	copyErr error
}

func streamID(index int) wire.StreamID {
	return wire.StreamID{Task: uint16(index / 2), FD: uint8(index%2 + 1)}
}

func streamIndex(id wire.StreamID) int { return 2*int(id.Task) + int(id.FD) - 1 }

// pump reads until the end of the file or of the step. A read deadline is how
// it learns that the task has exited or that the step is being closed.
func (s *stream) pump() {
	defer s.file.Close()
	defer s.settle()
	s.buf = make([]byte, 1<<10)
	for {
		n, err := s.file.Read(s.buf)
		s.deliver(n)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			err = s.catchUp()
		}
		if err != nil { // a terminal ends with EIO
			return
		}
	}
}

// catchUp takes in all that was written so far and settles the stream. A child
// that the task left behind may write more, which only the manager gets.
func (s *stream) catchUp() error {
	step := s.task.step
	step.mu.Lock()
	err := s.file.SetReadDeadline(time.Time{})
	if step.closed {
		err = os.ErrClosed
	}
	step.mu.Unlock()

	// The pipe's capacity is the bound, or a busy child would keep us here.
	drainErr := withDescriptor(s.file, func(fd int) error {
		left, err := unix.FcntlInt(uintptr(fd), unix.F_GETPIPE_SZ, 0)
		if err != nil {
			left = 128 << 10 // more than a terminal holds
		}
		for left > 0 {
			n, _ := unix.Read(fd, s.buf)
			if n <= 0 {
				break
			}
			s.deliver(n)
			left -= n
		}
		return nil
	})
	s.settle()
	return errors.Join(err, drainErr)
}

func (s *stream) deliver(n int) {
	if n == 0 {
		return
	}
	var err error
	if s.copy != nil {
		if _, err = s.copy.Write(s.buf[:n]); err != nil {
			s.copy = nil
		}
	}
	s.keep(s.buf[:n], err)
	if n == len(s.buf) && 4*n <= min(wire.MaxOutput, s.kept.limit/2) {
		s.buf = make([]byte, 4*n)
	}
}

// keep is the one place where a viewer, and only a lossless one, holds up a task.
func (s *stream) keep(data []byte, copyErr error) {
	step := s.task.step
	step.mu.Lock()
	defer step.mu.Unlock()
	if copyErr != nil {
		s.copyErr = copyErr
	}
	if s.settled {
		return
	}
	for !step.closed && s.wouldOverrun(len(data)) {
		step.changed.Wait()
	}
	s.kept.write(data)
	for _, v := range step.viewers {
		if v.cursors[s.index] != unsubscribed {
			v.wake.ring()
		}
	}
}

// wouldOverrun spares half of the ring for bytes that were sent but may not have
// arrived, so that a lossless viewer can resume too.
func (s *stream) wouldOverrun(n int) bool {
	for _, v := range s.task.step.viewers {
		if at := v.cursors[s.index]; v.lossless && at != unsubscribed && s.kept.end+int64(n)-at > int64(s.kept.limit/2) {
			return true
		}
	}
	return false
}

func (s *stream) settle() {
	step := s.task.step
	step.mu.Lock()
	defer step.mu.Unlock()
	s.settled = true
	step.notify()
}

// interrupt makes the pump catch up at the given time, if it is still running.
func (s *stream) interrupt(at time.Time) {
	if s.file != nil {
		_ = s.file.SetReadDeadline(at)
	}
}
