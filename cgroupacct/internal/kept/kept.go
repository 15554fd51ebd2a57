// Package kept is the supervisor's side door to a cgroupacct.Step whose tasks a
// keeper starts, signals and reaps. The step only makes room for them and measures.
package kept

import (
	"context"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
)

// Group is a driver's group that a keeper can work with. Ours are; a user's is not.
type Group interface {
	// KeepForRecovery keeps release agents away even while no manager is alive.
	KeepForRecovery() error
	// LeaveFreezingTo has another process make the brief freezes that the group needs.
	LeaveFreezingTo(freeze Freezer)
	// PlaceKeeper moves a process that has no child yet to the keepers' cgroup. The
	// step's limits, signals and usage leave that out.
	PlaceKeeper(ctx context.Context, pid int) error
	// Place makes room for tasks. It may be repeated.
	Place(ctx context.Context, tasks []int) (Places, error)
	// Tell passes on the latest about a task. It may be repeated.
	Tell(task Task)
	// Emptied passes on what the keeper knows once it has killed the last process.
	Emptied(outcome proc.Outcome)
}

// Step is a cgroupacct.Step whose group is a [Group].
type Step interface {
	Group
	// Launched follows Place, once no more tasks will start. Until then no change
	// of limits can add a cgroup that those would miss.
	Launched()
	// KillTimeout is how long the node waits for a process to die.
	KillTimeout() time.Duration
}

// Freezer freezes a step until thaw is called. ok is false if it cannot, and the
// group must then do that itself.
type Freezer func() (thaw func(), ok bool)

// Places is where a step's tasks are to start.
type Places struct {
	// Cgroups are the step's, with a child for each task. A fake tree has none.
	Cgroups []spawn.Cgroup
	// Freezer is the one of them that can be frozen, if any.
	Freezer *spawn.Cgroup
	// Env has the variables by which each task is known without cgroups.
	Env map[int][]string
}

// Task is what a keeper knows of one that it has started.
type Task struct {
	Number int
	First  proc.Process
	// Rusage is nil until the first process has been reaped.
	Rusage *proc.Rusage
	// Orphans adds up the task's other processes that the keeper has reaped.
	Orphans proc.Rusage
}

// Door is embedded in a cgroupacct.Step, and adds nothing to its exported names.
type Door struct{ step Step }

// NewDoor takes nil for a step of a user's driver.
func NewDoor(step Step) Door { return Door{step} }

func (d Door) open() Step { return d.step }

// Of returns what is behind the door of a cgroupacct.Step, which may be nil.
func Of(step interface{ open() Step }) Step { return step.open() }
