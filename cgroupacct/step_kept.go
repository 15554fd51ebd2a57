package cgroupacct

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/kept"
)

// sideDoor lets the supervisor, and no user, reach a step's [kept.Step].
type sideDoor = kept.Door

// keptStep keeps a Step's own books while a keeper starts its tasks.
type keptStep struct {
	kept.Group
	step        *Step
	isLaunching atomic.Bool // which counts as a join
}

func newSideDoor(step *Step) sideDoor {
	group, ok := step.group.(kept.Group)
	if !ok {
		return kept.NewDoor(nil)
	}
	return kept.NewDoor(&keptStep{Group: group, step: step})
}

func (k *keptStep) KeepForRecovery() error {
	k.step.outlivesNode.Store(true)
	return k.step.wrap("keep", k.Group.KeepForRecovery())
}

func (k *keptStep) PlaceKeeper(ctx context.Context, pid int) error {
	return k.step.wrap("start the keeper of", k.Group.PlaceKeeper(ctx, pid))
}

func (k *keptStep) Place(ctx context.Context, tasks []int) (kept.Places, error) {
	k.Launched()
	if err := k.step.admit(ctx); err != nil {
		return kept.Places{}, k.step.wrap("start the tasks of", err)
	}
	k.isLaunching.Store(true)
	places, err := k.Group.Place(ctx, tasks)
	return places, k.step.wrap("start the tasks of", err)
}

func (k *keptStep) Launched() {
	wasLaunching := k.isLaunching.Swap(false)
	if wasLaunching {
		k.step.endJoin()
	}
}

func (k *keptStep) Tell(task kept.Task) {
	if !k.step.isReleased() {
		k.Group.Tell(task)
		k.step.addTask(task.Number)
	}
}

func (k *keptStep) KillTimeout() time.Duration { return k.step.node.killTimeout }
