// Package testbed runs one test on a fake tree or, inside kernel-lab, on the kernel.
package testbed

import (
	"context"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Root holds every mount.
const Root = "/sys/fs/cgroup"

const patience = time.Minute

// Bed is a host to test on.
type Bed struct {
	testing.TB
	Layout cgrouptest.Layout
	Tree   *cgrouptest.Tree // nil on the kernel
	FS     fs.FS
	Sys    cgroupfs.System
	Mounts cgroupfs.Mounts
	Memory string // the mount point of the memory controller
	before []string
}

// Fake returns a bed on a fake tree.
func Fake(tb testing.TB, layout cgrouptest.Layout) *Bed {
	tree := cgrouptest.New(tb, cgrouptest.Config{Layout: layout})
	return (&Bed{TB: tb, Layout: layout, Tree: tree, FS: tree.FS()}).open()
}

// Kernel returns a bed on the lab's kernel, which it leaves as it found it.
func Kernel(tb testing.TB) *Bed {
	if os.Getenv("KERNEL_LAB") == "" {
		tb.Skip("needs internal/lab/kernel-test")
	}
	b := (&Bed{TB: tb, Layout: cgrouptest.Layout(os.Getenv("KERNEL_LAB"))}).open()
	tb.Cleanup(func() {
		b.Eventually(func() bool {
			for _, dir := range b.Cgroups() {
				pids, _ := cgroupfs.Pids(b.Sys, dir)
				for _, pid := range pids {
					_ = syscall.Kill(pid, syscall.SIGKILL)
				}
				_ = b.Sys.Rmdir(dir)
			}
			return len(b.Cgroups()) == 0
		})
	})
	return b
}

func (b *Bed) open() *Bed {
	var err error
	b.Sys, err = cgroupfs.SystemOf(b.FS)
	require.NoError(b, err)
	b.Mounts, err = cgroupfs.ReadMounts(b.Sys)
	require.NoError(b, err)
	b.Memory = Root + "/memory"
	if b.Layout == cgrouptest.V2 {
		b.Memory = Root
	}
	b.before = b.Cgroups()
	return b
}

// Unified returns the v2 mount point, or skips the test.
func (b *Bed) Unified() string {
	if b.Layout == cgrouptest.V1 {
		b.Skip("needs cgroup v2")
	}
	return b.Mounts.V2(b.Sys).Mount
}

// V1 returns the mount point of a v1 controller, or skips the test.
func (b *Bed) V1(controller string) string {
	if b.Layout == cgrouptest.V2 {
		b.Skip("needs cgroup v1")
	}
	return b.Mounts.V1(b.Sys, controller).Mount
}

// Cgroups returns those that were not there at first, each before its parent.
func (b *Bed) Cgroups() []string {
	all := AllCgroups(b, b.Sys, b.Mounts)
	return slices.DeleteFunc(all, func(dir string) bool { return slices.Contains(b.before, dir) })
}

// AllCgroups returns the whole path of every cgroup, each before its parent.
func AllCgroups(tb testing.TB, sys cgroupfs.System, mounts cgroupfs.Mounts) (dirs []string) {
	var add func(dir string)
	add = func(dir string) {
		names, err := sys.Subdirs(dir)
		if err != nil {
			assert.NoError(tb, cgroupfs.IgnoreGone(err))
			return
		}
		for _, name := range names {
			add(dir + "/" + name)
		}
		dirs = append(dirs, dir)
	}
	for _, h := range mounts {
		add(h.Mount)
	}
	return dirs
}

// Mkdir makes a cgroup and its parents, without the lock, and returns it.
func (b *Bed) Mkdir(dir string) string {
	b.Helper()
	if b.Exists(dir) {
		return dir
	}
	b.Mkdir(filepath.Dir(dir))
	if b.Tree != nil {
		b.Tree.Mkdir(dir)
		return dir
	}
	root, err := os.OpenRoot(Root) // unlike os.Mkdir, it gets past PATH_MAX
	require.NoError(b, err)
	defer root.Close()
	require.NoError(b, root.Mkdir(dir[len(Root)+1:], 0o755))
	if strings.HasPrefix(dir, Root+"/cpuset/") {
		require.NoError(b, cgroupfs.InheritCpuset(b.Sys, cgroupfs.Cgroup{Hierarchy: b.Mounts.V1(b.Sys, "cpuset"), Dir: dir}))
	}
	return dir
}

// Exists reports whether path is there.
func (b *Bed) Exists(path string) bool {
	_, err := b.Sys.Stat(path)
	return err == nil
}

// Read returns a control file without its newline.
func (b *Bed) Read(path string) string {
	b.Helper()
	data, err := b.Sys.ReadFile(path)
	require.NoError(b, err)
	return strings.TrimSpace(string(data))
}

// Write sets a control file.
func (b *Bed) Write(path, value string) {
	b.Helper()
	require.NoError(b, b.Sys.WriteFile(path, value+"\n"))
}

// Process starts an idle process outside any job. exit returns once it is gone.
func (b *Bed) Process() (pid int, exit func()) {
	if b.Tree != nil {
		pid = b.Tree.Spawn()
		return pid, func() { b.Tree.ExitProcess(pid) }
	}
	cmd := exec.Command("sleep", "3600")
	exit = b.start(cmd)
	return cmd.Process.Pid, exit
}

func (b *Bed) start(cmd *exec.Cmd) (exit func()) {
	require.NoError(b, cmd.Start())
	exit = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	b.Cleanup(exit)
	return exit
}

// Occupy puts a new process in a cgroup, which it makes if need be.
func (b *Bed) Occupy(dir string) (exit func()) {
	b.Helper()
	pid, exit := b.Process()
	b.Write(b.Mkdir(dir)+"/cgroup.procs", strconv.Itoa(pid))
	return exit
}

// Node opens a manager's node. Closing it ends its claims, as its death would.
func (b *Bed) Node(cfg cgroupacct.Config) *cgroupacct.Node {
	b.Helper()
	cfg.FS = b.FS
	node, err := cgroupacct.Open(cfg)
	require.NoError(b, err)
	b.Cleanup(func() { assert.NoError(b, node.Close()) })
	return node
}

// Step creates a step of uid 1000, and returns for each task a way to end it.
func (b *Bed) Step(node *cgroupacct.Node, id string, tasks int) (step *cgroupacct.Step, exits []func()) {
	b.Helper()
	step, err := node.Create(context.Background(), jobstep.MustStepID(id), cgroupacct.StepConfig{UID: 1000})
	require.NoError(b, err)
	for task := range tasks {
		pid, exit := b.Process()
		require.NoError(b, step.Attach(context.Background(), task, pid))
		exits = append(exits, exit)
	}
	return step, exits
}

// Lock takes the lock on a mount, as a manager would.
func (b *Bed) Lock(mount string) (unlock func()) {
	b.Helper()
	unlock, err := cgroupfs.NewLock(b.Sys, mount, 0).Take(context.Background())
	require.NoError(b, err)
	unlock = sync.OnceFunc(unlock)
	b.Cleanup(unlock)
	return unlock
}

// LockAsUser has an ordinary user take a flock on a mount. kind is unix.LOCK_EX or
// LOCK_SH. The test binary must call [workload.Main].
func (b *Bed) LockAsUser(mount string, kind int) (unlock func()) {
	b.Helper()
	if b.Tree != nil {
		fake := b.Sys.(interface{ TryLockAsUser(string) (func(), error) })
		unlock, err := fake.TryLockAsUser(mount)
		require.NoError(b, err)
		return unlock
	}
	dir, err := os.Open(mount)
	require.NoError(b, err)
	defer dir.Close()
	return b.RunAsUser(dir, "flock="+strconv.Itoa(kind))
}

// RunAsUser has an ordinary user's process do a workload's actions, with file as
// its descriptor 3, and then stay until exit is called.
func (b *Bed) RunAsUser(file *os.File, actions ...string) (exit func()) {
	b.Helper()
	cmd := workload.Command(append(actions, "print=ready", "sleep")...)
	cmd.ExtraFiles = []*os.File{file}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 1001, Gid: 1001}}
	output, err := cmd.StdoutPipe()
	require.NoError(b, err)
	exit = b.start(cmd)
	_, err = output.Read(make([]byte, 1))
	require.NoError(b, err)
	return exit
}

