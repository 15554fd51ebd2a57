// Package statedir is a supervisor's state directory.
package statedir

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"strings"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/jobstep/jobstep/internal/errkind"
)

// Each step has a directory in the state directory, of mode 0700:
//
//	step_JOB.STEP/              locked with flock by the step's manager
//	step_JOB.STEP/state.json    a life.Saved, replaced whole; at last a copy of record.json
//	step_JOB.STEP/record.json   the last one, with the record; empty if the disk was full
//	step_JOB.STEP/keeper.sock   where the keeper listens
//	step_JOB.STEP/keeper.log    a link to the keeper's last words
//	step_JOB.STEP/ending.json   a wire.Ending, if the keeper had to exit
//
// It is made before anything else of the step and removed after everything else,
// so a crash leaves nothing that the next manager cannot find.
const (
	stepDirPrefix = "step_"
	stateName     = "state.json"
	recordName    = "record.json"
	newName       = "state.new"
	logName       = "keeper.log"
)

var (
	// ErrExists is the error of making a step twice.
	ErrExists = errkind.New("the step exists already", fs.ErrExist)
	// ErrManaged is the error of locking a step that another process has.
	ErrManaged = errors.New("a live manager has it")
)

// Root is the state directory.
type Root struct{ root *os.Root }

// Open refuses a directory that is not safe.
func Open(path string) (*Root, error) {
	root, err := os.OpenRoot(path)
	if err != nil {
		return nil, err
	}
	info, err := root.Stat(".")
	if err == nil {
		err = checkStateRoot(path, info)
	}
	if err != nil {
		return nil, errors.Join(err, root.Close())
	}
	return &Root{root}, nil
}

// checkStateRoot refuses a directory in which another user could rename a step's.
func checkStateRoot(path string, info fs.FileInfo) error {
	othersCanWrite := info.Mode()&0o022 != 0 && info.Mode()&fs.ModeSticky == 0
	switch owner := ownerOf(info); {
	case owner != 0 && owner != os.Geteuid():
		return fmt.Errorf("state directory %s belongs to user %d: %w", path, owner, fs.ErrPermission)
	case othersCanWrite:
		return fmt.Errorf("others can write to state directory %s; mend that with chmod go-w: %w", path, fs.ErrPermission)
	}
	return nil
}

func ownerOf(info fs.FileInfo) int { return int(info.Sys().(*syscall.Stat_t).Uid) }

// Close harms no step.
func (r *Root) Close() error { return r.root.Close() }

// List passes over whatever we did not make.
func (r *Root) List() ([]jobstep.StepID, error) {
	entries, err := fs.ReadDir(r.root.FS(), ".")
	var ids []jobstep.StepID
	for _, entry := range entries {
		name, isStep := strings.CutPrefix(entry.Name(), stepDirPrefix)
		id, idErr := jobstep.ParseStepID(name)
		info, infoErr := entry.Info()
		if isStep && idErr == nil && infoErr == nil && info.IsDir() && ownerOf(info) == os.Geteuid() {
			ids = append(ids, id)
		}
	}
	return ids, err
}

// Read returns the latest state of a step, which is zero unless it is whole. An error
// is not the state's fault, or says that it is from a later release.
func (r *Root) Read(id jobstep.StepID) (life.Saved, life.Disk, error) {
	saved, record, err := r.read(id, recordName)
	if err != nil || record == life.Whole {
		return saved, record, err
	}
	saved, state, err := r.read(id, stateName)
	if record == life.Torn && saved.Record == nil {
		return saved, life.Marked, err
	}
	return saved, state, err
}

func (r *Root) read(id jobstep.StepID, name string) (life.Saved, life.Disk, error) {
	data, err := r.root.ReadFile(stepDirPrefix + id.String() + "/" + name)
	if errors.Is(err, fs.ErrNotExist) {
		return life.Saved{}, life.Missing, nil
	}
	if err != nil {
		return life.Saved{}, life.Torn, err
	}
	saved, err := Decode(data, id)
	if errors.Is(err, jobstep.ErrStateCorrupt) {
		return life.Saved{}, life.Torn, nil
	}
	return saved, life.Whole, err
}

