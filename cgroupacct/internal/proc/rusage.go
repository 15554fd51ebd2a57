package proc

import (
	"bytes"
	"cmp"
	"os"
	"strconv"
	"syscall"
	"time"
)

// Counters are what processes have used up. The JSON form passes between releases.
type Counters struct {
	User        time.Duration `json:"user,omitempty"`
	System      time.Duration `json:"system,omitempty"`
	MajorFaults uint64        `json:"major_faults,omitempty"`
}

// Plus returns the sums.
func (c Counters) Plus(d Counters) Counters {
	return Counters{c.User + d.User, c.System + d.System, c.MajorFaults + d.MajorFaults}
}

// Minus returns the differences, none below zero.
func (c Counters) Minus(d Counters) Counters {
	return Counters{max(c.User-d.User, 0), max(c.System-d.System, 0), c.MajorFaults - min(c.MajorFaults, d.MajorFaults)}
}

// AtLeast returns the higher of each.
func (c Counters) AtLeast(d Counters) Counters {
	return Counters{max(c.User, d.User), max(c.System, d.System), max(c.MajorFaults, d.MajorFaults)}
}

// Rusage is what only a process's parent learns, as it reaps it.
type Rusage struct {
	Counters
	// Peak is its highest resident size in bytes, or 0 if that cannot be told from
	// the parent's own.
	Peak uint64 `json:"peak,omitempty"`
}

// With adds the counters of another process, and keeps the higher peak.
func (r Rusage) With(other Rusage) Rusage {
	return Rusage{r.Plus(other.Counters), max(r.Peak, other.Peak)}
}

// RusageOf takes the [OwnPeak] of just after the child was started. The two share
// their memory until exec, so the child's rusage claims at least that much.
func RusageOf(child *syscall.Rusage, parentPeak uint64) Rusage {
	usage := Rusage{Counters: Counters{time.Duration(child.Utime.Nano()), time.Duration(child.Stime.Nano()), uint64(child.Majflt)}}
	// The kernel's per-CPU sums are loose, so the two readings can differ a little.
	if peak := uint64(child.Maxrss) << 10; peak > parentPeak+parentPeak/16 {
		usage.Peak = peak
	}
	return usage
}

// OwnPeak returns the caller's highest resident size. Its rusage will not do,
// since that begins at its parent's.
func OwnPeak() uint64 {
	return cmp.Or(PeakOf(os.Getpid()), 1<<60) // so that no child's peak is trusted if ours is unknown
}

// PeakOf returns the highest resident size of a running process since its exec, or 0.
func PeakOf(pid int) uint64 {
	status, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/status")
	_, line, _ := bytes.Cut(status, []byte("\nVmHWM:"))
	number, _, _ := bytes.Cut(line, []byte("kB"))
	kibibytes, err := strconv.ParseUint(string(bytes.TrimSpace(number)), 10, 50)
	if err != nil {
		return 0
	}
	return kibibytes << 10
}

// Outcome is what the tasks' parent knows once the last process has gone. The JSON
// form passes between releases.
type Outcome struct {
	// Reaped adds up the tasks and the orphans that have ended, and has their highest peak.
	Reaped Rusage `json:"reaped,omitzero"`
	// NoneLeft means that no descendant of a task is left.
	NoneLeft bool `json:"none_left,omitempty"`
}
