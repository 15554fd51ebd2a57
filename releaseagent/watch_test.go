package releaseagent_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/testkit/testbed"
	"github.com/jobstep/jobstep/internal/testkit/testbuf"
	"github.com/jobstep/jobstep/releaseagent"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var watchScenarios = []scenario{
	watchRemovesWhatEmptiedBeforeAndAfter, watchFindsAHierarchyBelowItsDir, watchWaitsForTheManagersEnd,
	watchRemovesTheUnusedAfterItsGrace, watchSurvivesAnOverflow, watchWaitsForSlurmstepdsEnd, claimFileTellsOfTheManagersEnd,
}

// watch returns once the first sweep is done.
func watch(b *testbed.Bed, dir string, grace time.Duration) *testbuf.Buffer {
	log := new(testbuf.Buffer)
	agent := agentWith(b, releaseagent.Config{Logger: slog.New(slog.NewTextHandler(log, nil))})
	done := make(chan error)
	go func() { done <- agent.Watch(b.Context(), dir, releaseagent.WatchConfig{Grace: grace}) }()
	b.Cleanup(func() { assert.ErrorIs(b, <-done, context.Canceled) })
	b.Eventually(func() bool { return log.Count("watching") > 0 })
	return log
}

// catchUp returns once the watcher has dealt with what happened before.
func catchUp(b *testbed.Bed, prefix string) {
	for range 2 { // passes of one batch run in any order
		runTask(b, prefix+"/uid_9/job_9/step_0/task_0")()
		b.AwaitGone(prefix + "/uid_9")
	}
}

// runTask occupies a task without the lock. A real process uses CPU time by itself.
func runTask(b *testbed.Bed, dir string) (exit func()) {
	exit = b.Occupy(dir)
	if b.Tree != nil {
		names := strings.Split(dir, "/")
		id, _ := cgroupfs.ParseStepNames(names[len(names)-3], names[len(names)-2])
		task, _ := cgroupfs.ParseTaskName(names[len(names)-1])
		b.Tree.Set(id, task, cgroupacct.CPUSystem, uint64(time.Millisecond))
	}
	return exit
}

func watchRemovesWhatEmptiedBeforeAndAfter(b *testbed.Bed) {
	prefix := b.Unified() + "/jobstep"
	step := prefix + "/uid_1/job_1/step_0"
	runTask(b, step+"/task_0")()
	exit1, exit2 := b.Occupy(step+"/task_1/sub"), b.Occupy(step+"/task_2")
	watch(b, prefix, time.Hour)
	assert.False(b, b.Exists(step+"/task_0"))
	exit1()
	b.AwaitGone(step + "/task_1")
	assert.True(b, b.Exists(step+"/task_2"))
	exit2()
	b.AwaitClean()

	runTask(b, step+"/task_0")() // dir itself comes again, and its maker takes no lock
	b.AwaitClean()
}

func watchFindsAHierarchyBelowItsDir(b *testbed.Bed) {
	service := b.Unified() + "/a.slice/b.service"
	watch(b, testbed.Root, time.Hour)
	b.Occupy(service + "/foreign")()
	runTask(b, service+"/jobstep/uid_1/job_1/step_0/task_0")()
	b.AwaitGone(service + "/jobstep")
	assert.True(b, b.Exists(service+"/foreign"))
}

func watchWaitsForTheManagersEnd(b *testbed.Bed) {
	prefix := b.Unified() + "/jobstep"
	watch(b, prefix, time.Hour)
	node, keeper := b.Node(atTop), b.Node(cgroupacct.Config{Prefix: "/jobstep", KeepForRecovery: true})
	_, exits := b.Step(node, "1.0", 2)
	_, keptExits := b.Step(keeper, "2.0", 1)
	exits[0]()
	keptExits[0]()
	catchUp(b, prefix)
	step := prefix + "/uid_1000/job_1/step_0"
	require.True(b, b.Exists(step+"/task_0"))

	require.NoError(b, errors.Join(keeper.Close(), node.Close()))
	b.AwaitGone(step + "/task_0")
	exits[1]()
	b.AwaitGone(prefix + "/uid_1000/job_1")
	assert.True(b, b.Exists(prefix+"/uid_1000/job_2/step_0/task_0"))
}