// Create makes and locks a step's directory.
func (r *Root) Create(id jobstep.StepID) (*Dir, error) {
	err := r.root.Mkdir(stepDirPrefix+id.String(), 0o700)
	if errors.Is(err, fs.ErrExist) {
		return nil, fmt.Errorf("%w, in %s; recover it first", ErrExists, r.root.Name())
	}
	if err != nil {
		return nil, err
	}
	return r.Lock(id)
}

// Lock fails with ErrManaged while another process has the step.
func (r *Root) Lock(id jobstep.StepID) (*Dir, error) {
	name := stepDirPrefix + id.String()
	file, err := r.root.Open(name)
	if err != nil {
		return nil, err
	}
	err = syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		err = ErrManaged
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	dir := &Dir{root: r.root, name: name, file: file}
	dir.log, _ = r.root.Readlink(name + "/" + logName) // a new step has none
	return dir, nil
}

// Dir is one step's directory, locked until Close.
type Dir struct {
	root *os.Root
	name string
	file *os.File
	log  string // its path, which is remembered in case the directory is deleted
}

// socketAddress is short, as it must be, however long the directory's path is.
func (d *Dir) socketAddress() string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", d.file.Fd(), wire.SocketName)
}

// Listen returns the keeper's socket.
func (d *Dir) Listen() (*os.File, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: d.socketAddress()})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	defer listener.Close()
	return listener.File()
}

// Dial connects to the keeper.
func (d *Dir) Dial() (io.ReadWriteCloser, error) { return net.Dial("unix", d.socketAddress()) }

// Ending returns what a keeper that has gone has left, if anything.
func (d *Dir) Ending() (ending wire.Ending, ok bool) {
	data, _ := d.root.ReadFile(d.name + "/" + wire.EndingName) // without it the step is lost, and says so
	err := json.Unmarshal(data, &ending)
	return ending, err == nil
}

// Reopen returns the directory without the manager's lock, for the keeper to hold.
func (d *Dir) Reopen() (*os.File, error) { return d.root.Open(d.name) }

// Write replaces the state. Only a durable one outlasts a power cut, at the price
// of a wait for the disk.
func (d *Dir) Write(saved life.Saved, durable bool) error { return d.write(stateName, saved, durable) }

// WriteRecord writes the last state. If it fails, isMarked says whether the next
// manager is at least sure to make no other.
func (d *Dir) WriteRecord(saved life.Saved) (isMarked bool, err error) {
	if err = d.write(recordName, saved, true); err == nil {
		// A spare, so that the loss of one file neither loses nor changes the record. ext4
		// starts to write out a file that replaces another, and its removal would wait for that.
		_ = d.root.Remove(d.name + "/" + stateName)
		_ = d.Write(saved, false)
		return true, nil
	}
	mark, markErr := d.root.OpenFile(d.name+"/"+recordName, os.O_WRONLY|os.O_CREATE, 0o600)
	if errors.Is(markErr, fs.ErrNotExist) { // the directory was deleted, so no manager will find the step
		return true, err
	}
	return markErr == nil && errors.Join(mark.Close(), d.file.Sync()) == nil, err
}

func (d *Dir) write(name string, saved life.Saved, durable bool) error {
	data, err := Encode(saved)
	if err != nil {
		return err
	}
	file, err := d.root.OpenFile(d.name+"/"+newName, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err == nil && durable {
		err = file.Sync()
	}
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	if err := d.root.Rename(d.name+"/"+newName, d.name+"/"+name); err != nil || !durable {
		return err
	}
	return d.file.Sync()
}

// Remove takes the state before the record, which would otherwise be made again.
func (d *Dir) Remove() error {
	if err := d.root.Remove(d.name + "/" + stateName); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	d.removeLog()
	return d.root.RemoveAll(d.name)
}

// Close unlocks outright, since a child that is being forked shares the descriptor.
func (d *Dir) Close() {
	_ = syscall.Flock(int(d.file.Fd()), syscall.LOCK_UN)
	_ = d.file.Close()
}
