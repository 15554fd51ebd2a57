package soak

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/filemon"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
	"github.com/jobstep/jobstep/fsacct/taskio"
	"github.com/jobstep/jobstep/releaseagent"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// site is what outlives a manager.
type site struct {
	dir     string
	lustre  *fsaccttest.Tree
	scratch *fsaccttest.Mount

	recorded atomic.Int64
}

// manager is one life of a workload manager that uses every package.
type manager struct {
	*site
	t       *testing.T
	node    *cgroupacct.Node
	sampler *jobstep.Sampler
	sensor  *filemon.FileSensor
	server  *native.Server
	stop    func()

	keeping, keeperless *supervisor.Supervisor
}

func (s *site) address() string { return "unix:" + s.dir + "/attach" }

func startManager(t *testing.T, s *site) *manager {
	m := &manager{site: s, t: t}
	var err error
	m.node, err = cgroupacct.Open(cgroupacct.Config{LockTimeout: patient, KillTimeout: patient})
	require.NoError(t, err)
	files, err := fsacct.OpenLustre(s.lustre.Config())
	require.NoError(t, err)
	sink, err := jobstep.OpenJSONL(jobstep.JSONLConfig{Path: s.dir + "/profile"})
	require.NoError(t, err)
	tasksIO := openTaskIO(t)
	m.sampler, err = jobstep.NewSampler(jobstep.SamplerConfig{
		Sources: []jobstep.Source{
			{Name: jobstep.TaskSource, Gatherer: m.node}, {Name: jobstep.FilesystemSource, Gatherer: files}, {Name: tasksIO.Name(), Gatherer: tasksIO},
		},
		Sink: sink, Interval: 2 * time.Second, Timeout: patient,
	})
	require.NoError(t, err)
	m.sensor, err = filemon.Open(filemon.Config{})
	require.NoError(t, err)
	m.server, err = native.NewServer(native.ServerConfig{Timeout: patient})
	require.NoError(t, err)
	_, err = m.server.Listen(s.address())
	require.NoError(t, err)
	cfg := supervisor.Config{Node: m.node, With: []jobstep.Attendant{m.server, tasksIO, unhurried{m.sampler}}}
	m.keeperless, err = supervisor.Open(t.Context(), cfg)
	require.NoError(t, err)
	cfg.StateDir = s.dir + "/state"
	m.keeping, err = supervisor.Open(t.Context(), cfg)
	require.NoError(t, err)
	stopAgent := runAgent(t, m.node.Dirs())

	m.stop = func() {
		stopAgent()
		assert.NoError(t, errors.Join(m.keeping.Close(), m.keeperless.Close()))
		assert.Zero(t, m.sampler.Stats(), "no gatherer failed and no sample was dropped")
		assert.NoError(t, errors.Join(m.server.Close(), m.sensor.Close(), m.sampler.Close(), sink.Close(), tasksIO.Close(), files.Close(), m.node.Close()))
	}
	return m
}

// openTaskIO loads the probes where the guest has NFS for them.
func openTaskIO(t *testing.T) *taskio.Gatherer {
	registry, err := jobstep.NewRegistry(taskio.EBPFPlugin(taskio.Config{}), taskio.NonePlugin())
	require.NoError(t, err)
	name := "none"
	if os.Getenv("KERNEL_LAB_NFS") != "" {
		name = "ebpf"
	}
	gatherer, err := taskio.PluginType.Open(t.Context(), registry, name, nil)
	require.NoError(t, err)
	return gatherer
}

// runAgent races the manager: it watches where it can, and sweeps elsewhere.
func runAgent(t *testing.T, dirs []string) (stop func()) {
	agent, err := releaseagent.Open(releaseagent.Config{LockTimeout: patient})
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	for _, dir := range dirs {
		running.Go(func() {
			err := agent.Watch(ctx, dir, releaseagent.WatchConfig{})
			for errors.Is(err, errors.ErrUnsupported) || err == nil {
				select {
				case <-time.After(time.Second):
					_, err = agent.Sweep(ctx, dir, releaseagent.SweepConfig{})
				case <-ctx.Done():
					return
				}
			}
			assert.ErrorIs(t, err, context.Canceled)
		})
	}
	return func() {
		cancel()
		running.Wait()
	}
}

func (m *manager) endRecoveredSteps(ctx context.Context) {
	steps, err := m.keeping.Recover(ctx)
	require.NoError(m.t, err)
	for _, step := range steps {
		step.Cancel(syscall.SIGTERM, "it has been recovered")
	}
	for _, step := range steps {
		require.NoError(m.t, m.end(ctx, step, survivor))
	}
}

// end waits for a step, and checks its record.
func (m *manager) end(ctx context.Context, step *supervisor.Step, j job) error {
	record, err := step.Wait(ctx)
	if err != nil {
		return err
	}
	if len(record.Tasks) == 0 && j.state == jobstep.StepTimeout && record.State == j.state { // its time ran out during the launch
		m.recorded.Add(1)
		return nil
	}
	if len(record.Tasks) != 1 || record.State != j.state || record.Status() != j.status {
		return fmt.Errorf("%d tasks ended with status %d, as %s: %s", len(record.Tasks), record.Status(), record.State, record.Cause)
	}
	peak, _ := record.Tasks[0].Usage.Get(cgroupacct.MemoryPeak)
	user, _ := record.Tasks[0].Usage.Get(cgroupacct.CPUUser)
	system, _ := record.Tasks[0].Usage.Get(cgroupacct.CPUSystem)
	written, _ := record.Usage.Get(fsacct.MetricsOf("lustre").WriteBytes)
	if peak == 0 || user+system == 0 || written < bytesPerStep || len(record.Incomplete) > 0 {
		return fmt.Errorf("usage is missing: %s; %s; incomplete: %v", record.Tasks[0].Usage, record.Usage, record.Incomplete)
	}
	m.recorded.Add(1)
	return nil
}
