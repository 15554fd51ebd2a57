package keeper

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/jobstep/jobstep/internal/fsuser"
)

// taskFiles opens what the tasks read and write.
type taskFiles struct {
	given     Files
	writers   sync.WaitGroup  // outputs that go to the given files
	truncated map[string]bool // by an earlier task, which shares the file
}

// prepare returns a task's command, ready to start.
func (f *taskFiles) prepare(plan *Plan, task *TaskPlan, observed bool) (*exec.Cmd, streams, error) {
	cmd := command(plan, task)
	var s streams
	err := asUser(cmd.SysProcAttr.Credential, func() error {
		if err := findProgram(cmd); err != nil {
			return err
		}
		return f.open(&s, task, cmd.Dir)
	})
	if task == &plan.Tasks[0] && s.source == nil {
		s.source, f.given.Stdin = f.given.Stdin, nil
	}
	if err == nil {
		err = s.connect(cmd, plan, observed)
	}
	if err != nil {
		s.closeTaskEnds()
		s.close()
	}
	return cmd, s, err
}

func command(plan *Plan, task *TaskPlan) *exec.Cmd {
	cmd := &exec.Cmd{Dir: cmp.Or(string(task.Dir), string(plan.Common.Dir)), SysProcAttr: new(syscall.SysProcAttr)}
	if cmd.Dir == "." {
		cmd.Dir = "" // the user may be unable to enter it by name
	}
	args := task.Command
	if len(args) == 0 {
		args = plan.Common.Command
	}
	for _, arg := range args {
		cmd.Args = append(cmd.Args, string(arg))
	}
	cmd.Env = []string{} // nil would be the keeper's own
	for _, variable := range slices.Concat(plan.Common.Env, task.Env) {
		cmd.Env = append(cmd.Env, string(variable))
	}
	if !isOwnIdentity(plan) {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: plan.UID, Gid: plan.GID, Groups: plan.Groups}
	}
	return cmd
}

// isOwnIdentity reports whether the tasks need no change of ids. Only root could
// change its groups, so for any other user they do not count.
func isOwnIdentity(plan *Plan) bool {
	if int(plan.UID) != os.Geteuid() || int(plan.GID) != os.Getegid() {
		return false
	}
	own, err := os.Getgroups()
	sameGroups := err == nil && slices.EqualFunc(own, plan.Groups, func(a int, b uint32) bool { return a == int(b) })
	return plan.UID != 0 || sameGroups
}

// asUser runs work with the file permissions of user, or for nil the process's.
func asUser(user *syscall.Credential, work func() error) error {
	if user == nil {
		return work()
	}
	done := make(chan error)
	go func() { // so that a thread which cannot get its own ids back ends
		var thread fsuser.Thread
		err := thread.Become(&fsuser.User{UID: user.Uid, GID: user.Gid, Groups: user.Groups})
		if err == nil {
			err = work()
		}
		_ = thread.Become(nil)
		done <- err
	}()
	return <-done
}

// within returns path as seen from dir. It is not cleaned, since ".." after a
// symbolic link is the kernel's to resolve.
func within(dir, path string) string {
	if dir == "" || filepath.IsAbs(path) {
		return path
	}
	return dir + "/" + path
}

// findProgram sets cmd.Path as a shell would in the task's place: by the task's
// PATH and from its directory, where exec.LookPath would use the keeper's.
func findProgram(cmd *exec.Cmd) error {
	if len(cmd.Args) == 0 {
		return &exec.Error{Err: exec.ErrNotFound}
	}
	// A failure to enter it would otherwise read as the program's.
	if cmd.Dir != "" {
		if _, err := os.Stat(cmd.Dir + "/."); err != nil {
			return fmt.Errorf("working directory: %w", err)
		}
	}
	name := cmd.Args[0]
	if strings.Contains(name, "/") {
		cmd.Path = name
		return nil
	}
	path := "/usr/local/bin:/usr/bin:/bin"
	for _, variable := range cmd.Env {
		if value, isPath := strings.CutPrefix(variable, "PATH="); isPath {
			path = value
		}
	}
	for _, dir := range filepath.SplitList(path) {
		cmd.Path = cmp.Or(dir, ".") + "/" + name
		info, err := os.Stat(within(cmd.Dir, cmd.Path))
		if err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0 {
			return nil
		}
	}
	return &exec.Error{Name: name, Err: exec.ErrNotFound}
}

func (f *taskFiles) open(s *streams, task *TaskPlan, dir string) (err error) {
	if task.Input != nil && !namesStream(task.Input, "stdin", "0") {
		if s.source, err = openStream(within(dir, string(task.Input)), syscall.O_RDONLY); err != nil {
			return err
		}
	}
	if s.outputs[0], err = f.openOutput(dir, task.Output, f.given.Stdout); err != nil {
		return err
	}
	s.outputs[1], err = f.openOutput(dir, task.Error, f.given.Stderr)
	return err
}

// namesStream reports whether path means a standard stream of whoever opens it.
// That would be a keeper's /dev/null or a manager's log, so the given file is used.
func namesStream(path Text, stream, fd string) bool {
	return slices.Contains([]string{"/dev/" + stream, "/dev/fd/" + fd, "/proc/self/fd/" + fd}, filepath.Clean(string(path)))
}

// openOutput appends, so that tasks and streams can share a file.
func (f *taskFiles) openOutput(dir string, name Text, otherwise *os.File) (output, error) {
	switch {
	case namesStream(name, "stdout", "1"):
		name, otherwise = nil, f.given.Stdout
	case namesStream(name, "stderr", "2"):
		name, otherwise = nil, f.given.Stderr
	}
	if name == nil {
		f.writers.Add(1)
		return output{to: otherwise, done: sync.OnceValue(func() error {
			f.writers.Done()
			return nil
		})}, nil
	}
	path, flags := within(dir, string(name)), syscall.O_WRONLY|syscall.O_CREAT|syscall.O_APPEND
	if key := filepath.Clean(path); !f.truncated[key] {
		f.truncated[key] = true
		flags |= syscall.O_TRUNC
	}
	file, err := openStream(path, flags)
	if err != nil {
		return output{}, err
	}
	return output{to: file, done: sync.OnceValue(file.Close)}, nil
}

// openStream neither waits for the other end of a FIFO nor gains a controlling terminal.
func openStream(path string, flags int) (*os.File, error) {
	fd, err := syscall.Open(path, flags|syscall.O_CLOEXEC|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0o666)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	_ = syscall.SetNonblock(fd, false) // fails only for a bad descriptor
	return os.NewFile(uintptr(fd), path), nil
}
