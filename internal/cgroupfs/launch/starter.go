package launch

import (
	"context"
	"os/exec"
)

// Starter starts one command at a placement, in this process or another.
type Starter func(Placement) (pid int, err error)

// Local returns the Starter that runs cmd as a child of this process.
func Local(cmd *exec.Cmd) Starter {
	return func(p Placement) (int, error) {
		if err := Start(cmd, p); err != nil {
			return 0, err
		}
		return cmd.Process.Pid, nil
	}
}

type starterKey struct{}

// Through returns a context that makes Step.Start call starter in place of
// starting its command, which may then be nil. The pid that starter returns must
// not be reaped before Step.Start is back. It may be that of a process which an
// earlier manager started as the same task.
func Through(ctx context.Context, starter Starter) context.Context {
	return context.WithValue(ctx, starterKey{}, starter)
}

// IsThrough reports whether ctx comes from [Through].
func IsThrough(ctx context.Context) bool { return ctx.Value(starterKey{}) != nil }

// Dispatch is a driver's side of [Through]. It gives place the Starter of ctx,
// or else runs [Prefetch] and gives it one for cmd. place works out the
// placement, calls the Starter and takes note of the pid.
func Dispatch(ctx context.Context, cmd *exec.Cmd, place func(Starter) error) error {
	if starter, ok := ctx.Value(starterKey{}).(Starter); ok {
		return place(starter)
	}
	start := func(cmd *exec.Cmd) error { return place(Local(cmd)) }
	if err := Prefetch(ctx, cmd, start); err != nil {
		return err
	}
	return start(cmd)
}

type keeperKey struct{}

// ForKeeper returns a context that makes Step.Start start its command as a
// keeper: outside the step, whose limits, signals and usage leave it out. On
// cgroups it is in the keepers' place once Start has returned, and must start no
// child before that. The caller waits for it with cmd.Wait.
//
// Given to Node.Create or RecoverSteps, it keeps release agents and Node.Close
// from removing the step.
func ForKeeper(ctx context.Context) context.Context {
	return context.WithValue(ctx, keeperKey{}, true)
}

// IsForKeeper reports whether ctx comes from [ForKeeper].
func IsForKeeper(ctx context.Context) bool { return ctx.Value(keeperKey{}) != nil }
