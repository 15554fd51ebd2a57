package releaseagent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Release answers the news that the cgroup at dir has become empty. It removes it
// and each parent that is empty then, and on a v1 cpuset fits the user's CPUs and
// memory nodes to the jobs that are left. In a v1 tree that cgroupacct did not
// make, a parent goes only if it has notify_on_release, and an ended task stays
// until its step has no process, since slurmstepd may have yet to read it.
//
// A cgroup that is gone is a success. So is one that has to stay: the report
// says why.
func (a *Agent) Release(ctx context.Context, dir string) (Report, error) {
	report, err := a.release(ctx, dir, false)
	return report, wrap("release", dir, err)
}

// Sync is [Agent.Release] for a caller that holds the lock on the mount already.
// It removes no parent.
func (a *Agent) Sync(ctx context.Context, dir string) (Report, error) {
	report, err := a.release(ctx, dir, true)
	return report, wrap("sync", dir, err)
}

func (a *Agent) release(ctx context.Context, dir string, sync bool) (report Report, err error) {
	targets, err := a.cgroupsAt(dir)
	if err != nil {
		return report, err
	}
	target := targets[0]
	named := a.prefix.route(target)
	if !named[len(named)-1].inJobs {
		return report, fmt.Errorf("%w: it is not in a job hierarchy, which starts at %s", ErrRefused, a.prefix)
	}
	seen, settled := a.precheck(ctx, target)
	if settled {
		return seen, nil
	}
	p := a.newPass(ctx, SweepConfig{}, &report)
	p.lockless = sync
	if sync {
		// A caller that forgot the lock is covered too.
		unlock, err := a.sys.TryLock(target.Mount)
		if err == nil {
			defer unlock()
		} else if !errors.Is(err, syscall.EWOULDBLOCK) {
			return report, err
		}
	}

	route, arrived := p.reach(target)
	gone := !arrived && len(report.Kept) == 0
	if arrived {
		gone, route = p.release(route[len(route)-1]), route[:len(route)-1]
	}
	if gone && !sync {
		p.releaseParents(route)
	}
	if len(p.errs) == 0 {
		for _, c := range route {
			p.syncCpuset(c)
		}
	}
	err = p.finish()
	return report, err
}

// precheck settles, without the lock, the calls that have nothing to do. Those are
// nearly all: the kernel calls for every task of a live manager in every
// hierarchy, and a queue of hooks at the lock would hold up the next start.
func (a *Agent) precheck(ctx context.Context, target cgroupfs.Cgroup) (report Report, settled bool) {
	p := a.newPass(ctx, SweepConfig{DryRun: true}, &report)
	p.lockless = true
	_, arrived := p.reach(target)
	if err := p.finish(); err != nil || arrived {
		return report, false
	}
	if len(report.Kept) > 0 {
		return report, true
	}
	// The cgroup is gone. v1 tells its parent by itself, but fits no cpuset.
	return report, !target.V2 && !target.Has("cpuset")
}

// release goes into nothing above a task: an empty job may be between two steps.
func (p *pass) release(c place) (gone bool) {
	switch {
	case !c.inJobs:
		return p.keep(c, InUse)
	case c.task != noTask:
		return p.clear(c)
	}
	return p.remove(c)
}

func (p *pass) releaseParents(route []place) {
	if len(route) == 0 {
		return
	}
	last := route[len(route)-1]
	ours := p.madeByManager(last)
	isUsersStep := func(c place) bool { return c.claimable() && c.user == last.user }
	stepAt := slices.IndexFunc(route, isUsersStep)
	// The kernel will not call again for tasks that ended while they were claimed.
	if ours && stepAt >= 0 && route[stepAt].inJobs {
		step := route[stepAt]
		populated, err := p.populated(step.Cgroup)
		if err != nil {
			p.fail(step, err)
			return
		}
		if !populated {
			gone := p.clear(step)
			if !gone {
				return
			}
			route = route[:stepAt]
		}
	}
	if !ours && stepAt >= 0 && p.isSlurmV1Step(route[stepAt]) {
		p.releaseSparedTasks(route[stepAt])
		route = route[:stepAt+1]
	}
	p.prune(route, func(c place) bool { return ours || c.V2 || p.notifies(c) })
}

// madeByManager reports whether c is at or below a uid_U that cgroupacct made.
func (p *pass) madeByManager(c place) bool {
	if c.user.Dir == "" {
		return false
	}
	info, err := p.sys.Stat(cgroupfs.ClaimFile(c.user))
	return err == nil && info.Mode.Perm() == 0o600
}

func (p *pass) notifies(c place) bool {
	flag, _ := p.sys.ReadFile(c.File(notifyFile))
	return strings.TrimSpace(string(flag)) == "1"
}
