package cgrouptest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/kept"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/proctree"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// firstMadeUpPid is above the kernel's highest.
const firstMadeUpPid = 5_000_000

type process struct {
	pid         int
	cgroups     []*cgroup      // by hierarchy
	command     *proctree.Step // a real process with its descendants; nil if made up
	birth       uint64         // tells two commands of one pid apart
	keeper      *proc.Process  // a real process without its descendants, in place of command
	unkillable  bool
	deathSignal syscall.Signal // its Pdeathsig

	pending                           []syscall.Signal // sent while it was frozen
	stoppedByFreezer, stoppedBySignal bool
}

// newProcess puts a process at the top of each hierarchy. Pid 0 is made up.
func (k *kernel) newProcess(pid int) *process {
	if pid == 0 {
		pid = firstMadeUpPid + k.madeUpPids
		k.madeUpPids++
	}
	p := &process{pid: pid, cgroups: make([]*cgroup, len(k.hierarchies))}
	for _, h := range k.hierarchies {
		p.place(h.top)
	}
	k.processes[pid] = p
	return p
}

func (p *process) place(c *cgroup) {
	old := p.cgroups[c.hierarchy.index]
	if old != nil {
		old.populate(p, -1)
	}
	p.cgroups[c.hierarchy.index] = c
	c.populate(p, +1)
	c.set(faults, c.own[faults]+1)
}

func (c *cgroup) populate(p *process, change int) {
	if change > 0 {
		c.processes[p] = true
	} else {
		delete(c.processes, p)
	}
	for ; c != nil; c = c.parent {
		c.population += change
		c.peakPopulation = max(c.peakPopulation, c.population)
		if c.population == max(change, 0) { // the first came, or the last went
			c.files["cgroup.events"].notify(cgroupfs.Modified, "")
		}
	}
}

func (c *cgroup) processesBelow() []*process {
	var all []*process
	for p := range c.processes {
		all = append(all, p)
	}
	for _, child := range c.children {
		all = append(all, child.processesBelow()...)
	}
	return all
}

// admits returns why no process may enter c.
func (c *cgroup) admits() error {
	switch {
	case c.parent != nil && slices.Contains(c.handedDown, "memory"):
		return syscall.EBUSY
	case c.hierarchy.has("cpuset") && (c.values[cgroupfs.CPUsFile] == "" || c.values[cgroupfs.MemsFile] == ""):
		return syscall.ENOSPC
	}
	return nil
}

func (k *kernel) move(p *process, c *cgroup) error {
	if err := c.admits(); err != nil {
		return err
	}
	p.place(c)
	if path.Base(c.dir) == cgroupfs.KeepersLeaf && p.command != nil {
		// What a keeper starts belongs to the tasks.
		keeper, _ := proc.Identify(p.pid) // one that has ended is reaped all the same
		p.command.Close()
		p.command, p.keeper = nil, &keeper
	}
	return nil
}

// find also adopts a real child of the test. It will touch no other real process.
func (k *kernel) find(pid int) (*process, error) {
	k.reap()
	if pid == 0 {
		pid = os.Getpid()
	}
	p := k.processes[pid]
	if p != nil {
		return p, nil
	}
	if !isRunningChild(pid) {
		return nil, syscall.ESRCH
	}
	command := k.commands.NewStep()
	if err := command.Attach(0, pid); err != nil {
		return nil, syscall.ESRCH
	}
	return k.newCommand(pid, command), nil
}

func (k *kernel) newCommand(pid int, command *proctree.Step) *process {
	p := k.newProcess(pid)
	p.command, k.running[p] = command, true
	return p
}

func isRunningChild(pid int) bool {
	stat, err := proc.ReadStat(pid)
	return err == nil && !stat.HasEnded() && stat.Parent == os.Getpid()
}

// reap catches up with the real processes.
func (k *kernel) reap() {
	k.findExpected()
	k.forgetEnded()
}

// forgetEnded forgets the commands that have ended, descendants and all.
func (k *kernel) forgetEnded() {
	for p := range k.running {
		if _, err := proc.Identify(p.pid); err == nil {
			continue
		}
		var left []int
		if p.command != nil {
			left, _ = p.command.Signal(0)
		}
		if len(left) == 0 {
			k.forget(p)
		}
	}
}

func (k *kernel) forget(p *process) {
	for _, c := range p.cgroups {
		c.populate(p, -1)
		if len(c.processes) == 0 {
			c.set(anon, 0)
			c.set(swap, 0)
		}
	}
	if p.command != nil {
		p.command.Close()
	}
	delete(k.processes, p.pid)
	delete(k.running, p)
}

// end returns once the process is gone, or has had a second to go.
func (k *kernel) end(p *process) {
	if p.pid == os.Getpid() {
		return
	}
	if p.keeper != nil {
		_ = p.keeper.Signal(syscall.SIGKILL)
	}
	for try := 0; p.command != nil && try < 1000; try++ {
		left, _ := p.command.Kill()
		if len(left) == 0 {
			break
		}
		pause := syscall.NsecToTimespec(int64(time.Millisecond)) // real time, even under synctest
		_ = syscall.Nanosleep(&pause, nil)
	}
	k.forget(p)
}

func (k *kernel) endAllIn(c *cgroup) {
	for _, p := range c.processesBelow() {
		k.end(p)
	}
}

