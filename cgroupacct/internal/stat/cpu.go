package stat

import (
	"cmp"
	"math/bits"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// tick is the unit of CPU time in cpuacct.stat and /proc on every Linux.
const tick = uint64(10 * time.Millisecond)

// cpuFiles reads a cgroup's CPU time.
type cpuFiles struct {
	stat  *cgroupfs.File
	unit  uint64         // of stat, in nanoseconds
	total *cgroupfs.File // v1's exact sum of both kinds

	user, system uint64 // as last reported
}

func newCPUFiles(sys cgroupfs.Files, c cgroupfs.Cgroup, budget *cgroupfs.Budget) *cpuFiles {
	if c.V2 {
		return &cpuFiles{stat: optionalFile(sys, c.File("cpu.stat"), budget), unit: uint64(time.Microsecond)}
	}
	return &cpuFiles{
		stat: optionalFile(sys, c.File("cpuacct.stat"), budget), unit: tick,
		total: optionalFile(sys, c.File("cpuacct.usage"), budget),
	}
}

func (c *cpuFiles) sample(buffer []byte, usage *jobstep.Usage) error {
	var s stats
	statErr := readStats(c.stat, buffer, &s)
	total, totalErr := readNumber(c.total, buffer)
	if err := cmp.Or(statErr, totalErr); err != nil || !s[keyUser].ok || !s[keySystem].ok {
		return err
	}
	if total.ok {
		c.divide(total.value, s[keyUser].value, s[keySystem].value)
	} else {
		c.user, c.system = s[keyUser].value*c.unit, s[keySystem].value*c.unit
	}
	usage.Set(CPUUser, c.user)
	usage.Set(CPUSystem, c.system)
	return nil
}

// divide shares out the exact total by the timer ticks that hit each mode, as v2
// does itself. Neither share ever falls, and they add up to the total.
func (c *cpuFiles) divide(total, userTicks, systemTicks uint64) {
	if total <= c.user+c.system {
		return
	}
	var system uint64
	if ticks, overflow := bits.Add64(userTicks, systemTicks, 0); ticks > 0 && overflow == 0 {
		high, low := bits.Mul64(total, systemTicks)
		system, _ = bits.Div64(high, low, ticks)
	}
	c.system = min(max(system, c.system), total-c.user)
	c.user = total - c.system
}

func (c *cpuFiles) close() { closeFiles(c.stat, c.total) }
