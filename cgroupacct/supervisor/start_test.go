package supervisor_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"unsafe"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/internal/testkit/seeded"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

// The test's own program plays three roles here. One sets all that a process inherits
// oddly, and becomes the next: a manager. That runs the third as a task, which
// describes itself.
const (
	asOddParent  = "-as-odd-parent"
	asOddManager = "-as-odd-manager"
	asDescriber  = "-describe"
	otherUser    = 61001
)

func runStartRoleIfAsked() {
	if len(os.Args) < 2 {
		return
	}
	role := map[string]func() error{asOddParent: becomeOddManager, asOddManager: runDescriber, asDescriber: describe}[os.Args[1]]
	if role == nil {
		return
	}
	if err := role(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	syscall.Exit(0)
}

func call(number uintptr, args ...uintptr) (uintptr, error) {
	args = append(args, 0, 0, 0, 0, 0)
	result, _, errno := unix.Syscall6(number, args[0], args[1], args[2], args[3], args[4], 0)
	if errno != 0 {
		return 0, fmt.Errorf("system call %d: %w", number, errno)
	}
	return result, nil
}

func becomeOddManager() error {
	runtime.LockOSThread()
	syscall.Umask(0o077)
	const idleIO, noRandomAddresses = 3 << 13, 0x40000
	blocked := unix.Sigset_t{Val: [16]uint64{1<<(unix.SIGUSR2-1) | 1<<(unix.SIGALRM-1)}}
	var oneCPU unix.CPUSet
	_ = unix.SchedGetaffinity(0, &oneCPU)
	for cpu := 1023; oneCPU.Count() > 1; cpu-- {
		oneCPU.Clear(cpu)
	}
	_, dupErr := unix.FcntlInt(0, unix.F_DUPFD, 9)
	_, ioErr := call(unix.SYS_IOPRIO_SET, 1, 0, idleIO)
	errs := []error{
		dupErr, ioErr, unix.PthreadSigmask(unix.SIG_BLOCK, &blocked, nil), unix.SchedSetaffinity(0, &oneCPU),
		unix.SchedSetAttr(0, &unix.SchedAttr{Policy: unix.SCHED_BATCH}, 0),
		unix.Prctl(unix.PR_SET_TIMERSLACK, 7_000, 0, 0, 0), unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0),
		os.WriteFile("/proc/self/coredump_filter", []byte("0x7"), 0),
		unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), // which is the host's policy, and so is to pass
	}
	ignore := [8]uintptr{1}
	for _, signal := range []unix.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGTSTP, unix.SIGTTOU} {
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), uintptr(unsafe.Pointer(&ignore)), 0, 8, 0, 0)
	}
	// A container may forbid these. The lab's guests do not.
	_, _ = call(unix.SYS_PERSONALITY, noRandomAddresses)
	_ = unix.SetMemPolicy(unix.MPOL_INTERLEAVE, &unix.CPUSet{1})
	_ = unix.Setpriority(unix.PRIO_PROCESS, 0, -5)
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("-7"), 0)
	if os.Geteuid() == 0 {
		_, _ = unix.KeyctlJoinSessionKeyring("the manager's")
		errs = append(errs, becomeUserWithAmbientCapabilities())
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	return syscall.Exec("/proc/self/exe", append([]string{os.Args[0], asOddManager}, os.Args[2:]...), os.Environ())
}

// becomeUserWithAmbientCapabilities keeps the uid 0, and has the kernel treat it as any other.
func becomeUserWithAmbientCapabilities() error {
	header, data := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	if err := unix.Capget(&header, &data[0]); err != nil {
		return err
	}
	data[0].Inheritable |= 1 << unix.CAP_SETUID
	const noSetuidFixup = 1 << 2
	return errors.Join(
		unix.Capset(&header, &data[0]), unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_RAISE, unix.CAP_SETUID, 0, 0),
		unix.Prctl(unix.PR_SET_SECUREBITS, noSetuidFixup, 0, 0, 0))
}

func runDescriber() error {
	open := cgroupacct.OpenLinux
	if inKernelLab() {
		open = cgroupacct.Open
	}
	node, err := open(cgroupacct.Config{})
	if err != nil {
		return err
	}
	defer node.Close()
	sup, err := supervisor.Open(context.Background(), supervisor.Config{Node: node})
	if err != nil {
		return err
	}
	defer sup.Close()
	if keeping(os.Args[2]) == inProcess {
		sup.KeepInProcess()
	}
	user := supervisor.CurrentUser()
	if user.UID == 0 {
		user = &jobstep.User{UID: otherUser, GID: otherUser}
	}
	// A Go program changes its own signals, so a shell shows those.
	const script = `grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; exec "$0" ` + asDescriber
	_, err = sup.Run(context.Background(), supervisor.Spec{
		ID: stepID, User: user, Command: []string{"sh", "-c", script, os.Args[3]}, Env: []string{"PATH=/usr/bin:/bin"}, Stdout: os.Stdout, Stderr: os.Stdout,
	})
	return err
}

