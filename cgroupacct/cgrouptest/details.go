package cgrouptest

import "fmt"

// disk is the numbers of the fake host's one block device.
const disk = "8:0"

var pressureOf = map[string]quantity{"memory.pressure": memoryPressure, "cpu.pressure": cpuPressure, "io.pressure": ioPressure}

// detailFiles lists those files of c that hold the details.
func (k *kernel) detailFiles(c *cgroup) []string {
	var names []string
	add := func(controller string, files ...string) {
		if k.hasController(c, controller) {
			names = append(names, files...)
		}
	}
	add("pids", "pids.peak")
	if !c.hierarchy.isV2() {
		add("cpu", "cpu.stat")
		add("hugetlb", "hugetlb.2MB.usage_in_bytes")
		add("blkio", "blkio.throttle.io_serviced_recursive", "blkio.throttle.io_service_bytes_recursive")
		return names
	}
	add("hugetlb", "hugetlb.2MB.current")
	add("io", "io.stat")
	// The host tracks no pressure until a test sets some.
	for name, q := range pressureOf {
		if c.hierarchy.top.total[q] > 0 {
			names = append(names, name)
		}
	}
	return names
}

// readDetail returns the text of one of those files.
func (c *cgroup) readDetail(name string) (text string, ok bool) {
	q := c.total
	if stalled, ok := pressureOf[name]; ok {
		return fmt.Sprintf("some avg10=0.00 avg60=0.00 avg300=0.00 total=%d\n", q[stalled]/1e3), true
	}
	switch name {
	case "pids.peak":
		return fmt.Sprintln(c.peakPopulation), true
	case "hugetlb.2MB.usage_in_bytes", "hugetlb.2MB.current":
		return fmt.Sprintln(q[hugePages]), true
	case "io.stat":
		return fmt.Sprintf("%s rbytes=%d wbytes=%d rios=%d wios=%d\n", disk, q[blockReadBytes], q[blockWriteBytes], q[blockReads], q[blockWrites]), true
	case "blkio.throttle.io_serviced_recursive":
		return blkioFile(q[blockReads]), true
	case "blkio.throttle.io_service_bytes_recursive":
		return blkioFile(q[blockReadBytes]), true
	}
	return "", false
}

func blkioFile(read uint64) string {
	if read == 0 {
		return "Total 0\n"
	}
	return fmt.Sprintf("%[1]s Read %[2]d\n%[1]s Write 0\n%[1]s Total %[2]d\nTotal %[2]d\n", disk, read)
}

// throttling returns the lines that a quota adds to cpu.stat.
func (c *cgroup) throttling() string {
	var periods, throttled, time uint64
	if hasQuota := !c.allowsAmounts(Demand{CPUQuota: 1 << 21}); hasQuota {
		throttled, time = c.total[throttledPeriods], c.total[throttledTime]
		periods = throttled + 1
	}
	lines := fmt.Sprintf("nr_periods %d\nnr_throttled %d\n", periods, throttled)
	if c.hierarchy.isV2() {
		return lines + fmt.Sprintf("throttled_usec %d\n", time/1e3)
	}
	return lines + fmt.Sprintf("throttled_time %d\n", time)
}
