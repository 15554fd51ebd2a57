package cgroupacct_test

import (
	"context"
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func tryToChoose(t *testing.T, cfg cgroupacct.Config, conf *jobstep.Conf) (*cgroupacct.Node, jobstep.Choice, error) {
	registry, err := jobstep.NewRegistry(cgroupacct.NonePlugin(cfg), cgroupacct.LinuxPlugin(cfg), cgroupacct.CgroupPlugin(cfg))
	require.NoError(t, err)
	return cgroupacct.PluginType.Choose(t.Context(), registry, conf)
}

func choose(t *testing.T, cfg cgroupacct.Config, conf *jobstep.Conf) (*cgroupacct.Node, jobstep.Choice) {
	node, choice, err := tryToChoose(t, cfg, conf)
	require.NoError(t, err)
	return closing(t, node), choice
}

func confOf(t *testing.T, text string) *jobstep.Conf {
	conf, err := jobstep.ParseConf("slurm.conf", strings.NewReader(text))
	require.NoError(t, err)
	return conf
}

func TestAutomaticChoice(t *testing.T) {
	t.Parallel()
	for _, layout := range layouts {
		_, choice := choose(t, cgrouptest.New(t, cgrouptest.Config{Layout: layout}).Config(), nil)
		assert.Equal(t, "jobacct_gather/cgroup", choice.Plugin.String())

		readOnly := cgrouptest.New(t, cgrouptest.Config{Layout: layout, ReadOnly: true}).Config()
		_, choice = choose(t, readOnly, nil)
		assert.Regexp(t, "^jobacct_gather/linux .*manager.service is not writable", choice.String())
		_, _, err := tryToChoose(t, readOnly, confOf(t, "JobAcctGatherType=cgroup"))
		require.ErrorIs(t, err, errors.ErrUnsupported, "a plugin that is asked for never falls back")
	}
}

func TestHeldLockIsNoReasonToFallBack(t *testing.T) {
	t.Parallel()
	tree := cgrouptest.NewV2(t)
	tree.Fail(cgrouptest.OpLock, "cgroup", syscall.EWOULDBLOCK)
	cfg := tree.Config()
	cfg.LockTimeout = time.Millisecond
	_, _, err := tryToChoose(t, cfg, nil)
	require.ErrorContains(t, err, "wait for the lock")
}

func TestNeighbourOnV2IsNeverMoved(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{})
	pid := w.fake.SpawnIn("/sys/fs/cgroup/system.slice/manager.service")
	_, choice := choose(t, w.cfg, nil)
	assert.Contains(t, choice.String(), "holds other processes")
	assert.Len(t, strings.Fields(w.read("/sys/fs/cgroup/system.slice/manager.service/cgroup.procs")), 2)
	assert.Empty(t, w.fake.Signals(pid))
}

func TestConfigurationKeys(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{})
	node, _ := choose(t, w.cfg, confOf(t, "cgroupprefix=/slurm_%n UnkillableStepTimeout=90"))
	create(t, node, stepID, cgroupacct.StepConfig{})
	host, err := os.Hostname()
	require.NoError(t, err)
	assert.Equal(t, []string{"/sys/fs/cgroup/slurm_" + strings.Split(host, ".")[0] + "/uid_0/job_7/step_0"}, w.fake.StepDirs(stepID))

	for _, line := range []string{"CgroupPrefix=../x", "UnkillableStepTimeout=soon"} {
		_, _, err := tryToChoose(t, w.cfg, confOf(t, "\n"+line))
		assert.ErrorContains(t, err, "slurm.conf:2: ")
	}
}

// A release agent that is given the same Prefix and keys must look in the same place.
func TestFieldsWinOverKeys(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{})
	w.cfg.Prefix, w.cfg.KillTimeout = "/mine", time.Millisecond
	node, _ := choose(t, w.cfg, confOf(t, "CgroupPrefix=/site UnkillableStepTimeout=65535"))
	assert.Equal(t, []string{"/sys/fs/cgroup/mine"}, node.Dirs())

	step, pids := w.madeUpStep(node)
	w.fake.SetUnkillable(pids[0])
	require.ErrorIs(t, step.Kill(t.Context()), context.DeadlineExceeded)
	w.fake.ExitProcess(pids[0])
}

func TestNoneStillKills(t *testing.T) {
	t.Parallel()
	node, _ := choose(t, cgroupacct.Config{}, confOf(t, "JobAcctGatherType=jobacct_gather/none"))
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	task := run(t, step, 0, "daemon=sleep")
	report := finish(t, step)
	task.outputEnds()
	assert.Equal(t, "jobacct_gather/none", report.Accounting)
	assert.Zero(t, report.Usage.Len()+report.Tasks[0].Usage.Len())
}
