package hierarchy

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

// commands remembers those of every group, by pid, because a command that runs as
// root or through a service can leave its cgroups. Its lock is taken last.
type commands struct {
	mu      sync.Mutex
	byGroup map[*Group]map[int]command
}

func (c *commands) add(g *Group, cmd command) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.put(g, cmd)
}

func (c *commands) put(g *Group, cmd command) {
	if c.byGroup == nil {
		c.byGroup = map[*Group]map[int]command{}
	}
	if c.byGroup[g] == nil {
		c.byGroup[g] = map[int]command{}
	}
	c.byGroup[g][cmd.Pid] = cmd
}

// handOver notes that the manager itself has moved a process to another task.
func (c *commands) handOver(pid int, to *Group, task int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, ofGroup := range c.byGroup {
		if cmd, ok := ofGroup[pid]; ok {
			delete(ofGroup, pid)
			c.put(to, command{cmd.Process, task})
			return
		}
	}
}

func (c *commands) of(g *Group) []command {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.byGroup[g]))
}

func (c *commands) forget(g *Group, cmd command) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byGroup[g][cmd.Pid] == cmd {
		delete(c.byGroup[g], cmd.Pid)
	}
}

func (c *commands) forgetGroup(g *Group) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.byGroup, g)
}

// Exited forgets a command that has been reaped.
func (g *Group) Exited(_ int, state *os.ProcessState) {
	c := &g.driver.commands
	c.mu.Lock()
	cmd, known := c.byGroup[g][state.Pid()]
	c.mu.Unlock()
	// A newer command may have the pid by now.
	if known && errors.Is(g.kernel.SignalProcess(cmd.Process, 0), syscall.ESRCH) {
		c.forget(g, cmd)
	}
}

// escapedCommands returns the running commands that are not among the sorted pids
// of the step's cgroups, with their descendants. It remembers those too, since
// they lose their parent when that is killed.
func (g *Group) escapedCommands(inside []int) ([]command, error) {
	var escaped []command
	var errs []error
	seen := map[int]bool{}
	for queue := g.driver.commands.of(g); len(queue) > 0; queue = queue[1:] {
		cmd := queue[0]
		_, isInside := slices.BinarySearch(inside, cmd.Pid)
		if isInside || seen[cmd.Pid] {
			continue
		}
		err := g.kernel.SignalProcess(cmd.Process, 0)
		if errors.Is(err, syscall.ESRCH) {
			g.driver.commands.forget(g, cmd)
			continue
		}
		if err != nil && !errors.Is(err, syscall.EPERM) {
			errs = append(errs, err)
			continue
		}
		seen[cmd.Pid] = true
		escaped = append(escaped, cmd)
		g.driver.commands.add(g, cmd)
		for _, child := range g.kernel.Children(cmd.Process) {
			queue = append(queue, command{child, cmd.task})
		}
	}
	return escaped, errors.Join(errs...)
}
