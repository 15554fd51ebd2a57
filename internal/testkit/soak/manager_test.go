package soak

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/filemon"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
	"github.com/jobstep/jobstep/releaseagent"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// site is what outlives a manager.
type site struct {
	dir     string
	lustre  *fsaccttest.Tree
	scratch *fsaccttest.Mount

	mu       sync.Mutex
	saved    map[jobstep.StepID]savedStep
	recorded int
}

type savedStep struct {
	step, sampler []byte
	reap          func()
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
}

func (s *site) address() string { return "unix:" + s.dir + "/attach" }

func startManager(t *testing.T, s *site) *manager {
	m := &manager{site: s, t: t}
	var err error
	m.node, err = cgroupacct.Open(cgroupacct.Config{KeepForRecovery: true, LockTimeout: patient, KillTimeout: patient})
	require.NoError(t, err)
	files, err := fsacct.OpenLustre(s.lustre.Config())
	require.NoError(t, err)
	sink, err := jobstep.OpenJSONL(jobstep.JSONLConfig{Path: s.dir + "/profile"})
	require.NoError(t, err)
	m.sampler, err = jobstep.NewSampler(jobstep.SamplerConfig{
		Sources: []jobstep.Source{{Name: jobstep.TaskSource, Gatherer: m.node}, {Name: jobstep.FilesystemSource, Gatherer: files}},
		Sink:    sink, Interval: 2 * time.Second, Timeout: patient,
	})
	require.NoError(t, err)
	m.sensor, err = filemon.Open(filemon.Config{})
	require.NoError(t, err)
	m.server, err = native.NewServer(native.ServerConfig{Timeout: patient})
	require.NoError(t, err)
	_, err = m.server.Listen(s.address())
	require.NoError(t, err)
	stopAgent := runAgent(t, m.node.Dirs())

	m.stop = func() {
		stopAgent()
		assert.Zero(t, m.sampler.Stats(), "no gatherer failed and no sample was dropped")
		assert.NoError(t, errors.Join(m.server.Close(), m.sensor.Close(), m.sampler.Close(), sink.Close(), files.Close(), m.node.Close()))
	}
	return m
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

// leaveRunning saves a step for the next manager.
func (m *manager) leaveRunning(step *cgroupacct.Step, reap func()) error {
	stepState, stepErr := step.State()
	samplerState, samplerErr := m.sampler.State(step.ID())
	m.mu.Lock()
	defer m.mu.Unlock()
	m.saved[step.ID()] = savedStep{stepState, samplerState, reap}
	return errors.Join(stepErr, samplerErr)
}

func (m *manager) endRecoveredSteps(ctx context.Context) {
	steps, err := m.node.Recover(ctx)
	require.NoError(m.t, err)
	require.Len(m.t, steps, len(m.saved))
	for _, step := range steps {
		saved := m.saved[step.ID()]
		delete(m.saved, step.ID())
		require.NoError(m.t, step.Restore(saved.step))
		_, err := m.sampler.Restore(ctx, saved.sampler)
		require.NoError(m.t, err)
		_, err = m.end(ctx, step)
		require.NoError(m.t, err)
		saved.reap()
	}
}

// end finishes and removes a step, and checks that it has its usage.
func (m *manager) end(ctx context.Context, step *cgroupacct.Step) (cgroupacct.Report, error) {
	report, finishErr := step.Finish(ctx)
	summary, sampleErr := m.sampler.Finish(ctx, step.ID())
	if err := errors.Join(finishErr, sampleErr, step.Remove(ctx)); err != nil {
		return report, err
	}
	if len(report.Tasks) != 1 {
		return report, fmt.Errorf("%d tasks", len(report.Tasks))
	}
	peak, _ := report.Tasks[0].Usage.Get(cgroupacct.MemoryPeak)
	user, _ := report.Tasks[0].Usage.Get(cgroupacct.CPUUser)
	system, _ := report.Tasks[0].Usage.Get(cgroupacct.CPUSystem)
	written, _ := summary.Usage.Get(fsacct.MetricsOf("lustre").WriteBytes)
	if peak == 0 || user+system == 0 || written < bytesPerStep || len(summary.Incomplete) > 0 {
		return report, fmt.Errorf("usage is missing: %s; %s; incomplete: %v", report.Tasks[0].Usage, summary.Usage, summary.Incomplete)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.recorded++
	return report, nil
}