func describe() error {
	status, err := os.ReadFile("/proc/self/status")
	for line := range strings.Lines(string(status)) {
		if name, _, _ := strings.Cut(line, ":"); slices.Contains([]string{"Umask", "CapInh", "CapPrm", "CapEff", "CapAmb", "NoNewPrivs"}, name) {
			fmt.Print(line)
		}
	}
	for _, name := range []string{"coredump_filter", "oom_score_adj"} {
		text, _ := os.ReadFile("/proc/self/" + name)
		fmt.Print(name, " ", string(text))
	}
	attr, attrErr := unix.SchedGetAttr(0, 0)
	ioClass, _ := call(unix.SYS_IOPRIO_GET, 1, 0)
	personality, _ := call(unix.SYS_PERSONALITY, 0xffffffff)
	slack, _ := call(unix.SYS_PRCTL, unix.PR_GET_TIMERSLACK)
	noHugePages, _ := call(unix.SYS_PRCTL, unix.PR_GET_THP_DISABLE)
	memoryMode := new(int32)
	_, _, _ = unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(memoryMode)), 0, 0, 0, 0, 0)
	keyring, _ := unix.KeyctlString(unix.KEYCTL_DESCRIBE, unix.KEY_SPEC_SESSION_KEYRING)
	fmt.Println("policy", attr.Policy, "nice", attr.Nice, "idle I/O", ioClass>>13 == 3, "personality", personality, "slack", slack)
	fmt.Println("no huge pages", noHugePages, "memory mode", *memoryMode, "manager's keys", strings.Contains(keyring, "manager"))
	fmt.Println("own group", unix.Getpgrp() == os.Getpid(), "CPUs", runtime.NumCPU())
	return errors.Join(err, attrErr)
}

func nothingPassesByAccident(t *testing.T, keeping keeping) {
	// The other user must be able to run the program.
	dir := t.TempDir()
	require.NoError(t, os.Chmod(filepath.Dir(dir), 0o755))
	self, err := os.Executable()
	require.NoError(t, errors.Join(err, os.Chmod(dir, 0o755)))
	require.NoError(t, exec.Command("cp", self, dir+"/describer").Run())
	require.NoError(t, os.Chmod(dir+"/describer", 0o755))

	output, err := exec.Command(self, asOddParent, string(keeping), dir+"/describer").CombinedOutput()
	require.NoError(t, err, "%s", output)
	score, err := os.ReadFile("/proc/self/oom_score_adj")
	require.NoError(t, err)
	const none = "0000000000000000"
	got, cpus, _ := strings.Cut(string(output), " CPUs ")
	got = strings.Replace(got, "oom_score_adj "+string(score), "oom_score_adj 0\n", 1) // where it could not be lowered
	priority, _ := unix.Getpriority(unix.PRIO_PROCESS, 0)
	got = strings.Replace(got, fmt.Sprint("nice ", 20-priority), "nice 0", 1) // likewise
	assert.Equal(t, "SigBlk:\t"+none+"\nSigIgn:\t"+none+"\n0\n1\n2\n3\n"+     // the last is that of ls itself
		"Umask:\t0022\nCapInh:\t"+none+"\nCapPrm:\t"+none+"\nCapEff:\t"+none+"\nCapAmb:\t"+none+"\nNoNewPrivs:\t1\n"+
		"coredump_filter 00000033\noom_score_adj 0\n"+
		"policy 0 nice 0 idle I/O false personality 0 slack 50000\nno huge pages 0 memory mode 0 manager's keys false\nown group true", got)
	var count int
	_, _ = fmt.Sscan(cpus, &count)
	assert.GreaterOrEqual(t, count, runtime.NumCPU())
}

func TestNothingPassesByAccident(t *testing.T) {
	t.Parallel()
	for _, keeping := range []keeping{withoutState, inProcess} {
		t.Run(string(keeping), func(t *testing.T) { nothingPassesByAccident(t, keeping) })
	}
}

func TestKernelNothingPassesByAccident(t *testing.T) {
	needKernelLab(t)
	for _, keeping := range []keeping{withoutState, inProcess} {
		t.Run(string(keeping), func(t *testing.T) { nothingPassesByAccident(t, keeping) })
	}
}

