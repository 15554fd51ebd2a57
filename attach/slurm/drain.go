package slurm

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// The backlog holds records: a node's index, a length, and whole frames.
const recordHeader = 8

// A readBuffer is borrowed only while a node has data, so that thousands of
// quiet nodes need none.
type readBuffer [128 << 10]byte

var readBuffers = sync.Pool{New: func() any { return new(readBuffer) }}

// A drainer moves one node's frames into the backlog, and never waits for room.
type drainer struct {
	link    *link
	node    *node
	partial []byte // the start of a frame
	loss    *loss  // the latest, if nothing has been stored since
}

// drain reads conn to its end, which is the only sure sign that a node has
// finished: tasks that ended before the attach send neither an exit nor the
// end of their streams. It returns an error if the node was lost instead.
func (l *link) drain(n *node, conn *net.TCPConn) error {
	defer conn.Close()
	defer context.AfterFunc(l.life, func() { conn.Close() })()
	if g := n.greeting.Load(); g.Stdouts == 0 && g.Stderrs == 0 {
		l.backlog.Note(redirected{n})
	}
	d := drainer{link: l, node: n}
	err := readPaced(conn, l.backend.site.timeout, d.readOnce)

	exits := 0
	for i := range n.tasks {
		if n.tasks[i].exited.Load() {
			exits++
		}
	}
	// A node that ends with stdin still unread resets the connection.
	closed := errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET)
	switch {
	case !closed:
		return err
	case len(d.partial) > 0:
		return failure(attach.ErrUnreachable, "slurmstepd hung up in the middle of its output")
	case exits == 0:
		return failure(attach.ErrUnreachable, "slurmstepd hung up without reporting an exit; it died, or its tasks had just ended")
	}
	return nil
}

func (d *drainer) readOnce(fd int) (int, error) {
	buffer := readBuffers.Get().(*readBuffer)
	defer readBuffers.Put(buffer)
	start := recordHeader + copy(buffer[recordHeader:], d.partial)
	n, err := syscall.Read(fd, buffer[start:])
	switch {
	case err != nil:
		return 0, err
	case n == 0:
		return 0, io.EOF
	}
	frames, err := d.sift(buffer[recordHeader : start+n])
	if len(frames) > 0 {
		binary.BigEndian.PutUint32(buffer[0:], uint32(d.node.index))
		binary.BigEndian.PutUint32(buffer[4:], uint32(len(frames)))
		if full := d.link.backlog.Write(buffer[:recordHeader+len(frames)]); full != nil {
			d.drop(frames, full)
		} else {
			d.loss = nil
		}
	}
	return n, err
}

// sift checks the frames in data, and moves those worth keeping to its start.
func (d *drainer) sift(data []byte) (kept []byte, err error) {
	end := 0
	for at := 0; ; {
		frame, size, err := slurmwire.NextFrame(data[at:])
		if size == 0 {
			d.partial = append(d.partial[:0], data[at:]...)
			return data[:end], err
		}
		if frame.Type != slurmwire.FrameTest {
			i, ok := d.node.taskOf(frame)
			if !ok {
				return data[:end], fmt.Errorf("slurmstepd sent output of task %d, which is not on its node", frame.Task)
			}
			if len(frame.Data) == 0 || d.node.tasks[i].wanted[streamIndex(frame.Type)] {
				if end != at {
					copy(data[end:], data[at:at+size])
				}
				end += size
			}
		}
		at += size
	}
}

// drop counts frames as lost.
func (d *drainer) drop(frames []byte, cause error) {
	if d.loss != nil {
		added := d.loss.add(frames)
		if added {
			return
		}
	}
	d.loss = &loss{node: d.node, cause: cause, missed: make(map[taskStream]int64)}
	d.loss.add(frames)
	d.link.backlog.Note(d.loss)
}

// A loss is a run of one node's output for which there was no room. It grows
// in its place in the backlog until the viewer gets there.
type loss struct {
	node  *node
	cause error

	mu     sync.Mutex           // the drainer adds while the viewer takes
	missed map[taskStream]int64 // nil once it has been reported
}

type taskStream struct{ task, stream int }

func (s *loss) add(frames []byte) (ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.missed == nil {
		return false
	}
	for at, data := range s.node.frames(frames) {
		if len(data) > 0 {
			s.missed[at] += int64(len(data))
		}
	}
	return true
}

func (s *loss) take() map[taskStream]int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	missed := s.missed
	s.missed = nil
	return missed
}
