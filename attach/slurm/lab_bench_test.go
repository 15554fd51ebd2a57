package slurm

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	streamTasks = 4
	streamLines = 500_000 // for each task, of 80 bytes
)

// BenchmarkLabStream has each client carry 160 MB from four tasks on two nodes.
// Time runs from the first write to the last byte read; CPU time and memory are
// those of the client's whole process.
func BenchmarkLabStream(b *testing.B) {
	needLab(b)
	lines := filepath.Join(b.TempDir(), "lines")
	require.NoError(b, os.WriteFile(lines, bytes.Repeat([]byte(strings.Repeat("x", 79)+"\n"), streamLines), 0o644))
	for _, mode := range []struct {
		name    string
		options []string
	}{{"plain", nil}, {"labelled", []string{"-l"}}} {
		for _, client := range [][2]string{{"jobstep", "stepattach"}, {"sattach", "sattach"}} {
			b.Run(mode.name+"/"+client[0], func(b *testing.B) {
				b.SetBytes(streamTasks * streamLines * 80)
				b.StopTimer()
				var cpu time.Duration
				var peak float64
				for range b.N {
					used, resident := carryStream(b, lines, client[1], mode.options)
					cpu, peak = cpu+used, max(peak, resident)
				}
				b.ReportMetric(cpu.Seconds()/float64(b.N), "cpu-s/op")
				b.ReportMetric(peak, "peak-MiB")
			})
		}
	}
}

func carryStream(b *testing.B, lines, program string, options []string) (cpu time.Duration, peakMiB float64) {
	null, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	require.NoError(b, err)
	defer null.Close()
	cmd := srunCommand(fmt.Sprint("-N2 --ntasks-per-node=2 -n", streamTasks))
	cmd.Stdout = null
	s := prepare(b, `echo ready >&2; read -r; dd status=none bs=40000 if=`+lines+`; echo '$'; read -r`).run(cmd)

	r, w, err := os.Pipe()
	require.NoError(b, err)
	defer r.Close()
	require.NoError(b, r.SetReadDeadline(time.Now().Add(labPatience)))
	cmd = viewer(program, append(options, s.id)...)
	cmd.Stdout = w
	s.srun.sees("ready", streamTasks)
	p := start(b, cmd).sees("ready", streamTasks)
	w.Close()

	buffer := make([]byte, 1<<20)
	payload := 0
	b.StartTimer()
	s.srun.types("\n")
	for ended := 0; ended < streamTasks; {
		n, err := r.Read(buffer)
		require.NoError(b, err)
		ended += bytes.Count(buffer[:n], []byte("$"))
		payload += bytes.Count(buffer[:n], []byte("x"))
	}
	b.StopTimer()
	require.Equal(b, streamTasks*streamLines*79, payload)

	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
	require.NoError(b, err)
	kiB, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]))
	require.NoError(b, err)
	s.srun.types("\n")
	require.Zero(b, p.wait())
	s.srun.wait()
	return p.cmd.ProcessState.UserTime() + p.cmd.ProcessState.SystemTime(), float64(kiB) / 1024
}
