package spawn

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/internal/kerneltext"
)

// A child inherits the CPU affinity of the thread that forks it, and from Linux
// 6.2 keeps that inside its new cpuset. So the thread takes every CPU for the
// length of the fork, and the child's cpuset alone decides.

// thisThread stands for the calling thread in the affinity calls.
const thisThread = 0

// MaxCPUs is the most that Linux can be built for.
const MaxCPUs = 8192

func everyCPU() unix.CPUSetDynamic {
	mask := unix.NewCPUSet(MaxCPUs)
	mask.Fill()
	return mask
}

// maskOf passes over numbers that no CPU can have.
func maskOf(numbers []int) unix.CPUSetDynamic {
	mask := unix.NewCPUSet(MaxCPUs)
	for _, n := range numbers {
		mask.Set(n)
	}
	return mask
}

func affinityOf(tid int) (unix.CPUSetDynamic, error) {
	mask := unix.NewCPUSet(MaxCPUs)
	return mask, os.NewSyscallError("sched_getaffinity", unix.SchedGetaffinityDynamic(tid, mask))
}

// setAffinity gives a thread those CPUs of mask that its cpuset has or, if there
// are none, the whole cpuset.
func setAffinity(tid int, mask unix.CPUSetDynamic) error {
	err := os.NewSyscallError("sched_setaffinity", unix.SchedSetaffinityDynamic(tid, mask))
	switch {
	case errors.Is(err, unix.EINVAL) && mask.Count() < MaxCPUs:
		return setAffinity(tid, everyCPU())
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.ENOSYS):
		return nil // whoever forbids the call means the binding to hold for tasks too
	}
	return err
}

// restoreAffinity leaves alone a thread that was not bound, so that it goes on
// following its cpuset.
func restoreAffinity(earlier unix.CPUSetDynamic) {
	if now, _ := affinityOf(thisThread); !slices.Equal(now, earlier) {
		_ = setAffinity(thisThread, earlier) // at worst one thread of ours is unbound
	}
}

// isBindingOfThread reports whether the calling thread, which is locked and has mask,
// was bound by itself, and so means a command to inherit that. The main thread alone
// is no measure, since taskset -p binds no other.
func isBindingOfThread(mask unix.CPUSetDynamic) bool {
	isSharedBy := func(tid int) bool {
		other, err := affinityOf(tid)
		return err != nil || slices.Equal(mask, other)
	}
	return !isSharedBy(os.Getpid()) && !onAnotherThread(func() bool { return isSharedBy(thisThread) })
}

// cloneMayIgnoreCpuset reports whether the kernel is older than 6.3. Until then
// clone3 gave a child the CPUs and memory nodes of its parent, whatever its
// cgroup. Some stable kernels have the fix, but their names do not show it.
func cloneMayIgnoreCpuset() bool {
	var name unix.Utsname
	_ = unix.Uname(&name)
	var major, minor int
	_, _ = fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &major, &minor)
	return slices.Compare([]int{major, minor}, []int{6, 3}) < 0
}

// narrowToCpuset limits the CPUs that the child inherits to those of its v2
// cgroup. It reports false if inheritance cannot give the child that cpuset:
// the thread's own lacks some of the CPUs, or has other memory nodes.
func (s *start) narrowToCpuset() (covered bool) {
	cpus, _ := kerneltext.ParseList(effective(*s.v2, "cpuset.cpus.effective"))
	if len(cpus) == 0 {
		return true // there is no cpuset controller
	}
	shared := slices.DeleteFunc(slices.Clone(cpus), func(cpu int) bool { return !s.cpus.IsSet(cpu) })
	if len(shared) > 0 {
		cpus = shared
	}
	s.cpus = maskOf(cpus)
	_ = setAffinity(thisThread, s.cpus) // what counts is what the thread then has
	granted, _ := affinityOf(thisThread)
	return slices.Equal(granted, s.cpus) && hasOurMemoryNodes(*s.v2)
}

// effective reads a file of the nearest cgroup that has it, from c upwards.
func effective(c Cgroup, file string) string {
	for dir := c.Dir; ; dir = filepath.Dir(dir) {
		content, err := os.ReadFile(dir + "/" + file)
		if err == nil || len(dir) <= len(c.Mount) || dir == filepath.Dir(dir) {
			return string(content)
		}
	}
}
