package supervisor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
	"github.com/jobstep/jobstep/internal/cgroupfs/launch"
	"github.com/jobstep/jobstep/internal/errkind"
	"github.com/jobstep/jobstep/internal/statefile"
)

// Each step has a directory in the state directory, of mode 0700:
//
//	step_JOB.STEP/             locked with flock by the step's manager
//	step_JOB.STEP/state.json   a savedState, replaced whole
//	step_JOB.STEP/keeper.sock  where the keeper listens
//
// It is made before anything else of the step and removed after everything else,
// so a crash leaves nothing that the next manager cannot find.
const (
	stepDirPrefix = "step_"
	stateName     = "state.json"
	newStateName  = "state.new"
	socketName    = "keeper.sock"

	stateKind    = "supervisor.step"
	stateVersion = 1
)

var (
	errStepExists = errkind.New("the step exists already", fs.ErrExist)
	errManaged    = errors.New("a live manager has it")
)

// savedState is a stored format. The commands and their environments are not in
// it: only the keeper has those.
type savedState struct {
	ID        jobstep.StepID    `json:"id"`
	User      jobstep.User      `json:"user"`
	FirstTask int               `json:"first_task"`
	Tasks     int               `json:"tasks"`
	Terminal  bool              `json:"terminal,omitempty"`
	Limits    cgroupacct.Limits `json:"limits,omitzero"`
	Time      time.Duration     `json:"time,omitempty"`
	Grace     time.Duration     `json:"grace,omitempty"`
	Note      []byte            `json:"note,omitempty"`

	Boot    string    `json:"boot"` // the kernel's id for it
	Cgroups bool      `json:"cgroups"`
	Start   time.Time `json:"start"`
	SavedAt time.Time `json:"saved_at"`

	// Attended is set once every attendant has joined. No task starts before that.
	Attended bool `json:"attended,omitempty"`
	// Attendants has each one that joined, and its state if it saves any.
	Attendants map[string][]byte `json:"attendants,omitempty"`
	// Incomplete lists what an earlier manager has lost already.
	Incomplete []string `json:"incomplete,omitempty"`
	// Accounting is the cgroupacct step's state.
	Accounting []byte `json:"accounting,omitempty"`

	// What the keeper last said, in case it dies while no manager is there.
	Keeper     launch.Process     `json:"keeper"`
	Step       keeper.StepState   `json:"step"`
	TaskStates []keeper.TaskState `json:"task_states,omitempty"`

	// Record is set before it is stored, so that every manager stores the same one.
	Record *Record `json:"record,omitempty"`
}

func decodeState(data []byte) (savedState, error) {
	saved, err := statefile.Decode[savedState](data, stateKind, stateVersion)
	if err == nil && (saved.Tasks < 1 || saved.Tasks > maxTasks) {
		return savedState{}, fmt.Errorf("%w: it has %d tasks", jobstep.ErrStateCorrupt, saved.Tasks)
	}
	return saved, err
}

// stateRoot is the state directory.
type stateRoot struct{ *os.Root }

func openStateRoot(path string) (*stateRoot, error) {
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
	return &stateRoot{root}, nil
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

// list passes over whatever we did not make.
func (r *stateRoot) list() ([]jobstep.StepID, error) {
	entries, err := fs.ReadDir(r.FS(), ".")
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

func (r *stateRoot) read(id jobstep.StepID) (savedState, error) {
	data, err := r.ReadFile(stepDirPrefix + id.String() + "/" + stateName)
	if err != nil {
		return savedState{}, err
	}
	saved, err := decodeState(data)
	if err == nil && saved.ID != id {
		return savedState{}, fmt.Errorf("%w: it is the state of step %s", jobstep.ErrStateCorrupt, saved.ID)
	}
	return saved, err
}

func (r *stateRoot) create(id jobstep.StepID) (*stepDir, error) {
	err := r.Mkdir(stepDirPrefix+id.String(), 0o700)
	if errors.Is(err, fs.ErrExist) {
		return nil, fmt.Errorf("%w, in %s; recover it first", errStepExists, r.Name())
	}
	if err != nil {
		return nil, err
	}
	return r.lock(id)
}

// lock fails with errManaged while another process has the step.
func (r *stateRoot) lock(id jobstep.StepID) (*stepDir, error) {
	name := stepDirPrefix + id.String()
	file, err := r.Open(name)
	if err != nil {
		return nil, err
	}
	err = syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		err = errManaged
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &stepDir{r, name, file}, nil
}

// stepDir is one step's directory, locked until close.
type stepDir struct {
	root *stateRoot
	name string
	file *os.File
}

// socketAddress is short, as it must be, however long the directory's path is.
func (d *stepDir) socketAddress() string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", d.file.Fd(), socketName)
}

// write replaces the state. Only a durable one outlasts a power cut, at the price
// of a wait for the disk.
func (d *stepDir) write(saved savedState, durable bool) error {
	data, err := statefile.Encode(stateKind, stateVersion, saved)
	if err != nil {
		return err
	}
	file, err := d.root.OpenFile(d.name+"/"+newStateName, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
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
	if err := d.root.Rename(d.name+"/"+newStateName, d.name+"/"+stateName); err != nil || !durable {
		return err
	}
	return d.file.Sync()
}

func (d *stepDir) remove() error { return d.root.RemoveAll(d.name) }

// close unlocks outright, since a child that is being forked shares the descriptor.
func (d *stepDir) close() {
	_ = syscall.Flock(int(d.file.Fd()), syscall.LOCK_UN)
	_ = d.file.Close()
}
