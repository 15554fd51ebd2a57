// Package proctree follows the processes of tasks through /proc, for hosts
// where cgroups cannot be written.
package proctree

import (
	"cmp"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/prometheus/procfs"
)

// trackVariable in the environment finds a process whose parent has gone.
const trackVariable = "JOBSTEP_TRACK"

// scanLifetime lets one pass over /proc serve a round of samples.
const scanLifetime = 100 * time.Millisecond

// Table knows which process belongs to which task. One lock guards it all.
type Table struct {
	// Budget, which may be nil, is set before the first use.
	Budget  *cgroupfs.Budget
	Sharing Sharing // set before the first step
	fs      procfs.FS

	mu        sync.Mutex
	members   map[int]*process // by pid
	tokens    map[string]*task // by value of trackVariable
	unrelated map[int]uint64   // start times of pids whose environment was read in vain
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
	t := &Table{fs: fs, members: map[int]*process{}, tokens: map[string]*task{}}
	self, err := t.stat(os.Getpid())
	t.born = self.Starttime
	return t, err
}

func (t *Table) stat(pid int) (procfs.ProcStat, error) {
	p, err := t.fs.Proc(pid)
	if err != nil {
		return procfs.ProcStat{}, err
	}
	return read(t, p.Stat)
}

// scan finds the tasks' new processes and notes those that have gone.
func (t *Table) scan() error {
	began := time.Now()
	procs, err := read(t, t.fs.AllProcs)
	if err != nil {
		return err
	}
	stats := make([]procfs.ProcStat, 0, len(procs))
	alive := make(map[int]uint64, len(procs))
	for _, p := range procs {
		stat, err := read(t, p.Stat)
		if isShortage(err) {
			return err
		}
		if err == nil {
			stats, alive[p.PID] = append(stats, stat), stat.Starttime
		}
	}
	for pid, p := range t.members {
		if start, ok := alive[pid]; !ok || start != p.start {
			t.retire(p)
		}
	}
	// Parents come first, so that one pass finds every generation.
	slices.SortFunc(stats, func(a, b procfs.ProcStat) int {
		return cmp.Or(cmp.Compare(a.Starttime, b.Starttime), cmp.Compare(a.PID, b.PID))
	})
	unrelated := map[int]uint64{}
	for _, stat := range stats {
		if t.members[stat.PID] != nil || stat.PID == os.Getpid() {
			continue
		}
		if parent := t.members[stat.PPID]; parent != nil {
			t.add(parent.task, stat)
		} else if owner, sure := t.ownerByEnvironment(stat); owner != nil {
			t.add(owner, stat)
		} else if sure {
			unrelated[stat.PID] = stat.Starttime
		}
	}
	// A round over many tasks must not be spent on scans of as many processes.
	t.unrelated, t.staleAt = unrelated, time.Now().Add(max(scanLifetime, 4*time.Since(began)))
	return nil
}

// ownerByEnvironment reports in sure whether a later look would find the same.
func (t *Table) ownerByEnvironment(stat procfs.ProcStat) (owner *task, sure bool) {
	start, seen := t.unrelated[stat.PID]
	isUnrelated := seen && start == stat.Starttime
	if isUnrelated || stat.Starttime < t.born {
		return nil, true
	}
	tokens, sure := t.tokensOf(stat)
	for _, token := range tokens {
		owner = cmp.Or(owner, t.tokens[token])
	}
	// Until its exec, a child of ours shows our environment.
	return owner, sure && stat.PPID != os.Getpid()
}

// tokensOf returns those in a process's environment, its own task's first.
func (t *Table) tokensOf(stat procfs.ProcStat) (tokens []string, sure bool) {
	if stat.State == "D" {
		return nil, false // reading its environment could hang with it
	}
	p, err := t.fs.Proc(stat.PID)
	if err != nil {
		return nil, false
	}
	environment, err := read(t, p.Environ)
	if isShortage(err) {
		return nil, false
	}
	for _, entry := range environment {
		if list, ok := strings.CutPrefix(entry, trackVariable+"="); ok {
			tokens = append(tokens, strings.Split(list, ",")...)
		}
	}
	// During exec the environment reads as empty.
	return tokens, err != nil || len(environment) > 0
}

// honourEarlierToken lets a task find the orphans of a process that an earlier
// manager started, which carry that manager's token.
func (t *Table) honourEarlierToken(owner *task, stat procfs.ProcStat) {
	tokens, _ := t.tokensOf(stat)
	if len(tokens) == 0 || t.tokens[tokens[0]] != nil {
		return
	}
	if strings.Contains(os.Getenv(trackVariable), tokens[0]) {
		return // it is that of this manager itself
	}
	t.tokens[tokens[0]] = owner
	t.born, t.unrelated, t.staleAt = min(t.born, stat.Starttime), nil, time.Time{}
}

func (t *Table) add(owner *task, stat procfs.ProcStat) *process {
	if old := t.members[stat.PID]; old != nil {
		if old.task == owner && old.start == stat.Starttime {
			return old
		}
		t.retire(old)
	}
	p := &process{task: owner, pid: stat.PID, start: stat.Starttime}
	t.members[p.pid], owner.processes[p.pid] = p, p
	t.note(p, stat)
	return p
}

// note keeps a process's latest counters, and the parent that is to be credited with them.
func (t *Table) note(p *process, stat procfs.ProcStat) {
	p.own, p.reaped = countersOf(stat)
	p.parent = nil
	if parent := t.members[stat.PPID]; parent != nil && parent.task == p.task {
		p.parent = parent
	}
	p.exited = stat.State == "Z" && stat.NumThreads <= 1
}

// retire drops a process that has gone, and keeps the last that we saw of its use.
func (t *Table) retire(p *process) {
	delete(t.members, p.pid)
	delete(p.task.processes, p.pid)
	p.gone = true
	p.passOn()
}
