package spawn

import (
	"encoding/binary"
	"io"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Package os/exec will not do for a supervised task. It can set neither limits nor
// CPUs, and its child shares the parent's memory until exec. While that child waits
// for storage the parent stands still, and if it is killed for lack of memory, so is
// the parent.
//
// So we fork. The child has one thread and no working Go runtime, and may neither
// allocate nor grow its stack. All that it does is to make, in order, the system
// calls of a script that the parent has written.

// script is what a child does between fork and exec.
type script struct {
	calls  []call
	memory []unsafe.Pointer // keeps what the arguments point to, on the heap
	copies []int            // descriptors that the parent closes after the fork
	// shared is nil unless the child is to be a [Writer] when it has made its calls.
	shared []byte
}

type call struct {
	what     string // for an error
	number   uintptr
	args     [6]uintptr
	optional bool  // a failure is passed over
	opens    bool  // the result is a descriptor
	onOpened bool  // the first argument is that of the last call that opens
	repeats  uint8 // how often it is made again, each time with a first argument that is one higher
}

// must adds a call whose failure ends the child.
func (s *script) must(what string, number uintptr, args ...uintptr) {
	s.add(call{what: what, number: number}, args)
}

// try adds a call that a host may forbid or lack.
func (s *script) try(number uintptr, args ...uintptr) {
	s.add(call{number: number, optional: true}, args)
}

// tryAll passes over a failure of any call that add adds.
func (s *script) tryAll(add func()) {
	first := len(s.calls)
	add()
	for i := first; i < len(s.calls); i++ {
		s.calls[i].optional = true
	}
}

func (s *script) add(c call, args []uintptr) {
	copy(c.args[:], args)
	s.calls = append(s.calls, c)
}

// write adds the calls that write text to a file of the kernel's.
func (s *script) write(path, text string, optional bool) {
	what, cwd := "write "+path, unix.AT_FDCWD
	s.add(call{what: what, number: unix.SYS_OPENAT, optional: optional, opens: true}, []uintptr{uintptr(cwd), s.text(path), unix.O_WRONLY | unix.O_CLOEXEC})
	s.add(call{what: what, number: unix.SYS_WRITE, optional: optional, onOpened: true}, []uintptr{0, s.text(text), uintptr(len(text))})
	s.add(call{number: unix.SYS_CLOSE, optional: true, onOpened: true}, nil)
}

// address returns an argument that points to value.
func address[T any](s *script, value *T) uintptr {
	s.memory = append(s.memory, unsafe.Pointer(value))
	return uintptr(unsafe.Pointer(value))
}

func (s *script) text(text string) uintptr { return address(s, &append([]byte(text), 0)[0]) }

func (s *script) texts(texts []string) uintptr {
	list := make([]uintptr, len(texts)+1)
	for i, text := range texts {
		list[i] = s.text(text)
	}
	return address(s, &list[0])
}

// outOfTheWay returns fd, or a copy of it if the child is to get another file under
// that number. A process that has closed its own streams opens files under theirs.
func (s *script) outOfTheWay(fd uintptr) (uintptr, error) {
	const firstFree = 4 // after the streams and the socket
	if fd >= firstFree {
		return fd, nil
	}
	copied, err := unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, firstFree)
	if err != nil {
		return 0, os.NewSyscallError("fcntl", err)
	}
	s.copies = append(s.copies, copied)
	return uintptr(copied), nil
}

// connect gives the child file under the number fd.
func (s *script) connect(file *os.File, fd int) error {
	from, err := s.outOfTheWay(file.Fd())
	s.must("connect a descriptor", unix.SYS_DUP3, from, uintptr(fd), 0)
	return err
}

func (s *script) closeCopies() {
	for _, fd := range s.copies {
		_ = unix.Close(fd)
	}
}

// cloneArgs is the kernel's struct clone_args.
type cloneArgs struct {
	flags, _, _, _, exitSignal, _, _, _, _, _, cgroup uint64
}

