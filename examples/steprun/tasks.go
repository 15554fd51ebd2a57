package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/filemon"
)

// killGrace is how long tasks have to act on a signal before they are killed.
const killGrace = 3 * time.Second

// runTasks returns when every task has ended. The status is 0 unless steprun has
// one that wins over the tasks'.
func runTasks(ctx context.Context, opts *options, step *cgroupacct.Step, viewers *viewers, signals <-chan os.Signal) (status int, err error) {
	var running sync.WaitGroup
	waitErrs := make([]error, opts.tasks)
	for task := 0; task < opts.tasks && err == nil && len(signals) == 0; task++ {
		cmd := exec.Command(opts.command[0], opts.command[1:]...)
		cmd.Env = append(os.Environ(), fmt.Sprint("JOBSTEP_TASK=", task), fmt.Sprint("JOBSTEP_TASKS=", opts.tasks), "JOBSTEP_ID="+opts.id.String())
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		var ended func() error
		if ended, err = viewers.start(ctx, step, task, cmd); err == nil {
			running.Go(func() {
				_, err := step.Wait(task, cmd)
				waitErrs[task] = errors.Join(err, ended())
			})
		}
	}
	done := make(chan struct{})
	go func() { running.Wait(); close(done) }()

	if err != nil {
		status = statusOfFailedStart(err)
	} else {
		status, err = supervise(ctx, opts, step, done, signals)
	}
	if killErr := step.Kill(ctx); killErr != nil {
		return status, errors.Join(err, killErr) // such a task would never end
	}
	<-done
	return status, errors.Join(err, errors.Join(waitErrs...))
}

// supervise returns when the tasks are done, or are to be killed.
func supervise(ctx context.Context, opts *options, step *cgroupacct.Step, done <-chan struct{}, signals <-chan os.Signal) (status int, err error) {
	watchCtx, stopWatching := context.WithCancel(ctx)
	defer stopWatching()
	stalled, watchFailed := make(chan filemon.Alert, 1), make(chan error, 1)
	if opts.watchPath != "" {
		go func() {
			alert, err := filemon.Wait(watchCtx, filemon.Request{
				Requester: opts.id.String(), Path: opts.watchPath, Signs: filemon.Size | filemon.ModTime,
				Interval: opts.watchEvery, Misses: opts.watchMisses, Refresh: true,
				Repeat: true, Handler: func(alert filemon.Alert) { // storage that hangs is not the job's fault
					if alert.Reason == filemon.NotAnswering || alert.Reason == filemon.Recovered {
						log.Print(alert)
					}
				},
			})
			if err != nil {
				watchFailed <- err
			} else {
				stalled <- alert
			}
		}()
	}

	finished := done
	if len(signals) > 0 {
		finished = nil // the signal may have cut the start short, and must be seen
	}
	select {
	case <-finished:
		return 0, nil
	case err := <-watchFailed:
		return exitFailed, err
	case alert := <-stalled:
		log.Printf("killing the step: %s", alert)
		return exitStalled, nil
	case signal := <-signals:
		number := signal.(syscall.Signal)
		if started := len(step.Tasks()); started < opts.tasks {
			log.Printf("%v: only %d of %d tasks were started", signal, started, opts.tasks)
			status = 128 + int(number)
		}
		err = step.Signal(ctx, number)
	}
	select {
	case <-done:
	case <-signals:
	case <-time.After(killGrace):
	}
	return status, err
}

func statusOfFailedStart(err error) int {
	pathErr, ok := errors.AsType[*fs.PathError](err)
	execFailed := ok && pathErr.Op == "fork/exec"
	switch {
	case errors.Is(err, exec.ErrNotFound), execFailed && errors.Is(err, fs.ErrNotExist):
		return exitNotFound
	case execFailed:
		return exitCannotRun
	}
	return exitFailed
}
