package supervisor

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// A job's private scratch space is a mount namespace with a tmpfs on each of scratchDirs,
// and an IPC namespace. Only its keepers and their tasks hold those, and nothing names
// them on the host. So the kernel frees them with the last of these processes, whoever
// has died, and we never walk a tree that a user has made.
var scratchDirs = []string{"/tmp", "/dev/shm"}

// ipcSettings are in /proc/sys/kernel. A new namespace would lose a site's values.
var ipcSettings = []string{"shmmax", "shmall", "shmmni", "sem", "msgmax", "msgmnb", "msgmni"}

// makeScratch puts the calling thread in a new scratch space.
func makeScratch() error {
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("autofs"))
	if err != nil {
		return err
	}
	if err := checkAutomounts(mounts); err != nil {
		return err
	}
	settings := map[string][]byte{}
	for _, name := range ipcSettings {
		settings[name], _ = os.ReadFile("/proc/sys/kernel/" + name) // a kernel may lack System V IPC
	}
	if err := unix.Unshare(unix.CLONE_NEWNS | unix.CLONE_NEWIPC); err != nil {
		return refused("make mount and IPC namespaces, which takes CAP_SYS_ADMIN", err)
	}
	// As a slave the job gets the host's later mounts, and the host none of the job's.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return refused("make / a slave mount", err)
	}
	for _, dir := range scratchDirs {
		if err := unix.Mount("jobstep", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=1777"); err != nil {
			return refused("mount a tmpfs on "+dir, err)
		}
	}
	for _, name := range ipcSettings {
		_ = os.WriteFile("/proc/sys/kernel/"+name, settings[name], 0) // a container has /proc/sys read-only
	}
	return nil
}

// refused tells a host that never will from one that is short of something.
func refused(what string, err error) error {
	if errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.ENOSPC) {
		return fmt.Errorf("%s: %w", what, err)
	}
	return fmt.Errorf("%s: %v: %w", what, err, errors.ErrUnsupported) //nolint:errorlint // ENOENT would read as the job's program's
}

// checkAutomounts refuses a host on which the job would wait in vain for its home.
func checkAutomounts(mounts []*mountinfo.Info) error {
	for _, m := range mounts {
		if !strings.Contains(m.Optional, "shared:") && !strings.Contains(m.Optional, "master:") {
			return fmt.Errorf("what is automounted on %s would not reach the job; run mount --make-rshared on it: %w", m.Mountpoint, errors.ErrUnsupported)
		}
	}
	return nil
}

// enterScratch puts the calling thread in the scratch space of a job's keeper.
func enterScratch(keeper proc.Process, keepsWorkDir bool) error {
	view, err := spawn.OpenView("/proc/" + strconv.Itoa(keeper.Pid))
	if err == nil {
		defer view.Close()
	}
	if keeper.Check() != nil { // the pid may have been another's
		return ErrJobEnded
	}
	if err != nil {
		return err
	}
	if !keepsWorkDir {
		return view.Enter()
	}
	// The thread has a directory of its own, and the process's is that of the main thread.
	const ofProcess = "/proc/self/cwd"
	workDir, err := unix.Open(ofProcess, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: ofProcess, Err: err}
	}
	defer unix.Close(workDir)
	workPath, _ := os.Readlink(ofProcess) // returnTo checks it
	if err := view.Enter(); err != nil {
		return err
	}
	return returnTo(workDir, workPath)
}

// needsWorkDir reports whether some task's directory is relative to the manager's.
func needsWorkDir(plan *wire.Plan) bool {
	isRelative := func(t wire.TaskPlan) bool { return len(t.Dir) > 0 && t.Dir[0] != '/' }
	return isRelative(plan.Common) || slices.ContainsFunc(plan.Tasks, isRelative)
}

// returnTo enters the manager's directory. That has a path in the job too, unless it
// lies in one of the host's scratchDirs.
func returnTo(dir int, path string) error {
	var wanted, found unix.Stat_t
	err := errors.Join(unix.Fstat(dir, &wanted), unix.Chdir(path), unix.Stat(".", &found))
	if err == nil && found.Dev == wanted.Dev && found.Ino == wanted.Ino {
		return nil
	}
	if err := unix.Fchdir(dir); err != nil {
		return fmt.Errorf("working directory %s: %w", path, err)
	}
	return nil
}
