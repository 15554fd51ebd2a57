package cgrouptest_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCrashKillsWhatTheKernelWould(t *testing.T) {
	t.Parallel()
	file, err := os.Create(filepath.Join(t.TempDir(), "output"))
	require.NoError(t, err)
	defer file.Close()
	master, terminal, err := pty.Open()
	require.NoError(t, err)
	defer master.Close()
	defer terminal.Close()

	const survives = syscall.SIGUSR1 // the test sends it after the crash
	for name, c := range map[string]struct {
		prepare func(*exec.Cmd)
		diesOf  syscall.Signal
	}{
		"file":      {func(cmd *exec.Cmd) { cmd.Stdout = file }, survives},
		"writer":    {func(cmd *exec.Cmd) { cmd.Stderr = new(bytes.Buffer) }, syscall.SIGKILL},
		"terminal":  {func(cmd *exec.Cmd) { cmd.Stdout = terminal }, syscall.SIGKILL},
		"Pdeathsig": {func(cmd *exec.Cmd) { cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }, syscall.SIGKILL},
	} {
		tree := cgrouptest.NewV2(t)
		node, err := cgroupacct.Open(tree.Config())
		require.NoError(t, err)
		step, err := node.Create(t.Context(), jobstep.MustStepID("1.0"), cgroupacct.StepConfig{})
		require.NoError(t, err)
		cmd := exec.Command("sleep", "600")
		c.prepare(cmd)
		require.NoError(t, step.Start(t.Context(), 0, cmd))

		tree.Crash()
		require.NoError(t, cmd.Process.Signal(survives))
		require.Error(t, cmd.Wait())
		assert.Equal(t, c.diesOf, cmd.ProcessState.Sys().(syscall.WaitStatus).Signal(), name)
	}
}
