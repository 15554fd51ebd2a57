package control

import (
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
)

// command is a process that was started in a task, or a descendant of one that
// has been seen outside the step's cgroups.
type command struct {
	proc.Process
	task int
}

// Commands remembers those of every step, by pid, because a command that runs as
// root or through a service can leave its cgroups. Its lock is taken last.
type Commands struct {
	mu     sync.Mutex
	byStep map[*Processes]map[int]command
}

func (c *Commands) add(ps *Processes, cmd command) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.put(ps, cmd)
}

func (c *Commands) put(ps *Processes, cmd command) {
	if c.byStep == nil {
		c.byStep = map[*Processes]map[int]command{}
	}
	if c.byStep[ps] == nil {
		c.byStep[ps] = map[int]command{}
	}
	c.byStep[ps][cmd.Pid] = cmd
}

// Remember notes a command of a task.
func (ps *Processes) Remember(task int, p proc.Process) { ps.commands.add(ps, command{p, task}) }

// Forget undoes Remember for a command that has ended.
func (ps *Processes) Forget(task int, p proc.Process) { ps.commands.forget(ps, command{p, task}) }

// TakeOver notes that the manager itself has moved a process to one of the step's tasks.
func (ps *Processes) TakeOver(task, pid int) {
	c := ps.commands
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, ofStep := range c.byStep {
		if cmd, ok := ofStep[pid]; ok {
			delete(ofStep, pid)
			c.put(ps, command{cmd.Process, task})
			return
		}
	}
}

func (c *Commands) of(ps *Processes) []command {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.byStep[ps]))
}

func (c *Commands) forget(ps *Processes, cmd command) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byStep[ps][cmd.Pid] == cmd {
		delete(c.byStep[ps], cmd.Pid)
	}
}

// ForgetAll is the last call. It harms no process.
func (ps *Processes) ForgetAll() {
	c := ps.commands
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.byStep, ps)
}

// Exited forgets a command that has been reaped.
func (ps *Processes) Exited(_ int, state *os.ProcessState) {
	c := ps.commands
	c.mu.Lock()
	cmd, known := c.byStep[ps][state.Pid()]
	c.mu.Unlock()
	// A newer command may have the pid by now.
	if known && errors.Is(ps.kernel.SignalProcess(cmd.Process, 0), syscall.ESRCH) {
		c.forget(ps, cmd)
	}
}

// escapedCommands returns the running commands that are not among the sorted pids
// of the step's cgroups, with their descendants. It remembers those too, since
// they lose their parent when that is killed.
func (ps *Processes) escapedCommands(inside []int) ([]command, error) {
	var escaped []command
	var errs []error
	seen := map[int]bool{}
	for queue := ps.commands.of(ps); len(queue) > 0; queue = queue[1:] {
		cmd := queue[0]
		_, isInside := slices.BinarySearch(inside, cmd.Pid)
		if isInside || seen[cmd.Pid] {
			continue
		}
		err := ps.kernel.SignalProcess(cmd.Process, 0)
		if errors.Is(err, syscall.ESRCH) {
			ps.commands.forget(ps, cmd)
			continue
		}
		if err != nil && !errors.Is(err, syscall.EPERM) {
			errs = append(errs, err)
			continue
		}
		seen[cmd.Pid] = true
		escaped = append(escaped, cmd)
		ps.commands.add(ps, cmd)
		for _, child := range ps.kernel.Children(cmd.Process) {
			queue = append(queue, command{child, cmd.task})
		}
	}
	return escaped, errors.Join(errs...)
}