// gpus gives each task a device, and keeps the step.
type gpus struct{ *witness }

func (g gpus) Attend(ctx context.Context, step jobstep.AttendedStep) (jobstep.Attendance, error) {
	_, err := g.witness.Attend(ctx, step)
	return g, err
}

func (gpus) PrepareTask(_ context.Context, task int) ([]string, error) {
	if task > 10 {
		return nil, errors.New("no device is left")
	}
	return []string{fmt.Sprint("DEVICE=", task*2)}, nil
}

func ownCPUs(t *testing.T) (cpus []int) {
	var set unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(0, &set))
	for cpu := range 1024 {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}

// startSuite holds wherever the keeper runs, on each of our drivers.
var startSuite = map[string]func(*world){
	"Settings": func(w *world) {
		w.open()
		spec := w.script("ulimit -Sn; ulimit -Hn; ulimit -c; umask; cut -d' ' -f19 /proc/self/stat; cat /proc/self/oom_score_adj")
		spec.Rlimits = []supervisor.Rlimit{{Name: "nofile", Soft: 9, Hard: 9}, {Name: "core"}, {Name: "nofile", Soft: 100, Hard: 200}}
		spec.Umask, spec.Nice, spec.OOMScoreAdjust = new(fs.FileMode(0o007)), 19, 1000
		w.run(spec)
		assert.Equal(w, "100\n200\n0\n0007\n19\n1000\n", w.file("0.out"))
		info, err := os.Stat(w.dir + "/0.out")
		require.NoError(w, err)
		assert.Equal(w, fs.FileMode(0o660), info.Mode())
	},

	"EachTaskHasItsCPUs": func(w *world) {
		w.open()
		cpus := ownCPUs(w.T)
		spec := w.script("grep Cpus_allowed_list /proc/self/status")
		spec.Tasks, spec.CPUs = 2, cpus[:1]
		spec.Each = func(task int) supervisor.Task { return map[int]supervisor.Task{1: {CPUs: cpus[len(cpus)-1:]}}[task] }
		w.run(spec)
		assert.Equal(w, fmt.Sprintf("Cpus_allowed_list:\t%d\nCpus_allowed_list:\t%d\n", cpus[0], cpus[len(cpus)-1]), w.file("0.out")+w.file("1.out"))

		spec.CPUs = []int{cpus[0], 8000}
		_, err := w.sup.Run(w.Context(), spec)
		assert.ErrorContains(w, err, "CPU 8000 is not one of the step's")
	},

	"AttendantPreparesTasks": func(w *world) {
		seen := new(witness)
		w.cfg.With = []jobstep.Attendant{gpus{seen}}
		w.open()
		spec := w.script("echo $DEVICE $JOBSTEP_LOCAL_TASK $JOBSTEP_TASKS $JOBSTEP_TASK $JOBSTEP_TOTAL_TASKS; echo $$ >pid$JOBSTEP_TASK; " + untilGo)
		spec.Tasks, spec.FirstTask, spec.TotalTasks, spec.Env = 2, 4, 8, append(spec.Env, "DEVICE=all")
		step := w.start(spec)
		pid := w.pidIn("pid5")
		pids, err := seen.step.Pids(5)
		require.NoError(w, err)
		assert.Contains(w, pids, pid)
		w.proceed()
		w.wait(step)
		assert.Equal(w, "10 1 2 5 8\n", w.file("5.out"))

		spec.FirstTask, spec.TotalTasks = 10, 0
		_, err = w.sup.Start(w.Context(), spec)
		assert.ErrorContains(w, err, "witness: task 11: no device is left")
		assert.Regexp(w, "^jobstep: .* no device is left\n$", w.file("10.out"), "no task has run")
	},
}

func TestStart(t *testing.T) {
	t.Parallel()
	runEach(t, startSuite, onProc, withState)
	runEach(t, startSuite, onProc, inProcess)
	runEach(t, startSuite, onFake, withoutState)
}

func TestKernelLimitsAboveTheManagersAndNoneLiftedForIt(t *testing.T) {
	w := kernelWorld(t)
	var before unix.Rlimit
	small := unix.Rlimit{Cur: 64 << 10, Max: 64 << 10}
	require.NoError(t, unix.Prlimit(0, unix.RLIMIT_MEMLOCK, &small, &before))
	defer func() { assert.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &before)) }()
	w.open()
	require.NoError(t, errors.Join(os.Chmod(w.dir+"/..", 0o755), os.Chown(w.dir, 1000, 1000)))
	spec := w.script("ulimit -l")
	spec.User, spec.Limits.DenyDevices = &jobstep.User{UID: 1000, GID: 1000}, []string{"/dev/full"}
	w.run(spec)
	assert.Equal(t, "64\n", w.file("0.out"))
	spec.Rlimits = []supervisor.Rlimit{{Name: "memlock", Soft: supervisor.Unlimited, Hard: supervisor.Unlimited}}
	w.run(spec)
	assert.Equal(t, "unlimited\n", w.file("0.out"))
}

