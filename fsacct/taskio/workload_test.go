package taskio_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/taskio"
)

// With one of these as an argument, the test binary is a job's program or a manager.
const workerArgument, managerArgument = "worker", "manager"

func TestMain(m *testing.M) {
	var err error
	switch {
	case slices.Contains(os.Args, workerArgument):
		err = obey()
	case slices.Contains(os.Args, managerArgument):
		err = manage(os.Args[2])
	default:
		m.Run()
		return
	}
	if err != nil {
		log.Fatal(err)
	}
}

// manage attends the step with the given cgroup, and waits to be killed.
func manage(cgroupDir string) error {
	g, err := taskio.Open(context.Background(), taskio.Config{})
	if err != nil {
		return err
	}
	if _, err := g.Attend(context.Background(), jobstep.AttendedStep{CgroupDir: cgroupDir}); err != nil {
		return err
	}
	fmt.Println("attending")
	_, err = io.ReadAll(os.Stdin)
	return errors.Join(err, g.Close())
}

// obey carries out lines of "KIND DIR THREADS SIZE", and answers each with a line.
func obey() error {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var kind, dir string
		var threads, size int
		if _, err := fmt.Sscan(lines.Text(), &kind, &dir, &threads, &size); err != nil {
			return err
		}
		errs := make([]error, threads)
		var workers sync.WaitGroup
		for i := range threads {
			path := filepath.Join(dir, fmt.Sprint(os.Getpid(), "-", i))
			run, isChore := chores[kind]
			if !isChore {
				run = workloads[kind].runOn
			}
			workers.Go(func() { errs[i] = run(path, size) })
		}
		workers.Wait()
		if err := errors.Join(errs...); err != nil {
			return fmt.Errorf("%s: %w", kind, err)
		}
		fmt.Println("done")
	}
	return nil
}

// rounds is how often each thread writes a block, and then reads it back.
const rounds = 3

// workload is a kind of I/O. Its functions move one block at an offset.
type workload struct {
	flags       int
	write, read transfer
	// splits is true if the kernel may make several calls of one request.
	splits bool
}

type transfer func(fd int, block []byte, offset int64) (int, error)

var workloads = map[string]workload{
	"buffered":     {write: unix.Pwrite, read: unix.Pread},
	"direct":       {write: unix.Pwrite, read: shortRead, flags: unix.O_DIRECT},
	"vectors":      {write: inHalves(unix.Pwritev), read: inHalves(unix.Preadv)},
	"sendfile":     {write: sendfileTo, read: sendfileFrom, splits: true},
	"splice":       {write: spliceTo, read: spliceFrom, splits: true},
	"aio":          {write: aio(1), read: aio(0)},
	"aio-direct":   {write: aio(1), read: aio(0), flags: unix.O_DIRECT},
	"uring":        {write: uring(23), read: uring(22), splits: true},
	"uring-direct": {write: uring(23), read: uring(22), flags: unix.O_DIRECT, splits: true},
}

func trafficOf(threads, size int) fsacct.Counters {
	calls := uint64(threads * rounds)
	return fsacct.Counters{Reads: calls, ReadBytes: calls * uint64(size), Writes: calls, WriteBytes: calls * uint64(size)}
}

func (w workload) runOn(path string, size int) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_TRUNC|w.flags, 0o644)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	block, err := unix.Mmap(-1, 0, 2*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	for round := range rounds {
		for _, move := range []transfer{w.write, w.read} {
			if n, err := move(fd, block[:size], int64(round*size)); n != size {
				return errors.Join(fmt.Errorf("moved %d of %d bytes", n, size), err)
			}
		}
	}
	return unix.Munmap(block)
}

// shortRead asks for twice what the file has left.
func shortRead(fd int, block []byte, offset int64) (int, error) {
	return unix.Pread(fd, block[:2*len(block)], offset)
}

func inHalves(move func(int, [][]byte, int64) (int, error)) transfer {
	return func(fd int, block []byte, offset int64) (int, error) {
		return move(fd, [][]byte{block[:len(block)/2], block[len(block)/2:]}, offset)
	}
}

