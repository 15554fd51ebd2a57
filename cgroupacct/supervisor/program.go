package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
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
	// The second is for keepers in a job's scratch space.
	starter, scratchStarter *spawn.Starter
}

var localFileSystems = []uint32{
	unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC,
	unix.TMPFS_MAGIC, unix.RAMFS_MAGIC,
}

func openProgram(ctx context.Context, path string) (p *program, err error) {
	if p, err = findProgram(path); err != nil {
		return nil, err
	}
	if p.starter, err = spawn.NewStarter(ctx); err == nil {
		p.scratchStarter, err = spawn.NewStarter(ctx)
	}
	if err != nil {
		p.close()
		return nil, fmt.Errorf("make a thread to start keepers from: %w", err)
	}
	return p, nil
}

func findProgram(path string) (p *program, err error) {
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

// start takes enter as in [spawn.Keeper].
func (p *program) start(ctx context.Context, args []string, log, door *os.File, enter func() error) (pid int, err error) {
	// Each further processor, and each huge page, costs memory. Of two variables with one name, the later holds.
	env := (&exec.Cmd{Env: append(os.Environ(), "GOMAXPROCS=1", "GODEBUG=disablethp=1")}).Environ()
	k, starter, file := spawn.Keeper{Path: p.path, Args: args, Env: env, Files: []*os.File{log, door}}, p.starter, p.copy
	if enter != nil {
		starter = p.scratchStarter
		k.Enter = func() error {
			if err := enter(); err != nil {
				return fmt.Errorf("private /tmp: %w", err)
			}
			return nil
		}
	}
	if enter != nil && file == nil && p.path != ownProgram { // it may lie in the host's /tmp
		if file, err = os.OpenFile(p.path, unix.O_PATH, 0); err != nil {
			return 0, fmt.Errorf("Config.Keeper: %w", err)
		}
		defer file.Close()
	}
	if file != nil {
		k.Path, k.Files = "/proc/self/fd/4", append(k.Files, file)
	}
	return starter.Start(ctx, k)
}

func (p *program) close() {
	_ = p.copy.Close()
	for _, starter := range []*spawn.Starter{p.starter, p.scratchStarter} {
		if starter != nil {
			starter.Close()
		}
	}
}
