package keeper

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/internal/fsuser"
	"golang.org/x/sys/unix"
)

// taskFiles opens what the tasks read and write.
type taskFiles struct {
	given Files
	// startDir is the manager's directory, which the keeper leaves after the launch.
	startDir string
}

// closeGiven closes the manager's files, since whoever reads from them waits for that.
func (f *taskFiles) closeGiven() {
	_ = f.given.Stdin.Close()
	_ = f.given.Stdout.Close()
	_ = f.given.Stderr.Close()
}

// opening is one task's turn to open its files.
type opening struct {
	plan *wire.Plan
	task *wire.TaskPlan
	// empties has the output files of which this task is the first user.
	empties map[string]bool
	flags   int // to open each with
	// openFIFO, unless nil, takes the place of openFile for a FIFO.
	openFIFO func(path string, flags int) (*os.File, error)
}

// prepare returns a task's program, which lacks only its arguments and variables.
func (f *taskFiles) prepare(o opening, writers *spawn.Writers) (spawn.Program, streams, error) {
	program := programOf(o.plan, o.task)
	var s streams
	err := asUser(program.User, int(o.plan.Settings.Umask), func() error {
		if err := findProgram(&program, o.plan, o.task); err != nil {
			return err
		}
		return f.open(&s, o, program.Dir)
	})
	if o.task == &o.plan.Tasks[0] && s.source == nil {
		s.source = f.given.Stdin
	}
	if err == nil {
		err = s.connect(&program, o.plan, writers)
	}
	if err != nil {
		s.closeTaskEnds()
		s.close()
	}
	return program, s, err
}

func dirOf(plan *wire.Plan, task *wire.TaskPlan) string {
	dir := cmp.Or(string(task.Dir), string(plan.Common.Dir))
	if dir == "." {
		return "" // the user may be unable to enter it by name
	}
	return dir
}

func programOf(plan *wire.Plan, task *wire.TaskPlan) spawn.Program {
	program := spawn.Program{Dir: dirOf(plan, task), Cgroups: spawn.OfTask(plan.Cgroups, task.Task), Settings: plan.Settings, Binding: task.Binding}
	if len(task.Binding.CPUs) == 0 {
		program.Binding.CPUs = plan.Common.Binding.CPUs
	}
	if task.Binding.MemoryMode == 0 {
		program.Binding.MemoryMode, program.Binding.MemoryNodes = plan.Common.Binding.MemoryMode, plan.Common.Binding.MemoryNodes
	}
	if !isOwnIdentity(plan) {
		program.User = &syscall.Credential{Uid: plan.UID, Gid: plan.GID, Groups: plan.Groups}
	}
	return program
}

func commandOf(plan *wire.Plan, task *wire.TaskPlan) []wire.Text {
	if len(task.Command) > 0 {
		return task.Command
	}
	return plan.Common.Command
}

func stringsOf(lists ...[]wire.Text) (all []string) {
	for _, text := range slices.Concat(lists...) {
		all = append(all, string(text))
	}
	return all
}

// isOwnIdentity reports whether the tasks need no change of ids. Only root could
// change its groups, so for any other user they do not count.
func isOwnIdentity(plan *wire.Plan) bool {
	if int(plan.UID) != os.Geteuid() || int(plan.GID) != os.Getegid() {
		return false
	}
	own, err := os.Getgroups()
	sameGroups := err == nil && slices.EqualFunc(own, plan.Groups, func(a int, b uint32) bool { return a == int(b) })
	return plan.UID != 0 || sameGroups
}

// asUser runs work with the file permissions of user, or for nil the process's, and
// with a umask.
func asUser(user *syscall.Credential, umask int, work func() error) error {
	ownsProcess := IsAsked()
	if ownsProcess {
		syscall.Umask(umask)
	}
	withIDs := func() error {
		if user == nil {
			return work()
		}
		// A thread that cannot get its own ids back ends with the caller's goroutine.
		var thread fsuser.Thread
		defer func() { _ = thread.Become(nil) }()
		if err := thread.Become(&fsuser.User{UID: user.Uid, GID: user.Gid, Groups: user.Groups}); err != nil {
			return err
		}
		return work()
	}
	if ownsProcess {
		return withIDs()
	}
	return spawn.OnSpareThread(func() error {
		if err := unix.Unshare(unix.CLONE_FS); err == nil {
			syscall.Umask(umask)
		}
		return withIDs()
	})
}

