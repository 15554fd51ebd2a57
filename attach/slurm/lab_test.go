package slurm

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/internal/testkit/testbuf"
)

// The lab tests run against real daemons: internal/lab/slurm-test SUITE ./attach/slurm.
// Node n4 is kept for the tests that break it.

const labPatience = 2 * time.Minute

func needLab(t testing.TB) {
	if os.Getenv("SLURM_LAB") == "" {
		t.Skip("needs internal/lab/slurm-test")
	}
	require.NotZero(t, os.Geteuid(), "the lab tests must run as an ordinary user")
	require.FileExists(t, os.Getenv("JOBSTEP_TEST_STEPATTACH"))
}

func inLab(t *testing.T) {
	needLab(t)
	t.Parallel()
}

// release returns Slurm's own, such as "24.11.5", which compares as a string.
func release(t testing.TB) string { return strings.Fields(output(t, "srun", "-V"))[1] }

func output(t testing.TB, name string, args ...string) string {
	p := start(t, exec.Command(name, args...))
	require.Zero(t, p.wait(), "%s: %s", name, p.stderr.String())
	return strings.TrimSpace(p.stdout.String())
}

func await(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(labPatience); !done(); time.Sleep(20 * time.Millisecond) {
		require.False(t, time.Now().After(deadline), "gave up waiting for %s", what)
	}
}

type process struct {
	t              testing.TB
	cmd            *exec.Cmd
	stdin          io.WriteCloser // open and silent until the test says otherwise
	stdout, stderr testbuf.Buffer
	done           chan struct{}
}

// start connects those of cmd's streams that are not set.
func start(t testing.TB, cmd *exec.Cmd) *process {
	p := &process{t: t, cmd: cmd, done: make(chan struct{})}
	if cmd.Stdin == nil {
		var err error
		p.stdin, err = cmd.StdinPipe()
		require.NoError(t, err)
	}
	if cmd.Stdout == nil {
		cmd.Stdout = &p.stdout
	}
	if cmd.Stderr == nil {
		cmd.Stderr = &p.stderr
	}
	cmd.WaitDelay = 10 * time.Second
	require.NoError(t, cmd.Start())
	go func() { _ = cmd.Wait(); close(p.done) }()
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		<-p.done
		if t.Failed() {
			t.Logf("%.200s\nstdout: %.500q\nstderr: %.1000q", cmd, p.stdout.String(), p.stderr.String())
		}
	})
	return p
}

func (p *process) endsWithin(d time.Duration) bool {
	select {
	case <-p.done:
		return true
	case <-time.After(d):
		return false
	}
}

func (p *process) wait() int {
	p.t.Helper()
	require.True(p.t, p.endsWithin(labPatience), "%s did not end", p.cmd.Path)
	return p.cmd.ProcessState.ExitCode()
}

// sees waits until the process has printed text n times. A node's replay shows
// that the viewer is attached to it.
func (p *process) sees(text string, n int) *process {
	p.t.Helper()
	await(p.t, fmt.Sprintf("%q from %s", text, p.cmd.Path), func() bool {
		ended := p.endsWithin(0)
		seen := strings.Count(p.stdout.String()+p.stderr.String(), text) >= n
		require.True(p.t, seen || !ended, "%s ended without printing %q", p.cmd.Path, text)
		return seen
	})
	return p
}

func (p *process) types(text string) {
	_, err := io.WriteString(p.stdin, text)
	require.NoError(p.t, err)
}

// fails waits for a status other than 0, and a message that matches pattern.
func (p *process) fails(pattern string) {
	p.t.Helper()
	assert.Positive(p.t, p.wait())
	assert.Regexp(p.t, pattern, p.stderr.String())
}

// A labStep is a running step whose script can wait at gates.
type labStep struct {
	t    testing.TB
	dir  string
	id   string
	srun *process
}

// In a script, $ID is the task's id, and "gate NAME" waits for s.open(NAME).
const prelude = `ID=$SLURM_PROCID
gate() { until [ -e "$1" ] || [ ! -e task ]; do sleep 0.05; done; }
echo "${SLURM_STEP_NUM_TASKS:-1}" >tasks.$ID
echo "$SLURM_JOB_ID.$SLURM_STEP_ID" >id.$ID
`

func prepare(t testing.TB, script string) *labStep {
	s := &labStep{t: t, dir: t.TempDir()}
	s.write("task", prelude+script)
	return s
}

// launch runs script under srun with the given options.
func launch(t testing.TB, options, script string) *labStep {
	return prepare(t, script).run(srunCommand(options))
}

