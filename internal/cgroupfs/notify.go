package cgroupfs

import "context"

// Notifier is one inotify instance. It is not safe for concurrent use.
type Notifier interface {
	// Add watches the file or directory that is at path now, and returns the same
	// id each time for it. A watch outlives its cgroup until it is removed.
	Add(path string, changes Change) (id int, err error)
	Remove(id int)
	// Wait returns at least one event, or the error of ctx.
	Wait(ctx context.Context) ([]Event, error)
	Close() error
}

// Change is a set of things that can happen to a file or directory.
type Change uint8

// The changes.
const (
	Created        Change = 1 << iota // a directory was made in this one
	Deleted                           // a directory was removed from this one
	Modified                          // the file's content changed
	WriterLeft                        // a descriptor that could write the file was closed
	EventsWereLost                    // the queue overflowed; comes unasked
)

// Event is one change.
type Event struct {
	ID     int
	Change Change
	Name   string // of the directory that was created or deleted
}
