package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/require"
)

const asSteprun = "-as-steprun"

func TestMain(m *testing.M) {
	supervisor.KeepIfAsked()
	workload.Main()
	if len(os.Args) > 1 && os.Args[1] == asSteprun {
		os.Args = slices.Delete(os.Args, 1, 2)
		main()
		os.Exit(0)
	}
	os.Exit(m.Run())
}

// process is one run of steprun.
type process struct {
	*exec.Cmd
	t          *testing.T
	stdout     *bufio.Reader
	stderr     bytes.Buffer
	reportPath string
}

// prepare writes no cgroup unless it is in the kernel lab.
func prepare(t *testing.T, args ...string) *process {
	self, err := os.Executable()
	require.NoError(t, err)
	p := &process{t: t, reportPath: filepath.Join(t.TempDir(), "report.json")}
	flags := []string{asSteprun, "-json", p.reportPath}
	if os.Getenv("KERNEL_LAB") == "" {
		flags = append(flags, "-set", "JobAcctGatherType=linux")
	}
	p.Cmd = exec.Command(self, append(flags, args...)...)
	p.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	p.Stderr = &p.stderr
	return p
}

func (p *process) start() *process {
	output, stdout, err := os.Pipe()
	require.NoError(p.t, err)
	defer stdout.Close()
	require.NoError(p.t, output.SetReadDeadline(time.Now().Add(2*time.Minute)))
	p.Stdout, p.stdout = stdout, bufio.NewReader(output)
	require.NoError(p.t, p.Start())
	p.t.Cleanup(func() {
		_ = p.Process.Kill()
		_ = output.Close()
	})
	return p
}

func steprun(t *testing.T, args ...string) *process { return prepare(t, args...).start() }

func (p *process) awaitLine(want string) {
	p.t.Helper()
	line, err := p.stdout.ReadString('\n')
	require.NoError(p.t, err)
	require.Equal(p.t, want+"\n", line)
}

// exits returns the rest of stdout, which ends only once every descendant has.
func (p *process) exits(status int) string {
	p.t.Helper()
	output, err := io.ReadAll(p.stdout)
	require.NoError(p.t, err)
	_ = p.Wait()
	require.Equal(p.t, status, p.ProcessState.ExitCode(), p.stderr.String())
	return string(output)
}

func (p *process) report() (report supervisor.Record) {
	p.t.Helper()
	data, err := os.ReadFile(p.reportPath)
	require.NoError(p.t, err)
	require.NoError(p.t, json.Unmarshal(data, &report))
	return report
}

func value(t *testing.T, usage jobstep.Usage, m jobstep.Metric) uint64 {
	t.Helper()
	value, ok := usage.Get(m)
	require.True(t, ok, "%s is missing from %s", m.Name, usage)
	return value
}

// doing returns the arguments that have steprun run a workload.
func doing(actions ...string) []string {
	return append([]string{"--"}, workload.Command(actions...).Args...)
}
