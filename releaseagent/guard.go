package releaseagent

import (
	"strconv"
	"strings"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// enter reports whether the pass may work at and below c, and if not, whether
// that is because c is gone.
func (p *pass) enter(c *place) (entered, gone bool) {
	p.giveWay()
	mayGoOn := p.secure(*c)
	if !mayGoOn {
		return false, false
	}
	if c.isSlurmV2Step() {
		p.observe(*c) // it has no claim file to tell of its manager's end
	}
	p.noteUnknownPrefix(*c)
	reason, err := p.protection(*c)
	if err == nil && reason == "" {
		reason, err = p.slurmProtection(c)
	}
	if err != nil {
		return false, p.fail(*c, err)
	}
	if reason != "" {
		return false, p.keep(*c, reason)
	}
	if c.role == stepRole {
		c.entered = &enteredStep{place: *c, checkedIn: p.turn.number}
	}
	p.observe(*c)
	return true, false
}

// protection returns why c and all below it must stay, or "".
func (p *pass) protection(c place) (Reason, error) {
	if c.role == stepRole {
		reason, err := p.stepProtection(c)
		if err != nil || reason != "" {
			return reason, err
		}
	}
	if c.inJobs && p.cfg.Keep != nil && p.cfg.Keep(c.Dir, c.step) {
		return Vetoed, nil
	}
	return "", nil
}

// stepProtection returns the protection that a manager has given a step, or "".
func (p *pass) stepProtection(step place) (Reason, error) {
	info, err := p.sys.Stat(step.Dir)
	if err != nil {
		return "", err
	}
	claimed, err := p.isClaimed(step, info)
	if err != nil {
		return "", err
	}
	if claimed {
		return Claimed, nil
	}
	marked := info.Mode&cgroupfs.KeepMode != 0
	if marked && !p.cfg.IgnoreRecovery && !p.isForged(step, info) {
		return ForRecovery, nil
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
	probe, err := p.turn.probeOf(p.sys, cgroupfs.ClaimFile(step.user))
	if err != nil {
		return false, err
	}
	return probe.Locked(cgroupfs.ClaimOffset(info))
}

// noteRunning finds out whether c is a task that has processes. Its empty
// sub-cgroups then stay, because the job makes them without the lock.
func (p *pass) noteRunning(c *place) error {
	if c.role != taskRole {
		return nil
	}
	running, err := p.populated(c.Cgroup)
	if running {
		c.task = runningTask
	}
	return err
}

// populated reports whether a process lives in or below c. It ends the turn if
// that takes a walk.
func (p *pass) populated(c cgroupfs.Cgroup) (bool, error) {
	if !c.V2 {
		info, err := p.sys.Stat(c.Dir)
		if err != nil {
			return false, cgroupfs.IgnoreGone(err)
		}
		if info.HasSubdirs {
			p.endTurn()
		}
	}
	return cgroupfs.Populated(p.sys, c)
}

// limitFiles each begin with a number if they set a limit.
var limitFiles = []string{
	"memory.max", "memory.high", "memory.swap.max", "memory.limit_in_bytes", "pids.max", "cpu.max", "cpu.cfs_quota_us",
}

// carriesLimit reports whether removing a prefix would lift a limit from later jobs.
func (p *pass) carriesLimit(c place) (bool, error) {
	const unlimited = 1 << 62 // v1 shows no memory limit as a number just below 1<<63
	for _, file := range limitFiles {
		word, err := p.firstWord(c.File(file))
		if err != nil {
			return false, err
		}
		limit, notANumber := strconv.ParseUint(word, 10, 64)
		if notANumber == nil && limit < unlimited {
			return true, nil
		}
	}
	for _, file := range []string{cgroupfs.CPUsFile, cgroupfs.MemsFile} {
		own, err := p.firstWord(c.File(file))
		if err != nil {
			return false, err
		}
		parents, err := p.firstWord(c.Parent().File(file))
		if err != nil {
			return false, err
		}
		if own != "" && own != parents {
			return true, nil
		}
	}
	return false, nil
}

// firstWord is empty for a file that the cgroup does not have.
func (p *pass) firstWord(path string) (string, error) {
	data, err := p.sys.ReadFile(path)
	word, _, _ := strings.Cut(strings.TrimSpace(string(data)), " ")
	return word, cgroupfs.IgnoreGone(err)
}
