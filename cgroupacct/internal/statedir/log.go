package statedir

import (
	"crypto/rand"
	"os"
	"strings"
	"syscall"
)

// A keeper's stderr takes its last words, also while no manager is there. It lies in
// memory, since a file that is open for writing would keep the state's disk from
// being remounted read-only.
const logPrefix = "/dev/shm/jobstep-keeper-"

// CreateLog returns a new keeper's stderr, or /dev/null on a host without room for it.
func (d *Dir) CreateLog() (*os.File, error) {
	path := logPrefix + rand.Text()
	if err := d.root.Symlink(path, d.name+"/"+logName); err != nil {
		return nil, err
	}
	d.log = path
	log, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o600)
	if err != nil {
		return os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	}
	return log, nil
}

// OpenLog returns nil if there is none. Once it has been deleted, anybody can take its name.
func (d *Dir) OpenLog() *os.File {
	if !strings.HasPrefix(d.log, logPrefix) {
		return nil
	}
	log, err := os.OpenFile(d.log, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	if info, err := log.Stat(); err != nil || ownerOf(info) != os.Geteuid() {
		_ = log.Close()
		return nil
	}
	return log
}

func (d *Dir) removeLog() {
	if strings.HasPrefix(d.log, logPrefix) {
		_ = os.Remove(d.log) // a restart has emptied /dev/shm
	}
}