// The guest has two nodes, each with two cores of two threads.
func TestHostWithThreadsAndTwoMemoryNodes(t *testing.T) {
	w := kernelWorld(t)
	w.open()
	dealt, err := supervisor.DealCPUs(supervisor.CPUDeal{CPUs: ownCPUs(t), Tasks: 2, PerTask: 3})
	require.NoError(t, err)
	require.Equal(t, [][]int{{0, 1, 2}, {4, 5, 6}}, dealt)
	apart, err := supervisor.DealCPUs(supervisor.CPUDeal{CPUs: ownCPUs(t), Tasks: 3, PerTask: 1})
	require.NoError(t, err)
	require.Equal(t, [][]int{{0}, {2}, {4}}, apart)

	spec := w.script("grep Cpus_allowed_list /proc/self/status; grep stack /proc/self/numa_maps")
	spec.Tasks = 2
	spec.Each = func(task int) supervisor.Task {
		return supervisor.Task{CPUs: dealt[task], Memory: supervisor.MemoryPolicy{Mode: supervisor.MemoryBind, Nodes: []int{1 - task}}}
	}
	w.run(spec)
	assert.Regexp(t, "\t0-2\n.* bind:1 .* N1=", w.file("0.out"))
	assert.Regexp(t, "\t4-6\n.* bind:0 .* N0=", w.file("1.out"))
}

// topology numbers CPUs as x86 servers do: first one thread of every core, then the other.
func topology(nodes, coresEach int) (tree fstest.MapFS, cpus []int) {
	tree = fstest.MapFS{}
	cores := nodes * coresEach
	for cpu := range 2 * cores {
		dir, core := fmt.Sprint("sys/devices/system/cpu/cpu", cpu), cpu%cores
		tree[dir+"/topology/thread_siblings_list"] = &fstest.MapFile{Data: fmt.Appendf(nil, "%d,%d\n", core, core+cores)}
		tree[fmt.Sprint(dir, "/node", core/coresEach)] = &fstest.MapFile{Mode: fs.ModeDir}
		cpus = append(cpus, cpu)
	}
	return tree, cpus
}

func TestDealCPUs(t *testing.T) {
	t.Parallel()
	tree, cpus := topology(2, 3)
	for _, c := range []struct {
		tasks, each int
		want        string
	}{
		{2, 2, "[[0 6] [1 7]]"},
		{3, 1, "[[0] [1] [2]]"},
		{2, 4, "[[0 1 6 7] [3 4 9 10]]"},
		{3, 4, "[[0 1 6 7] [3 4 9 10] [2 5 8 11]]"},
		{4, 3, "[[0 1 6] [2 7 8] [3 4 9] [5 10 11]]"},
	} {
		dealt, err := supervisor.DealCPUs(supervisor.CPUDeal{CPUs: cpus, Tasks: c.tasks, PerTask: c.each, FS: tree})
		require.NoError(t, err)
		assert.Equal(t, c.want, fmt.Sprint(dealt))
	}

	seeded.Check(t, func(t *rapid.T) {
		own := rapid.SliceOfNDistinct(rapid.SampledFrom(cpus), 1, len(cpus), rapid.ID).Draw(t, "CPUs")
		each := rapid.IntRange(1, len(own)).Draw(t, "each")
		tasks := rapid.IntRange(1, len(own)/each).Draw(t, "tasks")
		dealt, err := supervisor.DealCPUs(supervisor.CPUDeal{CPUs: own, Tasks: tasks, PerTask: each, FS: tree})
		require.NoError(t, err)
		all := slices.Compact(slices.Sorted(slices.Values(slices.Concat(dealt...))))
		assert.Len(t, all, tasks*each)
		assert.Subset(t, own, all)
	})
}

func FuzzParseRlimit(f *testing.F) {
	for _, text := range []string{"nofile=4096", "MEMLOCK=unlimited", "stack=8M:unlimited", "core=0", "cpu=1:"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if limit, err := supervisor.ParseRlimit(text); err == nil {
			assert.LessOrEqual(t, limit.Soft, limit.Hard)
			assert.Contains(t, strings.ToLower(text), limit.Name)
		}
	})
}
