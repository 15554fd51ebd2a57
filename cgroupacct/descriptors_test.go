package cgroupacct_test

import (
	"os"
	"os/exec"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/testkit/testbed"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// takeDescriptors lowers the process's limit, and takes all that is left of it but
// for the few that are to stay free. No other test may be running.
func takeDescriptors(t *testing.T, free int) (giveBack func()) {
	restore := setDescriptorLimit(t, 400)
	var taken []int
	for {
		fd, err := syscall.Open("/", syscall.O_CLOEXEC, 0)
		if err != nil {
			require.ErrorIs(t, err, syscall.EMFILE)
			break
		}
		taken = append(taken, fd)
	}
	closeAll := func(fds []int) {
		for _, fd := range fds {
			assert.NoError(t, syscall.Close(fd))
		}
	}
	closeAll(taken[:free])
	return func() {
		closeAll(taken[free:])
		restore()
	}
}

func setDescriptorLimit(t *testing.T, limit uint64) (restore func()) {
	var before syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &before))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: limit, Max: before.Max}))
	return func() { assert.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &before)) }
}

func sampleTasks(t *testing.T, step *cgroupacct.Step) {
	for _, task := range step.Tasks() {
		assert.Positive(t, value(t, sample(t, step, task), cgroupacct.MemoryRSS))
	}
}

// endWithNoDescriptorLeft needs the node's reserve: it has no cache to give up.
func endWithNoDescriptorLeft(t *testing.T, node *cgroupacct.Node) {
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	task := run(t, step, 0, "daemon=sleep")
	giveBack := takeDescriptors(t, 0)
	defer giveBack()
	sampleTasks(t, step)
	require.NoError(t, step.Signal(t.Context(), syscall.SIGCONT))
	_, err := os.Open("/")
	assert.ErrorIs(t, err, syscall.EMFILE, "the reserve is whole again")
	assert.Positive(t, value(t, finish(t, step).Usage, cgroupacct.MemoryPeak))
	require.NoError(t, step.Remove(t.Context()))
	task.outputEnds()
}

func TestKernelDescriptors(t *testing.T) {
	kernelWorld(t)
	withTasks := func(t *testing.T) *cgroupacct.Step {
		step := create(t, kernelWorld(t).open(), stepID, cgroupacct.StepConfig{})
		for task := range 4 {
			run(t, step, task)
		}
		return step
	}
	t.Run("NoneLeft", func(t *testing.T) { endWithNoDescriptorLeft(t, kernelWorld(t).open()) })
	t.Run("CacheLeavesTheLastOnes", func(t *testing.T) {
		step := withTasks(t)
		giveBack := takeDescriptors(t, 3)
		defer giveBack()
		sampleTasks(t, step)
		reader, writer, err := os.Pipe()
		require.NoError(t, err)
		assert.NoError(t, reader.Close())
		assert.NoError(t, writer.Close())
	})
	t.Run("CacheGivesWayToAStart", func(t *testing.T) {
		step := withTasks(t)
		sampleTasks(t, step)
		giveBack := takeDescriptors(t, 0)
		defer giveBack()
		cmd := exec.Command("true")
		require.NoError(t, step.Start(t.Context(), 4, cmd))
		assert.NoError(t, cmd.Wait())
	})
}

// It is not parallel, since the limit is the whole process's.
func TestLinuxEndsAStepWithNoDescriptorLeft(t *testing.T) {
	node, err := cgroupacct.OpenLinux(cgroupacct.Config{})
	require.NoError(t, err)
	endWithNoDescriptorLeft(t, closing(t, node))
}

func TestLinuxNeitherLosesNorRecountsWhatItCannotRead(t *testing.T) {
	node, err := cgroupacct.OpenLinux(cgroupacct.Config{})
	require.NoError(t, err)
	step := create(t, closing(t, node), stepID, cgroupacct.StepConfig{})
	task := run(t, step, 0, "spin=200ms")
	before := value(t, sample(t, step, 0), cgroupacct.CPUUser)

	restore := setDescriptorLimit(t, 0) // below the reserve too
	var usage jobstep.Usage
	err = step.Sample(0, &usage)
	restore()
	require.ErrorIs(t, err, syscall.EMFILE)
	_, measured := usage.Get(cgroupacct.MemoryRSS)
	assert.False(t, measured)

	require.NoError(t, step.Signal(t.Context(), syscall.SIGCONT)) // which looks for new processes
	between(t, sample(t, step, 0), cgroupacct.CPUUser, before, before+uint64(100*time.Millisecond))
	require.NoError(t, step.Kill(t.Context()))
	task.outputEnds()
}

func TestAShortageOfDescriptorsGivesNoNumberAndOnlyDelaysTheEnd(t *testing.T) {
	for _, layout := range layouts {
		synctest.Test(t, func(t *testing.T) {
			b := testbed.Fake(t, layout)
			step, _ := b.Step(b.Node(atMounts), "1.0", 1)
			b.Tree.SetMemory(step.ID(), 0, mib)
			sampleTasks(t, step)
			restore := b.Tree.Fail(cgrouptest.OpRead, "*", syscall.EMFILE)

			var usage jobstep.Usage
			require.ErrorIs(t, step.Sample(0, &usage), syscall.EMFILE)
			_, measured := usage.Get(cgroupacct.MemoryRSS)
			assert.False(t, measured)
			assert.EqualValues(t, mib, value(t, usage, cgroupacct.MemoryPeak))

			time.AfterFunc(time.Second, restore)
			require.NoError(t, step.Remove(t.Context()))
			assert.Empty(t, b.Cgroups())
		})
	}
}
