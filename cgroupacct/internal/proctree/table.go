// Package proctree follows the processes of tasks through /proc, for hosts
// where cgroups cannot be written.
package proctree

import (
	"cmp"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/prometheus/procfs"
)

// scanLifetime lets one pass over /proc serve a round of samples.
const scanLifetime = 100 * time.Millisecond

// execPatience is for a scan that must miss no process. A sample has none.
const execPatience = 250 * time.Millisecond

// Table knows which process belongs to which task. One lock guards it all.
type Table struct {
	// Budget, which may be nil, is set before the first use.
	Budget  *cgroupfs.Budget
	Sharing Sharing // set before the first step
	fs      procfs.FS

	mu        sync.Mutex
	members   map[int]*process // by pid
	tokens    map[string]*task // by value of trackVariable
	restored  map[string]*Step // by token; these may have tasks that were not saved
	unrelated map[int]uint64   // start times of pids whose environment was read in vain
	awaited   map[int]uint64   // start times of all pids in the last scan with patience
	born      uint64           // a start time; no task's process is older
	staleAt   time.Time        // of the last scan
	shortage  error            // of a read since it was last cleared
}

// Open checks that /proc is there.
func Open() (*Table, error) {
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return nil, err
	}
	t := &Table{fs: fs, members: map[int]*process{}, tokens: map[string]*task{}, restored: map[string]*Step{}}
	self, err := t.stat(os.Getpid())
	t.born = self.Birth
	return t, err
}

func (t *Table) stat(pid int) (proc.Stat, error) {
	return read(t, func() (proc.Stat, error) { return proc.ReadStat(pid) })
}

// scan finds the tasks' new processes and notes those that have gone. It waits up to
// patience for those whose environment cannot be read yet, but for none of them twice.
func (t *Table) scan(patience time.Duration) error {
	began := time.Now()
	procs, err := read(t, t.fs.AllProcs)
	if err != nil {
		return err
	}
	stats := make([]proc.Stat, 0, len(procs))
	alive := make(map[int]uint64, len(procs))
	for _, p := range procs {
		stat, err := t.stat(p.PID)
		if isShortage(err) {
			return err
		}
		if err == nil {
			stats, alive[p.PID] = append(stats, stat), stat.Birth
		}
	}
	for pid, p := range t.members {
		if start, ok := alive[pid]; !ok || start != p.start {
			t.retire(p)
		}
	}
	// Parents come first, so that one pass finds every generation.
	slices.SortFunc(stats, func(a, b proc.Stat) int {
		return cmp.Or(cmp.Compare(a.Birth, b.Birth), cmp.Compare(a.Pid, b.Pid))
	})
	unrelated, giveUp := map[int]uint64{}, time.Now().Add(patience)
	for _, stat := range stats {
		if t.members[stat.Pid] != nil || stat.Pid == os.Getpid() {
			continue
		}
		if parent := t.members[stat.Parent]; parent != nil {
			t.add(parent.task, stat)
		} else if owner, sure := t.ownerByEnvironment(stat, giveUp); owner != nil {
			t.add(owner, stat)
		} else if sure {
			unrelated[stat.Pid] = stat.Birth
		}
	}
	if patience > 0 {
		t.awaited = alive
	}
	// A round over many tasks must not be spent on scans of as many processes.
	t.unrelated, t.staleAt = unrelated, time.Now().Add(max(scanLifetime, 4*time.Since(began)))
	return nil
}

func (t *Table) add(owner *task, stat proc.Stat) *process {
	if old := t.members[stat.Pid]; old != nil {
		if old.task == owner && old.start == stat.Birth {
			return old
		}
		t.retire(old)
	}
	p := &process{task: owner, pid: stat.Pid, start: stat.Birth}
	t.members[p.pid], owner.processes[p.pid] = p, p
	t.note(p, stat)
	return p
}

// note keeps a process's latest counters, and the parent that is to be credited with them.
func (t *Table) note(p *process, stat proc.Stat) {
	p.own, p.reaped = stat.Own, stat.Reaped
	p.parent = nil
	if parent := t.members[stat.Parent]; parent != nil && parent.task == p.task {
		p.parent = parent
	}
	p.exited = stat.HasEnded()
}

// retire drops a process that has gone, and keeps the last that we saw of its use.
func (t *Table) retire(p *process) {
	delete(t.members, p.pid)
	delete(p.task.processes, p.pid)
	p.leave()
}

func (p *process) leave() {
	p.gone = true
	p.passOn()
	if owner := p.task; !owner.wasStarted && !owner.step.hasOthers && p.parent == nil {
		if owner.goneUnclaimed == nil {
			owner.goneUnclaimed = map[proc.Process]*process{}
		}
		owner.goneUnclaimed[proc.Process{Pid: p.pid, Birth: p.start}] = p
	}
}
