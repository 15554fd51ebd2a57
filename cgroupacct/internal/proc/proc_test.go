package proc

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func FuzzParseStat(f *testing.F) {
	f.Add("a) Z 9 (b", uint64(77))
	f.Fuzz(func(t *testing.T, name string, birth uint64) {
		parseStat([]byte(name))
		stat, ok := parseStat(fmt.Appendf(nil, "1 (%s) S 4 5 6 7 -1 9 10 11 12 13 14 15 16 17 -18 -19 20 21 %d 23 24 25 0 27\n", name, birth))
		require.True(t, ok)
		require.Equal(t, Stat{Process{0, birth}, 4, 'S', 20, true, Counters{14 * tick, 15 * tick, 12}, Counters{16 * tick, 17 * tick, 13}}, stat)
	})
}

func FuzzEnvironment(f *testing.F) {
	f.Add("AB=1\x00A", "b=c")
	f.Fuzz(func(t *testing.T, others, value string) {
		value, _, _ = strings.Cut(value, "\x00")
		before := Environment(others).Values("A")
		require.Equal(t, append(before, value), Environment(others+"\x00A="+value+"\x00AA=\x00").Values("A"))
	})
}

func TestLargeEnvironmentIsReadWhole(t *testing.T) {
	large := strings.Repeat("x", 100_000)
	cmd := exec.Command("/bin/sh", "-c", "echo; read line")
	cmd.Env = []string{"A=" + large, "B=" + large, "C=last"}
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	defer func() { _, _ = stdin.Close(), cmd.Wait() }()
	_, err = stdout.Read(make([]byte, 1)) // its exec is over
	require.NoError(t, err)

	environment, err := ReadEnvironment(cmd.Process.Pid)
	require.NoError(t, err)
	require.Equal(t, []string{"last"}, environment.Values("C"))
}

// BenchmarkReadStat gives the reason for a parser of our own.
func BenchmarkReadStat(b *testing.B) {
	self, err := procfs.Self()
	require.NoError(b, err)
	b.Run("jobstep", func(b *testing.B) {
		for b.Loop() {
			_, err = ReadStat(self.PID)
		}
		require.NoError(b, err)
	})
	b.Run("procfs", func(b *testing.B) {
		for b.Loop() {
			_, err = self.Stat()
		}
		require.NoError(b, err)
	})
}

func TestAReusedPidIsNotSignalled(t *testing.T) {
	cmd := exec.Command("sleep", "600")
	require.NoError(t, cmd.Start())
	defer func() { _ = cmd.Process.Kill() }()
	process, err := Identify(cmd.Process.Pid)
	require.NoError(t, err)
	earlier := Process{Pid: process.Pid, Birth: process.Birth - 1}
	require.ErrorIs(t, earlier.Signal(unix.SIGKILL), unix.ESRCH)

	require.NoError(t, process.Signal(unix.SIGTERM))
	AwaitExit(process.Pid)
	require.ErrorIs(t, process.Check(), unix.ESRCH, "a zombie has ended")
	require.EqualError(t, cmd.Wait(), "signal: terminated")
}
