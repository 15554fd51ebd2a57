package proctree

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/jobstep/jobstep"
)

// Pids lists the running processes of a task or the whole step, in order.
func (g Group) Pids(task int) ([]int, error) {
	g.step.table.mu.Lock()
	defer g.step.table.mu.Unlock()
	return g.step.running(task)
}

// SignalTask signals every process of a task once.
func (g Group) SignalTask(_ context.Context, task int, signal syscall.Signal) error {
	g.step.table.mu.Lock()
	defer g.step.table.mu.Unlock()
	_, err := g.step.signalTask(task, signal)
	return err
}

// running needs the table's lock, as does signalTask.
func (s *Step) running(task int) (pids []int, err error) {
	if s.mayHaveMore() {
		if err := s.table.scan(execPatience); err != nil {
			return nil, err
		}
	}
	for number, owner := range s.tasks {
		if task != number && task != jobstep.WholeStep {
			continue
		}
		for _, p := range s.table.refresh(owner) {
			if !p.exited {
				pids = append(pids, p.pid)
			}
		}
	}
	slices.Sort(pids)
	return pids, nil
}

func (s *Step) signalTask(task int, signal syscall.Signal) (pids []int, err error) {
	pids, err = s.running(task)
	for _, pid := range pids {
		if killErr := syscall.Kill(pid, signal); killErr != nil && !errors.Is(killErr, syscall.ESRCH) {
			err = fmt.Errorf("pid %d: %w", pid, killErr)
		}
	}
	return pids, err
}
