// Package proctree follows the processes of tasks through /proc, for hosts
// where cgroups cannot be written.
package proctree

import (
	"cmp"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/prometheus/procfs"
)

// trackVariable in the environment finds a process whose parent has gone.
const trackVariable = "JOBSTEP_TRACK"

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

// ownerByEnvironment reports in sure whether a later look would find the same.
func (t *Table) ownerByEnvironment(stat proc.Stat, giveUp time.Time) (owner *task, sure bool) {
	start, seen := t.unrelated[stat.Pid]
	isUnrelated := seen && start == stat.Birth
	if isUnrelated || stat.Birth < t.born {
		return nil, true
	}
	tokens, sure := t.tokensOf(stat)
	if !sure && t.awaited[stat.Pid] != stat.Birth {
		tokens, sure = t.tokensAfterExec(stat.Process, giveUp)
	}
	for _, token := range tokens {
		if owner == nil {
			owner = t.ownerOf(token)
		}
	}
	// Until its exec, a child of ours shows our environment.
	return owner, sure && stat.Parent != os.Getpid()
}

// tokensAfterExec keeps a daemon that is just starting from being missed at its step's end.
// An exec can pass between two looks, so it takes several to believe in an empty environment.
func (t *Table) tokensAfterExec(p proc.Process, giveUp time.Time) (tokens []string, sure bool) {
	for looks := 5; looks > 0 && !sure && time.Now().Before(giveUp); {
		stat, err := t.stat(p.Pid)
		switch {
		case err != nil || stat.Process != p:
			return nil, false
		case stat.IsInExec || stat.State == 'D': // as when an exec moves to another CPU
			time.Sleep(100 * time.Microsecond)
		default:
			tokens, sure = t.tokensOf(stat)
			looks--
		}
	}
	return tokens, sure
}

// tokensOf returns those in a process's environment, its own task's first.
func (t *Table) tokensOf(stat proc.Stat) (tokens []string, sure bool) {
	if stat.State == 'D' {
		return nil, false // reading its environment could hang with it
	}
	environment, err := read(t, func() (string, error) { return readEnvironment(stat.Pid) })
	if isShortage(err) {
		return nil, false
	}
	for entry := range strings.SplitSeq(environment, "\x00") {
		if list, ok := strings.CutPrefix(entry, trackVariable+"="); ok {
			tokens = append(tokens, strings.Split(list, ",")...)
		}
	}
	// During exec the environment reads as empty.
	return tokens, err != nil || len(environment) > 0
}

// readEnvironment takes all in one call, since an exec between two would cut it short.
func readEnvironment(pid int) (string, error) {
	for size := 16 << 10; ; size *= 8 {
		text, err := proc.ReadFile("/proc/"+strconv.Itoa(pid)+"/environ", make([]byte, size))
		if len(text) < size {
			return string(text), err
		}
	}
}

func (t *Table) ownerOf(token string) *task {
	const maxTasks = 65536 // a job can put any number in its environment
	stepToken, digits, _ := strings.Cut(token, ".")
	number, err := strconv.ParseUint(digits, 10, 31)
	if step := t.restored[stepToken]; step != nil && err == nil && len(step.tasks) < maxTasks {
		return step.task(int(number))
	}
	return t.tokens[token]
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
