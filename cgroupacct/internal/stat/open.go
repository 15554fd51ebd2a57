package stat

import (
	"bytes"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/errkind"
)

const filesPerReader = 7

// Open points a zero Reader at directories of the host, and tells v1 from v2 by the files in them.
func (r *Reader) Open(dirs ...string) error {
	hasDetails := false
	r.details = new(detailSource)
	for _, dir := range dirs {
		found, err := openDirectory(dir)
		if err != nil {
			return err
		}
		var budget *cgroupfs.Budget // none for plain files, which may be replaced by rename
		if cgroupfs.OnCgroupFS(found.Dir) {
			budget = cgroupfs.NewBudget(filesPerReader)
		}
		if r.memory == nil && found.hasAny("memory.stat", "memory.current", "memory.usage_in_bytes") {
			r.memory = newMemoryFiles(host, found.Cgroup, budget)
		}
		if r.cpu == nil && found.hasCPUTime() {
			r.cpu = newCPUFiles(host, found.Cgroup, budget)
		}
		hasDetails = hasDetails || (!found.V2 && len(found.Options) > 0)
		r.details.cgroups = append(r.details.cgroups, found.Cgroup)
	}
	if r.memory == nil && r.cpu == nil && !hasDetails {
		return failure.Unsupported(fmt.Sprintf("no memory.stat, cpu.stat or cpuacct.stat in %q", strings.Join(dirs, ", ")))
	}
	return nil
}

// SampleDetails is [ReadDetails] of the directories that Open was given.
func (r *Reader) SampleDetails(usage *jobstep.Usage) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed || r.details == nil {
		return nil // Sample says that it is closed
	}
	for _, c := range r.details.cgroups {
		if !cgroupfs.Exists(host, c.Dir) {
			return &fs.PathError{Op: "stat", Path: c.Dir, Err: fs.ErrNotExist}
		}
	}
	return ReadDetails(host, r.details.cgroups, usage)
}

var host cgroupfs.Files = cgroupfs.Host{}

// directory is a cgroup of the host, or plain files that stand in for one.
type directory struct{ cgroupfs.Cgroup }

func openDirectory(path string) (directory, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return directory{}, err
	}
	if _, err := host.Stat(path + "/."); err != nil {
		return directory{}, err
	}
	d := directory{cgroupfs.Cgroup{Hierarchy: new(cgroupfs.Hierarchy), Dir: path}}
	isV1, err := d.isV1()
	if err != nil {
		return d, err
	}
	d.V2 = !isV1
	if d.V2 {
		d.Options, err = d.mountOptions()
	} else {
		d.Options = d.detailControllers()
	}
	return d, err
}

func (d directory) hasAny(names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return cgroupfs.Exists(host, d.File(name)) })
}

func (d directory) isV1() (bool, error) {
	if d.hasAny("memory.usage_in_bytes", "memory.max_usage_in_bytes", "memory.oom_control", "cpuacct.stat", "tasks") {
		return true, nil
	}
	if d.hasAny("memory.current") {
		return false, nil
	}
	stat, err := cgroupfs.NewFile(host, d.File("memory.stat"), nil).Read(make([]byte, readBufferSize))
	if errkind.OutOfDescriptors(err) {
		return false, err // Sample reports any other failure
	}
	return bytes.Contains(stat, []byte("rss ")), nil
}

func (d directory) hasCPUTime() bool {
	return d.hasAny("cpuacct.stat") || (d.V2 && d.hasAny("cpu.stat"))
}

// detailControllers returns those v1 controllers of the directory that have details.
func (d directory) detailControllers() []string {
	var controllers []string
	for controller, file := range map[string]string{
		"cpu": "cpu.stat", "pids": "pids.current", "blkio": "blkio.throttle.io_serviced_recursive",
	} {
		if d.hasAny(file) {
			controllers = append(controllers, controller)
		}
	}
	if slices.ContainsFunc(hugePageSizes(), func(size string) bool { return d.hasAny(hugePageFile(d.Cgroup, size)) }) {
		controllers = append(controllers, "hugetlb")
	}
	return controllers
}

// mountOptions returns the options of cgroup v2, which all its mounts share. With
// memory_localevents, a cgroup's count of OOM kills leaves out its sub-cgroups.
func (d directory) mountOptions() ([]string, error) {
	if !cgroupfs.OnCgroupFS(d.Dir) {
		return nil, nil
	}
	mounts, err := cgroupfs.ReadMounts(host)
	if errkind.OutOfDescriptors(err) {
		return nil, err
	}
	for _, h := range mounts {
		if h.V2 {
			return h.Options, nil
		}
	}
	return nil, nil
}
