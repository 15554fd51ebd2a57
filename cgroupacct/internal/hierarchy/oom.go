package hierarchy

import (
	"context"
	"sync"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/stat"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/syncx"
)

const oomCheckInterval = 250 * time.Millisecond

// oomMonitor wakes its listeners after any OOM kill on the node. While it has any,
// one goroutine reads the node's count in /proc/vmstat, so the cost does not grow
// with the number of steps. A cgroup's own notices would not do: v1 sends none
// when the whole node runs out, nor v2 to a step under memory_localevents.
type oomMonitor struct {
	mu        sync.Mutex
	listeners map[syncx.Wakeup]struct{}
	stop      context.CancelFunc // ends the goroutine
}

// NotifyOOM sends on wake whenever the step may have had an OOM kill, until stop
// is called.
func (g *Group) NotifyOOM(wake syncx.Wakeup) (stop func()) {
	m := &g.driver.oom
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.listeners) == 0 {
		ctx, cancel := context.WithCancel(context.Background())
		m.listeners, m.stop = map[syncx.Wakeup]struct{}{}, cancel
		go m.run(ctx, g.sys, stat.NodeOOMKills(g.sys))
	}
	m.listeners[wake] = struct{}{}
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.listeners, wake)
		if len(m.listeners) == 0 {
			m.stop()
		}
	}
}

func (m *oomMonitor) run(ctx context.Context, sys cgroupfs.Files, last stat.NodeKills) {
	// The kernel counts a kill for the node a moment before it does for the
	// cgroup, so each change is announced twice.
	changedBefore := true
	for syncx.Sleep(ctx, oomCheckInterval) == nil {
		count := stat.NodeOOMKills(sys)
		changed := count != last || !count.Known()
		if changed || changedBefore {
			m.wakeAll()
		}
		last, changedBefore = count, changed
	}
}

func (m *oomMonitor) wakeAll() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for wake := range m.listeners {
		wake.Send()
	}
}

func oomCountFile(step cgroupfs.Cgroup) string {
	if step.V2 {
		return step.File("memory.events")
	}
	return step.File("memory.oom_control")
}

// markOOMKillsStep records the option as the sticky bit of the file that counts
// the kills, where the next manager finds it. On v2 the kernel also acts on it by
// itself, even while no manager is alive.
func (g *Group) markOOMKillsStep(step cgroupfs.Cgroup) error {
	path := oomCountFile(step)
	counted, err := cgroupfs.Lists(g.sys, path, "oom_kill")
	if err != nil {
		return err
	}
	if !counted {
		return failure.Unsupported("OOMKillsStep needs Linux 4.13 or later, which counts OOM kills")
	}
	info, err := g.sys.Stat(path)
	if err != nil {
		return err
	}
	if err := g.sys.Chmod(path, info.Mode|cgroupfs.KeepMode); err != nil {
		return err
	}
	if group := step.File("memory.oom.group"); step.V2 && cgroupfs.Exists(g.sys, group) {
		return g.sys.WriteFile(group, "1")
	}
	return nil
}

// recoverOOMKillsStep reads what markOOMKillsStep recorded.
func (g *Group) recoverOOMKillsStep() (err error) {
	if step, has := g.partIn(g.driver.memory); has {
		g.oomKillsStep, err = cgroupfs.IsMarked(g.sys, oomCountFile(step))
	}
	return err
}

// OOMKillsStep reports whether the step was created with that option.
func (g *Group) OOMKillsStep() bool { return g.oomKillsStep }
