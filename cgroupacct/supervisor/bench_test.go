package supervisor_test

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/require"
)

// withStepKeeper returns a supervisor that uses the real step-keeper command.
func withStepKeeper(b *testing.B) *supervisor.Supervisor {
	dir := b.TempDir()
	build := exec.Command("go", "build", "-o", dir, "../cmd/step-keeper")
	output, err := build.CombinedOutput()
	require.NoError(b, err, "%s", output)
	node, err := cgroupacct.OpenLinux(cgroupacct.Config{})
	require.NoError(b, err)
	sup, err := supervisor.Open(b.Context(), supervisor.Config{
		Node: node, StateDir: dir + "/state", Keeper: dir + "/step-keeper",
		Store: func(context.Context, supervisor.Record) error { return nil },
	})
	require.NoError(b, err)
	b.Cleanup(func() {
		require.NoError(b, sup.Close())
		require.NoError(b, node.Close())
	})
	return sup
}

// discarder is given all output, as an attach server is.
type discarder struct{}

func (discarder) Name() string                                                      { return "discarder" }
func (discarder) End(context.Context) error                                         { return nil }
func (discarder) Output(context.Context, int, jobstep.OutputStream, uint64, []byte) {}

func (d discarder) Attend(context.Context, jobstep.AttendedStep) (jobstep.Attendance, error) {
	return d, nil
}

// BenchmarkIdleKeeper reports the anonymous memory of a keeper with four silent
// tasks, and the CPU time that it uses in a second.
func BenchmarkIdleKeeper(b *testing.B) {
	sup := withStepKeeper(b)
	for name, with := range map[string]jobstep.Attendant{"direct": nil, "observed": discarder{}} {
		b.Run(name, func(b *testing.B) {
			dir := b.TempDir()
			step, err := sup.Start(b.Context(), supervisor.Spec{
				ID: stepID, User: supervisor.CurrentUser(), Tasks: 4, Env: os.Environ(), With: []jobstep.Attendant{with},
				Command: []string{"sh", "-c", "echo $PPID >keeper; exec sleep 600"}, Dir: dir, Output: "%t.out",
			})
			require.NoError(b, err)
			time.Sleep(time.Second)
			var pid int
			text, _ := os.ReadFile(dir + "/keeper")
			_, err = fmt.Sscan(string(text), &pid)
			require.NoError(b, err)

			before := cpuTime(b, pid)
			for b.Loop() {
				time.Sleep(time.Second)
			}
			b.ReportMetric(float64(cpuTime(b, pid)-before)/float64(b.N), "cpu-ns/s")
			keeper, err := procfs.NewProc(pid)
			require.NoError(b, err)
			status, err := keeper.NewStatus()
			require.NoError(b, err)
			b.ReportMetric(float64(status.RssAnon)/mib, "anon-MiB")
			step.Cancel(syscall.SIGKILL, "measured")
			_, err = step.Wait(b.Context())
			require.NoError(b, err)
		})
	}
}

func cpuTime(b *testing.B, pid int) (total time.Duration) {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
	for _, path := range threads {
		var running int64
		text, _ := os.ReadFile(path)
		_, err := fmt.Sscan(string(text), &running)
		require.NoError(b, err)
		total += time.Duration(running)
	}
	return total
}

// BenchmarkOutput carries a task's output to a file: through a keeper that also passes
// it to an attendant, served to viewers of whom none comes, straight from the task, and by
// a bare relay.
func BenchmarkOutput(b *testing.B) {
	const size = 512 << 20
	command := []string{"dd", "if=/dev/zero", "bs=64K", fmt.Sprint("count=", size>>16), "status=none"}
	sup, path := withStepKeeper(b), filepath.Join(b.TempDir(), "output")
	run := func(with jobstep.Attendant) {
		_, err := sup.Run(b.Context(), supervisor.Spec{
			ID: stepID, User: supervisor.CurrentUser(), Command: command, Output: path, With: []jobstep.Attendant{with},
		})
		require.NoError(b, err)
	}
	server, err := native.NewServer(native.ServerConfig{})
	require.NoError(b, err)
	defer server.Close()
	ways := map[string]func(){
		"direct":    func() { run(nil) },
		"unwatched": func() { run(server) },
		"watched":   func() { run(discarder{}) },
		"relay": func() {
			file, err := os.Create(path)
			require.NoError(b, err)
			cmd := exec.Command(command[0], command[1:]...)
			cmd.Stdout = struct{ io.Writer }{file} // so that package exec relays it
			require.NoError(b, cmd.Run())
			require.NoError(b, file.Close())
		},
	}
	// The ways take turns, since a virtual machine's cost for a fresh page comes in waves.
	rates := map[string][]float64{}
	for b.Loop() {
		for name, write := range ways {
			began := time.Now()
			write()
			rates[name] = append(rates[name], size/1e6/time.Since(began).Seconds())
			info, err := os.Stat(path)
			require.NoError(b, err)
			require.EqualValues(b, size, info.Size())
			require.NoError(b, os.Remove(path))
		}
	}
	for name, all := range rates {
		slices.Sort(all)
		b.ReportMetric(all[len(all)/2], name+"-MB/s")
	}
}

// BenchmarkStep runs a whole step, from nothing to its stored record, beside starting
// and reaping the same tasks with package exec.
func BenchmarkStep(b *testing.B) {
	sup := withStepKeeper(b)
	for _, tasks := range []int{1, 64} {
		b.Run(fmt.Sprint(tasks, "/jobstep"), func(b *testing.B) {
			spec := supervisor.Spec{ID: stepID, User: supervisor.CurrentUser(), Command: []string{"/bin/true"}, Tasks: tasks}
			for b.Loop() {
				record, err := sup.Run(b.Context(), spec)
				require.NoError(b, err)
				require.Equal(b, jobstep.StepCompleted, record.State)
			}
		})
		b.Run(fmt.Sprint(tasks, "/exec"), func(b *testing.B) {
			commands := make([]*exec.Cmd, tasks)
			for b.Loop() {
				for i := range commands {
					commands[i] = &exec.Cmd{Path: "/bin/true", Env: []string{}}
					require.NoError(b, commands[i].Start())
				}
				for _, cmd := range commands {
					require.NoError(b, cmd.Wait())
				}
			}
		})
	}
}
