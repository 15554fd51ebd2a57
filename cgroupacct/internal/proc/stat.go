package proc

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"strconv"
	"time"

	"github.com/jobstep/jobstep/internal/kerneltext"
	"golang.org/x/sys/unix"
)

// Stat is what we use of /proc/PID/stat. It is read for every process of the host
// at a time, where package procfs takes over twice as long.
type Stat struct {
	Process
	Parent  int
	State   byte // such as 'R', or 'D' for one that waits for storage
	Threads int
	// IsInExec is true while a new program has its memory but not yet its environment.
	IsInExec bool
	// Own is what the process has used, and Reaped the children that it waited for.
	Own, Reaped Counters
}

// tick is the unit of time in /proc on every Linux.
const tick = 10 * time.Millisecond

// HasEnded is false for a process whose main thread has exited, which looks like a
// zombie and yet runs on.
func (s Stat) HasEnded() bool { return (s.State == 'Z' || s.State == 'X') && s.Threads <= 1 }

// ReadStat fails with ESRCH for a process that has been reaped, or that /proc hides.
func ReadStat(pid int) (Stat, error) {
	path := "/proc/" + strconv.Itoa(pid) + "/stat"
	var room [1024]byte // our fields are in the first half
	line, err := ReadFile(path, room[:])
	if errors.Is(err, unix.ENOENT) {
		return Stat{}, unix.ESRCH
	}
	if err != nil {
		return Stat{}, err
	}
	stat, ok := parseStat(line)
	if !ok {
		return Stat{}, fmt.Errorf("%s: cannot read %.60q", path, string(line))
	}
	stat.Pid = pid
	return stat, nil
}

// ReadFile returns as much of a file in /proc as fits, in three system calls where
// os.ReadFile makes ten. Each start of a task reads several.
func ReadFile(path string, room []byte) ([]byte, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	n, err := unix.Read(fd, room)
	if err != nil {
		return nil, &fs.PathError{Op: "read", Path: path, Err: err}
	}
	return room[:n], nil
}

// parseStat reads "pid (name) state parent ...". The name may hold any byte.
func parseStat(line []byte) (stat Stat, ok bool) {
	// The fields have the numbers that proc(5) gives them.
	const (
		state, parent, threads, birth          = 3, 4, 20, 22
		faults, user, system                   = 12, 14, 15
		reapedFaults, reapedUser, reapedSystem = 13, 16, 17
		size, codeStart                        = 23, 26
	)
	var fields [codeStart + 1][]byte
	rest := bytes.TrimSpace(line[bytes.LastIndexByte(line, ')')+1:])
	for i := state; i <= codeStart; i++ {
		fields[i], rest, _ = bytes.Cut(rest, []byte(" "))
	}
	if len(fields[state]) != 1 {
		return Stat{}, false
	}
	ok = true
	number := func(field int) uint64 {
		n, isNumber := kerneltext.ParseUint(fields[field])
		ok = ok && isNumber
		return n
	}
	duration := func(field int) time.Duration { return time.Duration(number(field)) * tick }
	stat = Stat{
		Process: Process{Birth: number(birth)}, Parent: int(number(parent)), State: fields[state][0], Threads: int(number(threads)),
		IsInExec: number(size) > 0 && number(codeStart) == 0,
		Own:      Counters{duration(user), duration(system), number(faults)},
		Reaped:   Counters{duration(reapedUser), duration(reapedSystem), number(reapedFaults)},
	}
	return stat, ok
}
