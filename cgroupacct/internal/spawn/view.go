package spawn

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// View is the IPC namespace, the mounts and the root directory of a process.
type View struct{ ipc, mounts, root int }

// OpenView takes the process's directory in /proc.
func OpenView(of string) (*View, error) {
	var errs []error
	open := func(name string, flags int) int {
		fd, err := unix.Open(of+name, flags|unix.O_CLOEXEC, 0)
		if err != nil {
			errs = append(errs, &os.PathError{Op: "open", Path: of + name, Err: err})
			return -1
		}
		return fd
	}
	v := &View{open("/ns/ipc", unix.O_RDONLY), open("/ns/mnt", unix.O_RDONLY), open("/root", unix.O_PATH)}
	if errs != nil {
		v.Close()
		return nil, errs[0]
	}
	return v, nil
}

// Close leaves any thread that has entered where it is.
func (v *View) Close() {
	_, _, _ = unix.Close(v.ipc), unix.Close(v.mounts), unix.Close(v.root)
}

// Enter puts the calling thread there, with the root for its directory.
func (v *View) Enter() error {
	// Entering the mounts resets the root and the directory, which threads share.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	if err := errors.Join(unix.Setns(v.ipc, unix.CLONE_NEWIPC), unix.Setns(v.mounts, unix.CLONE_NEWNS)); err != nil {
		return os.NewSyscallError("setns", err)
	}
	if err := unix.Fchdir(v.root); err != nil {
		return os.NewSyscallError("fchdir", err)
	}
	return os.NewSyscallError("chroot", unix.Chroot("."))
}

func (v *View) isOwn() bool {
	isSame := func(name string, fd int) bool {
		var own, other unix.Stat_t
		return unix.Stat("/proc/thread-self/ns/"+name, &own) == nil && unix.Fstat(fd, &other) == nil && own.Ino == other.Ino
	}
	return isSame("ipc", v.ipc) && isSame("mnt", v.mounts)
}