// The watcher's second look at a new user can hide the lack of this event. That the
// event alone is enough is shown in virtual time, by TestWatchIdlesUntilAManagerDies.
func claimFileTellsOfTheManagersEnd(b *testbed.Bed) {
	user := cgroupfs.Cgroup{Dir: b.Unified() + "/jobstep/uid_1000", Hierarchy: b.Mounts.V2(b.Sys)}
	node := b.Node(atTop)
	_, exits := b.Step(node, "1.0", 1)
	exits[0]()
	notifier, err := b.Sys.NewNotifier()
	require.NoError(b, err)
	defer notifier.Close()
	id, err := notifier.Add(cgroupfs.ClaimFile(user), cgroupfs.WriterLeft)
	require.NoError(b, err)

	require.NoError(b, node.Close())
	ctx, cancel := context.WithTimeout(b.Context(), time.Minute)
	defer cancel()
	events, err := notifier.Wait(ctx)
	require.NoError(b, err)
	assert.Contains(b, events, cgroupfs.Event{ID: id, Change: cgroupfs.WriterLeft})
}

func watchWaitsForSlurmstepdsEnd(b *testbed.Bed) {
	job := b.Unified() + "/slurm/job_1"
	b.Occupy(job + "/step_extern/slurm") // so that the job's own events tell nothing
	exit := b.Occupy(job + "/step_0/slurm")
	finished := b.Mkdir(job + "/step_0/user/task_0")
	watch(b, b.Unified()+"/slurm", time.Millisecond)
	require.True(b, b.Exists(finished))
	exit()
	b.AwaitGone(job + "/step_0")
}

func watchRemovesTheUnusedAfterItsGrace(b *testbed.Bed) {
	patient, hasty := b.Unified()+"/slurm", b.Unified()+"/jobstep"
	watch(b, patient, time.Hour)
	watch(b, hasty, 10*time.Millisecond)
	unlock := b.Lock(b.Unified())
	b.Mkdir(patient + "/uid_1/job_1")
	b.Mkdir(hasty + "/uid_1/job_1")
	unlock()
	b.AwaitGone(hasty)
	catchUp(b, patient)
	assert.True(b, b.Exists(patient+"/uid_1/job_1"))
}

func watchSurvivesAnOverflow(b *testbed.Bed) {
	prefix, queue := b.Unified()+"/jobstep", 16384
	if b.Tree == nil {
		const limit = "/proc/sys/fs/inotify/max_queued_events"
		queue = 16
		require.NoError(b, os.WriteFile(limit, []byte("16"), 0))
		defer func() { assert.NoError(b, os.WriteFile(limit, []byte("16384"), 0)) }()
	}
	step := prefix + "/uid_1/job_1/step_0"
	exit0, exit1 := runTask(b, step+"/task_0"), runTask(b, step+"/task_1")
	log := watch(b, prefix, time.Hour)

	unlock := b.Lock(b.Unified()) // which stalls the watcher
	for n := range queue {
		require.NoError(b, b.Sys.Rmdir(b.Mkdir(fmt.Sprint(prefix, "/noise", n))))
	}
	exit0()
	exit2 := runTask(b, prefix+"/uid_2/job_2/step_0/task_0")
	unlock()
	b.AwaitGone(step + "/task_0")
	assert.Contains(b, log.String(), "overflowed")
	exit1()
	exit2()
	b.AwaitClean()
}

func TestWatchNeedsV2(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.Hybrid)
	assert.ErrorIs(t, agentOn(b).Watch(t.Context(), b.Memory, releaseagent.WatchConfig{}), errors.ErrUnsupported)
}

func TestWatchTriesAgainAfterAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := testbed.Fake(t, cgrouptest.V2)
		exit := b.Occupy(b.Memory + "/jobstep/uid_1")
		log := watch(b, b.Memory, time.Hour)
		restore := b.Tree.Fail(cgrouptest.OpRmdir, "uid_1", syscall.EIO)
		exit()
		b.Eventually(func() bool { return log.Count("input/output error") > 0 })
		restore()
		b.AwaitClean()
	})
}

