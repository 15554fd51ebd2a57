package cgroupacct

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/hierarchy"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// PluginType is the family of gatherers that JobAcctGatherType chooses from.
// A plugin of your own returns [NewNode] of its [Driver].
var PluginType = jobstep.PluginType[*Node]{Name: "jobacct_gather", Key: "JobAcctGatherType"}

// CgroupPlugin is jobacct_gather/cgroup: [Open], which declines where cgroups
// cannot be written. Where cfg has no Prefix it takes the key CgroupPrefix, in
// which %n is the short host name, and where it has no KillTimeout the key
// UnkillableStepTimeout, in seconds. It honours the Constrain and Allowed keys of
// cgroup.conf; see [Allocation].
func CgroupPlugin(cfg Config) jobstep.Plugin {
	return newPlugin("cgroup", "a cgroup for each task", 100, cfg, OpenContext)
}

// LinuxPlugin is jobacct_gather/linux: [OpenLinux], the automatic choice where
// the cgroup plugin declines. It honours UsePss and NoShared in JobAcctGatherParams.
//
// In Slurm the Constrain keys of cgroup.conf hold under any gatherer. Where one is in
// force and the host has cgroups, this plugin and [NonePlugin] are [CgroupPlugin].
func LinuxPlugin(cfg Config) jobstep.Plugin {
	return newPlugin("linux", "/proc and rusage, without privilege", 50, cfg, openWithoutCgroups(true))
}

// NonePlugin is jobacct_gather/none, which starts and kills tasks like
// [LinuxPlugin] but measures nothing. It is never chosen automatically.
func NonePlugin(cfg Config) jobstep.Plugin {
	return newPlugin("none", "no accounting", -1, cfg, openWithoutCgroups(false))
}

// openWithoutCgroups makes an exception for a site whose limits need them.
func openWithoutCgroups(measures bool) func(context.Context, Config) (*Node, error) {
	return func(ctx context.Context, cfg Config) (*Node, error) {
		if cfg.site.constrains() {
			node, err := OpenContext(ctx, cfg)
			if !errors.Is(err, errors.ErrUnsupported) {
				return node, err
			}
			cfg.warn(fmt.Errorf("steps that cgroup.conf limits will be refused: %w", err))
		}
		return openProcNode(cfg, measures)
	}
}

func newPlugin(name, description string, priority int, cfg Config, open func(context.Context, Config) (*Node, error)) jobstep.Plugin {
	info := jobstep.PluginInfo{Name: name, Description: description, APILevel: 1, Priority: priority}
	return PluginType.Plugin(info, func(ctx context.Context, conf *jobstep.Conf) (*Node, error) {
		cfg, err := cfg.with(conf)
		if err != nil {
			return nil, err
		}
		node, err := open(ctx, cfg)
		if errors.Is(err, errors.ErrUnsupported) {
			err = jobstep.Decline(err)
		}
		if err == nil {
			cfg.warnOfIdleKeys(conf)
		}
		return node, err
	})
}

// warnOfIdleKeys is for the keys that would leave a job unlimited in silence.
func (c Config) warnOfIdleKeys(conf *jobstep.Conf) {
	for _, setting := range overruledKeys(conf) {
		c.warn(setting.Wrap(errors.New("limits nothing, as in Slurm, since TaskPlugin lacks task/cgroup")))
	}
	for _, setting := range unknownKeys(conf) {
		problem := "no such key"
		if likely := likelyKey(setting.Key); likely != "" {
			problem += "; is " + likely + " meant?"
		}
		c.warn(setting.Wrap(errors.New(problem)))
	}
}

func (c Config) warn(problem error) {
	if c.Logger != nil {
		c.Logger.Warn("cgroupacct: " + problem.Error())
	}
}

func (c Config) with(conf *jobstep.Conf) (Config, error) {
	if s, ok := conf.Lookup("CgroupPrefix"); ok && s.Value != "" && c.Prefix == "" {
		prefix, err := cgroupfs.ExpandPrefix(s.Value)
		if err != nil {
			return c, s.Wrap(err)
		}
		c.Prefix = prefix
		if _, err := hierarchy.SplitPrefix(c.Prefix); err != nil {
			return c, s.Wrap(err)
		}
	}
	if s, ok := conf.Lookup("UnkillableStepTimeout"); ok && s.Value != "" && c.KillTimeout == 0 {
		timeout, err := parseKillTimeout(s.Value)
		if err != nil {
			return c, s.Wrap(err)
		}
		c.KillTimeout = timeout
	}
	var err error
	c.site, err = readSite(conf)
	return c, err
}

func parseKillTimeout(text string) (time.Duration, error) {
	if strings.EqualFold(text, "INFINITE") || strings.EqualFold(text, "UNLIMITED") {
		return 100 * 365 * 24 * time.Hour, nil
	}
	seconds, err := strconv.ParseUint(text, 10, 16)
	if err != nil {
		return 0, fmt.Errorf("want 0 to 65535 seconds or INFINITE, found %.40q", text)
	}
	return time.Duration(seconds) * time.Second, nil
}
