package releaseagent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

const maxLinks = 40 // the kernel's own limit

// checkProgram refuses what the kernel would accept and then silently not run,
// and what would let a user become root.
func (a *Agent) checkProgram(program string) error {
	if !filepath.IsAbs(program) || program != strings.TrimSpace(program) || strings.ContainsAny(program, "\n\x00") {
		return errors.New("want the absolute path of a program")
	}
	_, isHost := a.sys.(cgroupfs.Host)
	if !isHost {
		return nil
	}
	if err := checkRootsPath(program); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w (the kernel takes a path without arguments)", err)
	} else if err != nil {
		return err
	}
	info, err := os.Stat(program)
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() || info.Mode()&0o111 == 0 {
		return errors.New("it is not an executable file")
	}
	return nil
}

// checkRootsPath follows a path as the kernel does, and fails at the first part of
// it that someone other than root could change.
func checkRootsPath(path string) error {
	dir, names := "/", strings.Split(path, "/")
	for links := 0; len(names) > 0; {
		next := filepath.Join(dir, names[0])
		names = names[1:]
		info, err := os.Lstat(next)
		if err != nil {
			return err
		}
		if !onlyRootCanChange(info) {
			return fmt.Errorf("the kernel runs it as root, so %s must belong to root and be writable by nobody else", next)
		}
		if info.Mode()&fs.ModeSymlink == 0 {
			dir = next
			continue
		}
		target, err := os.Readlink(next)
		if err != nil {
			return err
		}
		links++
		if links > maxLinks {
			return syscall.ELOOP
		}
		if filepath.IsAbs(target) {
			dir = "/"
		}
		names = append(strings.Split(target, "/"), names...)
	}
	return nil
}

// onlyRootCanChange accepts a sticky directory, where root's entries are safe.
func onlyRootCanChange(info fs.FileInfo) bool {
	mode := info.Mode()
	stat, ok := info.Sys().(*syscall.Stat_t)
	if !ok || stat.Uid != 0 {
		return false
	}
	othersCanWrite := mode&0o022 != 0 && mode&fs.ModeSymlink == 0 // a link's mode means nothing
	isStickyDir := mode.IsDir() && mode&fs.ModeSticky != 0
	return !othersCanWrite || isStickyDir
}
