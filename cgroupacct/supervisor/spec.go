package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/jobstep/jobstep/cgroupacct/internal/statedir"
	"github.com/jobstep/jobstep/internal/stdio"
	"golang.org/x/sys/unix"
)

// Spec describes this node's part of a step. ID, User and Command are required.
type Spec struct {
	ID jobstep.StepID
	// User owns the cgroups, runs the tasks, opens their files and is the step's
	// owner to its attendants. See [LookupUser] and [CurrentUser].
	User *jobstep.User
	// LeaderJob is as in [cgroupacct.StepConfig].
	LeaderJob string

	// Tasks is how many tasks run here, at most 65,536; 0 means one. They are
	// numbered from FirstTask.
	Tasks, FirstTask int
	// TotalTasks is how many the step has on all its nodes, if that is known.
	TotalTasks int
	// Command is the program and its arguments. A bare name is looked up as the
	// user, in the PATH of Env, or else in /usr/local/bin, /usr/bin and /bin.
	Command []string
	// Env is the tasks' whole environment; they get none of the manager's. Each
	// also has JOBSTEP_ID, JOBSTEP_TASK, JOBSTEP_LOCAL_TASK, JOBSTEP_TASKS and
	// JOBSTEP_TOTAL_TASKS, and what attendants add.
	Env []string
	// Dir is the working directory; "" means "/", and "." the manager's.
	Dir string
	// Each, unless nil, is asked what is different about each task.
	Each func(task int) Task
	// MPI makes the tasks one MPI job.
	MPI MPI

	// Rlimits may be above the manager's own, if it is root. The others are the manager's.
	Rlimits []Rlimit
	// Umask is also that of the output files; nil means 022.
	Umask *fs.FileMode
	Nice  int
	// OOMScoreAdjust is as in [cgroupacct.StepConfig].
	OOMScoreAdjust int
	// CPUs binds each task to these; empty means all that its Limits allow. Unlike
	// those it needs no cgroups, and a task can undo it.
	CPUs   []int
	Memory MemoryPolicy

	// Input, Output and Error name the files of each task's streams, from its
	// directory, as patterns for [ExpandPattern]. They are opened as the user.
	// Without Error, both outputs go to Output. The names /dev/stdin, /dev/stdout
	// and /dev/stderr mean the three files below.
	Input, Output, Error string
	// Append keeps what the output files hold, as for a requeued job. Without it they
	// are emptied first, except where other nodes may be writing to them: in a step
	// that has tasks elsewhere, under a name without %t or %N.
	Append bool
	// Stdin, Stdout and Stderr stand in where no file is named; Stdin is for the
	// first task only. The supervisor takes copies. Without them a task reads
	// nothing, and only attendants see its output.
	Stdin, Stdout, Stderr *os.File
	// OpenStdin has each task that is given no input wait for [Step.WriteInput]
	// or for what viewers type.
	OpenStdin bool
	// Terminal gives each task a terminal, on which all its output is stdout.
	// Rows and Columns are its first size. Zero means that of Stdin, Stdout or
	// Stderr if one is a terminal, or else 24 by 80.
	Terminal      bool
	Rows, Columns uint16
	// BufferSize bounds the recent output that is kept for attendants; 0 means
	// 32 MiB. Each task's streams get equal shares, of at least 16 KiB.
	BufferSize jobstep.Size

	// Limits and OOMKillsStep are as in [cgroupacct.StepConfig].
	Limits       cgroupacct.Limits
	OOMKillsStep bool
	// Time is the wall time, counted from the start of the launch and not while
	// the step is suspended; 0 means no limit. See also [Step.SetTime].
	Time time.Duration
	// Warning goes to each task's first process when WarnAt of the wall time is left,
	// the step's or its job's.
	Warning syscall.Signal
	WarnAt  time.Duration
	// KillOnBadExit has the first task that fails end the step, as a cancellation would.
	KillOnBadExit bool
	// Grace is the time between the first signal and SIGKILL, for a step that is
	// cancelled or out of time. The default is 30 seconds; negative means none.
	Grace time.Duration
	// Linger is how long processes may outlive the last task, as a compressor behind
	// a pipe does, before they are killed. The default is 5 seconds; negative means none.
	Linger time.Duration

	// With attends this step alone. See also [Config.WithRecovered].
	With []jobstep.Attendant
	// Note is up to 64 KiB of the manager's own, kept with the step.
	Note []byte

	asJob  *life.Job // set for the step that stands for a job
	within *Job      // set for any other step of one
}

