package filemon_test

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/jobstep/jobstep/filemon"
	"github.com/jobstep/jobstep/filemon/filemontest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	logFile  = "/scratch/out.log"
	patience = 60 * time.Second // for what happens in real time
)

// A world is a sensor on a fake file system, in virtual time.
type world struct {
	*filemon.FileSensor
	t     *testing.T
	fs    *filemontest.FS
	began time.Time

	mu     sync.Mutex
	alerts []filemon.Alert
}

func newWorld(t *testing.T, tweaks ...func(*filemon.Config)) *world {
	w := &world{t: t, fs: filemontest.New(t), began: time.Now()}
	cfg := w.fs.Config()
	for _, tweak := range tweaks {
		tweak(&cfg)
	}
	w.FileSensor = openSensor(t, cfg)
	return w
}

func inWorld(t *testing.T, test func(*testing.T, *world), tweaks ...func(*filemon.Config)) {
	synctest.Test(t, func(t *testing.T) { test(t, newWorld(t, tweaks...)) })
}

func openSensor(t *testing.T, cfg filemon.Config) *filemon.FileSensor {
	sensor, err := filemon.Open(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sensor.Close()) })
	return sensor
}

func (w *world) record(alert filemon.Alert) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.alerts = append(w.alerts, alert)
}

// request fills in what req leaves out: logFile's size, once a second.
func (w *world) request(req filemon.Request) filemon.Request {
	if req.Requester == "" {
		req.Requester = "job"
	}
	if req.Path == "" && !req.Heartbeat {
		req.Path = logFile
	}
	if req.Signs == 0 && !req.Heartbeat {
		req.Signs = filemon.Size
	}
	if req.Interval == 0 {
		req.Interval = time.Second
	}
	if req.Handler == nil {
		req.Handler = w.record
	}
	return req
}

func (w *world) watch(req filemon.Request) {
	w.t.Helper()
	require.NoError(w.t, w.Start(w.request(req)))
	synctest.Wait()
}

// until runs to a number of seconds from the beginning.
func (w *world) until(seconds float64) {
	time.Sleep(time.Until(w.began.Add(time.Duration(seconds * float64(time.Second)))))
	synctest.Wait()
}

func (w *world) all() []filemon.Alert {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.alerts)
}

// history lists the alerts as "3s stalled".
func (w *world) history() []string {
	var lines []string
	for _, alert := range w.all() {
		lines = append(lines, fmt.Sprint(alert.Time.Sub(w.began), " ", alert.Reason))
	}
	return lines
}

func (w *world) expect(history ...string) {
	w.t.Helper()
	require.Equal(w.t, history, w.history())
}

// spy calls before ahead of each Stat.
type spy struct {
	filemon.FS
	before func(path string, opts filemon.StatOptions)
}

func (s spy) Stat(path string, opts filemon.StatOptions) (filemon.FileState, error) {
	s.before(path, opts)
	return s.FS.Stat(path, opts)
}

func spying(before func(string, filemon.StatOptions)) func(*filemon.Config) {
	return func(cfg *filemon.Config) { cfg.FS = spy{cfg.FS, before} }
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, patience, time.Millisecond)
}

func receive(t *testing.T, alerts <-chan filemon.Alert) filemon.Alert {
	t.Helper()
	select {
	case alert := <-alerts:
		return alert
	case <-time.After(patience):
		require.FailNow(t, "no alert came")
		return filemon.Alert{}
	}
}
