package main

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/attach/native"
)

// inShell runs script under job control, with $VIEW as stepattach attached to n.
func inShell(t *testing.T, n *node, script string) *window {
	p := command(t, "bash", "-mc", script)
	p.Env = append(p.Env, fmt.Sprint("VIEW=", program, " ", n.flag, " ", step))
	return runInWindow(t, p)
}

// flood waits for a line and then prints more than any buffer on the way holds.
const flood = `echo ready >&2; read go; head -c 5000000 /dev/zero; echo printed >&2; read status; exit $status`

func lossless(t *testing.T, task native.TaskConfig, script string) *node {
	return startNode(t, "n1", native.StepConfig{BufferSize: 1 << 20, AllowLossless: true}, task, script)
}

func TestCtrlZIsRefusedIfTheTasksWouldWait(t *testing.T) {
	t.Parallel()
	w := inShell(t, lossless(t, native.TaskConfig{}, flood), `$VIEW --lossless >/dev/null; exit`)
	w.stdout.Await(t, "ready")
	w.press("\x1a")
	w.stdout.Await(t, "not suspending")
	w.press("\r")
	w.stdout.Await(t, "printed")
	w.press("7\r")
	w.exitsRestored(7)
}

func TestCtrlZSuspendsAHarmlessViewer(t *testing.T) {
	t.Parallel()
	n := lossless(t, native.TaskConfig{}, `echo ready; read status; exit $status`)
	w := inShell(t, n, `$VIEW; echo status $?; fg; exit`)
	w.stdout.Await(t, "ready")
	w.press("\x1a")
	w.stdout.Await(t, fmt.Sprint("status ", 128+int(syscall.SIGTSTP)))
	w.press("7\r")
	w.exitsRestored(7)
}

func TestBackgroundWriteDoesNotStopAViewerThatTasksWaitFor(t *testing.T) {
	t.Parallel()
	n := lossless(t, native.TaskConfig{}, flood)
	w := inShell(t, n, `stty tostop; printf '\n7\n' | $VIEW --lossless >/dev/null & wait $!`)
	w.stdout.Await(t, "printed")
	w.exits(7)
}

func TestViewerOfASuspendedScriptLeavesTypingToTheShell(t *testing.T) {
	t.Parallel()
	n := lossless(t, native.TaskConfig{}, `echo ready; read line; echo "task got $line"; read line`)
	// The shell reads late, so that the viewer has every chance to be first.
	w := inShell(t, n, `sh -c '$VIEW --lossless; exit'; echo prompt; sleep 1; read line; echo "shell got $line"; fg; exit`)
	w.stdout.Await(t, "ready")
	w.press("\x1a")
	w.stdout.Await(t, "prompt")
	w.press("one\r")
	w.stdout.Await(t, " got one")
	require.Contains(t, w.stdout.String(), "shell got one")
	w.press("two\r")
	w.stdout.Await(t, "task got two")
	w.press("\r")
	w.exitsRestored(0)
}

func TestPtyWaitsForTheForeground(t *testing.T) {
	t.Parallel()
	n := lossless(t, native.TaskConfig{Terminal: true}, `echo ready; read go; stty size; read go; exit 7`)
	w := inShell(t, n, `$VIEW --lossless --pty & echo pid $!; read go; fg; exit`)
	w.stdout.Await(t, "ready")
	require.Equal(t, w.original, w.modes())
	w.press("\r")
	w.awaitRaw()
	w.press("\r")
	w.stdout.Await(t, "40 100")

	_, pid, _ := strings.Cut(w.stdout.String(), "pid ")
	var viewer int
	_, err := fmt.Sscan(pid, &viewer)
	require.NoError(t, err)
	require.NoError(t, syscall.Kill(viewer, syscall.SIGTSTP))
	w.stdout.Await(t, "not suspending")
	w.press("\r")
	w.exitsRestored(7)
}