func srunCommand(options string) *exec.Cmd {
	if !strings.Contains(options, "-w") {
		options += " --exclude=n4"
	}
	return exec.Command("srun", append(strings.Fields(options), "bash", "task")...)
}

func (s *labStep) run(cmd *exec.Cmd) *labStep {
	s.startSrun(cmd)
	// A waiting srun dies of a late message for an earlier one that had its port.
	if s.srun.endsWithin(0) && strings.Contains(s.srun.stderr.String(), "spurious message type") {
		again := exec.Command(cmd.Path, cmd.Args[1:]...)
		again.Env, again.SysProcAttr = cmd.Env, cmd.SysProcAttr
		s.startSrun(again)
	}
	s.id = s.read("id.0")
	s.t.Cleanup(func() { _ = exec.Command("scancel", jobstep.MustStepID(s.id).Job()).Run() })
	s.awaitOtherTasks()
	return s
}

// startSrun returns when the first task runs, or srun has ended.
func (s *labStep) startSrun(cmd *exec.Cmd) {
	cmd.Dir = s.dir
	s.srun = start(s.t, cmd)
	await(s.t, "the step's start", func() bool {
		_, err := os.Stat(filepath.Join(s.dir, "id.0"))
		return err == nil || s.srun.endsWithin(0)
	})
}

// awaitOtherTasks is for sattach, which gives up on a node whose tasks have yet to
// start. It fails nothing, since the parts of a heterogeneous step may share ids.
func (s *labStep) awaitOtherTasks() {
	tasks, _ := strconv.Atoi(s.read("tasks.0"))
	for deadline := time.Now().Add(15 * time.Second); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		started, _ := filepath.Glob(filepath.Join(s.dir, "id.*"))
		if len(started) >= tasks {
			return
		}
	}
}

func (s *labStep) write(name, text string) {
	require.NoError(s.t, os.WriteFile(filepath.Join(s.dir, name), []byte(text), 0o644))
}

// read waits for a line that a task wrote to a file.
func (s *labStep) read(name string) string {
	var data []byte
	await(s.t, "the file "+name, func() bool {
		ended := s.srun.endsWithin(0) && !s.srun.cmd.ProcessState.Success()
		data, _ = os.ReadFile(filepath.Join(s.dir, name))
		require.False(s.t, ended && len(data) == 0, "the step failed")
		return bytes.HasSuffix(data, []byte("\n"))
	})
	return strings.TrimSpace(string(data))
}

func (s *labStep) open(gate string) { s.write(gate, "") }

// viewer returns the command of "stepattach" or "sattach".
func viewer(program string, args ...string) *exec.Cmd {
	if program == "stepattach" {
		program = os.Getenv("JOBSTEP_TEST_STEPATTACH")
	}
	return exec.Command(program, args...)
}

func (s *labStep) view(program string, options ...string) *process {
	return start(s.t, viewer(program, append(options, s.id)...))
}

// viewBoth attaches stepattach and sattach, and waits until each has shown "ready" n times.
func (s *labStep) viewBoth(n int, options ...string) (ours, theirs *process) {
	s.srun.sees("ready", n)
	ours, theirs = s.view("stepattach", options...), s.view("sattach", options...)
	return ours.sees("ready", n), theirs.sees("ready", n)
}

// attach uses the library.
func (s *labStep) attach(cfg Config) *attach.Session {
	b, err := Open(cfg)
	require.NoError(s.t, err)
	session, err := attach.Open(s.t.Context(), b, jobstep.MustStepID(s.id), attach.Config{})
	require.NoError(s.t, err)
	s.t.Cleanup(func() { session.Close() })
	return session
}

func copyAll(t testing.TB, session *attach.Session) (attach.Result, []string) {
	ctx, cancel := context.WithTimeout(t.Context(), labPatience)
	defer cancel()
	var out testbuf.Buffer
	result, err := session.Copy(ctx, attach.CopyConfig{Stdout: &out, Stderr: &out, Label: true})
	require.NoError(t, err)
	return result, out.SortedLines()
}

// labConf returns the lab's slurm.conf without the lines that start with drop,
// and with more lines at the end.
func labConf(t testing.TB, drop string, more ...string) string {
	text, err := os.ReadFile(os.Getenv("SLURM_CONF"))
	require.NoError(t, err)
	lines := slices.DeleteFunc(strings.Split(string(text), "\n"), func(line string) bool { return drop != "" && strings.HasPrefix(line, drop) })
	return strings.Join(append(lines, more...), "\n")
}
