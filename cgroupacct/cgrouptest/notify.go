package cgrouptest

import (
	"context"
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/syncx"
)

const (
	maxQueuedEvents = 16384                 // the kernel's default
	reapInterval    = 20 * time.Millisecond // nothing tells the fake when a real command ends
)

// notifier is one inotify instance. The kernel's mu guards it.
type notifier struct {
	kernel  *kernel
	watched map[int]*inode
	lastID  int
	queue   []cgroupfs.Event
	wake    syncx.Wakeup
}

type watch struct {
	id      int
	changes cgroupfs.Change
}

func (k *kernel) NewNotifier() (cgroupfs.Notifier, error) {
	return &notifier{kernel: k, watched: map[int]*inode{}, wake: syncx.NewWakeup()}, nil
}

// notify tells whoever watches an inode, which may be nil.
func (node *inode) notify(change cgroupfs.Change, name string) {
	if node == nil {
		return
	}
	for n, w := range node.watches {
		switch {
		case w.changes&change == 0 || len(n.queue) > maxQueuedEvents:
			continue
		case len(n.queue) == maxQueuedEvents:
			n.queue = append(n.queue, cgroupfs.Event{ID: -1, Change: cgroupfs.EventsWereLost})
		default:
			n.queue = append(n.queue, cgroupfs.Event{ID: w.id, Change: change, Name: name})
		}
		n.wake.Send()
	}
}

func (n *notifier) Add(name string, changes cgroupfs.Change) (id int, err error) {
	n.kernel.mu.Lock()
	defer n.kernel.mu.Unlock()
	err = n.kernel.access(OpRead, name, func() error {
		node, err := n.kernel.inodeAt(name)
		if err != nil {
			return err
		}
		id = node.watches[n].id
		if id == 0 {
			n.lastID++
			id = n.lastID
		}
		if node.watches == nil {
			node.watches = map[*notifier]watch{}
		}
		node.watches[n], n.watched[id] = watch{id, changes}, node
		return nil
	})
	return id, err
}

func (n *notifier) Remove(id int) {
	n.kernel.mu.Lock()
	defer n.kernel.mu.Unlock()
	node := n.watched[id]
	if node != nil {
		delete(node.watches, n)
		delete(n.watched, id)
	}
}

func (n *notifier) Close() error {
	for id := range n.watched {
		n.Remove(id)
	}
	return nil
}

func (n *notifier) Wait(ctx context.Context) ([]cgroupfs.Event, error) {
	for {
		n.kernel.mu.Lock()
		n.kernel.reap()
		events := n.queue
		n.queue = nil
		n.kernel.mu.Unlock()
		if len(events) > 0 {
			return events, nil
		}
		select {
		case <-n.wake:
		case <-time.After(reapInterval):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