func TestTheWatcherOutlastsFailuresAndTriesLessOften(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := testbed.Fake(t, cgrouptest.V2)
		b.Mkdir(b.Memory + "/jobstep/uid_1/job_1")
		b.Tree.Fail(cgrouptest.OpRead, "job_1", syscall.EIO)
		exit := b.Occupy(b.Memory + "/jobstep/uid_2/job_2")
		unlock := b.Lock(b.Memory)
		time.AfterFunc(40*time.Second, unlock)
		log := watch(b, b.Memory, time.Hour)
		assert.Contains(t, log.String(), "wait for the lock")
		b.Eventually(func() bool { return log.Count("input/output error") > 0 })
		exit()
		b.AwaitGone(b.Memory + "/jobstep/uid_2")

		time.Sleep(time.Hour)
		for pause, tries := range map[string]int{"5s": 1, "10s": 1, "5m20s": 1, "10m0s": 5} {
			assert.Equal(t, tries, log.Count("dir="+b.Memory+" after="+pause), pause)
		}
	})
}

func TestWatchEndsIfItMayNotRemove(t *testing.T) {
	for _, errno := range []syscall.Errno{syscall.EACCES, syscall.EROFS} {
		b := testbed.Fake(t, cgrouptest.V2)
		b.Mkdir(b.Memory + "/jobstep/uid_1")
		b.Tree.Fail(cgrouptest.OpRmdir, "uid_1", errno)
		assert.ErrorIs(t, agentOn(b).Watch(t.Context(), b.Memory, releaseagent.WatchConfig{}), errno)
		assert.ErrorIs(t, agentOn(b).Watch(t.Context(), b.Memory+"/cgroup.procs", releaseagent.WatchConfig{}), releaseagent.ErrRefused)
	}
}

// slowUnlock shows claims for as long as it is told to, and counts the looks.
type slowUnlock struct {
	fs.FS
	cgroupfs.System
	lingering atomic.Bool
	looks     atomic.Int64
}

func (s *slowUnlock) Stat(path string) (cgroupfs.Info, error) {
	s.looks.Add(1)
	return s.System.Stat(path)
}

func (s *slowUnlock) ProbeByteLocks(path string) (cgroupfs.ByteProbe, error) {
	probe, err := s.System.ProbeByteLocks(path)
	if s.lingering.Load() {
		return alwaysLocked{probe}, err
	}
	return probe, err
}

type alwaysLocked struct{ cgroupfs.ByteProbe }

func (alwaysLocked) Locked(int64) (bool, error) { return true, nil }

func TestWatchIdlesUntilAManagerDies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := testbed.Fake(t, cgrouptest.V2)
		_, exits := b.Step(b.Node(atTop), "1.0", 1)
		sys := &slowUnlock{FS: b.FS, System: b.Sys}
		b.FS = sys
		watch(b, b.Memory, 0)
		exits[0]()
		time.Sleep(5 * time.Second)
		looks := sys.looks.Load()
		time.Sleep(time.Minute)
		assert.Equal(t, looks, sys.looks.Load())

		// The news of the closed file comes before the claim ends.
		sys.lingering.Store(true)
		b.Tree.Crash()
		time.Sleep(100 * time.Millisecond)
		require.Greater(t, sys.looks.Load(), looks)
		require.NotEmpty(t, b.Cgroups())
		sys.lingering.Store(false)
		b.AwaitClean()
	})
}

// The kernel keeps a watch when its cgroup goes, and a user has only so many.
func TestKernelWatchLeaksNoWatches(t *testing.T) {
	b := testbed.Kernel(t)
	prefix := b.Unified() + "/jobstep"
	watch(b, prefix, time.Hour)
	node := b.Node(atTop)
	for job := range 5 {
		step, _ := b.Step(node, fmt.Sprint(job, ".0"), 1)
		unlock := b.Lock(b.Unified()) // or the watcher may remove uid_1 on the way
		exit := runTask(b, fmt.Sprint(prefix, "/uid_1/job_", job, "/step_0/task_0"))
		unlock()
		require.NoError(t, step.Remove(t.Context()))
		exit()
	}
	b.Eventually(func() bool {
		files, _ := os.ReadDir("/proc/self/fdinfo")
		watches := 0
		for _, file := range files {
			info, _ := os.ReadFile("/proc/self/fdinfo/" + file.Name())
			watches += strings.Count(string(info), "inotify wd:")
		}
		return watches == 1
	})
}
