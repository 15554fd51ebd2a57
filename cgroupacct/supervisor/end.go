package supervisor

import (
	"context"
	"fmt"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
	"github.com/jobstep/jobstep/internal/syncx"
)

// outputPatience is how long a step that was stopped waits for output that is
// blocked. One that ended by itself waits for as long as it takes.
const outputPatience = 5 * time.Second

// isLeaving reports whether the step is to be left as it is.
func (s *Step) isLeaving() bool {
	return (s.dir != nil && s.sup.open.Err() != nil) || s.sup.isAbandoned()
}

// supervise is the rest of the step's life, once its launch is over.
func (s *Step) supervise() {
	staying, leave := context.WithCancel(context.Background())
	defer leave()
	onClose := func() {
		if s.isLeaving() {
			leave()
		} else {
			s.Cancel(syscall.SIGTERM, "the supervisor was closed")
		}
	}
	defer context.AfterFunc(s.sup.open, onClose)()

	var record Record
	s.awaitTasks(staying)
	if !s.isLeaving() {
		record = s.finish(staying)
	}
	if record.Step.IsZero() {
		s.leave()
		s.settle(record, errClosed)
		return
	}

	err := s.conclude(record)
	if err == nil {
		s.release()
		s.settle(record, nil)
		return
	}
	s.settle(record, err)
	pause := syncx.Backoff{First: time.Second, Max: time.Minute}
	for err != nil && pause.Wait(s.sup.open) == nil {
		err = s.conclude(record)
		s.warn(err)
	}
	s.leave()
}

func (s *Step) settle(record Record, err error) {
	s.record, s.err = record, err
	close(s.done)
}

// awaitTasks returns when the tasks have ended or are to be killed, and saves the
// state meanwhile.
func (s *Step) awaitTasks(staying context.Context) {
	ctx, cancel := either(staying, s.graceOver)
	var saver sync.WaitGroup
	defer saver.Wait()
	defer cancel()
	if s.dir != nil {
		saver.Go(func() { s.saveRegularly(ctx) })
	}
	s.await(ctx, allTasksExited)
}

func allTasksExited(step keeper.StepState) bool { return step.EndedAt != 0 }

// saveRegularly begins soon, for the tasks' pids, but spares the shortest steps.
func (s *Step) saveRegularly(ctx context.Context) {
	interval := s.sup.cfg.SaveInterval
	for pause := min(interval, 100*time.Millisecond); syncx.Sleep(ctx, pause) == nil; pause = interval {
		s.warn(s.save(true))
	}
}

// finish kills what is left and makes the record, which is zero if the manager
// leaves first. Nothing that the caller cancels can cut it short.
func (s *Step) finish(staying context.Context) Record {
	report := s.lastReading(staying)
	isDrained := s.awaitOutput(staying)
	if staying.Err() != nil {
		return Record{}
	}

	patience := attendantPatience
	if !isDrained {
		patience = 0 // the keeper has no end to tell of
	}
	ctx, cancel := context.WithTimeout(staying, patience)
	defer cancel()
	for _, a := range s.attendances {
		a.tellOfEnd(ctx)
	}
	if s.saved.Record != nil {
		return *s.saved.Record
	}

	record := s.makeRecord(report)
	s.mu.Lock()
	s.saved.Record = &record
	s.mu.Unlock()
	s.warn(s.save(true)) // a full disk must not keep the record from its store
	return record
}

func (s *Step) lastReading(staying context.Context) cgroupacct.Report {
	if s.cgroup == nil {
		report, _, _ := cgroupacct.ParseState(s.saved.Accounting) // the record says that it is incomplete
		return report
	}
	// Without cgroups a task's last figures come with its exit, and Finish takes no later ones.
	if !s.saved.Cgroups && !s.hasEnded() {
		ctx, cancel := context.WithTimeout(staying, keeperPatience/5)
		defer cancel()
		_ = s.cgroup.Kill(ctx) // Finish waits longer, and reports any failure
		s.await(ctx, allTasksExited)
	}
	report, err := s.cgroup.Finish(context.Background())
	if err != nil {
		s.markIncomplete(incompleteAccounting, err)
	}
	return report
}

// awaitOutput waits for the last statuses, and until all output is written.
func (s *Step) awaitOutput(staying context.Context) (isDrained bool) {
	s.mu.Lock()
	isDrained = s.saved.Step.Drained
	s.mu.Unlock()
	if !isDrained {
		// The keeper also reaches what has left the cgroups, and may hold a pipe.
		go func() { _, _ = s.lead.Stop(s.managed, keeper.Stop{}, 0, 0) }()
	}
	givenUp, cancelTimer := later(s.graceOver, outputPatience)
	defer cancelTimer()
	ctx, cancel := either(staying, givenUp)
	defer cancel()
	return s.await(ctx, func(step keeper.StepState) bool { return step.Drained })
}

// conclude stores the record and removes the step. It may be called again.
func (s *Step) conclude(record Record) error {
	if store := s.sup.cfg.Store; store != nil && !s.isStored {
		ctx := context.Background()
		if s.dir != nil {
			ctx = s.sup.open // the next manager stores it otherwise
		}
		if err := store(ctx, record); err != nil {
			return fmt.Errorf("store the record: %w", err)
		}
	}
	s.isStored = true
	return s.remove()
}

// remove undoes whatever there is of the step, and its state last.
func (s *Step) remove() error {
	s.dismiss(false)
	ctx, cancel := context.WithTimeout(context.Background(), keeperPatience)
	defer cancel()
	s.warn(s.lead.Exit(ctx))
	s.endKeeper()
	if s.cgroup != nil {
		if err := s.cgroup.Remove(context.Background()); err != nil {
			return err
		}
	}
	if s.dir == nil {
		return nil
	}
	s.saving.Lock()
	defer s.saving.Unlock()
	s.letGo() // so that nothing is saved again
	return s.dir.remove()
}

// leave lets go of a step that is not removed, or has just been.
func (s *Step) leave() {
	if !s.sup.isAbandoned() {
		s.warn(s.save(true))
	}
	hasNextManager := s.dir != nil || s.sup.isAbandoned()
	s.letGo()
	s.dismiss(hasNextManager)
	s.release()
}

// release frees what the manager's process holds of the step.
func (s *Step) release() {
	s.letGo()
	s.lead.Close()
	if s.inProcess != nil {
		s.inProcess.Close()
	}
	if s.dir != nil {
		s.saving.Lock()
		s.dir.close()
		s.saving.Unlock()
	}
	s.sup.forget(s.ID())
}