// fork starts a child, in a v2 cgroup unless that is nil. Give report to awaitExec.
func (s *script) fork(cgroup *os.File) (pid int, report *os.File, err error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return 0, nil, os.NewSyscallError("pipe2", err)
	}
	defer unix.Close(ends[1])
	childsEnd, err := s.outOfTheWay(uintptr(ends[1]))
	if err != nil {
		_ = unix.Close(ends[0])
		return 0, nil, err
	}

	exitSignal := uintptr(unix.SIGCHLD)
	if s.shared != nil {
		exitSignal = 0 // which hides a writer from those who wait for any child
	}
	clone := call{number: unix.SYS_CLONE, args: [6]uintptr{exitSignal}}
	if runtime.GOARCH == "s390x" { // which takes the stack first
		clone.args = [6]uintptr{0, exitSignal}
	}
	if cgroup != nil {
		args := &cloneArgs{flags: unix.CLONE_INTO_CGROUP, exitSignal: uint64(exitSignal), cgroup: uint64(cgroup.Fd())}
		clone = call{number: unix.SYS_CLONE3, args: [6]uintptr{address(s, args), unsafe.Sizeof(*args)}}
	}

	// Whoever changes what a child would inherit holds this lock for reading.
	syscall.ForkLock.Lock()
	defer syscall.ForkLock.Unlock()
	// No signal handler of Go's may run in the child.
	runtime.LockOSThread()
	var all, earlier unix.Sigset_t
	for i := range all.Val {
		all.Val[i] = ^all.Val[i]
	}
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &all, &earlier) // fails only for a bad address
	child, errno := forkAndRun(&clone, s.calls, childsEnd, uintptr(unsafe.Pointer(unsafe.SliceData(s.shared))), uintptr(os.Getpagesize()))
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &earlier, nil)
	runtime.UnlockOSThread()
	runtime.KeepAlive(s)
	runtime.KeepAlive(cgroup)

	if errno != 0 {
		_ = unix.Close(ends[0])
		return 0, nil, os.NewSyscallError("fork", errno)
	}
	return int(child), os.NewFile(uintptr(ends[0]), "report"), nil
}

// forkAndRun returns only in the parent. A child whose call fails writes the call's
// index and the errno to report.
//
//go:nosplit
//go:norace
//go:nocheckptr
func forkAndRun(clone *call, calls []call, report, shared, pageSize uintptr) (pid uintptr, errno syscall.Errno) {
	pid, _, errno = syscall.RawSyscall6(clone.number, clone.args[0], clone.args[1], 0, 0, 0, 0)
	if pid != 0 {
		return pid, errno
	}
	var opened, result uintptr
	var failure [2]uint32
	for i := range calls {
		c := &calls[i]
		first := c.args[0]
		if c.onOpened {
			first = opened
		}
		result, _, errno = syscall.RawSyscall6(c.number, first, c.args[1], c.args[2], c.args[3], c.args[4], c.args[5])
		if c.opens {
			opened = result
		}
		for n := uintptr(1); n <= uintptr(c.repeats); n++ {
			_, _, _ = syscall.RawSyscall6(c.number, first+n, c.args[1], c.args[2], c.args[3], c.args[4], c.args[5])
		}
		if errno != 0 && !c.optional {
			failure[0], failure[1] = uint32(i), uint32(errno)
			_, _, _ = syscall.RawSyscall6(unix.SYS_WRITE, report, uintptr(unsafe.Pointer(&failure)), unsafe.Sizeof(failure), 0, 0, 0)
			break
		}
	}
	if failure[1] == 0 { // a task's last call is its exec
		serveWrites(shared, pageSize)
	}
	for {
		_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT_GROUP, 127, 0, 0, 0, 0, 0)
	}
}

// awaitExec returns the call that failed, or nil once the child has made them all or
// been killed. It closes report.
func (s *script) awaitExec(report *os.File) (failed *call, errno syscall.Errno) {
	defer report.Close()
	var failure [8]byte
	if _, err := io.ReadFull(report, failure[:]); err != nil {
		return nil, 0
	}
	index := min(int(binary.NativeEndian.Uint32(failure[:])), len(s.calls)-1)
	return &s.calls[index], syscall.Errno(binary.NativeEndian.Uint32(failure[4:]))
}
