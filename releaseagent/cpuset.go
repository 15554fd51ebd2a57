package releaseagent

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"syscall"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

const (
	orphanName    = "orphan"
	maxMoveRounds = 100
)

// ownsCpuset reports whether c is a user's v1 cpuset, which follows their jobs.
func (c place) ownsCpuset() bool {
	return c.role == userRole && c.name != cgroupfs.KeepersLeaf && c.inJobs && c.Has("cpuset")
}

// syncCpuset fits a user's cpuset to the jobs that are left. It does nothing to
// any other cgroup.
func (p *pass) syncCpuset(c place) (ok bool) {
	if !c.ownsCpuset() || p.cfg.DryRun {
		return true
	}
	mayGoOn := p.secure(c)
	if !mayGoOn {
		return false
	}
	if err := p.fitUser(c.Cgroup); err != nil {
		gone := p.fail(c, err)
		return gone
	}
	return true
}

func (p *pass) fitUser(user cgroupfs.Cgroup) error {
	names, err := p.sys.Subdirs(user.Dir)
	if err != nil {
		return err
	}
	var sources []cgroupfs.Cgroup
	for _, name := range names {
		sources = append(sources, user.Child(name))
	}
	isJob := func(name string) bool { return strings.HasPrefix(name, cgroupfs.JobPrefix) }
	if !slices.ContainsFunc(names, isJob) {
		if err := p.moveStrays(user); err != nil {
			return err
		}
		// An empty set would make the user's next job fail.
		sources = []cgroupfs.Cgroup{user.Parent()}
	}
	return errors.Join(p.setToUnion(user, cgroupfs.CPUsFile, sources), p.setToUnion(user, cgroupfs.MemsFile, sources))
}

func (p *pass) setToUnion(user cgroupfs.Cgroup, file string, sources []cgroupfs.Cgroup) error {
	var sets []cgroupfs.Set
	for _, source := range sources {
		set, err := cgroupfs.ReadSet(p.sys, source.File(file))
		if cgroupfs.IgnoreGone(err) != nil {
			return err
		}
		sets = append(sets, set)
	}
	union := cgroupfs.Union(sets...)
	present, err := cgroupfs.ReadSet(p.sys, user.File(file))
	if err == nil && len(union) > 0 && !slices.Equal(union, present) {
		err = cgroupfs.WriteSet(p.sys, user.File(file), union)
	}
	return cgroupfs.IgnoreGone(err)
}

// moveStrays goes round until none is left, since they may fork meanwhile. It
// moves threads, because a stray's other threads may belong somewhere else.
func (p *pass) moveStrays(user cgroupfs.Cgroup) error {
	orphan := user.Parent().Child(orphanName)
	for range maxMoveRounds {
		list, err := p.sys.ReadFile(user.File("tasks"))
		// 0 stands for a thread of another pid namespace, and would move the caller.
		threads := slices.DeleteFunc(strings.Fields(string(list)), func(tid string) bool { return tid == "0" })
		if err != nil || len(threads) == 0 {
			return err
		}
		if err := p.sys.Mkdir(orphan.Dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if err := cgroupfs.InheritCpuset(p.sys, orphan); err != nil {
			return err
		}
		for _, tid := range threads {
			if err := p.sys.WriteFile(orphan.File("tasks"), tid); err != nil && !errors.Is(err, syscall.ESRCH) {
				return err
			}
		}
	}
	return fmt.Errorf("%s still has tasks after %d rounds of moving them to %s", user.Dir, maxMoveRounds, orphanName)
}
