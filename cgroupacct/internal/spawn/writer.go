package spawn

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"golang.org/x/sys/unix"
)

// The kernel charges a write to the process that makes it: its pages, its place in a
// quota, its traffic. So relayed output reaches a file through a writer, a child in the
// task's cgroups that acts as the task's user. It runs no program, and takes a few pages.
//
// The parent puts a chunk in memory that the two share, and sends its offset and length
// through a socket. The writer makes one write, and sends back the result and the errno.

const (
	// WriterName is a writer's in ps, and on v2 that of its cgroup.
	WriterName = "step-output"
	slotSize   = 1 << 20
	slotCount  = 16
	largeWrite = 64 << 10 // a full pipe, so more is likely to follow
)

// Writers are those of one step.
type Writers struct {
	forker *Forker
	shared []byte
	// A write holds one slot of shared, by its offset. Most steps only ever touch one.
	usedSlots, freshSlots chan int

	mu   sync.Mutex // held from a fork until its pid is noted
	pids map[int]bool
}

// NewWriters takes a Forker, which may be closed before they are.
func NewWriters(forker *Forker) (*Writers, error) {
	shared, err := unix.Mmap(-1, 0, slotCount*slotSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	all := &Writers{forker: forker, shared: shared, usedSlots: make(chan int, slotCount), freshSlots: make(chan int, slotCount), pids: map[int]bool{}}
	for slot := range slotCount {
		all.freshSlots <- slot * slotSize
	}
	runtime.AddCleanup(all, func(shared []byte) { _ = unix.Munmap(shared) }, shared)
	return all, nil
}

// takeSlot waits for one, unless giveUp comes first.
func (all *Writers) takeSlot(giveUp <-chan time.Time) (offset int, ok bool) {
	select {
	case offset = <-all.usedSlots:
		return offset, true
	default:
	}
	select {
	case offset = <-all.usedSlots:
	case offset = <-all.freshSlots:
	case <-giveUp:
		return 0, false
	}
	return offset, true
}

// Has reports whether pid is a writer, and so no process of the job's. all may be nil.
func (all *Writers) Has(pid int) bool {
	if all == nil {
		return false
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.pids[pid]
}

// Pause is for a caller that cannot spare the writers a signal. It gives the writes
// that are under way a second to end, and holds back others until resume. all may be nil.
func (all *Writers) Pause() (resume func()) {
	if all == nil {
		return func() {}
	}
	var held []int
	for giveUp := time.After(time.Second); len(held) < slotCount; {
		offset, ok := all.takeSlot(giveUp)
		if !ok {
			break
		}
		held = append(held, offset)
	}
	return func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		for pid := range all.pids {
			_ = unix.Kill(pid, unix.SIGCONT) // one that was killed is replaced
		}
		for _, offset := range held {
			all.usedSlots <- offset
		}
	}
}

// Writer writes to one file for one task. It has no process before its first Write.
// It is not safe for concurrent use.
type Writer struct {
	all  *Writers
	task Program
	file *os.File

	pending chan error // the result of the last write, until it is taken

	// The write that is under way has these.
	hasRoom bool // under the step's limit on processes
	pid     int
	socket  *os.File // nil while there is no process
}

// For returns a writer that the caller flushes before it closes the file, and closes after.
func (all *Writers) For(task Program, file *os.File) *Writer {
	task.Args, task.Env = nil, nil // they can be large
	return &Writer{all: all, task: task, file: file}
}

// Write returns before the end of a large write, so that the caller can fetch the next
// meanwhile. A failure is then that of the next Write, or of Flush.
func (w *Writer) Write(data []byte) (written int, err error) {
	for chunk := range slices.Chunk(data, slotSize) {
		offset, _ := w.all.takeSlot(nil)
		copy(w.all.shared[offset:], chunk)
		err = cmp.Or(err, w.Flush())
		result := make(chan error, 1)
		w.pending = result
		go func() {
			defer func() { w.all.usedSlots <- offset }()
			result <- w.writeOut(offset, len(chunk))
		}()
		if len(chunk) < largeWrite {
			err = cmp.Or(err, w.Flush())
		} else {
			runtime.Gosched() // a keeper has one processor, and the order should go out now
		}
	}
	if err != nil {
		return 0, err
	}
	return len(data), nil
}

// Flush waits for the last Write.
func (w *Writer) Flush() error {
	if w.pending == nil {
		return nil
	}
	err := <-w.pending
	w.pending = nil
	return err
}

func (w *Writer) writeOut(offset, length int) error {
	for length > 0 {
		n, err := w.order(offset, length)
		if err != nil {
			return &fs.PathError{Op: "write", Path: w.file.Name(), Err: err}
		}
		offset, length = offset+n, length-n
	}
	return nil
}

// order replaces a process that was killed before it had read the order, as all of a
// step are by some OOM kills. Of one that was killed later, nobody knows how far it got.
func (w *Writer) order(offset, length int) (written int, err error) {
	const attempts = 3
	var message [8]byte
	for range attempts {
		if w.socket == nil {
			if err := w.start(); err != nil {
				return 0, fmt.Errorf("start a process to write it: %w", err)
			}
		}
		binary.NativeEndian.PutUint32(message[:], uint32(offset))
		binary.NativeEndian.PutUint32(message[4:], uint32(length))
		if _, err = w.socket.Write(message[:]); err == nil {
			_, err = io.ReadFull(w.socket, message[:])
		}
		if err == nil {
			return resultOf(message)
		}
		w.Close()
		if isUnread := errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET); !isUnread {
			break
		}
	}
	return 0, errors.New("the process that wrote it was killed")
}

