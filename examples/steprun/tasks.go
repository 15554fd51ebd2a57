package main

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"golang.org/x/sys/unix"
)

// taskOptions are the flags for what each task starts with.
type taskOptions struct {
	account     *supervisor.Account // nil without -user
	env         []string
	cpusPerTask int
}

func (t *taskOptions) addFlags(f *flag.FlagSet, spec *supervisor.Spec) {
	f.Func("user", "run the tasks as `USER`: a name or a uid, with or without :GROUP", parsed(&t.account, supervisor.LookupAccount).Set)
	f.Func("env", "give the tasks `NAME=VALUE`, or steprun's own NAME (repeats)", t.addVariable)
	f.Func("rlimit", "set a resource limit, `NAME=SOFT[:HARD]`, such as memlock=unlimited (repeats)", func(text string) error {
		limit, err := supervisor.ParseRlimit(text)
		spec.Rlimits = append(spec.Rlimits, limit)
		return err
	})
	f.Func("umask", "the tasks' umask, in `OCTAL`", parsed(&spec.Umask, parseUmask).Set)
	f.Func("nice", "the tasks' nice value, `N` from -20 to 19", parsed(&spec.Nice, parseNice).Set)
	f.Var(parsed(&t.cpusPerTask, parseCount), "cpus-per-task", "bind each task to `N` CPUs of its own")
}

func (t *taskOptions) addVariable(text string) error {
	name, _, hasValue := strings.Cut(text, "=")
	if name == "" || strings.ContainsAny(name, ", ") {
		return errors.New("want NAME or NAME=VALUE, and one -env for each")
	}
	if own, isSet := os.LookupEnv(name); hasValue {
		t.env = append(t.env, text)
	} else if isSet {
		t.env = append(t.env, name+"="+own)
	} else if strings.EqualFold(name, "ALL") || strings.EqualFold(name, "NONE") {
		return errors.New("want a variable, such as PATH or A=1; the words of Slurm's --export have no meaning here")
	}
	return nil
}

func parseUmask(text string) (*fs.FileMode, error) {
	mask, err := strconv.ParseUint(strings.TrimSpace(text), 8, 9)
	if err != nil {
		return nil, errors.New("want an octal mask, such as 027")
	}
	return new(fs.FileMode(mask)), nil
}

func parseNice(text string) (int, error) {
	nice, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil || nice < -20 || nice > 19 {
		return 0, errors.New("want a whole number from -20 to 19")
	}
	return nice, nil
}

// setIdentity gives the tasks their user and environment. Like srun, it passes its
// caller's own settings on to that user's tasks. Limits pass on by themselves.
func (o *options) setIdentity() {
	spec := &o.spec
	if account := o.tasks.account; account != nil {
		spec.User, spec.Env = account.User, account.Env()
	}
	spec.Env = append(spec.Env, o.tasks.env...)
	if o.tasks.account != nil && len(spec.Command) > 0 {
		spec.Command[0] = orOnOwnPath(spec.Command[0], spec.Env)
	}
	if !o.isOwnUser() {
		return
	}
	if spec.Umask == nil {
		own := syscall.Umask(0o077) // there is no call that only reads it
		syscall.Umask(own)
		spec.Umask = new(fs.FileMode(own))
	}
	if priority, err := unix.Getpriority(unix.PRIO_PROCESS, 0); err == nil && !o.isGiven("nice") {
		spec.Nice = max(20-priority, 0) // a raised priority takes privilege, and so has to be asked for
	}
}

// orOnOwnPath finds a command that the caller could run by that name, and that is not
// on the tasks' plain PATH. The last PATH in env holds.
func orOnOwnPath(name string, env []string) string {
	var path string
	for _, variable := range env {
		if value, isPath := strings.CutPrefix(variable, "PATH="); isPath {
			path = value
		}
	}
	isIn := func(dir string) bool {
		_, err := exec.LookPath(filepath.Join(dir, name))
		return err == nil
	}
	if strings.Contains(name, "/") || slices.ContainsFunc(filepath.SplitList(path), isIn) {
		return name
	}
	own, err := exec.LookPath(name)
	if err != nil {
		return name // the step says that it is missing
	}
	return own
}

func (o *options) isOwnUser() bool { return int(o.spec.User.UID) == os.Geteuid() }

// bindTasks needs the node, since the site's configuration may confine the step.
func (o *options) bindTasks(node *cgroupacct.Node) error {
	spec := &o.spec
	cpus := node.Enforced(spec.Limits).CPUs
	if len(cpus) == 0 {
		cpus = ownCPUs()
		if o.isOwnUser() {
			spec.CPUs = cpus
		}
		if len(spec.Limits.Allocation.CPUs) > 0 {
			cpus = spec.Limits.Allocation.CPUs
		}
	}
	if o.tasks.cpusPerTask == 0 {
		return nil
	}
	dealt, err := supervisor.DealCPUs(supervisor.CPUDeal{CPUs: cpus, Tasks: spec.Tasks, PerTask: o.tasks.cpusPerTask})
	if err != nil {
		return fmt.Errorf("-cpus-per-task: %w", err)
	}
	spec.Each = func(task int) supervisor.Task { return supervisor.Task{CPUs: dealt[task-spec.FirstTask]} }
	return nil
}

func ownCPUs() (cpus []int) {
	const most = 8192 // that Linux can be built for
	set := unix.NewCPUSet(most)
	_ = unix.SchedGetaffinityDynamic(os.Getpid(), set) // without any, the tasks get all
	for cpu := range most {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}
