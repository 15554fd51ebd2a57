package cgroupacct_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// The tests here are of what a task inherits, on each way of starting it.

// forbid makes system calls fail with ENOSYS for the rest of this process's life.
func forbid(t *testing.T, calls ...uint32) {
	filter := []unix.SockFilter{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}}
	for _, call := range calls {
		filter = append(filter,
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
			unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)})
	}
	filter = append(filter, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW})
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	require.Zero(t, errno)
}

// onEveryPath runs a test in a child process with the host's own way of starting
// and, where that differs, with clone3 forbidden. traced tells which it is.
func onEveryPath(t *testing.T, test func(w *world, traced bool)) {
	w := kernelWorld(t)
	switch childRole() {
	case "":
		passes(t, child(t, "plain"))
		if w.layout == cgrouptest.V2 {
			passes(t, child(t, "traced"))
		}
	case "traced":
		forbid(t, unix.SYS_CLONE3)
		test(w, true)
	default:
		test(w, false)
	}
}

// outputOf runs a shell script as a new task.
func outputOf(t *testing.T, step *cgroupacct.Step, script string, attr *syscall.SysProcAttr) (string, error) {
	var output strings.Builder
	cmd := exec.Command("sh", "-c", script)
	cmd.Stdout, cmd.SysProcAttr = &output, attr
	number := len(step.Tasks())
	if err := step.Start(t.Context(), number, cmd); err != nil {
		return "", err
	}
	_, err := step.Wait(number, cmd)
	return strings.TrimSpace(output.String()), err
}

func assertOutput(t *testing.T, want string, step *cgroupacct.Step, script string) {
	t.Helper()
	output, err := outputOf(t, step, script, nil)
	assert.NoError(t, err)
	assert.Equal(t, want, output)
}

const (
	printScore = "cat /proc/self/oom_score_adj; :" // from a child of the task
	printCPUs  = "awk '/^Cpus_allowed_list/ { print $2 }' /proc/self/status; :"
)

func TestKernelTasksGetTheirOOMScore(t *testing.T) {
	onEveryPath(t, func(w *world, _ bool) {
		t := w.T
		require.NoError(t, os.WriteFile("/proc/self/oom_score_adj", []byte("-1000"), 0))
		var starts sync.WaitGroup
		for _, node := range []*cgroupacct.Node{w.open(), procNode(t)} {
			for i, score := range []int{0, 300, -200} {
				step := create(t, node, jobstep.MustStepID(fmt.Sprint("7.", i)), cgroupacct.StepConfig{OOMScoreAdjust: score})
				starts.Go(func() {
					for range 3 {
						assertOutput(t, strconv.Itoa(score), step, printScore)
					}
				})
			}
		}
		starts.Wait()
		assert.Equal(t, "-1000", w.read("/proc/self/oom_score_adj"))

		limited := create(t, w.open(), jobstep.MustStepID("8.0"), cgroupacct.StepConfig{UID: 1000, MemoryLimit: 16 * mib})
		greedy := asUser(exec.Command("sh", "-c", "echo -1000 >/proc/self/oom_score_adj; exec dd if=/dev/zero of=/dev/null bs=64M count=1"))
		assert.Equal(t, 137, wait(t, limited, 0, start(t, limited, 0, greedy)), "nor can it take the protection back")

		require.NoError(t, os.WriteFile("/proc/self/oom_score_adj", []byte("200"), 0))
		assertOutput(t, "200", limited, printScore)
	})
}

func bind(t *testing.T, tid int, cpus ...int) {
	var set unix.CPUSet
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	assert.NoError(t, unix.SchedSetaffinity(tid, &set))
}

func TestKernelTasksGetTheirCPUs(t *testing.T) {
	onEveryPath(t, func(w *world, _ bool) {
		t := w.T
		node := w.open()
		some := create(t, node, stepID, cgroupacct.StepConfig{Limits: cgroupacct.Limits{CPUs: []int{1, 2}}})
		all := create(t, node, jobstep.MustStepID("8.0"), cgroupacct.StepConfig{})
		withoutCgroups := create(t, procNode(t), stepID, cgroupacct.StepConfig{})
		for range 2 { // a thread may be born during the first round
			entries, err := os.ReadDir("/proc/self/task")
			require.NoError(t, err)
			for _, entry := range entries {
				tid, _ := strconv.Atoi(entry.Name())
				bind(t, tid, 0)
			}
		}
		assertOutput(t, "1-2", some, printCPUs)
		assertOutput(t, "0-3", all, printCPUs)
		assertOutput(t, "0-3", withoutCgroups, printCPUs)

		onThreadThatEnds(func() {
			bind(t, 0, 2, 3) // as a manager does that binds each task
			assertOutput(t, "2", some, printCPUs)
			assertOutput(t, "2-3", all, printCPUs)
			assert.Contains(t, w.read("/proc/thread-self/status"), "Cpus_allowed_list:\t2-3\n")
		})
	})
}

