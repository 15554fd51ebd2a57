package main

import (
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/attach/native"
)

// A window is a real terminal with stepattach in it. The screen is its stdout.
type window struct {
	*process
	master, slave *os.File
	original      unix.Termios
}

func openWindow(t *testing.T, args ...string) *window { return runInWindow(t, stepattach(t, args...)) }

func runInWindow(t *testing.T, p *process) *window {
	blocking, slave, err := pty.Open()
	require.NoError(t, err)
	defer blocking.Close()
	require.NoError(t, pty.Setsize(slave, &pty.Winsize{Rows: 40, Cols: 100}))
	// Only a descriptor that does not block can be closed during a read.
	fd, err := unix.FcntlInt(blocking.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	require.NoError(t, err)
	require.NoError(t, unix.SetNonblock(fd, true))
	w := &window{process: p, master: os.NewFile(uintptr(fd), "master"), slave: slave}
	t.Cleanup(func() {
		w.master.Close()
		slave.Close()
	})
	w.original = w.modes()
	w.Stdin, w.Stdout, w.Stderr = slave, slave, slave
	w.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	w.start()
	go func() { _, _ = io.Copy(&w.stdout, w.master) }()
	return w
}

func (w *window) modes() unix.Termios {
	modes, err := unix.IoctlGetTermios(int(w.slave.Fd()), unix.TCGETS)
	require.NoError(w.t, err)
	return *modes
}

func (w *window) awaitRaw() {
	eventually(w.t, func() bool { return w.modes().Lflag&(unix.ICANON|unix.ECHO|unix.ISIG) == 0 })
}

func (w *window) press(keys string) { typeText(w.t, w.master, keys) }

func (w *window) exitsRestored(status int) {
	w.t.Helper()
	w.exits(status)
	require.Equal(w.t, w.original, w.modes())
}

func terminals(t *testing.T, script string, ids ...int) *node {
	return startNode(t, "n1", native.StepConfig{TaskIDs: ids}, native.TaskConfig{Terminal: true}, script)
}

func TestPtySession(t *testing.T) {
	t.Parallel()
	n := terminals(t, `trap 'exit 9' INT; printf "task$TASK> "; while :; do stty size; sleep 0.05; done`, 0, 1)
	w := openWindow(t, n.flag, "--pty-task=1")
	w.stdout.Await(t, "task1> ")
	w.stdout.Await(t, "40 100\r\n")
	require.NoError(t, pty.Setsize(w.slave, &pty.Winsize{Rows: 50, Cols: 132}))
	w.stdout.Await(t, "50 132\r\n")

	w.signal(syscall.SIGTSTP)
	w.awaitStopped()
	require.Equal(t, w.original, w.modes())
	w.signal(syscall.SIGCONT)
	w.awaitRaw()

	w.press("\x03")
	w.stdout.Await(t, "stepattach: error: task 1 exited with exit code 9\r\n")
	require.NoError(t, syscall.Kill(n.pids[0], syscall.SIGINT))
	w.exitsRestored(9)
	require.NotContains(t, w.stdout.String(), "task0")
	require.NotContains(t, w.stdout.String(), "\r\r")
}

func TestPtyIsRestoredOnEveryWayOut(t *testing.T) {
	t.Parallel()
	bySignal := func(sig syscall.Signal) func(*window, *node) { return func(w *window, _ *node) { w.signal(sig) } }
	for name, c := range map[string]struct {
		flag   string
		leave  func(*window, *node)
		status int
	}{
		"detach key":  {"-v", func(w *window, _ *node) { w.press("\x1d") }, 0},
		"another key": {"--detach-key=ctrl-q", func(w *window, _ *node) { w.press("\x11") }, 0},
		"read-only":   {"--read-only", func(w *window, _ *node) { w.press("\x03") }, 0},
		"task ends":   {"--detach-key=none", func(w *window, _ *node) { w.press("\x1d\r\x04") }, 5},
		"SIGTERM":     {"-Q", bySignal(syscall.SIGTERM), 143},
		"SIGHUP":      {"-Q", bySignal(syscall.SIGHUP), 129},
		"SIGQUIT":     {"-Q", bySignal(syscall.SIGQUIT), 131},
		"SIGABRT":     {"-Q", bySignal(syscall.SIGABRT), 134},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := terminals(t, `cat; exit 5`)
			w := openWindow(t, n.flag, "--pty", c.flag)
			w.awaitRaw()
			c.leave(w, n)
			w.exitsRestored(c.status)
			if c.status == 0 || c.status > 128 {
				stepattach(t, n.flag).withInput("still here\n").exits(5)
				require.Contains(t, n.output.String(), "still here")
			}
		})
	}
	t.Run("node lost", func(t *testing.T) {
		t.Parallel()
		// A task that died of the hang-up could still have its status told.
		n := terminals(t, `trap '' HUP; echo ready; exec sleep 600`)
		w := openWindow(t, n.flag, "--pty", "-Q")
		w.awaitRaw()
		w.stdout.Await(t, "ready")
		n.server.Close()
		w.exitsRestored(1)
	})
}

func TestDetachKeyWorksWhileTheTaskIgnoresInput(t *testing.T) {
	t.Parallel()
	w := openWindow(t, terminals(t, `stty raw -echo; echo ready; exec sleep 600`).flag, "--pty")
	w.stdout.Await(t, "ready")
	w.press(strings.Repeat("x", 400_000) + "\x1d")
	w.exitsRestored(0)
}

func TestPtyOnAStepWithoutTerminal(t *testing.T) {
	t.Parallel()
	w := openWindow(t, tasks(t, `tr a-z A-Z`).flag, "--pty")
	w.stdout.Await(t, "has no terminal")
	w.press("abc\r\x04")
	w.stdout.Await(t, "ABC\r\n")
	w.exitsRestored(0)
}

func TestClosingTheWindowLeavesStdinOpen(t *testing.T) {
	t.Parallel()
	n := tasks(t, `cat`)
	w := openWindow(t, n.flag)
	w.press("one\r")
	n.output.Await(t, "one\n")
	w.master.Close()
	_ = w.Wait()
	require.Equal(t, "one\ntwo\n", stepattach(t, n.flag).withInput("two\n").exits(0).stdout.String())
}