func (k *kernel) signal(p *process, signal syscall.Signal) error {
	k.signals[p.pid] = append(k.signals[p.pid], signal)
	if p.defers(signal) {
		p.pending = append(p.pending, signal)
		return nil
	}
	return k.deliver(p, signal)
}

func (k *kernel) deliver(p *process, signal syscall.Signal) error {
	if signal == syscall.SIGSTOP || signal == syscall.SIGCONT {
		p.stoppedBySignal = signal == syscall.SIGSTOP
	}
	harmless := []syscall.Signal{
		0, syscall.SIGCHLD, syscall.SIGCONT, syscall.SIGSTOP, syscall.SIGTSTP,
		syscall.SIGTTIN, syscall.SIGTTOU, syscall.SIGURG, syscall.SIGWINCH,
	}
	switch {
	case p.pid == os.Getpid():
		return errors.New("cgrouptest: the manager signalled itself")
	case p.unkillable:
	case p.command != nil && signal != syscall.SIGKILL:
		_, err := p.command.Signal(signal)
		if err == nil && p.stoppedByFreezer && signal != 0 {
			err = syscall.Kill(p.pid, syscall.SIGCONT) // the signal is fatal, but a stopped process would keep it
		}
		return err
	case !slices.Contains(harmless, signal):
		k.end(p)
	}
	return nil
}

func (k *kernel) shutDown() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.findExpected()
	for p := range k.running {
		k.end(p)
	}
}

func (k *kernel) Start(cmd *exec.Cmd, in []cgroupfs.Cgroup, _ int) (proc.Process, error) {
	if err := k.admit(in); err != nil {
		return proc.Process{}, err
	}
	command := k.commands.NewStep()
	if err := command.Start(0, cmd, 0); err != nil {
		command.Close()
		return proc.Process{}, err
	}
	born, _ := proc.Identify(cmd.Process.Pid)

	k.mu.Lock()
	defer k.mu.Unlock()
	p, err := k.enter(born, command, in)
	if cmd.SysProcAttr != nil {
		p.deathSignal = cmd.SysProcAttr.Pdeathsig
	}
	return born, err
}

// enter puts a real command in cgroups, or ends it.
func (k *kernel) enter(first proc.Process, command *proctree.Step, in []cgroupfs.Cgroup) (*process, error) {
	if earlier := k.processes[first.Pid]; earlier != nil {
		k.forget(earlier)
	}
	p := k.newCommand(first.Pid, command)
	p.birth = first.Birth
	for _, c := range in {
		if k.cgroups[c.Dir] == nil {
			k.end(p)
			return p, &fs.PathError{Op: string(OpStart), Path: c.Dir, Err: syscall.ENOENT}
		}
		p.place(k.cgroups[c.Dir])
	}
	return p, nil
}

// expected is a command that a keeper is to start.
type expected struct {
	command *proctree.Step
	in      []cgroupfs.Cgroup
}

func (k *kernel) Expect(in []cgroupfs.Cgroup) (env []string, err error) {
	if err := k.admit(in); err != nil {
		return nil, err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	command := k.commands.NewStep()
	k.expected[in[0].Dir] = expected{command, in}
	return command.Expect(0), nil
}

func (k *kernel) Arrived(in []cgroupfs.Cgroup, first proc.Process) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if first.Pid != 0 {
		k.arrive(in[0].Dir, first)
	}
}

func (k *kernel) arrive(dir string, first proc.Process) {
	if e, isExpected := k.expected[dir]; isExpected {
		delete(k.expected, dir)
		e.command.Tell(kept.Task{First: first})
		_, _ = k.enter(first, e.command, e.in) // its cgroups were removed, and it has been ended
	}
}

// findExpected looks for the commands of which no manager has told.
func (k *kernel) findExpected() {
	for dir, e := range k.expected {
		if k.cgroups[dir] == nil {
			e.command.Close()
			delete(k.expected, dir)
		} else if pids, _ := e.command.Signal(0); len(pids) > 0 {
			first, _ := proc.Identify(pids[0])
			k.arrive(dir, first)
		}
	}
}

func (k *kernel) admit(in []cgroupfs.Cgroup) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.forgetEnded()
	for _, c := range in {
		if err := k.onCgroup(OpStart, c.Dir, (*cgroup).admits); err != nil {
			return err
		}
		if err := k.onCgroup(OpStart, c.Dir, (*cgroup).admitsFork); err != nil {
			return err
		}
	}
	return nil
}

func (k *kernel) SignalProcess(process proc.Process, signal syscall.Signal) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.reap()
	p := k.processes[process.Pid]
	switch {
	case p == nil || p.birth != process.Birth:
		return syscall.ESRCH
	case signal == 0:
		return nil
	}
	return k.signal(p, signal)
}

// Children has none to name: here a command stands for its descendants too.
func (k *kernel) Children(proc.Process) []proc.Process { return nil }

func (k *kernel) CheckStart(cgroupfs.Cgroup) error { return nil }

func (k *kernel) Signal(pid int, signal syscall.Signal) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if pid <= 0 {
		return fmt.Errorf("cgrouptest: a signal to pid %d would reach a whole process group", pid)
	}
	p := k.processes[pid]
	if p != nil {
		return k.signal(p, signal)
	}
	return syscall.ESRCH
}

func (k *kernel) CanCloneInto() bool { return true }
func (k *kernel) Self() int          { return os.Getpid() }
