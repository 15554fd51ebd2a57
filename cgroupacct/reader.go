package cgroupacct

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Reader measures one cgroup and changes nothing. It is safe for concurrent use.
type Reader struct {
	mu     sync.Mutex
	memory *memoryFiles
	cpu    *cpuFiles
	closed bool
}

// OpenReader opens any existing cgroup, such as one of Slurm's, or a directory
// of plain files that stands in for one. It tells v1 from v2 by the files there,
// and what has no file goes unmeasured.
//
// On v1 a cgroup has a directory in each hierarchy: give those of memory and of
// cpuacct, in any order. The error for a directory that is missing matches
// [fs.ErrNotExist], and for those with nothing to read [errors.ErrUnsupported].
func OpenReader(dirs ...string) (*Reader, error) {
	sys, r := cgroupfs.Host{}, new(Reader)
	for _, dir := range dirs {
		dir, err := filepath.Abs(dir)
		if err == nil {
			_, err = sys.Stat(dir + "/.")
		}
		if err != nil {
			return nil, fmt.Errorf("cgroupacct: open reader: %w", err)
		}
		var budget *cgroupfs.Budget // none for plain files, which may be replaced by rename
		if cgroupfs.OnCgroupFS(dir) {
			budget = cgroupfs.NewBudget(filesPerReader)
		}
		has := func(names ...string) bool {
			return slices.ContainsFunc(names, func(name string) bool { return exists(sys, dir+"/"+name) })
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
		return nil, fmt.Errorf("cgroupacct: open reader: %w",
			unsupported(fmt.Sprintf("no memory.stat, cpu.stat or cpuacct.stat in %q", strings.Join(dirs, ", "))))
	}
	return r, nil
}

const filesPerReader = 7

func exists(sys cgroupfs.System, path string) bool {
	_, err := sys.Stat(path)
	return err == nil
}

func hasV1Stat(sys cgroupfs.System, dir string) bool {
	stat, _ := cgroupfs.NewFile(sys, dir+"/memory.stat", nil).Read(make([]byte, readBufferSize))
	return strings.Contains(string(stat), "rss ")
}

// Sample replaces usage with a reading, and allocates nothing in the same cases
// as [Step.Sample]. Once the cgroup is removed, the error matches
// [fs.ErrNotExist].
func (r *Reader) Sample(usage *jobstep.Usage) error {
	usage.Reset()
	if err := r.sample(usage); err != nil {
		return fmt.Errorf("cgroupacct: sample: %w", err)
	}
	return nil
}

// readBufferSize holds memory.stat with room to grow; a longer file still works.
const readBufferSize = 4096

func (r *Reader) sample(usage *jobstep.Usage) error {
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
