package spawn

import (
	"fmt"
	"os"
	"runtime"

	"github.com/jobstep/jobstep/internal/stdio"
	"golang.org/x/sys/unix"
)

// SendFiles passes copies of the files through a Unix socket, and closes nothing.
// As for a child of package exec, a file that Go has made non-blocking then blocks.
func SendFiles(socket *os.File, files ...*os.File) error {
	fds := make([]int, len(files))
	for i, file := range files {
		fds[i] = int(file.Fd())
	}
	defer runtime.KeepAlive(files)
	return stdio.WithDescriptor(socket, func(socket int) error {
		return os.NewSyscallError("sendmsg", unix.Sendmsg(socket, []byte{0}, unix.UnixRights(fds...), nil, unix.MSG_NOSIGNAL))
	})
}

// ReceiveFiles takes what one [SendFiles] has sent. Its error matches [unix.EPIPE] if
// nothing more will come, and [unix.EMFILE] if there was no room for the files.
func ReceiveFiles(socket, count int) (fds []int, err error) {
	control := make([]byte, unix.CmsgSpace(4*count))
	n, controlSize, _, _, err := unix.Recvmsg(socket, make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
	if err == nil && n == 0 {
		err = unix.EPIPE
	}
	if err != nil {
		return nil, os.NewSyscallError("recvmsg", err)
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:controlSize]); len(messages) > 0 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	if len(fds) == count {
		return fds, nil
	}
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
	return nil, fmt.Errorf("receive %d descriptors: %w", count, unix.EMFILE)
}
