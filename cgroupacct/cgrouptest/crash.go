package cgrouptest

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Crash does what the death of all managers would. Open a new node afterwards, and
// use the old ones no more.
//
// Every lock and claim is dropped. A command gets its Pdeathsig, and is ended if
// its output goes to a pipe or terminal that the test's own process reads: the
// kernel would kill it as soon as it printed. A keeper and its tasks run on.
func (t *Tree) Crash() {
	t.do(func() error {
		t.kernel.dropLocks()
		return t.kernel.orphanCommands()
	})
}

func (k *kernel) orphanCommands() error {
	read, err := streamsReadHere()
	if err != nil {
		return err
	}
	for p := range k.running {
		if !isRunningChild(p.pid) {
			continue
		}
		stdout, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/1", p.pid))
		stderr, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/2", p.pid))
		if read[stdout] || read[stderr] {
			k.end(p)
		} else if p.deathSignal != 0 {
			_ = k.signal(p, p.deathSignal) // it may have just ended
		}
	}
	return nil
}

// streamsReadHere returns the pipes and terminals whose reading end this process
// has, by the names that /proc gives their other ends.
func streamsReadHere() (map[string]bool, error) {
	entries, err := os.ReadDir("/proc/self/fd")
	read := map[string]bool{}
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		name, _ := os.Readlink("/proc/self/fd/" + entry.Name()) // another test may have closed it
		flags, flagsErr := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
		if flagsErr == nil && strings.HasPrefix(name, "pipe:") && flags&unix.O_ACCMODE == unix.O_RDONLY {
			read[name] = true
		}
		if strings.HasSuffix(name, "/ptmx") {
			number, err := unix.IoctlGetUint32(fd, unix.TIOCGPTN)
			read[fmt.Sprint("/dev/pts/", number)] = err == nil
		}
	}
	return read, err
}
