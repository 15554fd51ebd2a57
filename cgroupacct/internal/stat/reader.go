package stat

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Reader measures one cgroup and changes nothing. It is safe for concurrent use.
type Reader struct {
	mu     sync.Mutex
	memory *memoryFiles
	cpu    *cpuFiles
	closed bool
}

// NewReader reads memory from one cgroup and CPU time from another, which on v2
// is the same. Either may be nil.
func NewReader(sys cgroupfs.System, memory, cpu *cgroupfs.Cgroup, budget *cgroupfs.Budget) *Reader {
	r := new(Reader)
	if memory != nil {
		r.memory = newMemoryFiles(sys, *memory, budget)
	}
	if cpu != nil {
		r.cpu = newCPUFiles(sys, *cpu, budget)
	}
	return r
}

// Open points a zero Reader at directories of the host, and tells v1 from v2 by the files in them.
func (r *Reader) Open(dirs ...string) error {
	sys := cgroupfs.Host{}
	for _, dir := range dirs {
		dir, err := filepath.Abs(dir)
		if err == nil {
			_, err = sys.Stat(dir + "/.")
		}
		if err != nil {
			return err
		}
		var budget *cgroupfs.Budget // none for plain files, which may be replaced by rename
		if cgroupfs.OnCgroupFS(dir) {
			budget = cgroupfs.NewBudget(filesPerReader)
		}
		has := func(names ...string) bool {
			return slices.ContainsFunc(names, func(name string) bool { return cgroupfs.Exists(sys, dir+"/"+name) })
		}
		isV1 := has("memory.usage_in_bytes", "memory.max_usage_in_bytes", "memory.oom_control", "cpuacct.stat", "tasks") ||
			!has("memory.current") && hasV1Stat(sys, dir)
		cgroup := cgroupfs.Cgroup{Hierarchy: &cgroupfs.Hierarchy{V2: !isV1}, Dir: dir}
		if r.memory == nil && has("memory.stat", "memory.current", "memory.usage_in_bytes") {
			r.memory = newMemoryFiles(sys, cgroup, budget)
		}
		if r.cpu == nil && (has("cpuacct.stat") || !isV1 && has("cpu.stat")) {
			r.cpu = newCPUFiles(sys, cgroup, budget)
		}
	}
	if r.memory == nil && r.cpu == nil {
		return failure.Unsupported(fmt.Sprintf("no memory.stat, cpu.stat or cpuacct.stat in %q", strings.Join(dirs, ", ")))
	}
	return nil
}

const filesPerReader = 7

func hasV1Stat(sys cgroupfs.System, dir string) bool {
	stat, _ := cgroupfs.NewFile(sys, dir+"/memory.stat", nil).Read(make([]byte, readBufferSize))
	return strings.Contains(string(stat), "rss ")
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
func optionalFile(sys cgroupfs.System, path string, budget *cgroupfs.Budget) *cgroupfs.File {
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
