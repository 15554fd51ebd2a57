package stdio

import (
	"context"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/internal/testkit/testbuf"
)

// A shell is a script that runs on a terminal, in a directory of its own.
type shell struct {
	*Terminal
	t      *testing.T
	ctx    context.Context
	cmd    *exec.Cmd
	output testbuf.Buffer
	ended  chan bool
}

func startShell(t *testing.T, rows, columns uint16, script string) *shell {
	terminal, err := openTerminal(rows, columns)
	require.NoError(t, err)
	t.Cleanup(terminal.Close)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	s := &shell{Terminal: terminal, t: t, ctx: ctx, cmd: exec.CommandContext(ctx, "sh", "-c", script)}
	s.cmd.Dir = t.TempDir()
	s.cmd.Env = append(os.Environ(), "TERM=dumb", "HISTFILE=/dev/null")
	s.cmd.Stdin, s.cmd.Stdout, s.cmd.Stderr = terminal.slave, terminal.slave, terminal.slave
	s.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	require.NoError(t, s.cmd.Start())
	s.ended = start(NewRelay(terminal.master, &s.output, nil))
	return s
}

// finish types text, ends the input, and returns the exit code.
func (s *shell) finish(text string) int {
	require.NoError(s.t, s.WriteInput(s.ctx, []byte(text)))
	require.NoError(s.t, s.CloseInput(s.ctx))
	_ = s.cmd.Wait()
	require.NoError(s.t, s.ctx.Err(), "the task hung")
	s.Release()
	require.True(s.t, <-s.ended)
	return s.cmd.ProcessState.ExitCode()
}

func TestTerminalSize(t *testing.T) {
	t.Parallel()
	s := startShell(t, 50, 132, `stty size; read go; stty size`)
	s.output.Await(t, "50 132")
	require.NoError(t, s.Resize(10, 20))
	s.finish("\n")
	require.Contains(t, s.output.String(), "10 20")
	require.NoError(t, s.WriteInput(t.Context(), []byte("dropped")))

	s = startShell(t, 0, 0, `stty size`)
	s.finish("")
	require.Contains(t, s.output.String(), "24 80")
}

func TestLongLinesArriveWhole(t *testing.T) {
	t.Parallel()
	var text string
	for _, length := range []int{longLine - 1, longLine, longLine + 1, 4095, 4096, 6000, 100_000, 2 * longLine} {
		text += "\n" + strings.Repeat("é", length/2) + strings.Repeat("x", length%2)
	}
	for name, script := range map[string]string{
		"canonical":              `echo ready; cat >got`,
		"raw":                    `stty raw; echo ready; head >got -c ` + strconv.Itoa(len(text)),
		"raw and then canonical": `stty -icanon; echo ready; dd bs=1 count=10 of=got; stty icanon; cat >>got`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := startShell(t, 0, 0, script)
			s.output.Await(t, "ready")
			require.Zero(t, s.finish(text))
			got, err := os.ReadFile(s.cmd.Dir + "/got")
			require.NoError(t, err)
			require.True(t, text == string(got), "got %d bytes of %d", len(got), len(text))
		})
	}
}

func TestEndOfInputEndsEveryReader(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ script, typed string }{
		"one reader after another":     {`cat; cat; cat; exit 3`, "text"},
		"a shell that starts later":    {`read go; exec bash --norc`, "\n(exit 3)\n"},
		"a shell's unfinished command": {`read go; exec bash --norc`, "\n(exit 3)"},
		"a shell in a shell":           {`exec bash --norc`, "bash --norc\n(exit 3)\n"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			require.Equal(t, 3, startShell(t, 0, 0, c.script).finish(c.typed))
		})
	}
}

func TestMoreInputTakesBackItsEnd(t *testing.T) {
	t.Parallel()
	s := startShell(t, 0, 0, `exec sleep 600`)
	require.NoError(t, s.CloseInput(t.Context()))
	require.NotNil(t, s.stopRepeating)
	require.NoError(t, s.WriteInput(t.Context(), []byte("more")))
	require.Nil(t, s.stopRepeating)
	s.Close()
	require.ErrorContains(t, s.cmd.Wait(), "hangup")
	<-s.ended
}
