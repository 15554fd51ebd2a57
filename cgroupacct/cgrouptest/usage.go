package cgrouptest

import "fmt"

type quantity int

const (
	anon quantity = iota
	cache
	shared
	swap
	hugePages
	majorFaults // counters from here on
	faults
	oomKills
	userTime
	systemTime
	blockReads
	blockReadBytes
	blockWrites
	blockWriteBytes
	throttledTime
	throttledPeriods
	memoryPressure
	cpuPressure
	ioPressure
	quantityCount
)

type quantities [quantityCount]uint64

func (q quantities) current() uint64 { return q[anon] + q[cache] }

// set changes a cgroup's own share, and every total above it.
func (c *cgroup) set(q quantity, value uint64) {
	change := value - c.own[q] // wraps around for a fall, and back in the sum
	c.own[q] = value
	for ; c != nil; c = c.parent {
		c.total[q] += change
		c.peak = max(c.peak, c.total.current())
	}
}

func (c *cgroup) memoryStatV2() string {
	q := c.total
	return fmt.Sprintf("anon %d\nfile %d\nshmem %d\nfile_mapped 0\nswapcached 0\ninactive_file %d\nactive_file 0\npgfault %d\npgmajfault %d\n",
		q[anon], q[cache], q[shared], q[cache]-q[shared], q[faults], q[majorFaults])
}

func (c *cgroup) memoryStatV1() string {
	lines := func(prefix string, q quantities) string {
		return fmt.Sprintf("%[1]scache %[2]d\n%[1]srss %[3]d\n%[1]sshmem %[4]d\n%[1]sswap %[5]d\n%[1]spgfault %[6]d\n%[1]spgmajfault %[7]d\n%[1]sinactive_file %[8]d\n",
			prefix, q[cache], q[anon], q[shared], q[swap], q[faults], q[majorFaults], q[cache]-q[shared])
	}
	return lines("", c.own) + lines("total_", c.total)
}
