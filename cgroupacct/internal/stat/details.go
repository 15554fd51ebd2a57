package stat

import (
	"bytes"
	"errors"
	"fmt"
	"runtime"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/kerneltext"
)

// ReadDetails sets in usage the metrics that a plain sample leaves out, from one
// cgroup's directories in any hierarchies. It holds no descriptors, since it is
// called seldom and controllers may be enabled at any time.
func ReadDetails(sys cgroupfs.Files, cgroups []cgroupfs.Cgroup, usage *jobstep.Usage) error {
	var errs []error
	for _, c := range cgroups {
		d := details{sys, c, usage}
		if c.V2 {
			errs = append(errs, d.pressure(), d.blockIO())
		}
		if c.Has("blkio") {
			errs = append(errs, d.blockReadsV1())
		}
		if c.V2 || c.Has("hugetlb") {
			errs = append(errs, d.hugePages())
		}
		if c.V2 || c.Has("pids") {
			errs = append(errs, d.pidsPeak())
		}
		if c.V2 || c.Has("cpu") {
			errs = append(errs, d.throttling())
		}
	}
	return errors.Join(errs...)
}

// details reads one directory into usage.
type details struct {
	sys    cgroupfs.Files
	cgroup cgroupfs.Cgroup
	usage  *jobstep.Usage
}

// read returns a file's text. found is false if this kernel does not provide it.
func (d details) read(name string) (text []byte, found bool, err error) {
	text, err = cgroupfs.NewFile(d.sys, d.cgroup.File(name), nil).Read(make([]byte, readBufferSize))
	// A kernel booted with psi=0 may have the pressure files, and refuse to read them.
	if cgroupfs.IsGone(err) || errors.Is(err, syscall.EOPNOTSUPP) {
		return nil, false, nil
	}
	return kerneltext.Clean(text), err == nil, err
}

// table reads a file as [parseTable] does. It is nil if there is no such file.
func (d details) table(name string) (table, error) {
	text, found, err := d.read(name)
	if !found {
		return nil, err
	}
	rows, err := parseTable(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", d.cgroup.File(name), err)
	}
	return rows, nil
}

func (d details) number(name string) (reading, error) {
	text, found, err := d.read(name)
	if !found {
		return reading{}, err
	}
	value, ok := kerneltext.ParseUint(bytes.TrimSpace(text))
	if !ok {
		return reading{}, fmt.Errorf("%s: want a whole number, found %.60q", d.cgroup.File(name), text)
	}
	return reading{value, true}, nil
}

func (d details) pidsPeak() error {
	peak, err := d.number("pids.peak")
	if !peak.ok {
		return err
	}
	// The kernel counts a fork here before the limit of the step or job above refuses
	// it. The peak of the cgroup that refused does not have that fork.
	const levels = 2
	above := d
	for range levels {
		above.cgroup = above.cgroup.Parent()
		if bound, _ := above.number("pids.peak"); bound.ok {
			peak.value = min(peak.value, bound.value)
		}
	}
	peak.setIn(d.usage, PidsPeak)
	return nil
}

func (d details) pressure() error {
	var errs []error
	for _, resource := range []struct {
		file   string
		metric jobstep.Metric
	}{{"memory.pressure", MemoryPressure}, {"cpu.pressure", CPUPressure}, {"io.pressure", IOPressure}} {
		rows, err := d.table(resource.file)
		errs = append(errs, err)
		if stalled, ok := rows["some"]["total"]; ok {
			d.usage.Set(resource.metric, stalled*uint64(time.Microsecond))
		}
	}
	return errors.Join(errs...)
}

// hugePageSizes returns the sizes that Linux may have, as control files name them.
func hugePageSizes() []string {
	if runtime.GOARCH == "amd64" {
		return []string{"2MB", "1GB"}
	}
	return []string{"64KB", "1MB", "2MB", "4MB", "16MB", "32MB", "512MB", "1GB", "2GB", "16GB"}
}

func hugePageFile(c cgroupfs.Cgroup, size string) string {
	if c.V2 {
		return "hugetlb." + size + ".current"
	}
	return "hugetlb." + size + ".usage_in_bytes"
}

func (d details) hugePages() error {
	var sum reading
	for _, size := range hugePageSizes() {
		used, err := d.number(hugePageFile(d.cgroup, size))
		if err != nil {
			return err
		}
		if used.ok {
			sum = reading{sum.value + used.value, true}
		}
	}
	sum.setIn(d.usage, HugePages)
	return nil
}

// throttling is measured only for a cgroup that has had a quota of its own. The
// kernel prints zeros for any other, however much an ancestor's quota holds it back.
func (d details) throttling() error {
	rows, err := d.table("cpu.stat")
	if rows["nr_periods"][""] == 0 {
		return err
	}
	d.usage.Set(CPUThrottledPeriods, rows["nr_throttled"][""])
	if d.cgroup.V2 {
		d.usage.Set(CPUThrottled, rows["throttled_usec"][""]*uint64(time.Microsecond))
	} else {
		d.usage.Set(CPUThrottled, rows["throttled_time"][""])
	}
	return nil
}

func (d details) blockIO() error {
	devices, err := d.table("io.stat")
	if devices == nil {
		return err
	}
	d.dropStacked(devices)
	d.usage.Set(BlockReads, devices.sum("rios"))
	d.usage.Set(BlockReadBytes, devices.sum("rbytes"))
	d.usage.Set(BlockWrites, devices.sum("wios"))
	d.usage.Set(BlockWriteBytes, devices.sum("wbytes"))
	return nil
}

// blockReadsV1 leaves out writes, because v1 charges those that pass through the
// page cache to no job.
func (d details) blockReadsV1() error {
	calls, callsErr := d.table("blkio.throttle.io_serviced_recursive")
	sizes, sizesErr := d.table("blkio.throttle.io_service_bytes_recursive")
	d.dropStacked(calls)
	d.dropStacked(sizes)
	// Some kernels, such as 6.1, count only for a throttled device and else print
	// zeros, so a zero proves nothing.
	if calls.sum("Read") > 0 && sizes != nil {
		d.usage.Set(BlockReads, calls.sum("Read"))
		d.usage.Set(BlockReadBytes, sizes.sum("Read"))
	}
	return errors.Join(callsErr, sizesErr)
}

// dropStacked removes LVM and RAID devices, whose traffic is counted again for
// the disks beneath them.
func (d details) dropStacked(devices table) {
	for device := range devices {
		dir := "/sys/dev/block/" + device
		if cgroupfs.Exists(d.sys, dir+"/dm") || cgroupfs.Exists(d.sys, dir+"/md") {
			delete(devices, device)
		}
	}
}
