package filemon_test

import (
	"context"
	"errors"
	"io/fs"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/filemon"
)

func openMonitor(t *testing.T, plugins ...jobstep.Plugin) (*filemon.Monitor, error) {
	registry, err := jobstep.NewRegistry(plugins...)
	require.NoError(t, err)
	monitor, err := filemon.OpenMonitor(t.Context(), registry, nil)
	if err == nil {
		t.Cleanup(func() { require.NoError(t, monitor.Close()) })
	}
	return monitor, err
}

func bothSensors(t *testing.T, w *world) *filemon.Monitor {
	monitor, err := openMonitor(t, filemon.HeartbeatPlugin(filemon.Config{}), filemon.FilePlugin(w.fs.Config()))
	require.NoError(t, err)
	return monitor
}

func TestMonitorRoutesRequests(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		m := bothSensors(t, w)
		require.NoError(t, m.Start(w.request(filemon.Request{ID: "file"})))
		require.False(t, m.Beat("job"))
		require.NoError(t, m.Start(w.request(filemon.Request{ID: "beat", Heartbeat: true, Misses: 2})))
		require.ErrorIs(t, m.Start(w.request(filemon.Request{ID: "file", Heartbeat: true})), filemon.ErrDuplicate)

		err := m.Start(w.request(filemon.Request{ID: "x", Path: "out"}))
		require.ErrorIs(t, err, filemon.ErrInvalid)
		require.EqualError(t, err, `filemon: start watch "x" of "job": no sensor accepts it
psensor/file: invalid request: Path "out" is relative; join it to the job's working directory
psensor/heartbeat: invalid request: the heartbeat sensor needs Heartbeat set, and neither Path nor Signs`)

		require.Equal(t, 2, m.PauseAll("job"))
		w.until(10)
		require.True(t, m.Resume("job", "beat"))
		w.until(20)
		require.True(t, m.Pause("job", "file"))
		require.Equal(t, 1, m.ResumeAll("job"))
		w.until(30)
		w.expect("12s stalled", "21s missing")

		for _, req := range []filemon.Request{{ID: "a"}, {ID: "b", Heartbeat: true}, {ID: "c", Heartbeat: true}} {
			require.NoError(t, m.Start(w.request(req)))
		}
		require.True(t, m.Stop("job", "c"))
		require.Equal(t, 2, m.StopAll("job"))
		require.NoError(t, m.Close())
		require.ErrorIs(t, m.Start(w.request(filemon.Request{})), fs.ErrClosed)
	})
}

func TestFirstSensorWins(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, second := newWorld(t), newWorld(t)
		plugin := func(name string, priority int, sensor filemon.Sensor) jobstep.Plugin {
			info := jobstep.PluginInfo{Name: name, Description: name, APILevel: 1, Priority: priority}
			return filemon.PluginType.Plugin(info, func(context.Context, *jobstep.Conf) (filemon.Sensor, error) { return sensor, nil })
		}
		m, err := openMonitor(t, plugin("second", 1, second), plugin("first", 2, first))
		require.NoError(t, err)
		require.NoError(t, m.Start(first.request(filemon.Request{})))
		require.True(t, first.Watching("job", ""))
		require.False(t, second.Watching("job", ""))
	})
}

func TestOpenMonitorWithPluginsThatFail(t *testing.T) {
	failing := func(priority int, err error) jobstep.Plugin {
		info := jobstep.PluginInfo{Name: "gpu", Description: "fails", APILevel: 1, Priority: priority}
		return filemon.PluginType.Plugin(info, func(context.Context, *jobstep.Conf) (filemon.Sensor, error) { return nil, err })
	}
	noGPU, file := errors.New("no GPU"), filemon.FilePlugin(filemon.Config{})

	_, err := openMonitor(t, file, failing(1, jobstep.Decline(noGPU)))
	require.NoError(t, err)
	_, err = openMonitor(t, file, failing(-1, noGPU))
	require.NoError(t, err)
	_, err = openMonitor(t, file, failing(1, noGPU)) // and the file sensor must not leak
	require.ErrorIs(t, err, noGPU)
	_, err = openMonitor(t, failing(1, jobstep.Decline(noGPU)))
	require.ErrorIs(t, err, noGPU)
	require.ErrorContains(t, err, "no usable sensor")
}

func TestHeartbeat(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		m := bothSensors(t, w)
		req := filemon.Request{Heartbeat: true, Misses: 2, Grace: 5 * time.Second, Repeat: true}
		require.NoError(t, m.Start(w.request(req)))
		for _, at := range []float64{9.5, 11.5, 19.5} {
			w.until(at)
			require.False(t, m.Beat("other"))
			require.True(t, m.Beat("job"))
		}
		w.until(30)
		w.expect("6s stalled", "10s recovered", "14s stalled", "20s recovered", "22s stalled")
		require.Equal(t, `heartbeat of "job": stalled: no sign of life in 2 checks`, w.all()[0].String())
		require.Equal(t, `heartbeat of "job": stalled: no sign of life in 2 checks over 2s`, w.all()[2].String())
	})
}
