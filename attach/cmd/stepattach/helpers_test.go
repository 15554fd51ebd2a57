package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/internal/testkit/testbuf"
)

const (
	patience = time.Minute
	step     = "42.0"
	// nodeVariable makes the test binary a node; see runNode.
	nodeVariable = "STEPATTACH_TEST_NODE"
)

// workDir holds the program and the sockets. Any user can enter it, and its
// path is short.
var workDir, program string

func TestMain(m *testing.M) {
	if os.Getenv(nodeVariable) != "" {
		fmt.Fprintln(os.Stderr, runNode(os.Args[1:]))
		return
	}
	// Under nohup or "&" the programs we start would inherit these as ignored.
	for _, sig := range []os.Signal{syscall.SIGHUP, syscall.SIGINT} {
		if signal.Ignored(sig) {
			signal.Notify(make(chan os.Signal, 1), sig)
		}
	}
	if err := build(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	goleak.VerifyTestMain(m, goleak.Cleanup(func(status int) {
		os.RemoveAll(workDir)
		os.Exit(status)
	}))
}

func build() (err error) {
	if workDir, err = os.MkdirTemp("", "stepattach"); err != nil {
		return err
	}
	program = filepath.Join(workDir, "stepattach")
	cmd := exec.Command("go", "build", "-buildvcs=false", "-o", program)
	cmd.Env, cmd.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	if err := cmd.Run(); err != nil {
		return err
	}
	return os.Chmod(workDir, 0o755)
}

func needLab(t *testing.T) {
	if os.Getenv("JOBSTEP_TEST_ATTACH") == "" {
		t.Skip("needs root, ip and gdb; set JOBSTEP_TEST_ATTACH=1")
	}
}

func eventually(t testing.TB, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, patience, 5*time.Millisecond)
}

// A node is a manager in this process.
type node struct {
	server *native.Server
	step   *native.Step
	flag   string // connects to it
	pids   []int
	output testbuf.Buffer // the manager's copy of all stdout
	tasks  sync.WaitGroup
}

// startNode runs script, with $TASK set, for each of cfg.TaskIDs or for task 0.
func startNode(t testing.TB, name string, cfg native.StepConfig, task native.TaskConfig, script string) *node {
	t.Helper()
	if cfg.TaskIDs == nil {
		cfg.TaskIDs = []int{0}
	}
	dir, err := os.MkdirTemp(workDir, "") //nolint:usetesting // See workDir.
	require.NoError(t, err)
	require.NoError(t, os.Chmod(dir, 0o755))
	n := &node{flag: "--connect=unix:" + dir + "/s"}
	n.server, err = native.NewServer(native.ServerConfig{Node: name, Linger: time.Millisecond})
	require.NoError(t, err)
	t.Cleanup(func() {
		n.server.Close()
		n.tasks.Wait()
	})
	n.step, err = n.server.AddStep(jobstep.MustStepID(step), cfg)
	require.NoError(t, err)
	for _, id := range cfg.TaskIDs {
		require.NoError(t, n.start(t.Context(), id, task, script))
	}
	_, err = n.server.Listen("unix:" + dir + "/s")
	require.NoError(t, err)
	return n
}

func (n *node) start(ctx context.Context, id int, cfg native.TaskConfig, script string) error {
	cmd := exec.CommandContext(ctx, "/bin/sh", "-c", script)
	cmd.Env, cmd.Stdout = append(os.Environ(), fmt.Sprint("TASK=", id)), &n.output
	task, err := n.step.Connect(id, cmd, cfg)
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	task.Started(cmd.Process)
	n.pids = append(n.pids, cmd.Process.Pid)
	n.tasks.Go(func() {
		_ = cmd.Wait()
		_ = task.Exited(context.Background(), attach.StatusOf(cmd.ProcessState.Sys().(syscall.WaitStatus)))
	})
	return nil
}

func tasks(t testing.TB, script string, ids ...int) *node {
	t.Helper()
	return startNode(t, "n1", native.StepConfig{TaskIDs: ids}, native.TaskConfig{}, script)
}

// A process is a program under test. Its stdin is /dev/null unless set.
type process struct {
	*exec.Cmd
	t              testing.TB
	stdout, stderr testbuf.Buffer
}

func command(t testing.TB, name string, args ...string) *process {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	p := &process{Cmd: exec.CommandContext(ctx, name, args...), t: t}
	p.Stdout, p.Stderr, p.WaitDelay = &p.stdout, &p.stderr, 5*time.Second
	p.Env = append(os.Environ(), "SLURM_EXIT_ERROR=", "SLURM_CONF="+os.DevNull) // never this host's cluster
	t.Cleanup(func() {
		cancel()
		_ = p.Wait()
	})
	return p
}

func stepattach(t testing.TB, args ...string) *process {
	return command(t, program, append(args, step)...)
}

func (p *process) withInput(text string) *process {
	p.Stdin = strings.NewReader(text)
	return p
}

func (p *process) keyboard() io.WriteCloser {
	pipe, err := p.StdinPipe()
	require.NoError(p.t, err)
	return pipe
}

func (p *process) start() *process {
	p.t.Helper()
	require.NoError(p.t, p.Start())
	return p
}

func (p *process) signal(sig syscall.Signal) { require.NoError(p.t, p.Process.Signal(sig)) }

func (p *process) awaitStopped() {
	eventually(p.t, func() bool {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.Process.Pid))
		return err == nil && strings.Contains(string(stat), ") T ")
	})
}

// exits runs the process, unless it has been started, and checks how it ends.
func (p *process) exits(status int, messages ...string) *process {
	p.t.Helper()
	if p.Process == nil {
		p.start()
	}
	_ = p.Wait()
	require.Equal(p.t, status, p.ProcessState.ExitCode(), "stderr: %s", p.stderr.String())
	for _, message := range messages {
		require.Contains(p.t, p.stderr.String(), message)
	}
	return p
}

func typeText(t testing.TB, w io.Writer, text string) {
	_, err := io.WriteString(w, text)
	require.NoError(t, err)
}
