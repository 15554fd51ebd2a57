package releaseagent

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// ErrRefused matches the error for a path that the agent will not touch: one that
// has "..", goes through a symbolic link, is no cgroup, or lies in no job hierarchy.
var ErrRefused = errors.New("refused")

// Config configures an [Agent]. The zero value works.
type Config struct {
	// Prefix names the job hierarchy, as in cgroupacct. An absolute one starts at
	// each mount point, and a relative one may lie anywhere. A configured prefix
	// is itself never removed, unless it is "jobstep".
	//
	// The default is every directory named jobstep, slurm or slurm_<node>. These
	// go with their last job, unless they carry a limit.
	Prefix string
	// Conf is the site's cgroup.conf. CgroupPrefix, in which %n is the short host
	// name, stands in for an empty Prefix. CgroupMountpoint is where to look for
	// a controller that the mount table lacks; the default is /cgroup.
	Conf *jobstep.Conf

	// LockTimeout bounds each wait for a manager, an agent or one of Slurm's tools
	// to give up the lock on a mount. The default is 30 seconds.
	LockTimeout time.Duration

	// FS is a fake tree from package cgrouptest; nil means the host's.
	FS fs.FS
	// Logger is told what Watch does; nil means silent.
	Logger *slog.Logger
}

// Agent removes finished cgroups. It is safe for concurrent use, and holds
// nothing open between calls.
type Agent struct {
	sys        cgroupfs.System
	logger     *slog.Logger
	prefix     prefixRule
	mountpoint string
	mounts     cgroupfs.Mounts
	locks      map[*cgroupfs.Hierarchy]*cgroupfs.Lock
}

// Open finds the hierarchies that are mounted now. It changes nothing.
func Open(cfg Config) (*Agent, error) {
	a, err := open(cfg)
	if err != nil {
		return nil, fmt.Errorf("releaseagent: %w", err)
	}
	return a, nil
}

func open(cfg Config) (*Agent, error) {
	sys, err := cgroupfs.SystemOf(cfg.FS)
	if err != nil {
		return nil, err
	}
	a := &Agent{
		sys: sys, logger: cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)),
		locks: map[*cgroupfs.Hierarchy]*cgroupfs.Lock{},
	}
	if a.prefix, err = cfg.prefixRule(); err != nil {
		return nil, err
	}
	setting, _ := cfg.Conf.Lookup("CgroupMountpoint")
	if a.mountpoint, err = cleanPath(cmp.Or(setting.Value, "/cgroup")); err != nil {
		return nil, setting.Wrap(err)
	}
	// Without /proc there is still CgroupMountpoint.
	if a.mounts, err = cgroupfs.ReadMounts(sys); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	a.addUnlistedMounts()
	for _, h := range a.mounts {
		a.locks[h] = cgroupfs.NewLock(sys, h.Mount, cfg.LockTimeout)
	}
	return a, nil
}

func (cfg Config) prefixRule() (prefixRule, error) {
	setting, _ := cfg.Conf.Lookup("CgroupPrefix")
	if cfg.Prefix != "" || setting.Value == "" {
		return newPrefixRule(cfg.Prefix)
	}
	prefix, err := cgroupfs.ExpandPrefix(setting.Value)
	if err != nil {
		return prefixRule{}, setting.Wrap(err)
	}
	rule, err := newPrefixRule(prefix)
	if err != nil {
		return rule, setting.Wrap(err)
	}
	return rule, nil
}

func wrap(action, dir string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("releaseagent: %s %.300q: %w", action, dir, err)
}
