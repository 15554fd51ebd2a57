// Package hierarchy keeps steps in <prefix>/uid_U/job_J/step_S/task_T, on cgroup
// v1, v2 or a hybrid of them. A [Driver] has a tree for each mounted hierarchy
// that it uses, and a [Group] is one step's cgroups in all of those.
package hierarchy

import (
	"io/fs"
	"log/slog"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
	"github.com/jobstep/jobstep/cgroupacct/internal/systemd"
)

// Config holds the fields of cgroupacct.Config that have the same names.
type Config struct {
	Prefix          string
	KeepForRecovery bool
	SystemdScope    bool
	LockTimeout     time.Duration
	Controllers     []string
	Details         bool
	MaxOpenFiles    int
	FS              fs.FS
	Logger          *slog.Logger

	Reclaim limit.Reclaim // from cgroup.conf
}

// ForSystemd returns the fields that decide whether the prefix may be used.
func (c Config) ForSystemd() systemd.Config {
	return systemd.Config{Prefix: c.Prefix, KeepForRecovery: c.KeepForRecovery, AllowScope: c.SystemdScope, Logger: c.Logger}
}

// StepConfig is a cgroupacct.StepConfig that has been checked.
type StepConfig struct {
	UID            uint32
	LeaderJob      string
	Limits         limit.Limits
	OOMKillsStep   bool
	OOMScoreAdjust int
}