// Task is what is different about one task. Env is added to the [Spec]'s, and any
// other field that is empty means the Spec's. See [DealCPUs].
type Task struct {
	Command []string
	Env     []string
	Dir     string
	CPUs    []int
	Memory  MemoryPolicy
}

const (
	maxTasks          = statedir.MaxTasks
	lastSignal        = 64
	maxGroups         = 65536
	maxNoteSize       = 64 << 10
	defaultBufferSize = 32 << 20
	minStreamBuffer   = 16 << 10
	maxStreamBuffer   = 1 << 30
)

// checked returns s with its defaults.
func (s Spec) checked() (Spec, error) {
	if s.asJob == nil {
		s.Tasks = cmp.Or(s.Tasks, 1)
	}
	s.Dir = cmp.Or(s.Dir, "/")
	s.Error = cmp.Or(s.Error, s.Output)
	s.Grace = max(cmp.Or(s.Grace, 30*time.Second), 0)
	s.Linger = max(cmp.Or(s.Linger, 5*time.Second), 0)
	s.BufferSize = cmp.Or(s.BufferSize, defaultBufferSize)
	if s.Terminal && s.Rows == 0 && s.Columns == 0 {
		s.Rows, s.Columns = windowOf(s.Stdin, s.Stdout, s.Stderr)
	}
	switch {
	case s.ID.IsZero():
		return s, errors.New("Spec.ID is empty")
	case s.User == nil:
		return s, errors.New("Spec.User is nil; see supervisor.LookupUser and CurrentUser")
	case s.User.UID == math.MaxUint32 || s.User.GID == math.MaxUint32:
		return s, errors.New("the id -1 means no user or group")
	case len(s.User.Groups) > maxGroups:
		return s, fmt.Errorf("the user has %d groups; the limit is %d", len(s.User.Groups), maxGroups)
	case s.Tasks < 0 || s.Tasks > maxTasks:
		return s, fmt.Errorf("a step has 1 to %d tasks on a node, not %d", maxTasks, s.Tasks)
	case s.FirstTask < 0 || s.FirstTask > math.MaxInt32-s.Tasks+1:
		return s, fmt.Errorf("tasks are numbered from 0 to %d", math.MaxInt32)
	case s.TotalTasks != 0 && s.TotalTasks < s.FirstTask+s.Tasks:
		return s, fmt.Errorf("a step of %d tasks in all has no task %d", s.TotalTasks, s.FirstTask+s.Tasks-1)
	case s.Time < 0:
		return s, errors.New("the wall time is negative")
	case s.Warning < 0 || s.Warning > lastSignal || s.WarnAt < 0 || (s.Warning == 0) != (s.WarnAt == 0):
		return s, errors.New("a warning takes a signal, and how much of the wall time is to be left")
	case s.Time > 0 && s.WarnAt >= s.Time:
		return s, fmt.Errorf("a warning %s before the end of %s would come before the tasks can handle it", s.WarnAt, s.Time)
	case len(s.Note) > maxNoteSize:
		return s, fmt.Errorf("the note has %d bytes; the limit is %d", len(s.Note), maxNoteSize)
	}
	err := s.checkMPI()
	return s, err
}

// windowOf returns the size of the first file that is a terminal and has one.
func windowOf(files ...*os.File) (rows, columns uint16) {
	for _, file := range files {
		var size *unix.Winsize
		err := stdio.WithDescriptor(file, func(fd int) (err error) {
			size, err = unix.IoctlGetWinsize(fd, unix.TIOCGWINSZ)
			return err
		})
		if err == nil && size.Row > 0 {
			return size.Row, size.Col
		}
	}
	return 0, 0
}