func TestKernelManagerConfinedToOtherCPUs(t *testing.T) {
	w := kernelWorld(t)
	if childRole() == "" {
		w.inService(0, child(t, "confined"))
		return
	}
	own, err := cmp.Or(w.mounts().V1(w.sys, "cpuset"), w.memoryTree()).Own(w.sys)
	require.NoError(t, err)
	require.NoError(t, w.sys.WriteFile(own.File("cpuset.cpus"), "0"))
	w.cfg.Prefix = "/slurm"
	assertOutput(t, "2-3", create(t, w.open(), stepID, cgroupacct.StepConfig{Limits: cgroupacct.Limits{CPUs: []int{2, 3}}}), printCPUs)
}

func TestKernelNewCpusetLeavesOtherJobsBound(t *testing.T) {
	w := kernelWorld(t)
	node := w.open()
	task := start(t, create(t, node, stepID, cgroupacct.StepConfig{}), 0, exec.Command("sleep", "600"))
	if w.layout == cgrouptest.V2 {
		// As it is under a prefix that was made before the controller was there.
		for _, name := range []string{"step_0", "job_7", "uid_0", "jobstep"} {
			require.NoError(t, w.sys.WriteFile(w.find(name)[0]+"/cgroup.subtree_control", "-cpuset"))
		}
	}
	bind(t, task.Process.Pid, 1)
	create(t, node, jobstep.MustStepID("8.0"), cgroupacct.StepConfig{Limits: cgroupacct.Limits{CPUs: []int{3}}})
	assert.Contains(t, w.read(fmt.Sprintf("/proc/%d/status", task.Process.Pid)), "Cpus_allowed_list:\t1\n")
}

func TestKernelCpusetWithoutPrefix(t *testing.T) {
	w := kernelWorld(t)
	if h := w.mounts().V1(w.sys, "cpuset"); h != nil {
		// The options can change only once the kernel has let go of the hierarchy,
		// which it does at an unmount that finds no dying cgroup.
		remountWith := func(options string, hasFile string) {
			require.Eventually(t, func() bool {
				_ = unix.Unmount(h.Mount, 0)
				time.Sleep(100 * time.Millisecond)
				return unix.Mount("cgroup", h.Mount, "cgroup", 0, options) == nil && cgroupfs.Exists(w.sys, h.Mount+"/"+hasFile)
			}, patient, 100*time.Millisecond)
		}
		t.Cleanup(func() { remountWith("cpuset", "cpuset.cpus") })
		remountWith("cpuset,noprefix", "cpus")
	}
	node := w.open()
	assertOutput(t, "0-3", create(t, node, stepID, cgroupacct.StepConfig{}), printCPUs)
	assertOutput(t, "1", create(t, node, jobstep.MustStepID("8.0"), cgroupacct.StepConfig{Limits: cgroupacct.Limits{CPUs: []int{1}}}), printCPUs)
}

func TestKernelSysProcAttrHoldsOrIsRefused(t *testing.T) {
	onEveryPath(t, func(w *world, traced bool) {
		t := w.T
		step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
		assertOutput(t, "0000000000000000", step, "exec awk '/^SigBlk/ { print $2 }' /proc/self/status")

		onThreadThatEnds(func() {
			assert.NoError(t, unix.Unshare(unix.CLONE_NEWUTS))
			assert.NoError(t, unix.Sethostname([]byte("of-this-thread")))
			assertOutput(t, "of-this-thread", step, "uname -n")
		})
		onThreadThatEnds(func() { checkCallerMayTrace(w, step) })

		pidfd := -1
		output, err := outputOf(t, step, "echo $$", &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID, Setsid: true, PidFD: &pidfd})
		require.NoError(t, err)
		assert.Equal(t, "1", output)
		assert.NoError(t, unix.Close(pidfd))

		output, err = outputOf(t, step, "cut -d: -f3 /proc/self/cgroup | sort -u", &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWCGROUP})
		if traced {
			require.ErrorIs(t, err, errors.ErrUnsupported)
		} else {
			assert.Equal(t, "/", output, "%v", err)
		}
		if w.layout != cgrouptest.V1 {
			_, err = outputOf(t, step, "true", &syscall.SysProcAttr{UseCgroupFD: true})
			require.ErrorIs(t, err, errors.ErrUnsupported)
		}
		checkSetUID(t, step, traced)
	})
}

func checkCallerMayTrace(w *world, step *cgroupacct.Step) {
	cmd := exec.Command("true")
	cmd.SysProcAttr = &syscall.SysProcAttr{Ptrace: true}
	require.NoError(w, step.Start(w.Context(), 100, cmd))
	var status unix.WaitStatus
	_, err := unix.Wait4(cmd.Process.Pid, &status, 0, nil)
	require.NoError(w, err)
	assert.Equal(w, unix.SIGTRAP, status.StopSignal())
	assert.Contains(w, w.read(fmt.Sprintf("/proc/%d/cgroup", cmd.Process.Pid)), "/task_100")
	require.NoError(w, unix.PtraceDetach(cmd.Process.Pid))
	require.NoError(w, cmd.Wait())
}

