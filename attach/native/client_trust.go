package native

import (
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"syscall"

	"github.com/jobstep/jobstep/attach"
)

// checkServerUser refuses a Unix server that an unrelated user could have put at
// addr, as anyone can in /tmp. It would get the viewer's input, and could show
// false output.
func checkServerUser(conn net.Conn, addr address) error {
	_, isSocket := conn.(syscall.Conn)
	if !addr.isUnix() || !isSocket || !isUnix(conn.LocalAddr()) {
		return nil
	}
	uid, err := peerUID(conn)
	if err != nil {
		return err
	}
	if isRootOrSelf(uid) || (addr.isFile() && isInOwnDirectory(addr.target, uid)) {
		return nil
	}
	return fmt.Errorf("%w: the server at %s runs as uid %d, and is trusted only in a directory that no other user can write",
		attach.ErrDenied, addr, uid)
}

// isInOwnDirectory reports whether only the server's user can write the socket's directory.
func isInOwnDirectory(path string, server uint32) bool {
	if onlyOwnerWritesDirectory(path, server) {
		return true
	}
	// A link counts only if root or the viewer made it: anyone's could lead from /tmp
	// to a directory of their own.
	link, err := os.Lstat(path)
	if err != nil || link.Mode().Type() != fs.ModeSymlink || !isRootOrSelf(ownerOf(link)) {
		return false
	}
	target, err := os.Readlink(path)
	if err != nil {
		return false
	}
	if !filepath.IsAbs(target) {
		dir, _ := filepath.Split(path)
		target = dir + target
	}
	return onlyOwnerWritesDirectory(target, server)
}

func onlyOwnerWritesDirectory(path string, owner uint32) bool {
	// Dir would resolve ".." by the text, where the kernel follows links.
	dir, _ := filepath.Split(path)
	info, err := os.Stat(dir + ".")
	// An access control list that lets anyone else write shows in the group's bit.
	const othersWrite = 0o022
	return err == nil && ownerOf(info) == owner && info.Mode().Perm()&othersWrite == 0
}

func ownerOf(info fs.FileInfo) uint32 { return info.Sys().(*syscall.Stat_t).Uid }
