package proctree

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/prometheus/procfs"
)

// tick is the unit of CPU time in /proc on every Linux.
const tick = 10 * time.Millisecond

// Counters are what processes have used up.
type Counters struct {
	User, System time.Duration
	MajorFaults  uint64
}

func countersOf(stat procfs.ProcStat) Counters {
	return Counters{
		User:        (time.Duration(stat.UTime) + time.Duration(stat.CUTime)) * tick,
		System:      (time.Duration(stat.STime) + time.Duration(stat.CSTime)) * tick,
		MajorFaults: uint64(stat.MajFlt + stat.CMajFlt),
	}
}

func (c Counters) plus(d Counters) Counters {
	return Counters{c.User + d.User, c.System + d.System, c.MajorFaults + d.MajorFaults}
}

func (c Counters) minus(d Counters) Counters {
	return Counters{max(c.User-d.User, 0), max(c.System-d.System, 0), c.MajorFaults - min(c.MajorFaults, d.MajorFaults)}
}

// Memory is in bytes. A page counts once for each process that maps it.
type Memory struct {
	Resident, Anonymous, Shared, Swap uint64
	// Peak is the highest sum that was seen, or one process's own peak.
	Peak uint64
}

func (m Memory) plus(n Memory) Memory {
	resident := m.Resident + n.Resident
	return Memory{resident, m.Anonymous + n.Anonymous, m.Shared + n.Shared, m.Swap + n.Swap, max(m.Peak, n.Peak, resident)}
}

// Totals are the usage of a task or step.
type Totals struct {
	Counters
	Memory
}

// Measure reads a task, or [jobstep.WholeStep].
func (s *Step) Measure(number int) (Totals, error) {
	t := s.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if time.Since(t.scanned) > scanLifetime {
		if err := t.scan(); err != nil {
			return Totals{}, err
		}
	}
	if number != jobstep.WholeStep {
		return t.measure(s.task(number)), nil
	}
	sum := Totals{Memory: Memory{Peak: s.peak}}
	for _, owner := range s.tasks {
		totals := t.measure(owner)
		sum = Totals{sum.Counters.plus(totals.Counters), sum.Memory.plus(totals.Memory)}
	}
	s.peak = sum.Peak
	return sum, nil
}

func (t *Table) measure(owner *task) Totals {
	sum := Totals{Memory: Memory{Peak: owner.peak}}
	// Parents first: a child that is reaped in between must not count twice.
	for _, p := range slices.SortedFunc(maps.Values(owner.processes), func(a, b *process) int {
		return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(a.pid, b.pid))
	}) {
		if t.refresh(p) {
			sum = Totals{sum.Counters.plus(p.used()), sum.Memory.plus(t.memoryOf(p.pid))}
		}
	}
	owner.peak = sum.Peak
	sum.Counters = sum.Counters.plus(owner.retired)
	return sum
}

// refresh reads a process again, and reports whether it is still there.
func (t *Table) refresh(p *process) bool {
	stat, err := t.stat(p.pid)
	if err != nil || stat.Starttime != p.start {
		t.retire(p)
		return false
	}
	t.note(p, stat)
	return true
}

// memoryOf is zero for a process that has exited.
func (t *Table) memoryOf(pid int) Memory {
	p, err := t.fs.Proc(pid)
	if err != nil {
		return Memory{}
	}
	status, _ := p.NewStatus()
	return Memory{status.VmRSS, status.RssAnon, status.RssShmem, status.VmSwap, status.VmHWM}
}
