package taskio_test

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/fsacct"
)

// chores are the orders to a worker that are no [workload].
var chores = map[string]func(path string, size int) error{
	"metadata": churnNames,
	"map-data": func(path string, size int) error { return mapFile(path+".sorted", size) },
	"map-library": func(path string, size int) error {
		return errors.Join(mapFile(path+".so", size), mapFile(path+".so.1", size))
	},

	// Each of the waits below uses the file that "hold" has left open.
	"hold":        holding(0),
	"hold-direct": holding(unix.O_DIRECT),
	"hold-sync":   holding(unix.O_SYNC),
	"write":       func(string, int) error { return movedOneByte(unix.Pwrite(held.fd, held.block, 0)) },
	"read":        func(string, int) error { return movedOneByte(unix.Pread(held.fd, held.block, 0)) },
	"aio-read":    func(string, int) error { return movedOneByte(aio(0)(held.fd, held.block, 0)) },
	"fsync":       func(string, int) error { return unix.Fsync(held.fd) },
	"close":       func(string, int) error { return unix.Close(held.fd) },
	"create":      func(path string, _ int) error { return openAndClose(path+"-new", unix.O_WRONLY|unix.O_CREAT) },
	"stat": func(path string, _ int) error {
		return unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_FORCE_SYNC, unix.STATX_SIZE, new(unix.Statx_t))
	},
}

// held is a worker's open file, with a byte that is not on the Go heap.
var held struct {
	fd    int
	block []byte
}

func holding(flags int) func(string, int) error {
	return func(path string, _ int) (err error) {
		if held.block, err = unix.Mmap(-1, 0, 1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS); err != nil {
			return err
		}
		if held.fd, err = unix.Open(path, unix.O_RDWR|unix.O_CREAT|flags, 0o644); err != nil {
			return err
		}
		return movedOneByte(unix.Pwrite(held.fd, held.block, 0))
	}
}

func openAndClose(path string, flags int) error {
	fd, err := unix.Open(path, flags, 0o644)
	if err != nil {
		return err
	}
	return unix.Close(fd)
}

// churnNames makes the calls of [metadataOf].
func churnNames(path string, times int) error {
	for i := range times {
		dir := fmt.Sprint(path, "-", i)
		var stat unix.Stat_t
		err := errors.Join(
			unix.Mkdir(dir, 0o755),
			openAndClose(dir+"/new", unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL),
			unix.Rename(dir+"/new", dir+"/file"),
			unix.Link(dir+"/file", dir+"/link"),
			unix.Symlink("file", dir+"/symlink"),
			openAndClose(dir+"/link", unix.O_RDONLY),
			unix.Stat(dir, &stat), unix.Stat(dir+"/file", &stat), unix.Stat(dir+"/symlink", &stat),
			unix.Lstat(dir+"/symlink", &stat), unix.Stat(dir+"/file", &stat), unix.Stat(dir+"/link", &stat),
			openAndClose(dir+"/symlink", unix.O_RDWR|unix.O_TRUNC),
			unix.Unlink(dir+"/file"), unix.Unlink(dir+"/link"), unix.Unlink(dir+"/symlink"),
			unix.Rmdir(dir), unix.Mkdir(dir, 0o755), unix.Rmdir(dir),
			unix.Mkdir(dir, 0o755), unix.Rename(dir, dir+"-moved"), unix.Rmdir(dir+"-moved"),
			unix.Symlink("nowhere", dir), unix.Unlink(dir),
		)
		if err != nil {
			return err
		}
	}
	return nil
}

func metadataOf(threads, times int) fsacct.Metadata {
	n := uint64(threads * times)
	return fsacct.Metadata{Opens: 3 * n, Stats: 6 * n, Removes: 7 * n, NameChanges: 8 * n}
}

func mapFile(path string, size int) error {
	if err := os.WriteFile(path, make([]byte, size), 0o644); err != nil {
		return err
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	memory, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ, unix.MAP_PRIVATE)
	if err != nil {
		return err
	}
	if memory[size-1] != 0 {
		return fmt.Errorf("%s does not hold what was written", path)
	}
	return unix.Munmap(memory)
}
