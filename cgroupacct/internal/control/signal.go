package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
)

// Signal sends a signal once to every process of the step.
func (ps *Processes) Signal(ctx context.Context, signal syscall.Signal) error {
	err := ps.signalWith(ctx, signal, func() error { return ps.signalAll(signal) })
	if signal == syscall.SIGKILL && ps.freezer.suspended.Load() {
		// On v1 a frozen process dies only once it is thawed.
		return errors.Join(err, ps.freezer.Resume())
	}
	return err
}

// SignalTask sends a signal once to every process of a task.
func (ps *Processes) SignalTask(ctx context.Context, task int, signal syscall.Signal) error {
	return ps.signalWith(ctx, signal, func() error {
		found, err := ps.listOf(task)
		return cmp.Or(err, ps.send(found, signal))
	})
}

// signalWith calls send, with the step frozen if it can be.
func (ps *Processes) signalWith(ctx context.Context, signal syscall.Signal, send func() error) error {
	// A signal that stops must wait for the starts under way. No other does, since
	// it may be meant to end a start that hangs.
	if isStop(signal) {
		if err := ps.starts.exclude(ctx); err != nil {
			return err
		}
		defer ps.starts.readmit()
	}
	ps.freezer.mu.Lock()
	defer ps.freezer.mu.Unlock()
	if !isStop(signal) {
		excluded := ps.starts.tryExclude()
		if !excluded {
			return send()
		}
		defer ps.starts.readmit()
	}
	return ps.freezer.whileFrozen(send)
}

func isStop(signal syscall.Signal) bool {
	return slices.Contains([]syscall.Signal{syscall.SIGSTOP, syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU}, signal)
}

func (ps *Processes) signalAll(signal syscall.Signal) error {
	found, err := ps.list()
	return cmp.Or(err, ps.send(found, signal))
}

// send tries every process, and returns the first failure.
func (ps *Processes) send(to listing, signal syscall.Signal) error {
	var first error
	note := func(pid int, err error) {
		if first == nil && err != nil && !errors.Is(err, syscall.ESRCH) {
			first = fmt.Errorf("pid %d: %w", pid, err)
		}
	}
	for _, pid := range to.inside {
		if pid != 0 {
			note(pid, ps.kernel.Signal(pid, signal))
		}
	}
	for _, cmd := range to.escaped {
		note(cmd.Pid, ps.kernel.SignalProcess(cmd.Process, signal))
	}
	return first
}
