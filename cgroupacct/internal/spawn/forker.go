package spawn

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"unsafe"

	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"golang.org/x/sys/unix"
)

// Program is a supervised task's first process, as it is to start.
type Program struct {
	Path      string
	Args, Env []string
	Dir       string              // "" means the caller's
	User      *syscall.Credential // nil means the caller's
	// Streams are stdin, stdout and stderr. Nil means /dev/null.
	Streams [3]*os.File
	// Socket, unless nil, is descriptor 3.
	Socket *os.File
	// Terminal makes stdin the controlling terminal of a new session.
	Terminal bool
	// NewSession gives it a session of its own, and not only a process group.
	NewSession bool
	Cgroups    []Cgroup
	Settings   Settings
	Binding    Binding
}

// Command returns as much of p as package exec can start, which lacks its settings and binding.
func (p Program) Command() *exec.Cmd {
	cmd := &exec.Cmd{
		Path: p.Path, Args: p.Args, Env: append([]string{}, p.Env...), Dir: p.Dir,
		SysProcAttr: &syscall.SysProcAttr{Credential: p.User, Setsid: true, Setctty: p.Terminal},
	}
	if p.Streams[0] != nil {
		cmd.Stdin = p.Streams[0]
	}
	if p.Streams[1] != nil {
		cmd.Stdout = p.Streams[1]
	}
	if p.Streams[2] != nil {
		cmd.Stderr = p.Streams[2]
	}
	if p.Socket != nil {
		cmd.ExtraFiles = []*os.File{p.Socket}
	}
	return cmd
}

// Child is a process that has been forked.
type Child struct {
	proc.Process
	// AwaitExec returns nil once it runs its program, or has been killed. After an
	// error it exits by itself. Call it once.
	AwaitExec func() error
}

// Forker starts the tasks of one step, from a state that owes nothing to the
// caller's but what its fields say. It never waits for storage.
type Forker struct {
	null        *os.File
	inheritable []int // descriptors that exec would leave open
	oomScore    int   // the manager's
	// mustSetOOMScore means that a child is born with a score that shields it.
	mustSetOOMScore  bool
	files, processes unix.Rlimit
	clonesInto       bool
	everyCPU         unix.CPUSetDynamic
}

// NewForker takes the step's cgroups, and the most [Writer]s that it may have.
func NewForker(step []Cgroup, writers int) (f *Forker, err error) {
	f = &Forker{files: filesLimitAtStart(), processes: processesLimit(uint64(writers)), everyCPU: everyCPU()}
	if _, v2 := byVersion(step); v2 != nil {
		f.clonesInto = CanCloneInto() && (!cloneMayIgnoreCpuset() || hasOurMemoryNodes(*v2))
	}
	if f.oomScore, err = readOOMScore(); err != nil {
		return nil, err
	}
	f.mustSetOOMScore = f.oomScore < 0
	if f.inheritable, err = Inheritable(); err != nil {
		return nil, err
	}
	f.null, err = os.OpenFile(os.DevNull, os.O_RDWR, 0)
	return f, err
}

// Shield makes the caller, but none of its children, the last process that the kernel
// would kill for memory. That takes CAP_SYS_RESOURCE.
func (f *Forker) Shield() {
	// At -1000 a child could not be killed either, while it enters a cgroup that is full.
	const lowest = -999
	if f.oomScore > lowest {
		err := writeFile(oomScoreFile, strconv.Itoa(lowest))
		f.mustSetOOMScore = f.mustSetOOMScore || err == nil
	}
}

// processesLimit keeps any one user from taking more than half of the node's pids,
// since a Go program that cannot make a thread dies. The kernel's default is half of its
// limit on threads, and takes no account of pid_max. The limit does not count a step's
// writers, so their pids come off first.
func processesLimit(writers uint64) (limit unix.Rlimit) {
	_ = unix.Getrlimit(unix.RLIMIT_NPROC, &limit) // fails only for a bad address
	// The kernel gives out the first 300 pids only once.
	for name, unusable := range map[string]uint64{"pid_max": 300, "threads-max": 0} {
		text, _ := proc.ReadFile("/proc/sys/kernel/"+name, make([]byte, 32))
		if all, _ := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); all > unusable {
			limit.Max = min(limit.Max, (all-min(all, unusable+writers))/2)
		}
	}
	limit.Cur = min(limit.Cur, limit.Max)
	return limit
}