// Nest makes a chain of cgroups below dir, as far as the kernel allows, and
// returns how many it made.
func (b *Bed) Nest(dir, name string, levels int) (made int) {
	b.Helper()
	if b.Tree != nil {
		for ; made < levels; made++ {
			dir += "/" + name
			if err := b.Sys.Mkdir(dir, 0o755); err != nil {
				require.ErrorIs(b, err, syscall.EAGAIN)
				break
			}
		}
		return made
	}
	fd, err := syscall.Open(dir, syscall.O_CLOEXEC, 0)
	require.NoError(b, err)
	defer func() { _ = syscall.Close(fd) }()
	for ; made < levels; made++ {
		if err := syscall.Mkdirat(fd, name, 0o755); err != nil {
			require.ErrorIs(b, err, syscall.EAGAIN)
			break
		}
		parent := fd
		fd, err = syscall.Openat(parent, name, syscall.O_CLOEXEC, 0)
		require.NoError(b, err)
		require.NoError(b, syscall.Close(parent))
	}
	return made
}

// Eventually waits for a condition, and fails the test if it never holds.
func (b *Bed) Eventually(condition func() bool) {
	b.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			dirs := b.Cgroups()
			b.Fatalf("the condition never held; cgroups: %.200q", dirs[:min(len(dirs), 20)])
		}
	}
}

// AwaitGone waits until a cgroup is removed.
func (b *Bed) AwaitGone(dir string) {
	b.Helper()
	b.Eventually(func() bool { return !b.Exists(dir) })
}

// AwaitClean waits until no cgroup is left.
func (b *Bed) AwaitClean() {
	b.Helper()
	b.Eventually(func() bool { return len(b.Cgroups()) == 0 })
}
