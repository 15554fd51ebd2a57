package hierarchy

import (
	"maps"
	"slices"
	"sync"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/stat"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// meter reads the usage of a step and its tasks. mu is the last lock to be taken.
type meter struct {
	*footprint

	// partial has the recovered tasks that lack some of their cgroups, as when a
	// manager died while making them. Their readers miss the files that a join adds.
	partial  sync.Map
	lastLook sync.Once

	mu      sync.RWMutex
	readers map[int]*stat.Reader // of each task that has had a process, and the whole step
}

func (m *meter) reader(task int) *stat.Reader {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.readers[task]
}

func (m *meter) addReader(task int) {
	_, wasPartial := m.partial.LoadAndDelete(task)
	old := m.reader(task)
	if old != nil && !wasPartial {
		return
	}
	if old != nil {
		defer old.Close()
	}
	in := func(t *tree) *cgroupfs.Cgroup {
		c, ok := m.partIn(t)
		if !ok {
			return nil
		}
		return new(m.measured(c, task))
	}
	reader := stat.NewReader(m.sys, in(m.driver.memory), in(m.driver.cpu), m.driver.budget)
	m.mu.Lock()
	defer m.mu.Unlock()
	isWanted := m.readers != nil && m.readers[task] == old
	if !isWanted {
		_ = reader.Close()
		return
	}
	m.readers[task] = reader
}

// Sample reads a task, or the whole step.
func (m *meter) Sample(task int, usage *jobstep.Usage) error {
	reader := m.reader(task)
	if reader == nil {
		return failure.ErrNoTask
	}
	return reader.Sample(usage)
}

// Tasks lists the tasks that have had a process, in order.
func (m *meter) Tasks() []int {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m.readers)), func(task int) bool { return task == jobstep.WholeStep })
}

// notePeaks samples while there is memory to see, if the kernel tracks no peak.
func (m *meter) notePeaks() {
	var usage jobstep.Usage
	for _, task := range append(m.Tasks(), jobstep.WholeStep) {
		if r := m.reader(task); r != nil && r.SamplesPeak() {
			_ = r.Sample(&usage) // the last reading reports any failure
		}
	}
}

func (m *meter) closeReaders() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, reader := range m.readers {
		_ = reader.Close()
	}
	m.readers = nil
}
