package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/jobstep/jobstep/cgroupacct/internal/statedir"
	"github.com/jobstep/jobstep/internal/syncx"
)

// dyingPatience is how long locks and claims may outlive their manager: it takes a
// moment to die, and a child that it has just forked shares them until exec.
const dyingPatience = 2 * time.Second

// SavedStep is a step in a state directory, or a job if it is named [jobstep.WholeJob].
type SavedStep struct {
	ID   jobstep.StepID
	User jobstep.User
	Note []byte
}

func publicOf(s life.Saved) SavedStep {
	s.User.Groups = slices.Clone(s.User.Groups)
	return SavedStep{s.ID, s.User, slices.Clone(s.Note)}
}

// Saved lists the steps in a state directory, whether or not a manager has them,
// and changes nothing. It is for a manager that needs their notes before it can
// call [Open]. A step whose state cannot be read has only its ID.
func Saved(stateDir string) ([]SavedStep, error) {
	root, err := statedir.Open(stateDir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("supervisor: %w", err)
	}
	defer root.Close()
	ids, err := root.List()
	if err != nil {
		return nil, fmt.Errorf("supervisor: %w", err)
	}
	var steps []SavedStep
	for _, id := range ids {
		saved, _, _ := root.Read(id) // Recover reports it
		saved.ID = id
		steps = append(steps, publicOf(saved))
	}
	return steps, nil
}

// Recover takes over the steps that earlier managers left in the state directory,
// and passes over those of a live one. Each then runs, is stored and is removed as
// if this manager had started it, whether or not anybody waits for it. It takes over
// jobs likewise, which [Supervisor.Jobs] then lists.
//
// Each step is taken over by itself, and either whole or not at all. Those that come
// beside an error are good. The others are as they were, and Recover may be called
// again. That includes a step whose cgroups lie outside the node's prefix.
func (s *Supervisor) Recover(ctx context.Context) ([]*Step, error) {
	if s.states == nil {
		return nil, nil
	}
	ids, err := s.states.List()
	if err != nil {
		return nil, fmt.Errorf("supervisor: recover: %w", err)
	}
	ids = slices.DeleteFunc(ids, func(id jobstep.StepID) bool {
		err := s.reserve(id)
		return err != nil // it is ours already, or we are closing
	})
	dirs, errs := s.lockAll(ctx, ids)

	// One search of the hierarchy serves every step. One that it misses looks again.
	var locked []jobstep.StepID
	for i, id := range ids {
		if dirs[i] != nil {
			locked = append(locked, id)
		}
	}
	if s.hasCgroups() && len(locked) > 0 {
		_, _ = s.cfg.Node.RecoverSteps(ctx, locked)
	}

	steps := make([]*Step, len(ids))
	var all sync.WaitGroup
	for i, id := range ids {
		all.Go(func() {
			if errs[i] == nil {
				steps[i], errs[i] = s.takeOver(ctx, id, dirs[i])
			} else {
				s.forget(id)
				s.busy.Done()
			}
			isNotOurs := errors.Is(errs[i], statedir.ErrManaged) || (dirs[i] == nil && errors.Is(errs[i], fs.ErrNotExist))
			if errs[i] == nil || isNotOurs || errors.Is(errs[i], life.ErrNothingLeft) {
				errs[i] = nil
			} else {
				errs[i] = fmt.Errorf("supervisor: recover %s: %w", nameOf(id), errs[i])
			}
		})
	}
	all.Wait()
	return slices.DeleteFunc(steps, func(step *Step) bool { return step == nil || step.isJob() }), errors.Join(errs...)
}

// lockAll returns a directory or an error for each id.
func (s *Supervisor) lockAll(ctx context.Context, ids []jobstep.StepID) (dirs []*statedir.Dir, errs []error) {
	patience, cancel := context.WithTimeout(ctx, dyingPatience)
	defer cancel()
	for _, id := range ids {
		dir, err := s.states.Lock(id)
		pause := syncx.Backoff{Max: 50 * time.Millisecond}
		for errors.Is(err, statedir.ErrManaged) && pause.Wait(patience) == nil {
			dir, err = s.states.Lock(id)
		}
		dirs, errs = append(dirs, dir), append(errs, err)
	}
	return dirs, errs
}

func (s *Supervisor) takeOver(ctx context.Context, id jobstep.StepID, dir *statedir.Dir) (*Step, error) {
	saved, disk, err := s.states.Read(id)
	if err != nil {
		dir.Close()
		s.forget(id)
		s.busy.Done()
		return nil, err
	}
	if saved.ID.IsZero() {
		saved = life.Saved{ID: id, Boot: s.boot, Cgroups: s.hasCgroups()}
	}
	step := s.newStep(saved)
	step.effects.dir = dir
	go step.run(ctx, life.Found{Disk: disk, HasRebooted: saved.Boot != s.boot})
	if <-step.announced; step.startErr != nil {
		return nil, step.startErr
	}
	return step, nil
}
