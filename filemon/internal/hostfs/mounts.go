package hostfs

import (
	"fmt"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const mountinfoPath = "/proc/self/mountinfo"

// Mounts follows the process's mount table. Reading it touches no mount.
type Mounts struct {
	fd    int // not an os.File: the runtime's poller would swallow the change events
	stale bool
	tree  atomic.Pointer[node]
}

// OpenMounts reads the mount table.
func OpenMounts() (*Mounts, error) {
	fd, err := unix.Open(mountinfoPath, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", mountinfoPath, err)
	}
	m := &Mounts{fd: fd}
	if err := m.read(); err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

// Refresh reads the table again if it has changed, and reports whether it did.
// If that fails the old table stays, and the next call tries again.
func (m *Mounts) Refresh() bool {
	fds := [1]unix.PollFd{{Fd: int32(m.fd), Events: unix.POLLPRI}}
	events, err := unix.Poll(fds[:], 0)
	unchanged := err == nil && events == 0
	if unchanged && !m.stale {
		return false
	}
	m.stale = m.read() != nil
	return !m.stale
}

// Find returns the mount that holds a path from [Tidy], up to its first link
// or "..". Unlike the other methods, it may be called from any goroutine.
func (m *Mounts) Find(path string) Mount { return m.tree.Load().find(path) }

// Close releases the table's descriptor.
func (m *Mounts) Close() { _ = unix.Close(m.fd) }

func (m *Mounts) read() error {
	if _, err := unix.Seek(m.fd, 0, unix.SEEK_SET); err != nil {
		return fmt.Errorf("rewind %s: %w", mountinfoPath, err)
	}
	var text []byte
	chunk := make([]byte, 16<<10)
	for {
		n, err := unix.Read(m.fd, chunk)
		if err != nil {
			return fmt.Errorf("read %s: %w", mountinfoPath, err)
		}
		if n == 0 {
			m.tree.Store(buildTree(mountEntries(text)))
			return nil
		}
		text = append(text, chunk[:n]...)
	}
}
