package releaseagent

import (
	"strconv"
	"strings"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// enter reports whether the pass may work at and below c, and if not, whether
// that is because c is gone.
func (p *pass) enter(c place) (entered, gone bool) {
	if !c.belowStep { // a step that was found unclaimed must stay so
		p.giveWay()
	}
	if (c.inJobs || c.role == stepRole) && !p.hold(c) || p.stopped() {
		return false, false
	}
	if c.isSlurmV2Step() {
		p.observe(c) // it has no claim file to tell of its manager's end
	}
	reason, err := p.protection(c)
	switch {
	case err != nil:
		return false, p.fail(c, err)
	case reason != "":
		return false, p.keep(c, reason)
	}
	p.observe(c)
	return true, false
}

// protection returns why c and all below it must stay, or "".
func (p *pass) protection(c place) (Reason, error) {
	if c.role == stepRole {
		info, err := p.sys.Stat(c.Dir)
		if err != nil {
			return "", err
		}
		if claimed, err := p.isClaimed(c, info); err != nil || claimed {
			return Claimed, err
		}
		if info.Mode&cgroupfs.KeepMode != 0 && !p.cfg.IgnoreRecovery && !p.isForged(c, info) {
			return ForRecovery, nil
		}
	}
	if c.inJobs && p.cfg.Keep != nil && p.cfg.Keep(c.Dir, c.step) {
		return Vetoed, nil
	}
	return "", nil
}

// isForged reports whether a step's mark is a user's, who could pin a finished job
// with it. Users own what is inside their tasks, and in Slurm's trees the steps too.
func (p *pass) isForged(step place, info cgroupfs.Info) bool {
	return info.UID != 0 && (step.task == endedTask || !p.madeByManager(step))
}

func (p *pass) isClaimed(step place, info cgroupfs.Info) (bool, error) {
	if step.isSlurmV2Step() {
		return cgroupfs.Populated(p.sys, step.Child(slurmstepdLeaf))
	}
	if !step.claimable() {
		return false, nil
	}
	if path := cgroupfs.ClaimFile(step.user); path != p.probePath {
		p.closeProbe()
		probe, err := p.sys.ProbeByteLocks(path)
		if err != nil {
			return false, err
		}
		p.probe, p.probePath = probe, path
	}
	return p.probe.Locked(cgroupfs.ClaimOffset(info))
}

func (p *pass) closeProbe() {
	if p.probe != nil {
		_ = p.probe.Close()
		p.probe, p.probePath = nil, ""
	}
}

// noteRunning finds out whether c is a task that has processes. Its empty
// sub-cgroups then stay, because the job makes them without the lock.
func (p *pass) noteRunning(c *place) (ok bool) {
	if c.role != taskRole {
		return true
	}
	running, err := p.populated(c.Cgroup, maxDepth-c.depth)
	if err != nil {
		p.fail(*c, err)
	} else if running {
		c.task = runningTask
	}
	return err == nil
}

// populated stops at the first process that it finds in or below c.
func (p *pass) populated(c cgroupfs.Cgroup, levels int) (bool, error) {
	if c.V2 {
		return cgroupfs.Populated(p.sys, c)
	}
	if pids, err := cgroupfs.Pids(p.sys, c.Dir); err != nil || len(pids) > 0 || levels <= 0 || len(c.Dir) > maxPathBytes {
		return len(pids) > 0, cgroupfs.IgnoreGone(err)
	}
	names, err := p.sys.Subdirs(c.Dir)
	for _, name := range names {
		if populated, err := p.populated(c.Child(name), levels-1); err != nil || populated {
			return populated, err
		}
	}
	return false, cgroupfs.IgnoreGone(err)
}

// carriesLimit reports whether removing a prefix would lift a limit from later jobs.
func (p *pass) carriesLimit(c place) bool {
	const unlimited = 1 << 62 // v1 shows no memory limit as a number just below 1<<63
	value := func(c cgroupfs.Cgroup, file string) string {
		data, _ := p.sys.ReadFile(c.File(file))
		first, _, _ := strings.Cut(strings.TrimSpace(string(data)), " ")
		return first
	}
	for _, file := range []string{
		"memory.max", "memory.high", "memory.swap.max", "memory.limit_in_bytes", "pids.max", "cpu.max", "cpu.cfs_quota_us",
	} {
		if limit, err := strconv.ParseUint(value(c.Cgroup, file), 10, 64); err == nil && limit < unlimited {
			return true
		}
	}
	for _, file := range []string{cgroupfs.CPUsFile, cgroupfs.MemsFile} {
		if set := value(c.Cgroup, file); set != "" && set != value(c.Parent(), file) {
			return true
		}
	}
	return false
}