// within returns path as seen from dir. It is not cleaned, since ".." after a
// symbolic link is the kernel's to resolve.
func within(dir, path string) string {
	if dir == "" || filepath.IsAbs(path) {
		return path
	}
	return dir + "/" + path
}

// findProgram sets program.Path as a shell would in the task's place: by the task's
// PATH and from its directory, where exec.LookPath would use the keeper's.
func findProgram(program *spawn.Program, plan *wire.Plan, task *wire.TaskPlan) error {
	command := commandOf(plan, task)
	if len(command) == 0 {
		return &exec.Error{Err: exec.ErrNotFound}
	}
	// A failure to enter it would otherwise read as the program's.
	if program.Dir != "" {
		if _, err := os.Stat(program.Dir + "/."); err != nil {
			return fmt.Errorf("working directory: %w", err)
		}
	}
	name := string(command[0])
	if len(name) >= unix.PathMax {
		return &exec.Error{Name: name[:40] + "...", Err: syscall.ENAMETOOLONG}
	}
	if strings.Contains(name, "/") {
		program.Path = name
		return nil
	}
	path := "/usr/local/bin:/usr/bin:/bin"
	for _, variable := range slices.Concat(plan.Common.Env, task.Env) {
		if value, isPath := bytes.CutPrefix(variable, []byte("PATH=")); isPath {
			path = string(value)
		}
	}
	for _, dir := range filepath.SplitList(path) {
		program.Path = cmp.Or(dir, ".") + "/" + name
		info, err := os.Stat(within(program.Dir, program.Path))
		if err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0 {
			return nil
		}
	}
	return &exec.Error{Name: name, Err: exec.ErrNotFound}
}

// open empties files before it waits for any FIFO, since other tasks start and write meanwhile.
func (f *taskFiles) open(s *streams, o opening, dir string) (err error) {
	names, given := []wire.Text{o.task.Output, o.task.Error}, []*os.File{f.given.Stdout, f.given.Stderr}
	waits := func(stream int) bool { return isFIFO(within(dir, string(names[stream]))) }
	order := []int{0, 1}
	if !slices.Equal(names[0], names[1]) && waits(0) && !waits(1) {
		order = []int{1, 0}
	}
	for _, stream := range order {
		if s.outputs[stream], err = f.openOutput(o, dir, names[stream], given[stream]); err != nil {
			return err
		}
	}
	if o.task.Input != nil && !namesStream(o.task.Input, "stdin", "0") {
		s.source, err = o.openStream(within(dir, string(o.task.Input)), syscall.O_RDONLY)
	}
	return err
}

// namesStream reports whether path means a standard stream of whoever opens it.
// That would be a keeper's /dev/null or a manager's log, so the given file is used.
func namesStream(path wire.Text, stream, fd string) bool {
	return slices.Contains([]string{"/dev/" + stream, "/dev/fd/" + fd, "/proc/self/fd/" + fd}, filepath.Clean(string(path)))
}

// openOutput appends, so that tasks and streams can share a file.
func (f *taskFiles) openOutput(o opening, dir string, name wire.Text, otherwise *os.File) (output, error) {
	switch {
	case namesStream(name, "stdout", "1"):
		name, otherwise = nil, f.given.Stdout
	case namesStream(name, "stderr", "2"):
		name, otherwise = nil, f.given.Stderr
	}
	if name == nil {
		return output{to: otherwise, done: func() error { return nil }}, nil
	}
	path, flags := within(dir, string(name)), syscall.O_WRONLY|syscall.O_CREAT|syscall.O_APPEND
	if key := filepath.Clean(path); o.empties[key] {
		delete(o.empties, key)
		flags |= syscall.O_TRUNC
	}
	file, err := o.openStream(path, flags)
	if err != nil {
		return output{}, err
	}
	return output{to: file, done: sync.OnceValue(file.Close)}, nil
}

func (o opening) openStream(path string, flags int) (*os.File, error) {
	if o.openFIFO != nil && isFIFO(path) {
		return o.openFIFO(path, flags)
	}
	return openFile(path, flags|o.flags)
}

// openFile never gains a controlling terminal.
func openFile(path string, flags int) (*os.File, error) {
	fd, err := syscall.Open(path, flags|syscall.O_CLOEXEC|syscall.O_NOCTTY, 0o666)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}
