package native_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/testcert"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/internal/testkit/testbuf"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = time.Minute

var (
	stepID  = jobstep.MustStepID("42.0")
	success = attach.Status{Known: true}
	ownUID  = strconv.Itoa(os.Geteuid())
)

func eventually(t testing.TB, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, patience, 2*time.Millisecond)
}

// socketDir is short, unlike t.TempDir, since a socket's path is limited.
func socketDir(t testing.TB) string {
	dir, err := os.MkdirTemp("", "native") //nolint:usetesting // See above.
	require.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

func loadTLS(t testing.TB, files testcert.Files) *tls.Config {
	cfg, err := native.LoadTLS(files.Cert, files.Key, files.CA)
	require.NoError(t, err)
	return cfg
}

// A host is a server with one step.
type host struct {
	t      testing.TB
	server *native.Server
	step   *native.Step
	addr   string
}

// newHost listens on TCP if cfg has TLS. The step has task 0 unless told otherwise.
func newHost(t testing.TB, cfg native.ServerConfig, step native.StepConfig) *host {
	t.Helper()
	h := &host{t: t, addr: "127.0.0.1:0"}
	if cfg.TLS == nil {
		h.addr = "unix:" + filepath.Join(socketDir(t), "s")
	}
	if step.TaskIDs == nil {
		step.TaskIDs = []int{0}
	}
	var err error
	h.server, err = native.NewServer(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { h.server.Close() })
	h.step, err = h.server.AddStep(stepID, step)
	require.NoError(t, err)
	bound, err := h.server.Listen(h.addr)
	require.NoError(t, err)
	if cfg.TLS != nil {
		h.addr = bound.String()
	}
	return h
}

// A job is a real process that a host runs as a manager would.
type job struct {
	*native.Task
	pid            int
	stdout, stderr testbuf.Buffer // the manager's copies
	done           chan struct{}
}

func (h *host) run(id int, cfg native.TaskConfig, script string) *job {
	h.t.Helper()
	j := &job{done: make(chan struct{})}
	cmd := exec.Command("/bin/sh", "-c", script)
	cmd.Stdout, cmd.Stderr = &j.stdout, &j.stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	var err error
	j.Task, err = h.step.Connect(id, cmd, cfg)
	require.NoError(h.t, err)
	require.NoError(h.t, cmd.Start())
	j.Started(cmd.Process)
	j.pid = cmd.Process.Pid
	go func() {
		defer close(j.done)
		_ = cmd.Wait()
		assert.NoError(h.t, j.Exited(context.Background(), attach.StatusOf(cmd.ProcessState.Sys().(syscall.WaitStatus))))
	}()
	h.t.Cleanup(func() {
		_ = cmd.Process.Kill()
		h.server.Close()
		<-j.done
	})
	return j
}

func (h *host) sh(id int, script string) *job { return h.run(id, native.TaskConfig{}, script) }

func (j *job) wait(t testing.TB) {
	t.Helper()
	select {
	case <-j.done:
	case <-time.After(patience):
		t.Fatal("the job did not end")
	}
}

// A puppet is a task whose stdout the test writes itself.
type puppet struct {
	*os.File
	task *native.Task
}

func (h *host) puppet(id int, managerCopy io.Writer) puppet {
	cmd := &exec.Cmd{Path: "puppet", Stdin: strings.NewReader(""), Stdout: managerCopy}
	task, err := h.step.Connect(id, cmd, native.TaskConfig{})
	require.NoError(h.t, err)
	stdout, err := os.OpenFile(fmt.Sprint("/proc/self/fd/", cmd.Stdout.(*os.File).Fd()), os.O_WRONLY, 0)
	require.NoError(h.t, err)
	h.t.Cleanup(func() { stdout.Close() })
	task.Started(&os.Process{Pid: 1<<30 + id}) // above any real pid
	return puppet{stdout, task}
}

func (p puppet) exit(t testing.TB) {
	p.Close()
	assert.NoError(t, p.task.Exited(context.Background(), success))
}

func dial(t testing.TB, cfg native.Config, view attach.Config, hosts ...*host) (*attach.Session, error) {
	t.Helper()
	for _, h := range hosts {
		cfg.Addresses = append(cfg.Addresses, h.addr)
	}
	backend, err := native.NewBackend(cfg)
	require.NoError(t, err)
	session, err := attach.Open(t.Context(), backend, stepID, view)
	if err == nil {
		t.Cleanup(func() { session.Close() })
	}
	return session, err
}

// A viewer is a session whose output is gathered.
type viewer struct {
	*attach.Session
	stdout, stderr testbuf.Buffer
	notices        []attach.Event // to be read after wait
	result         attach.Result
	err            error
	done           chan struct{}
}

// attachTo does not read yet, so its viewer is a stalled one until start.
func attachTo(t testing.TB, cfg native.Config, view attach.Config, hosts ...*host) *viewer {
	t.Helper()
	session, err := dial(t, cfg, view, hosts...)
	require.NoError(t, err)
	return &viewer{Session: session, done: make(chan struct{})}
}

func watch(t testing.TB, hosts ...*host) *viewer {
	t.Helper()
	return attachTo(t, native.Config{}, attach.Config{}, hosts...).start()
}

func (v *viewer) start() *viewer {
	go func() {
		defer close(v.done)
		v.result, v.err = v.Copy(context.Background(), attach.CopyConfig{
			Stdout: &v.stdout, Stderr: &v.stderr, Notify: func(e attach.Event) { v.notices = append(v.notices, e) },
		})
	}()
	return v
}

func (v *viewer) wait(t testing.TB) attach.Result {
	t.Helper()
	select {
	case <-v.done:
	case <-time.After(patience):
		t.Fatal("the viewer did not finish")
	}
	require.NoError(t, v.err)
	return v.result
}

func (v *viewer) send(t testing.TB, text string) {
	t.Helper()
	require.NoError(t, v.WriteInput(t.Context(), []byte(text)))
}

// same is require.Equal without megabytes of difference.
func same(t testing.TB, want, got string) {
	t.Helper()
	require.True(t, want == got, "got %d bytes that differ from the %d wanted", len(got), len(want))
}
