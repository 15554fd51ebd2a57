package fsacct

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// diagnose says why no stats file was found, given the errors from opening the
// two locations. It returns nil if the list of mounts is right as it is.
func (r *lustreReader) diagnose(debugfsErr, procErr error) error {
	debugfs, proc, sysfs := r.dirs[0].path.String(), r.dirs[1].path.String(), r.cfg.path(lustreSysfsDir)
	inSysfs, sysfsErr := os.ReadDir(sysfs)
	loaded := procErr == nil || sysfsErr == nil ||
		r.exists("sys/fs/lustre") || r.exists("proc/fs/lustre") || r.exists("sys/kernel/debug/lustre")
	// Debugfs is closed to users on every host, so only sys/fs can tell that
	// there is no Lustre behind it.
	mayBeLoaded := loaded || !r.exists("sys/fs")
	switch {
	case errors.Is(procErr, fs.ErrPermission):
		return r.advise(&fs.PathError{Op: "open", Path: proc, Err: procErr})
	case debugfsErr == nil:
		return nil
	case errors.Is(debugfsErr, fs.ErrPermission) && mayBeLoaded:
		return r.advise(&fs.PathError{Op: "open", Path: debugfs, Err: debugfsErr})
	case slices.ContainsFunc(inSysfs, fs.DirEntry.IsDir):
		return fmt.Errorf("%w: %s lists mounts, but there is no %s; run \"mount -t debugfs none /sys/kernel/debug\"", ErrNoDebugfs, sysfs, debugfs)
	case loaded:
		return nil
	}
	return fmt.Errorf("%w: no Lustre client in %s or %s", ErrNoFileSystem, debugfs, proc)
}

func (r *lustreReader) exists(name string) bool {
	_, err := os.Stat(r.cfg.path(name))
	return err == nil
}

// advise adds the remedy to a refusal.
func (r *lustreReader) advise(err *fs.PathError) error {
	if !errors.Is(err, fs.ErrPermission) {
		return err
	}
	// Lockdown gives EPERM, where a file's mode gives EACCES. An ordinary user
	// meets the mode first, and would gain nothing by becoming root.
	inDebugfs := strings.HasPrefix(err.Path, r.dirs[0].path.String())
	if inDebugfs && (errors.Is(err, unix.EPERM) || r.isLockedDown()) {
		return fmt.Errorf("%w; kernel lockdown, which Secure Boot turns on, closes these counters even to root: "+
			"boot without it, or count for each task with AcctGatherTaskIOType=ebpf", err)
	}
	return fmt.Errorf("%w; run as root or with CAP_DAC_READ_SEARCH", err)
}

// isLockedDown reads "none [integrity] confidentiality".
func (r *lustreReader) isLockedDown() bool {
	modes, _ := os.ReadFile(r.cfg.path("sys/kernel/security/lockdown"))
	return bytes.Contains(modes, []byte("[integrity]")) || bytes.Contains(modes, []byte("[confidentiality]"))
}
