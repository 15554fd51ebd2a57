package cgroupacct

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"math"
	"time"

	"github.com/jobstep/jobstep"
)

// Config configures a [Node]. The zero value works.
type Config struct {
	// Prefix is the cgroup that holds the uid_U directories. A relative one lies
	// beneath the caller's own cgroup, so that no job escapes the limits that
	// its manager runs under. An absolute one, such as "/slurm", starts at each
	// mount point; under systemd on cgroup v1 it needs Delegate=yes on the
	// caller's own unit. The default is "jobstep".
	//
	// The default prefix goes when its last step does. Any other is removed
	// only by the Node that made it.
	Prefix string

	// KeepForRecovery marks each step so that release agents leave it alone
	// even while no manager is alive. Set it if you call [Node.Recover].
	KeepForRecovery bool

	// SystemdScope lets [Open] ask systemd for a delegated scope where the
	// caller's own unit is not delegated, as in a login. The whole process moves
	// there for the rest of its life. No scope is asked for if that would shed a
	// limit, nor with an absolute Prefix or KeepForRecovery.
	SystemdScope bool

	// LockTimeout bounds each wait for the lock on a hierarchy. One that an
	// unrelated user holds is not waited for. The default is 30 seconds.
	LockTimeout time.Duration
	// KillTimeout is how long Kill, Finish and Remove wait when their context
	// has no deadline. The default is one minute.
	KillTimeout time.Duration

	// Details gives each step the pids, io and hugetlb controllers where the host
	// has them, and has [Node.Gather] read what [Step.SampleDetails] does.
	Details bool

	// MaxOpenFiles is how many descriptors may stay open to make samples
	// cheaper. Tasks beyond it open their files for each sample. The default is
	// a quarter of the process's limit, at most 16,384; negative means none.
	MaxOpenFiles int

	// Controllers names further cgroup controllers that every step and task gets,
	// with spaces between them: "io rdma". See [Step.WriteControl]. If the host
	// lacks one, [Node.Create] fails. "io" and "blkio" mean the same.
	Controllers string

	// FS is a fake tree from package cgrouptest; nil means the host's.
	FS fs.FS
	// Logger is told of fallbacks and of misspelt keys; nil means silent.
	Logger *slog.Logger

	site site // what a plugin found in its Conf
}

// StepConfig configures a [Step]. The zero value is root's step, without limits.
type StepConfig struct {
	// UID is the job's user, who owns each task's cgroup and may divide it
	// further. The step's own cgroup, with its limits, stays the manager's.
	// To run a command as that user, also set its SysProcAttr.Credential.
	UID uint32
	// LeaderJob is the id of the first component of a heterogeneous job, under
	// which the step is filed. It is empty for any other job; Slurm's "0" and
	// "4294967294" mean the same.
	LeaderJob string

	// MemoryLimit is the most memory that the tasks may use together: at least
	// 1 MiB, or 0 for no limit.
	MemoryLimit jobstep.Size
	// Limits has all the limits. MemoryLimit is short for its Memory, and must not
	// disagree with that.
	Limits Limits
	// OOMKillsStep has one OOM kill end every process of the step, as [Step.Kill] does.
	OOMKillsStep bool

	// OOMScoreAdjust is the oom_score_adj of the tasks, from -1000 to 1000. With 0
	// they have the manager's, or 0 if that is negative: the kernel cannot end a
	// protected task at its limit. A recovered step has 0.
	OOMScoreAdjust int
}

const defaultKillTimeout = time.Minute

// checked returns c in its plainest form.
func (c StepConfig) checked() (StepConfig, error) {
	if c.LeaderJob == "0" || c.LeaderJob == "4294967294" {
		c.LeaderJob = ""
	}
	if c.LeaderJob != "" {
		if _, err := jobstep.NewStepID(c.LeaderJob, "0"); err != nil {
			return c, fmt.Errorf("LeaderJob: %w", err)
		}
	}
	switch {
	case c.OOMScoreAdjust < -1000 || c.OOMScoreAdjust > 1000:
		return c, fmt.Errorf("OOMScoreAdjust is %d, not from -1000 to 1000", c.OOMScoreAdjust)
	case c.UID == math.MaxUint32:
		return c, fmt.Errorf("UID %d means no user", c.UID)
	case c.MemoryLimit != 0 && c.Limits.Memory != 0 && c.MemoryLimit != c.Limits.Memory:
		return c, errors.New("MemoryLimit and Limits disagree; set only one")
	}
	c.Limits.Memory = cmp.Or(c.Limits.Memory, c.MemoryLimit)
	return c, nil
}
