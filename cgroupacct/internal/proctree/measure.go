package proctree

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
)

// Memory is in bytes.
type Memory struct {
	Resident, Anonymous, Shared, Swap uint64
	// Peak is the highest sum that was seen, or one process's own peak. It is 0
	// if neither is known.
	Peak uint64
}

func (m Memory) plusMemory(n Memory) Memory {
	resident := m.Resident + n.Resident
	return Memory{resident, m.Anonymous + n.Anonymous, m.Shared + n.Shared, m.Swap + n.Swap, max(m.Peak, n.Peak, resident)}
}

// Totals are the usage of a task or step.
type Totals struct {
	proc.Counters
	Memory
}

// Measure reads a task, or [jobstep.WholeStep].
func (s *Step) Measure(number int) (Totals, error) {
	t := s.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if s.mayHaveMore() && time.Now().After(t.staleAt) {
		if err := t.scan(0); err != nil {
			return Totals{}, err
		}
	}
	t.shortage = nil
	var totals Totals
	if number == jobstep.WholeStep {
		totals = s.measure()
	} else {
		totals = t.measure(s.task(number))
	}
	return totals, t.shortage
}

func (s *Step) measure() Totals {
	sum := Totals{Memory: Memory{Peak: s.peak}}
	for _, owner := range s.tasks {
		totals := s.table.measure(owner)
		sum = Totals{sum.Plus(totals.Counters), sum.plusMemory(totals.Memory)}
	}
	// A keeper's total also has the orphans of which it could not tell the task.
	reaped := s.outcome.Reaped
	sum.Counters, sum.Peak = sum.AtLeast(reaped.Counters), max(sum.Peak, s.table.peakIn(reaped))
	s.peak = sum.Peak
	return sum
}

func (t *Table) measure(owner *task) Totals {
	sum := Totals{Memory: Memory{Peak: owner.peak}}
	for _, p := range t.refresh(owner) {
		sum = Totals{sum.Plus(p.used()), sum.plusMemory(t.countedMemory(p))}
	}
	owner.peak = sum.Peak
	sum.Counters = sum.Plus(owner.retired).AtLeast(owner.reaped)
	return sum
}

// refresh reads a task's processes again, and returns those that are still there.
func (t *Table) refresh(owner *task) []*process {
	// Parents first: a child that is reaped in between must not count twice.
	processes := slices.SortedFunc(maps.Values(owner.processes), func(a, b *process) int {
		return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(a.pid, b.pid))
	})
	reapedEarlier := make([]proc.Counters, len(processes))
	for i, p := range processes {
		reapedEarlier[i] = p.reaped
		stat, err := t.stat(p.pid)
		if err == nil && stat.Birth == p.start {
			t.note(p, stat)
		} else if !isShortage(err) {
			t.retire(p)
		}
	}
	// What a process had reaped before this round holds none of the children that
	// we still follow, so their use can be added to it when they go.
	for i, p := range processes {
		if !p.gone {
			p.ofGoneChildren = p.ofGoneChildren.AtLeast(reapedEarlier[i])
		}
	}
	return slices.DeleteFunc(processes, func(p *process) bool { return p.gone })
}