func checkSetUID(t *testing.T, step *cgroupacct.Step, traced bool) {
	self, err := os.Executable()
	require.NoError(t, err)
	require.NoError(t, os.Chmod(self, os.ModeSetuid|0o755))
	defer func() { assert.NoError(t, os.Chmod(self, 0o755)) }()
	script := filepath.Join(os.TempDir(), "set-uid-script")
	require.NoError(t, os.WriteFile(script, []byte("#!"+self+" -test.run=^$\n"), 0o755))
	defer os.Remove(script)

	args := workload.Command("print=ready", "input").Args
	if traced {
		for _, program := range []string{self, script} {
			err := step.Start(t.Context(), 200, asUser(exec.Command(program, args[1:]...)))
			require.ErrorIs(t, err, errors.ErrUnsupported)
			assert.ErrorContains(t, err, "set-user-id")
		}
		args = append([]string{"env"}, args...) // the remedy that the error names
	}
	task := start(t, step, 200, asUser(exec.Command(args[0], args[1:]...)))
	require.Equal(t, "ready", task.line())
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", task.Process.Pid))
	require.NoError(t, err)
	assert.Contains(t, string(status), "Uid:\t1000\t0\t")
}

func TestKernelOpenDeclinesWhereNothingCanStart(t *testing.T) {
	w := kernelWorld(t)
	if childRole() == "" {
		passes(t, child(t, "filtered"))
		return
	}
	forbid(t, unix.SYS_CLONE3, unix.SYS_PTRACE)
	node, choice := choose(t, cgroupacct.Config{}, nil)
	assertOutput(t, "ran", create(t, node, stepID, cgroupacct.StepConfig{}), "echo ran")
	findings, err := cgroupacct.Check(t.Context(), cgroupacct.Config{}, nil)
	require.NoError(t, err)
	if w.layout != cgrouptest.V2 {
		assert.Regexp(t, "^jobacct_gather/cgroup", choice.String(), "v1 needs neither")
		assert.True(t, findings.Supports(cgroupacct.FeatureDelegation))
		return
	}
	assert.Regexp(t, "^jobacct_gather/linux .*no task could start", choice.String())
	assert.Regexp(t, "delegation +no +no task could start", findings.String())
}

// Package initialisation is the only part of a test that is sure to be locked to
// the main thread. This starts a task there, and says whose child that is.
var _ = func() bool {
	if childRole() != "main thread" {
		return false
	}
	ctx := context.Background()
	cmd := exec.Command("sh", "-c", "grep -q task_0 /proc/self/cgroup && grep -qw $$ /proc/$PPID/task/$PPID/children && echo PASS")
	cmd.Stdout, cmd.SysProcAttr = os.Stdout, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	node, err := cgroupacct.Open(cgroupacct.Config{})
	if err != nil {
		panic(err)
	}
	step, err := node.Create(ctx, jobstep.MustStepID("7.0"), cgroupacct.StepConfig{})
	if err != nil {
		panic(err)
	}
	// ptrace cannot give a cgroup namespace, so on v1 another thread must stand in.
	untraceable := exec.Command("true")
	untraceable.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Cloneflags: unix.CLONE_NEWCGROUP}
	if err := errors.Join(step.Start(ctx, 2, untraceable), untraceable.Wait()); err != nil {
		panic(err)
	}
	// No other thread has this name, so only the main one can pass it on.
	named := exec.Command("sh", "-c", `grep -q task_1 /proc/self/cgroup && [ "$(uname -n)" = of-main-thread ]`)
	if err := errors.Join(unix.Unshare(unix.CLONE_NEWUTS), unix.Sethostname([]byte("of-main-thread")), step.Start(ctx, 1, named), named.Wait()); err != nil {
		panic(err)
	}
	fmt.Println(errors.Join(step.Start(ctx, 0, cmd), cmd.Wait(), step.Remove(ctx), node.Close()))
	os.Exit(0)
	return true
}()

func TestKernelMainThreadKeepsItsTasks(t *testing.T) {
	kernelWorld(t)
	passes(t, child(t, "main thread"))
}

func TestKernelStopsDuringStarts(t *testing.T) {
	onEveryPath(t, func(w *world, _ bool) {
		t := w.T
		step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
		ctx, stop := context.WithCancel(t.Context())
		var stopper sync.WaitGroup
		stopper.Go(func() {
			for ctx.Err() == nil {
				assert.NoError(t, step.Signal(t.Context(), syscall.SIGSTOP))
				runtime.GC() // waits for every fork, and so for a child that was stopped in one
				assert.NoError(t, step.Signal(t.Context(), syscall.SIGCONT))
			}
		})
		for range 30 {
			assert.NoError(t, step.Start(t.Context(), 0, exec.Command("true")))
		}
		stop()
		stopper.Wait()
	})
}
