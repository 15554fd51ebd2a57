package supervisor

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// ownProgram stays the manager's own program even if an upgrade replaces the file.
const ownProgram = "/proc/self/exe"

// program is what a keeper process runs.
type program struct {
	path string
	// copy is the program in memory, or nil if its file is on a disk of this node. The
	// kernel keeps such a file for as long as it runs. On any other file system a
	// process dies when it needs a page of a program that has been replaced.
	copy *os.File
}

var localFileSystems = []uint32{
	unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC,
	unix.TMPFS_MAGIC, unix.RAMFS_MAGIC,
}

func findKeeper(path string) (p *program, err error) {
	p = &program{path: ownProgram}
	if path != "" {
		if p.path, err = exec.LookPath(path); err != nil {
			return nil, fmt.Errorf("Config.Keeper: %v", err) //nolint:errorlint // an exec.Error stands for a job's program
		}
		if p.path, err = filepath.Abs(p.path); err != nil {
			return nil, err
		}
	}
	var mount unix.Statfs_t
	if err := unix.Statfs(p.path, &mount); err == nil && slices.Contains(localFileSystems, uint32(mount.Type)) {
		return p, nil
	}
	if p.copy, err = copyToMemory(p.path); err != nil {
		return nil, fmt.Errorf("the keeper's program %s is not on a local disk, and cannot be copied to memory; "+
			"put step-keeper on one, and name it in Config.Keeper: %w", p.path, err)
	}
	return p, nil
}

func copyToMemory(path string) (*os.File, error) {
	original, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer original.Close()
	fd, err := unix.MemfdCreate("step-keeper", unix.MFD_CLOEXEC|unix.MFD_EXEC)
	if errors.Is(err, unix.EINVAL) { // before Linux 6.3, where every one can be executed
		fd, err = unix.MemfdCreate("step-keeper", unix.MFD_CLOEXEC)
	}
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	memory := os.NewFile(uintptr(fd), "step-keeper")
	if _, err := io.Copy(memory, original); err != nil {
		return nil, errors.Join(err, memory.Close())
	}
	return memory, nil
}

func (p *program) command(args []string, files []*os.File) *exec.Cmd {
	cmd := &exec.Cmd{Path: p.path, Args: args, ExtraFiles: files, SysProcAttr: &syscall.SysProcAttr{Setsid: true}}
	// Each further processor, and each huge page, costs memory.
	cmd.Env = append(os.Environ(), "GOMAXPROCS=1", "GODEBUG=disablethp=1")
	if p.copy != nil {
		cmd.Path = "/proc/self/fd/" + strconv.Itoa(3+len(files))
		cmd.ExtraFiles = append(cmd.ExtraFiles, p.copy)
	}
	return cmd
}

func (p *program) close() { _ = p.copy.Close() }