// plan takes a checked Spec, and the limits that will be enforced.
func (s Spec) plan(host string, limits cgroupacct.Limits) (*wire.Plan, error) {
	if s.asJob != nil {
		return &wire.Plan{UID: s.User.UID, GID: s.User.GID, Time: s.Time, Grace: s.Grace, Job: &wire.JobPlan{MainStep: s.asJob.MainStep}}, nil
	}
	share := s.BufferSize / jobstep.Size(2*s.Tasks)
	plan := &wire.Plan{
		Step: s.ID.String(), UID: s.User.UID, GID: s.User.GID, Groups: s.User.Groups,
		OpenStdin: s.OpenStdin, Terminal: s.Terminal, Rows: s.Rows, Columns: s.Columns,
		BufferSize: int(min(max(share, minStreamBuffer), maxStreamBuffer)),
		Time:       s.Time, Grace: s.Grace, Linger: s.Linger,
		Warning: s.Warning, WarnAt: s.WarnAt, KillOnBadExit: s.KillOnBadExit, OOMKillsStep: s.OOMKillsStep,
		KeepsOutput: s.keeps(s.Output), KeepsError: s.keeps(s.Error),
	}
	// Where we do not know the total, an outer step's would be wrong.
	env := slices.DeleteFunc(slices.Clone(s.Env), func(variable string) bool { return strings.HasPrefix(variable, "JOBSTEP_TOTAL_TASKS=") })
	env = append(env, "JOBSTEP_ID="+s.ID.String(), "JOBSTEP_TASKS="+strconv.Itoa(s.Tasks))
	if total := cmp.Or(s.TotalTasks, s.Tasks); s.TotalTasks > 0 || s.FirstTask == 0 {
		env = append(env, "JOBSTEP_TOTAL_TASKS="+strconv.Itoa(total))
	}
	var err error
	if plan.Settings, err = s.settings(); err != nil {
		return nil, err
	}
	if len(s.CPUs)+len(s.Memory.Nodes) > 0 || s.Each != nil {
		limits = orOnline(limits)
	}
	var size planSize
	if plan.Common, err = (Task{s.Command, env, s.Dir, s.CPUs, s.Memory}).plan(limits, &size); err != nil {
		return nil, err
	}
	for i := range s.Tasks {
		task, err := s.planTask(s.FirstTask+i, host, limits, &size)
		if err != nil {
			return nil, err
		}
		plan.Tasks = append(plan.Tasks, task)
	}
	return plan, nil
}

func (s Spec) planTask(number int, host string, limits cgroupacct.Limits, size *planSize) (wire.TaskPlan, error) {
	var task Task
	if s.Each != nil {
		task = s.Each(number)
	}
	if len(task.Command) == 0 && len(s.Command) == 0 {
		return wire.TaskPlan{}, fmt.Errorf("task %d has no command", number)
	}
	task.Env = append(slices.Clip(task.Env), "JOBSTEP_TASK="+strconv.Itoa(number), "JOBSTEP_LOCAL_TASK="+strconv.Itoa(number-s.FirstTask))
	plan, err := task.plan(limits, size)
	plan.Task = number
	for field, pattern := range map[*wire.Text]string{&plan.Input: s.Input, &plan.Output: s.Output, &plan.Error: s.Error} {
		if pattern != "" {
			path, patternErr := ExpandPattern(pattern, s.ID, host, number)
			*field, err = wire.Text(path), cmp.Or(err, patternErr, size.add(path))
		}
	}
	return plan, err
}

// maxPlanSize bounds the bytes of all tasks' commands, variables and paths. Encoded,
// that many still fit in the keeper's largest frame.
const maxPlanSize = 128 << 20

// planSize is counted before anything is copied.
type planSize int

func (p *planSize) add(texts ...string) error {
	const overhead = 24 // of each text, in the manager and in the keeper
	for _, text := range texts {
		if strings.Contains(text, "\x00") {
			return fmt.Errorf("%.40q has a NUL byte, which no command, variable or path can", text)
		}
		if *p += planSize(len(text) + overhead); *p > maxPlanSize {
			return fmt.Errorf("the tasks' commands and environments are past the limit of %d MiB; put what they share in the Spec itself", maxPlanSize>>20)
		}
	}
	return nil
}

func texts(list []string) (converted []wire.Text) {
	for _, text := range list {
		converted = append(converted, wire.Text(text))
	}
	return converted
}

func (t Task) plan(limits cgroupacct.Limits, size *planSize) (plan wire.TaskPlan, err error) {
	*size += planSize(5 * (len(t.CPUs) + len(t.Memory.Nodes)))
	if err := size.add(slices.Concat(t.Command, t.Env, []string{t.Dir})...); err != nil {
		return plan, err
	}
	plan = wire.TaskPlan{Command: texts(t.Command), Env: texts(t.Env), Dir: wire.Text(t.Dir)}
	plan.Binding, err = t.binding(limits)
	return plan, err
}