// Close leaves the children as they are.
func (f *Forker) Close() { _ = f.null.Close() }

// Inheritable lists the process's descriptors from 3 on that exec would leave open.
func Inheritable() (fds []int, err error) {
	entries, err := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
		if fd > 2 && err == nil && flags&unix.FD_CLOEXEC == 0 {
			fds = append(fds, fd)
		}
	}
	return fds, err
}

// filesLimitAtStart returns the limit on descriptors that the process was given. Go
// raises it, and shows the first one only by setting it back just before an exec.
var filesLimitAtStart = sync.OnceValue(func() (first unix.Rlimit) {
	var raised unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &raised)
	_ = syscall.Exec("", nil, nil) // which fails
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &first)
	// Setrlimit would make Go forget the first one for its own children.
	_, _, _ = unix.RawSyscall6(unix.SYS_PRLIMIT64, 0, unix.RLIMIT_NOFILE, uintptr(unsafe.Pointer(&raised)), 0, 0, 0)
	return first
})

func hasOurMemoryNodes(c Cgroup) bool {
	status, _ := os.ReadFile("/proc/thread-self/status")
	return strings.Contains(string(status), "Mems_allowed_list:\t"+effective(c, "cpuset.mems.effective"))
}

// Start forks p. The child is in its cgroups before it runs anything of the job's.
// The caller reaps it, and not before Start has returned.
func (f *Forker) Start(p Program) (Child, error) {
	s := &script{calls: make([]call, 0, 40)}
	var birthplace *os.File
	for _, c := range p.Cgroups {
		switch {
		case !c.V2:
			s.write(c.Dir+"/tasks", "0", false)
		case !f.clonesInto:
			s.write(c.Dir+"/cgroup.procs", "0", false)
		default:
			dir, err := os.OpenFile(c.Dir, unix.O_PATH|unix.O_DIRECTORY, 0)
			if err != nil {
				return Child{}, err
			}
			defer dir.Close()
			birthplace = dir
		}
	}
	defer s.closeCopies()
	if err := f.connect(s, p); err != nil {
		return Child{}, err
	}
	forgetParent(s)
	f.bind(s, p.Binding)
	f.apply(s, p.Settings)
	become(s, p.User)
	if p.Dir != "" {
		s.must("working directory "+p.Dir, unix.SYS_CHDIR, s.text(p.Dir))
	}
	s.must("unblock signals", unix.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, address(s, new(unix.Sigset_t)), 0, signalSetSize)
	// Of two variables with one name, the later holds.
	env := (&exec.Cmd{Env: append([]string{}, p.Env...)}).Environ()
	s.must("exec", unix.SYS_EXECVE, s.text(p.Path), s.texts(p.Args), s.texts(env))

	pid, report, err := s.fork(birthplace)
	if err != nil {
		return Child{}, err
	}
	process, _ := proc.Identify(pid) // it may have exited already, and still has its birth
	return Child{process, func() error {
		switch failed, errno := s.awaitExec(report); {
		case failed == nil:
			return nil
		case failed.number == unix.SYS_EXECVE:
			return &exec.Error{Name: p.Path, Err: errno}
		default:
			return fmt.Errorf("%s: %w", failed.what, errno)
		}
	}}, nil
}

// connect gives the child its process group, its streams and any socket, and no other descriptor.
func (f *Forker) connect(s *script, p Program) error {
	if p.Terminal || p.NewSession {
		s.must("start a session", unix.SYS_SETSID)
	} else {
		s.must("start a process group", unix.SYS_SETPGID, 0, 0)
	}
	for fd, file := range p.Streams {
		if file == nil {
			file = f.null
		}
		if err := s.connect(file, fd); err != nil {
			return err
		}
	}
	if p.Terminal {
		s.must("take the terminal", unix.SYS_IOCTL, 0, unix.TIOCSCTTY, 0)
	}
	for _, fd := range f.inheritable {
		s.try(unix.SYS_FCNTL, uintptr(fd), unix.F_SETFD, unix.FD_CLOEXEC)
	}
	// From Linux 5.11 this also covers any that were opened since the list was made.
	s.try(unix.SYS_CLOSE_RANGE, 3, 1<<32-1, unix.CLOSE_RANGE_CLOEXEC)
	if p.Socket != nil {
		return s.connect(p.Socket, 3)
	}
	return nil
}
