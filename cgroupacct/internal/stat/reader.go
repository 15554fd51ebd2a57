package stat

import (
	"errors"
	"io/fs"
	"sync"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Reader measures one cgroup and changes nothing. It is safe for concurrent use.
type Reader struct {
	mu      sync.Mutex
	memory  *memoryFiles
	cpu     *cpuFiles
	details *detailSource // nil unless Open made the Reader; a pointer keeps cgroupacct.Reader comparable
	closed  bool
}

// detailSource has the cgroups from which details are read.
type detailSource struct{ cgroups []cgroupfs.Cgroup }

// NewReader reads memory from one cgroup and CPU time from another, which on v2
// is the same. Either may be nil.
func NewReader(sys cgroupfs.Files, memory, cpu *cgroupfs.Cgroup, budget *cgroupfs.Budget) *Reader {
	r := new(Reader)
	if memory != nil {
		r.memory = newMemoryFiles(sys, *memory, budget)
	}
	if cpu != nil {
		r.cpu = newCPUFiles(sys, *cpu, budget)
	}
	return r
}

// readBufferSize holds memory.stat with room to grow; a longer file still works.
const readBufferSize = 4096

// SamplesPeak reports whether the memory peak is only the highest sample.
func (r *Reader) SamplesPeak() bool { return r.memory != nil && r.memory.peak == nil }

// Sample sets in usage what can be measured.
func (r *Reader) Sample(usage *jobstep.Usage) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return fs.ErrClosed
	}
	var buffer [readBufferSize]byte
	var memoryErr, cpuErr error
	if r.memory != nil {
		memoryErr = r.memory.sample(buffer[:], usage)
	}
	if r.cpu != nil {
		cpuErr = r.cpu.sample(buffer[:], usage)
	}
	return errors.Join(memoryErr, cpuErr)
}

// Close releases the reader's descriptors, at most seven. It may be called again.
func (r *Reader) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	if r.memory != nil {
		r.memory.close()
	}
	if r.cpu != nil {
		r.cpu.close()
	}
	return nil
}

// optionalFile returns nil for a file that this kernel does not have.
func optionalFile(sys cgroupfs.Files, path string, budget *cgroupfs.Budget) *cgroupfs.File {
	if _, err := sys.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return cgroupfs.NewFile(sys, path, budget)
}

func closeFiles(files ...*cgroupfs.File) {
	for _, f := range files {
		if f != nil {
			f.Close()
		}
	}
}
