package cgroupfs

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/internal/descriptors"
	"github.com/jobstep/jobstep/internal/errkind"
)

// reserveSize covers the lock, a walk and a file, for two goroutines.
const reserveSize = 10

// Budget keeps a node working when descriptors run short. It owns two kinds:
//
//   - The cache: those that Files keep open between reads. It does not grow
//     while descriptors are scarce, and is closed when an open fails.
//   - The reserve: a few that do nothing. One is closed when an open fails and
//     the cache is empty, and is opened again as soon as that file is closed.
//     So a step can be read, killed and removed after all others are taken.
//
// A nil Budget has neither. mu guards the fields below it, and no other lock is
// taken while it is held.
type Budget struct {
	room atomic.Int64 // how many more the cache may hold
	lent atomic.Int64 // how many the reserve lacks

	mu      sync.Mutex
	cache   map[*File]bool
	reserve []int
}

// NewBudget returns a budget with room for n cached descriptors, and no reserve.
func NewBudget(n int) *Budget {
	b := &Budget{cache: map[*File]bool{}}
	b.room.Store(int64(n))
	return b
}

// OpenReserve sets the reserve aside until [Budget.CloseReserve].
func (b *Budget) OpenReserve() {
	b.lent.Store(reserveSize)
	b.refill()
}

// CloseReserve gives the reserve up for good.
func (b *Budget) CloseReserve() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, fd := range b.reserve {
		_ = unix.Close(fd)
	}
	b.reserve = nil
	b.lent.Store(0)
}

// Borrow runs work, which opens files and closes them again. While work fails
// for want of a descriptor and one can be freed, it is run again.
func (b *Budget) Borrow(work func() error) error {
	defer b.refill()
	return b.retry(work)
}

// retry is Borrow for work that leaves a file open. Call refill on closing that.
func (b *Budget) retry(work func() error) error {
	for {
		err := work()
		if err == nil || b == nil || !errkind.OutOfDescriptors(err) {
			return err
		}
		freed := b.dropCache()
		if !freed {
			freed = b.lend()
		}
		if !freed {
			return err
		}
	}
}

// MakeRoom closes the cache if descriptors are scarce. It comes before
// work that needs descriptors and cannot be run twice, such as starting a command.
func (b *Budget) MakeRoom() {
	if b != nil && descriptors.Scarce() {
		b.dropCache()
	}
}

// admit reports whether f may keep its descriptor.
func (b *Budget) admit(f *File) bool {
	if b == nil || b.room.Load() <= 0 || b.lent.Load() > 0 || descriptors.Scarce() {
		return false
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.room.Load() <= 0 {
		return false
	}
	b.room.Add(-1)
	b.cache[f] = true
	return true
}

// evict closes the descriptor of f, unless it has none or is being read. It needs mu.
func (b *Budget) evict(f *File) (closed bool) {
	fd := f.cached.Swap(noDescriptor)
	if fd == noDescriptor {
		return false
	}
	_ = unix.Close(int(fd))
	delete(b.cache, f)
	b.room.Add(1)
	return true
}

func (b *Budget) dropCache() (closedAny bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for f := range b.cache {
		closed := b.evict(f)
		closedAny = closedAny || closed
	}
	return closedAny
}

func (b *Budget) lend() (ok bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.reserve) == 0 {
		return false
	}
	_ = unix.Close(b.reserve[0])
	b.reserve = b.reserve[1:]
	b.lent.Add(1)
	return true
}

func (b *Budget) refill() {
	if b == nil || b.lent.Load() == 0 {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.lent.Load() > 0 {
		fd, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
		if err != nil {
			return
		}
		b.reserve = append(b.reserve, fd)
		b.lent.Add(-1)
	}
}
