package supervisor

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
	"github.com/jobstep/jobstep/internal/cgroupfs/launch"
)

// connect makes conn the step's leading connection to its keeper.
func (s *Step) connect(conn io.ReadWriteCloser) {
	s.lead = keeper.NewClient(conn, keeper.Follower{
		Task: func(task keeper.TaskState) {
			s.mu.Lock()
			defer s.mu.Unlock()
			if s.tasks[task.Task].Exit == nil {
				s.tasks[task.Task] = task
			}
		},
		Step: func(step keeper.StepState) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.saved.Step, s.hasHeard = step, true
			s.news.Send()
			if step.Killed && step.Stop != (keeper.Stop{}) {
				s.endGrace()
			}
		},
	})
}

func (s *Step) setKeeper(pid int) {
	process, _ := launch.Identify(pid) // its connection tells whether it has ended
	s.mu.Lock()
	defer s.mu.Unlock()
	s.saved.Keeper = process
}

// await returns once the keeper has said something that satisfies isDone, or has
// gone, or ctx has ended. It reports whether it was the first.
func (s *Step) await(ctx context.Context, isDone func(keeper.StepState) bool) bool {
	for {
		isLast := s.isKeeperGone() || ctx.Err() != nil
		s.mu.Lock()
		done := s.hasHeard && isDone(s.saved.Step)
		s.mu.Unlock()
		if done || isLast {
			return done
		}
		select {
		case <-s.news:
		case <-s.lead.Done():
		case <-ctx.Done():
		}
	}
}

func (s *Step) isKeeperGone() bool {
	select {
	case <-s.lead.Done():
		return true
	default:
		return false
	}
}

// startedTasks returns what the keeper has said of each task, in order.
func (s *Step) startedTasks() []keeper.TaskState {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedFunc(maps.Values(s.tasks), func(a, b keeper.TaskState) int { return a.Task - b.Task })
}

// heard is what the keeper has said, as a [launch.Reaper].
type heard struct{ *Step }

func (h heard) Rusage(task int) (usage launch.Rusage, reaped bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if exit := h.tasks[task].Exit; exit != nil {
		return exit.Rusage, true
	}
	return usage, false
}

func (h heard) Outcome() launch.Outcome {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.saved.Step.Outcome
}

func (s *Step) taskNumbers() []int {
	numbers := make([]int, s.saved.Tasks)
	for i := range numbers {
		numbers[i] = s.saved.FirstTask + i
	}
	return numbers
}

// markIncomplete names something in the record's Incomplete, and logs why.
func (s *Step) markIncomplete(name string, why error) {
	s.warn(fmt.Errorf("%s: %w", name, why))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.saved.Incomplete = append(s.saved.Incomplete, name)
}

// save writes the step's state, with whatever the attendants and the cgroups have
// to add. An attendant that fails keeps its earlier state.
func (s *Step) save(durable bool) error {
	s.saving.Lock()
	defer s.saving.Unlock()
	if s.dir == nil || s.managed.Err() != nil {
		return nil
	}
	s.mu.Lock()
	isFinal := s.saved.Record != nil
	s.mu.Unlock()
	states := s.attendantStates(isFinal)
	var accounting []byte
	if s.cgroup != nil {
		var err error
		accounting, err = s.cgroup.State()
		s.warn(err)
	}
	tasks := s.startedTasks()

	s.mu.Lock()
	s.saved.SavedAt, s.saved.TaskStates = time.Now().UTC(), tasks
	maps.Copy(s.saved.Attendants, states)
	if accounting != nil {
		s.saved.Accounting = accounting
	}
	saved := s.saved
	s.mu.Unlock()
	if err := s.dir.write(saved, durable); err != nil {
		return fmt.Errorf("save the state: %w", err)
	}
	return nil
}
