package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/internal/testkit/testbuf"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (p *process) kill() {
	require.NoError(p.t, p.Process.Kill())
	_, err := p.Process.Wait()
	require.NoError(p.t, err)
}

func checkResume(t *testing.T, flags ...string) {
	dir := t.TempDir()
	state, address := dir+"/new/state", "unix:"+dir+"/s"
	first := steprun(t, append(flags, "-id", "5.0", "-first-task", "8", "-state", state, "-listen", address, "--",
		"sh", "-c", `echo ready; read word; echo "got $word"; exit 4`)...)
	first.awaitLine("ready")
	backend, err := native.NewBackend(native.Config{Addresses: []string{address}, Timeout: time.Minute})
	require.NoError(t, err)
	session, err := attach.Open(t.Context(), backend, jobstep.MustStepID("5.0"), attach.Config{})
	require.NoError(t, err)
	defer session.Close()
	var seen testbuf.Buffer
	viewed := make(chan attach.Result)
	go func() {
		result, err := session.Copy(t.Context(), attach.CopyConfig{Stdout: &seen})
		assert.NoError(t, err)
		viewed <- result
	}()

	rival := steprun(t, "-state", state, "true")
	rival.exits(exitFailed)
	assert.Contains(t, rival.stderr.String(), "take that over with -resume")
	first.kill()
	second := steprun(t, "-state", state, "-resume", "-listen", address)
	require.Eventually(t, func() bool {
		_ = session.WriteInput(t.Context(), []byte("hello\n")) // lost until the viewer has redialled
		return strings.Contains(seen.String(), "got")
	}, 2*time.Minute, 200*time.Millisecond)
	second.exits(4)
	first.awaitLine("got hello") // the task's stdout is still the first steprun's
	assert.Equal(t, 4, (<-viewed).ExitCode())
	assert.Equal(t, "ready\ngot hello\n", seen.String())

	record := second.report()
	assert.Equal(t, "5.0 failed 8", fmt.Sprint(record.Step, " ", record.State, " ", record.Tasks[0].Task))
	value(t, record.Tasks[0].Usage, cgroupacct.CPUUser)
	assert.Empty(t, record.Incomplete)
	left, err := os.ReadDir(state)
	require.NoError(t, err)
	assert.Empty(t, left)

	third := steprun(t, "-state", state, "-resume")
	third.exits(exitFailed)
	assert.NoFileExists(t, third.reportPath)
}

func TestResume(t *testing.T) {
	t.Parallel()
	checkResume(t)
}

func TestWatchCarriesOnAfterAResume(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	path := filepath.Join(dir, "progress")
	first := steprun(t, "-state", dir, "-watch", path, "-watch-every", "200ms", "-watch-misses", "10", "--",
		"sh", "-c", `echo ready; until [ -e "$0.stop" ]; do echo >>"$0"; sleep 0.1; done; exec sleep 600`, path)
	first.awaitLine("ready")
	first.kill()
	require.NoError(t, os.WriteFile(path+".stop", nil, 0o644))
	second := steprun(t, "-state", dir, "-resume")
	second.exits(exitStalled)
	assert.Equal(t, jobstep.StepStalled, second.report().State)
}

func TestResumeSaysWhichFlagsItIgnores(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	first := steprun(t, "-state", dir, "-watch-every", "1ms", "-watch-misses", "1", "--",
		"sh", "-c", `echo ready; until [ -s "$0" ]; do sleep 0.1; done; sleep 0.5`, dir+"/profile")
	first.awaitLine("ready")
	first.kill()
	// This watch would end the step at once, at the pace that the first steprun was given.
	second := steprun(t, "-state", dir, "-resume", "-profile", dir+"/profile", "-watch", dir+"/none", "-time", "1ms", "-job-mem", "2M", "-set", "AcctGatherTaskIOType=misspelt")
	second.exits(0)
	assert.Contains(t, second.stderr.String(), "-watch does nothing with -resume")
	assert.Contains(t, second.stderr.String(), "-time does nothing with -resume")
	assert.NotContains(t, second.stderr.String(), "-profile does nothing")
	assert.NotContains(t, second.stderr.String(), "going on without")
}

func TestKilledKeeperIsNoSuccess(t *testing.T) {
	t.Parallel()
	p := steprun(t, "-state", t.TempDir(), "--", "sh", "-c", "read go; kill -KILL $PPID; exec sleep 600")
	p.exits(exitFailed)
	assert.Equal(t, jobstep.StepLost, p.report().State)
}

func TestReportThatCannotBeWrittenIsKeptForAResume(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	steprun(t, "-state", dir, "-json", "/dev/full", "true").exits(exitFailed)
	second := steprun(t, "-state", dir, "-resume")
	second.exits(0)
	assert.Equal(t, jobstep.StepCompleted, second.report().State)
}

func TestSignalsEndAKeptStep(t *testing.T) {
	t.Parallel()
	checkSignal(t, syscall.SIGINT, "-state", t.TempDir())
}

func TestPlainResumeSendsTheResultsWhereTheyWereToGo(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	first := prepare(t, "-state", "state", "-json", "record", "-profile", "profile", "-listen", "unix:socket", "--",
		"sh", "-c", "echo ready; until [ -e go ]; do sleep 0.1; done")
	first.Dir = dir
	first.start().awaitLine("ready")
	first.kill()
	require.NoError(t, os.WriteFile(dir+"/go", nil, 0o644))

	second := prepare(t)
	second.Args, second.reportPath = []string{second.Path, asSteprun, "-state", dir + "/state", "-resume"}, dir+"/record"
	second.start().exits(0)
	assert.Equal(t, jobstep.StepCompleted, second.report().State)
	profile, err := os.ReadFile(dir + "/profile")
	require.NoError(t, err)
	assert.Contains(t, string(profile), `"final"`)
	assert.Contains(t, second.stderr.String(), "--connect unix:"+dir+"/socket")
	assert.NotContains(t, second.stderr.String(), "no effect")
}
