package cgroupfs

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

var inotifyBits = [...]struct {
	change Change
	bit    uint32
}{
	{Created, unix.IN_CREATE}, {Deleted, unix.IN_DELETE}, {Modified, unix.IN_MODIFY},
	{WriterLeft, unix.IN_CLOSE_WRITE}, {EventsWereLost, unix.IN_Q_OVERFLOW},
}

type inotify struct {
	fd     int // file.Fd would make reads block
	file   *os.File
	buffer []byte
}

// NewNotifier implements [System].
func (Host) NewNotifier() (Notifier, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if errors.Is(err, unix.EMFILE) {
		err = fmt.Errorf("%w (raise fs.inotify.max_user_instances or the limit on open files)", err)
	}
	if err != nil {
		return nil, os.NewSyscallError("inotify_init", err)
	}
	return &inotify{fd, os.NewFile(uintptr(fd), "inotify"), make([]byte, 64<<10)}, nil
}

func (n *inotify) Add(path string, changes Change) (int, error) {
	var mask uint32 = unix.IN_DONT_FOLLOW
	for _, b := range inotifyBits {
		if changes&b.change != 0 {
			mask |= b.bit
		}
	}
	id, err := unix.InotifyAddWatch(n.fd, path, mask)
	if errors.Is(err, unix.ENOSPC) {
		err = fmt.Errorf("%w (raise fs.inotify.max_user_watches)", err)
	}
	if err != nil {
		return 0, &fs.PathError{Op: "watch", Path: path, Err: err}
	}
	return id, nil
}

func (n *inotify) Remove(id int) { _, _ = unix.InotifyRmWatch(n.fd, uint32(id)) }

func (n *inotify) Close() error { return n.file.Close() }

func (n *inotify) Wait(ctx context.Context) ([]Event, error) {
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = n.file.SetReadDeadline(time.Now())
		close(interrupted)
	})
	defer func() {
		stoppedInTime := stop()
		if !stoppedInTime {
			<-interrupted
			_ = n.file.SetReadDeadline(time.Time{})
		}
	}()
	for {
		size, err := n.file.Read(n.buffer)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return nil, ctx.Err()
		} else if err != nil {
			return nil, err
		}
		events := parseEvents(n.buffer[:size])
		if len(events) > 0 {
			return events, nil
		}
	}
}

// parseEvents reads a run of struct inotify_event: wd, mask, cookie, len, name.
func parseEvents(data []byte) []Event {
	var events []Event
	for len(data) >= unix.SizeofInotifyEvent {
		field := func(i int) uint32 { return binary.NativeEndian.Uint32(data[4*i:]) }
		id, mask, rest := int(int32(field(0))), field(1), data[unix.SizeofInotifyEvent:]
		size := min(uint64(field(3)), uint64(len(rest)))
		name, _, _ := bytes.Cut(rest[:size], []byte{0})
		for _, b := range inotifyBits {
			if mask&b.bit != 0 {
				events = append(events, Event{id, b.change, string(name)})
			}
		}
		data = rest[size:]
	}
	return events
}
