package native

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"math"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
)

// Name returns "attach", the server's name as a [jobstep.Attendant].
func (s *Server) Name() string { return "attach" }

// Attend serves a step that a supervisor runs, with the defaults of [StepConfig].
// The supervisor owns the pipes, so the step outlives this server: viewers redial
// the same address, and go on with the next manager's server.
func (s *Server) Attend(_ context.Context, step jobstep.AttendedStep) (jobstep.Attendance, error) {
	return s.attend(step, StepConfig{})
}

// AttendWith returns the server as an attendant that asks configure for each
// step's settings, also when a step is taken over. TaskIDs and UID come from the
// step, whatever configure returns. It may be called concurrently.
func (s *Server) AttendWith(configure func(jobstep.AttendedStep) StepConfig) jobstep.Attendant {
	if configure == nil {
		return s
	}
	return &configuredAttendant{s, configure}
}

type configuredAttendant struct {
	server    *Server
	configure func(jobstep.AttendedStep) StepConfig
}

func (a *configuredAttendant) Name() string { return a.server.Name() }

func (a *configuredAttendant) Attend(_ context.Context, step jobstep.AttendedStep) (jobstep.Attendance, error) {
	return a.server.attend(step, a.configure(step))
}

func (s *Server) attend(attended jobstep.AttendedStep, cfg StepConfig) (jobstep.Attendance, error) {
	cfg.TaskIDs, cfg.UID = attended.Tasks, attended.User.UID
	step, err := s.newStep(attended.ID, cfg)
	if err != nil {
		return nil, err
	}
	step.supervisor, step.instance = attended.Control, attendedInstance(attended)
	step.demand.OutputSwitch, _ = attended.Control.(jobstep.OutputSwitch)
	if attended.Recovered {
		step.recoveredAt, step.replaying = time.Now(), true
	}
	for _, task := range step.tasks {
		task.terminal = attended.Terminal
		if attended.Recovered { // it runs already, and a viewer may be back before we hear of it
			task.control = supervisedTask{attended.Control, task.id}
		}
	}
	if err := s.register(step); err != nil {
		return nil, err
	}
	return attendance{step}, nil
}

// attendedPrefix begins the instance token of an attended step. It tells a server
// that does not have the step that a supervisor may yet bring it.
const attendedPrefix = "kept"

// attendedInstance is the same for every manager of one run of a step, with
// nothing to be saved. It must never change: viewers keep it across an upgrade.
func attendedInstance(step jobstep.AttendedStep) (token wire.Token) {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %s %d %d", step.Host, step.ID, step.Tasks, step.Start.UnixNano()))
	n := copy(token[:], attendedPrefix)
	copy(token[n:], sum[:])
	return token
}

func isAttendedInstance(token wire.Token) bool {
	return bytes.HasPrefix(token[:], []byte(attendedPrefix))
}

// An attendance passes what a supervisor reports on to a step.
type attendance struct{ step *Step }

var _ interface {
	jobstep.TaskObserver
	jobstep.OutputObserver
	jobstep.RunObserver
	jobstep.Detacher
} = attendance{}

// withTask calls use with Step.mu held, if the task can still change.
func (a attendance) withTask(id int, use func(*Task)) {
	a.step.mu.Lock()
	defer a.step.mu.Unlock()
	task := a.step.findTask(id)
	if task != nil && !task.exited && !a.step.closed {
		use(task)
	}
}

func (a attendance) TaskStarted(start jobstep.TaskStart) {
	a.withTask(start.Task, func(task *Task) {
		task.pid, task.executable = start.PID, start.Program
		task.control = supervisedTask{a.step.supervisor, task.id}
		a.step.notify()
	})
}

func (a attendance) Output(ctx context.Context, id int, stream jobstep.OutputStream, offset uint64, data []byte) {
	isStream := stream == jobstep.Stdout || stream == jobstep.Stderr
	if !isStream || offset > uint64(math.MaxInt64-int64(len(data))) {
		return
	}
	step := a.step
	step.mu.Lock()
	defer step.mu.Unlock()
	task := step.findTask(id)
	if task == nil || step.closed || step.demand.isOff || (task.exited && !step.demand.isCatchingUp) {
		return
	}
	task.streams[stream-jobstep.Stdout].keepAt(ctx, int64(offset), data)
	step.demand.received += len(data)
	step.dropUnwantedOutput()
}

func (a attendance) TaskExited(exit jobstep.TaskExit) {
	a.withTask(exit.Task, func(task *Task) {
		if exit.Known {
			task.status = attach.StatusOf(exit.Status)
		}
		task.status.OutOfMemory = exit.OutOfMemory
		task.end()
		a.step.notify()
		if a.step.demand.isOff && a.step.isOverForRedials() {
			a.step.wantOutput()
		}
	})
}

func (a attendance) Running() {
	a.step.mu.Lock()
	defer a.step.mu.Unlock()
	a.step.replaying = false
	a.step.notify()
}

// End never fails: viewers that it could not wait for are no fault of the step's.
func (a attendance) End(ctx context.Context) error {
	step := a.step
	step.mu.Lock()
	if !step.closed { // after a handover, the tasks are the next server's to end
		step.replaying = false
		for _, task := range step.tasks {
			task.end()
		}
	}
	step.mu.Unlock()
	if err := step.Shutdown(ctx); err != nil {
		step.server.cfg.Logger.InfoContext(ctx, "step ended before its viewers had seen all", "error", err)
	}
	return nil
}

func (a attendance) Detach() {
	a.step.beginClose(true)
	<-a.step.removed
}

// A supervisedTask is the taskControl of an attended step's task.
type supervisedTask struct {
	supervisor jobstep.StepControl
	id         int
}

func (t supervisedTask) writeInput(ctx context.Context, data []byte) error {
	return t.supervisor.WriteInput(ctx, t.id, data)
}

func (t supervisedTask) closeInput(ctx context.Context) error {
	return t.supervisor.CloseInput(ctx, t.id)
}

func (t supervisedTask) resize(ctx context.Context, size attach.WindowSize) error {
	return t.supervisor.Resize(ctx, t.id, size.Rows, size.Columns)
}

func (t supervisedTask) signal(ctx context.Context, sig syscall.Signal) error {
	return t.supervisor.Signal(ctx, t.id, sig)
}

// updatePace makes an attended step's tasks wait for us while, and only while, it
// has a lossless viewer. It is called without mu after one comes or goes.
func (s *Step) updatePace() {
	if !s.isAttended() {
		return
	}
	s.pacing.Lock()
	defer s.pacing.Unlock()
	s.mu.Lock()
	wanted := s.hasLosslessViewer()
	s.mu.Unlock()
	if s.paceRenewal != nil {
		s.paceRenewal.Stop()
	}
	s.supervisor.PaceOutput(wanted)
	if wanted { // a viewer may pause for longer than the supervisor waits for one call
		s.paceRenewal = time.AfterFunc(10*time.Second, s.updatePace)
	}
}
