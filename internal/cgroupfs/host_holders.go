package cgroupfs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/internal/errkind"
)

// FlockHolders implements [Flocks]. /proc/locks names the pid that took a lock,
// which may have died or been reused since. So a process counts as a holder only
// if one of its descriptors shows the lock.
func (h Host) FlockHolders(dir string, search bool) (Holders, error) {
	var st unix.Stat_t
	if err := unix.Stat(dir, &st); err != nil {
		return Holders{}, &fs.PathError{Op: "stat", Path: dir, Err: err}
	}
	inode := fmt.Sprintf("%02x:%02x:%d", unix.Major(st.Dev), unix.Minor(st.Dev), st.Ino)
	table, err := h.ReadFile("/proc/locks")
	if err != nil {
		return Holders{}, err
	}
	holders := Holders{Pids: flockTakers(string(table), inode)}
	suspects := holders.Pids
	if search && !allAlive(holders.Pids) {
		suspects, err = h.allPids()
		if err != nil {
			return holders, err
		}
	}
	for _, pid := range suspects {
		holders.Trusted, err = h.isTrustedHolder(pid, inode)
		if errors.Is(err, fs.ErrPermission) {
			// Root's processes are closed to an unprivileged caller.
			holders.Trusted = slices.Contains(holders.Pids, pid)
		} else if errkind.OutOfDescriptors(err) {
			return holders, err
		}
		if holders.Trusted {
			break
		}
	}
	return holders, nil
}

// flockTakers reads /proc/locks, or a descriptor's fdinfo, where the same lines
// follow "lock:". It leaves out waiters, which have "->" after the first number.
//
//	1: FLOCK  ADVISORY  WRITE 1234 00:1b:1 0 EOF
func flockTakers(table, inode string) (pids []int) {
	for line := range strings.Lines(table) {
		if !strings.Contains(line, inode) {
			continue
		}
		fields := strings.Fields(strings.TrimPrefix(line, "lock:"))
		if len(fields) < 6 || fields[1] != "FLOCK" || fields[5] != inode {
			continue
		}
		pid, err := strconv.ParseUint(fields[4], 10, 31)
		if err == nil {
			pids = append(pids, int(pid))
		}
	}
	slices.Sort(pids)
	return pids
}

// allAlive is false for no pids: inside a pid namespace the dead are not listed.
func allAlive(pids []int) bool {
	isDead := func(pid int) bool { return pid == 0 || errors.Is(unix.Kill(pid, 0), syscall.ESRCH) }
	return len(pids) > 0 && !slices.ContainsFunc(pids, isDead)
}

func (h Host) allPids() (pids []int, err error) {
	names, err := h.Subdirs("/proc")
	for _, name := range names {
		pid, notANumber := strconv.Atoi(name)
		if notANumber == nil {
			pids = append(pids, pid)
		}
	}
	return pids, err
}

func (h Host) isTrustedHolder(pid int, inode string) (bool, error) {
	dir := "/proc/" + strconv.Itoa(pid)
	status, err := h.ReadFile(dir + "/status")
	if err != nil {
		return false, err
	}
	uid, ok := realUID(string(status))
	if !ok || !isTrusted(uid) {
		return false, nil
	}
	// A user can hand a locked descriptor to a set-user-id program, and some of
	// those make root their real user too.
	auxv, err := h.ReadFile(dir + "/auxv")
	if err != nil {
		return false, err
	}
	uid, ok = uidAtExec(auxv)
	if ok && !isTrusted(uid) {
		return false, nil
	}
	return h.showsFlock(dir+"/fdinfo", inode)
}

func isTrusted(uid uint64) bool { return uid == 0 || uid == uint64(os.Geteuid()) }

// realUID reads /proc/PID/status.
func realUID(status string) (uid uint64, ok bool) {
	_, rest, _ := strings.Cut(status, "\nUid:\t")
	first, _, _ := strings.Cut(rest, "\t")
	uid, err := strconv.ParseUint(first, 10, 32)
	return uid, err == nil
}

// uidAtExec reads /proc/PID/auxv, which is pairs of 64-bit words. It finds
// nothing in that of a 32-bit program.
func uidAtExec(auxv []byte) (uid uint64, ok bool) {
	const atUID, pairSize = 11, 16
	for ; len(auxv) >= pairSize; auxv = auxv[pairSize:] {
		if binary.NativeEndian.Uint64(auxv) == atUID {
			return binary.NativeEndian.Uint64(auxv[8:]), true
		}
	}
	return 0, false
}

// showsFlock reads fdinfo, not the files themselves, whose storage could hang.
func (h Host) showsFlock(fdinfo, inode string) (bool, error) {
	dir, err := h.open(fdinfo, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return false, err
	}
	names, err := dir.Readdirnames(0)
	h.close(dir)
	for _, name := range names {
		info, err := h.ReadFile(fdinfo + "/" + name)
		if IgnoreGone(err) != nil {
			return false, err
		}
		if len(flockTakers(string(info), inode)) > 0 {
			return true, nil
		}
	}
	return false, err
}
