package spawn

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A child inherits the CPU affinity of the thread that forks it, and from Linux
// 6.2 keeps that inside its new cpuset. So the thread takes every CPU for the
// length of the fork, and the child's cpuset alone decides.

// thisThread stands for the calling thread in the affinity calls.
const thisThread = 0

// cpuMask has a bit for each of the 8,192 CPUs that Linux can be built for.
type cpuMask [8192 / bits.UintSize]uint

func everyCPU() (mask cpuMask) {
	for i := range mask {
		mask[i] = math.MaxUint
	}
	return mask
}

// parseMask reads a list such as "0-3,8".
func parseMask(list string) (mask cpuMask, ok bool) {
	for part := range strings.SplitSeq(strings.TrimSpace(list), ",") {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.ParseUint(from, 10, 13)
		last, lastErr := strconv.ParseUint(to, 10, 13)
		if firstErr != nil || lastErr != nil || last < first {
			return cpuMask{}, false
		}
		for cpu := first; cpu <= last; cpu++ {
			mask[cpu/bits.UintSize] |= 1 << (cpu % bits.UintSize)
		}
	}
	return mask, true
}

func affinityCall(name string, call uintptr, tid int, mask *cpuMask) error {
	_, _, errno := unix.Syscall(call, uintptr(tid), unsafe.Sizeof(*mask), uintptr(unsafe.Pointer(mask)))
	if errno != 0 {
		return os.NewSyscallError(name, errno)
	}
	return nil
}

func affinityOf(tid int) (mask cpuMask, err error) {
	err = affinityCall("sched_getaffinity", unix.SYS_SCHED_GETAFFINITY, tid, &mask)
	return mask, err
}

// setAffinity gives a thread those CPUs of mask that its cpuset has or, if there
// are none, the whole cpuset.
func setAffinity(tid int, mask cpuMask) error {
	err := affinityCall("sched_setaffinity", unix.SYS_SCHED_SETAFFINITY, tid, &mask)
	switch {
	case errors.Is(err, unix.EINVAL) && mask != everyCPU():
		return setAffinity(tid, everyCPU())
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.ENOSYS):
		return nil // whoever forbids the call means the binding to hold for tasks too
	}
	return err
}

// restoreAffinity leaves alone a thread that was not bound, so that it goes on
// following its cpuset.
func restoreAffinity(earlier cpuMask) {
	if now, _ := affinityOf(thisThread); now != earlier {
		_ = setAffinity(thisThread, earlier) // at worst one thread of ours is unbound
	}
}

func isAffinityOfProcess(mask cpuMask) bool {
	main, err := affinityOf(os.Getpid())
	return err != nil || mask == main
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
	cpus, ok := parseMask(effective(*s.v2, "cpuset.cpus.effective"))
	if !ok {
		return true // there is no cpuset controller
	}
	for i := range cpus {
		s.cpus[i] &= cpus[i]
	}
	if s.cpus == (cpuMask{}) {
		s.cpus = cpus
	}
	_ = setAffinity(thisThread, s.cpus) // what counts is what the thread then has
	granted, _ := affinityOf(thisThread)
	return granted == s.cpus && hasOurMemoryNodes(*s.v2)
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