func withMemoryFile(size int, use func(fd int) (int, error)) (int, error) {
	fd, err := unix.MemfdCreate("block", 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	if err := unix.Ftruncate(fd, int64(size)); err != nil {
		return 0, err
	}
	return use(fd)
}

func sendfileTo(fd int, block []byte, _ int64) (int, error) {
	return withMemoryFile(len(block), func(from int) (int, error) { return unix.Sendfile(fd, from, nil, len(block)) })
}

func sendfileFrom(fd int, block []byte, offset int64) (int, error) {
	return withMemoryFile(0, func(to int) (int, error) { return unix.Sendfile(to, fd, &offset, len(block)) })
}

func withPipe(use func(readEnd, writeEnd int) (int64, error)) (int, error) {
	var ends [2]int
	if err := unix.Pipe(ends[:]); err != nil {
		return 0, err
	}
	n, err := use(ends[0], ends[1])
	return int(n), errors.Join(err, unix.Close(ends[0]), unix.Close(ends[1]))
}

func spliceTo(fd int, block []byte, offset int64) (int, error) {
	return withPipe(func(readEnd, writeEnd int) (int64, error) {
		if _, err := unix.Write(writeEnd, block); err != nil {
			return 0, err
		}
		n, err := unix.Splice(readEnd, nil, fd, &offset, len(block), 0)
		return int64(n), err //nolint:unconvert // it is an int on 32-bit systems
	})
}

func spliceFrom(fd int, block []byte, offset int64) (int, error) {
	return withPipe(func(_, writeEnd int) (int64, error) {
		n, err := unix.Splice(fd, &offset, writeEnd, nil, len(block), 0)
		return int64(n), err //nolint:unconvert // it is an int on 32-bit systems
	})
}

func address(block []byte) uint64 { return uint64(uintptr(unsafe.Pointer(&block[0]))) }

// aioContext is a libaio context with room for one request.
type aioContext uintptr

func newAIOContext() (aioContext, error) {
	var c aioContext
	if _, _, errno := unix.Syscall(unix.SYS_IO_SETUP, 1, uintptr(unsafe.Pointer(&c)), 0); errno != 0 {
		return 0, errno
	}
	return c, nil
}

// do submits a struct iocb and waits for its struct io_event. block is not on the Go heap.
func (c aioContext) do(opcode uint16, fd int, block []byte, offset int64) (int, error) {
	request := &[8]uint64{2: uint64(opcode) | uint64(fd)<<32, 3: address(block), 4: uint64(len(block)), 5: uint64(offset)}
	if _, _, errno := unix.Syscall(unix.SYS_IO_SUBMIT, uintptr(c), 1, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return 0, errno
	}
	for {
		var event [4]int64
		_, _, errno := unix.Syscall6(unix.SYS_IO_GETEVENTS, uintptr(c), 1, 1, uintptr(unsafe.Pointer(&event)), 0, 0)
		if errno == 0 {
			return int(event[2]), nil
		} else if errno != unix.EINTR {
			return 0, errno
		}
	}
}

func aio(opcode uint16) transfer {
	return func(fd int, block []byte, offset int64) (int, error) {
		c, err := newAIOContext() // the process's exit frees it, which is quicker
		if err != nil {
			return 0, err
		}
		return c.do(opcode, fd, block, offset)
	}
}

// uring makes an io_uring for one request.
func uring(opcode uint8) transfer {
	// Words of struct io_uring_params that hold offsets in the rings.
	const submitTail, completeTail, completions = 11, 21, 25
	const entriesOffset, getEvents = 0x10000000, 1
	return func(fd int, block []byte, offset int64) (int, error) {
		var params [30]uint32
		ring, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 1, uintptr(unsafe.Pointer(&params)), 0)
		if errno != 0 {
			return 0, errno
		}
		defer unix.Close(int(ring))
		rings, ringsErr := unix.Mmap(int(ring), 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		entries, entriesErr := unix.Mmap(int(ring), entriesOffset, 64, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		if err := errors.Join(ringsErr, entriesErr); err != nil {
			return 0, err
		}
		word := func(at uint32) *atomic.Int32 { return (*atomic.Int32)(unsafe.Pointer(&rings[at])) }
		*(*[4]uint64)(unsafe.Pointer(&entries[0])) = [4]uint64{uint64(opcode) | uint64(fd)<<32, uint64(offset), address(block), uint64(len(block))}
		word(params[submitTail]).Store(1)
		for word(params[completeTail]).Load() == 0 {
			if _, _, errno := unix.Syscall6(unix.SYS_IO_URING_ENTER, ring, 1, 1, getEvents, 0, 0); errno != 0 && errno != unix.EINTR {
				return 0, errno
			}
		}
		result := word(params[completions] + 8).Load()
		return int(result), errors.Join(unix.Munmap(rings), unix.Munmap(entries))
	}
}

func moveToCgroup(dir string, pid int) error {
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(strconv.Itoa(pid)), 0)
}