func resultOf(reply [8]byte) (written int, err error) {
	written, errno := int(binary.NativeEndian.Uint32(reply[:])), syscall.Errno(binary.NativeEndian.Uint32(reply[4:]))
	if errno != 0 || written == 0 {
		return 0, cmp.Or(errno, unix.EIO)
	}
	return written, nil
}

// Close returns once the process, if any, has left the task's cgroups.
func (w *Writer) Close() {
	if w.socket == nil {
		return
	}
	_ = unix.Kill(w.pid, unix.SIGKILL) // it is idle, and may be stopped
	_ = w.socket.Close()
	w.socket = nil
	var info unix.Siginfo
	for errors.Is(unix.Waitid(unix.P_PID, w.pid, &info, unix.WEXITED|unix.WNOWAIT|unix.WALL, nil), unix.EINTR) {
	}
	w.all.mu.Lock()
	defer w.all.mu.Unlock()
	_, _ = unix.Wait4(w.pid, nil, unix.WALL, nil)
	delete(w.all.pids, w.pid)
}

func (w *Writer) start() error {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	_ = unix.SetNonblock(ends[0], true) // or a wait takes a thread
	ours, theirs := os.NewFile(uintptr(ends[0]), "writer"), os.NewFile(uintptr(ends[1]), "parent")
	defer theirs.Close()

	s := &script{shared: w.all.shared}
	defer s.closeCopies()
	s.try(unix.SYS_PRCTL, unix.PR_SET_NAME, s.text(WriterName))
	w.all.forker.setPriorities(s, w.task.Settings)
	// The task's other limits would only break a writer, which starts with all its
	// parent's descriptors and spends CPU time for all the task's processes.
	for _, limit := range w.task.Settings.Rlimits {
		if limit.Resource == unix.RLIMIT_FSIZE {
			setLimit(s, limit)
		}
	}
	w.join(s)
	err = errors.Join(s.connect(theirs, 0), s.connect(w.file, 1))
	// The step may have been moved off the CPUs and memory nodes that the task began on.
	s.tryAll(func() { w.all.forker.bind(s, w.task.Binding) })
	actAs(s, w.task.User)

	var report *os.File
	if err == nil {
		w.all.mu.Lock()
		if w.pid, report, err = s.fork(nil); err == nil {
			w.all.pids[w.pid] = true
		}
		w.all.mu.Unlock()
	}
	if err != nil {
		return errors.Join(err, ours.Close())
	}
	w.socket = ours
	if failed, errno := s.awaitExec(report); failed != nil {
		w.Close()
		return fmt.Errorf("%s: %w", failed.what, errno)
	}
	return nil
}

// join has the writer move to the task's cgroups, which unlike a birth there passes
// a limit on processes that the job has reached.
func (w *Writer) join(s *script) {
	for _, c := range w.task.Cgroups {
		if !c.V2 {
			if !slices.Contains(c.Options, "pids") || hasMemory(c) {
				s.write(c.Dir+"/tasks", "0", false)
			}
			continue
		}
		// In the task's own cgroup it would keep the job from using controllers below that.
		own := c.Dir + "/" + WriterName
		if err := os.Mkdir(own, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			own = c.Dir // the job has made all the cgroups that it may
		}
		s.write(own+"/cgroup.procs", "0", false)
		w.makeRoom(filepath.Dir(c.Dir) + "/pids.max")
	}
}

// makeRoom leaves the job as many processes as it would have without the writer.
func (w *Writer) makeRoom(limitFile string) {
	w.all.mu.Lock()
	defer w.all.mu.Unlock()
	text, _ := proc.ReadFile(limitFile, make([]byte, 32))
	if limit, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil && !w.hasRoom {
		w.hasRoom = writeFile(limitFile, strconv.Itoa(limit+1)) == nil
	}
}

// serveWrites is a writer's life after its script. Its socket is descriptor 0 and its
// file 1. All signals stay blocked.
//
//go:nosplit
//go:norace
//go:nocheckptr
func serveWrites(shared, pageSize uintptr) {
	const mostDescriptors = 1 << 20
	if _, _, errno := syscall.RawSyscall6(unix.SYS_CLOSE_RANGE, 2, 1<<32-1, 0, 0, 0, 0); errno != 0 { // before Linux 5.9
		for fd := uintptr(2); fd < mostDescriptors; fd++ {
			_, _, _ = syscall.RawSyscall6(unix.SYS_CLOSE, fd, 0, 0, 0, 0, 0)
		}
	}
	// It would come to own a copy of each page that its parent changes. So it lets go of
	// all but those around this frame. Code and shared memory come back when they are touched.
	var message [2]uint32
	here := uintptr(unsafe.Pointer(&message))
	below, above := (here-1024)&^(pageSize-1), (here+1024+pageSize)&^(pageSize-1)
	_, _, _ = syscall.RawSyscall6(unix.SYS_MADVISE, 0, below, unix.MADV_DONTNEED, 0, 0, 0)
	_, _, _ = syscall.RawSyscall6(unix.SYS_MADVISE, above, -above-pageSize, unix.MADV_DONTNEED, 0, 0, 0)
	for {
		n, _, _ := syscall.RawSyscall6(unix.SYS_READ, 0, uintptr(unsafe.Pointer(&message)), unsafe.Sizeof(message), 0, 0, 0)
		if n != unsafe.Sizeof(message) {
			return
		}
		written, _, errno := syscall.RawSyscall6(unix.SYS_WRITE, 1, shared+uintptr(message[0]), uintptr(message[1]), 0, 0, 0)
		message[0], message[1] = uint32(written), uint32(errno)
		_, _, _ = syscall.RawSyscall6(unix.SYS_WRITE, 0, uintptr(unsafe.Pointer(&message)), unsafe.Sizeof(message), 0, 0, 0)
	}
}
