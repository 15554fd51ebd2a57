package supervisor

import (
	"cmp"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
)

// Phase says how far a step has come. A step goes through them in this order, and
// may skip some.
type Phase string

// The phases.
const (
	Preparing Phase = "preparing" // its attendants are joining
	Launching Phase = "launching" // its tasks are being started
	Running   Phase = "running"
	Stopping  Phase = "stopping" // it was cancelled, stalled or ran out of time, and has its grace
	Draining  Phase = "draining" // its tasks have ended, and its record is being made
	Recorded  Phase = "recorded" // the record has yet to be stored
	Stored    Phase = "stored"   // it is being removed
	Removed   Phase = "removed"
)

var phases = map[life.Phase]Phase{
	life.Preparing: Preparing, life.Launching: Launching, life.Running: Running, life.Stopping: Stopping,
	life.Draining: Draining, life.Recorded: Recorded, life.Stored: Stored, life.Removed: Removed,
}

// Status is a step as it is at one moment.
type Status struct {
	ID        jobstep.StepID
	Phase     Phase
	User      jobstep.User
	Start     time.Time
	Suspended bool
	// Time is the whole wall time, or 0 for no limit. TimeLeft is what remains of it.
	Time, TimeLeft time.Duration
	// Tasks has each task that has started, in order.
	Tasks []TaskStatus
}

// TaskStatus is one task's part of a [Status].
type TaskStatus struct {
	Task int
	// PID is that of its first process. Once that has ended, another may have it.
	PID   int
	Ended bool
	// Status is as in [TaskRecord], and [cgroupacct.UnknownStatus] while the task runs.
	Status int
}

// Status returns what the manager has heard of the step. It never waits.
func (s *Step) Status() Status {
	s.mu.Lock()
	defer s.mu.Unlock()
	saved, clock := s.life.Saved, s.life.Step
	status := Status{
		ID: s.id, Phase: phases[saved.Phase], User: publicOf(saved).User, Start: saved.Start,
		Suspended: clock.SuspendedAt != 0 && saved.Phase < life.Draining, Time: saved.WallTime(),
	}
	if clock.StartedAt == 0 { // before the launch, or under a keeper of version 1
		clock.StartedAt, clock.Time = saved.Start.UnixNano(), status.Time
	}
	switch {
	case saved.Phase == life.Preparing:
		status.TimeLeft = status.Time
	case status.Time > 0:
		status.TimeLeft = max(clock.TimeLeft(cmp.Or(clock.EndedAt, saved.Clock.Now())), 0)
	}
	for _, task := range s.life.StartedTasks() {
		status.Tasks = append(status.Tasks, TaskStatus{task.Task, task.Process.Pid, task.Exit != nil, taskRecord(task).Status})
	}
	return status
}
