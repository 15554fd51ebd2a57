// Command steprun runs copies of a command as one job step on this node, and
// reports what each used. It shows how a workload manager puts jobstep together.
//
//	steprun -n 4 -mem 1G -- ./simulate input.dat
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"golang.org/x/term"
)

// Exit statuses of our own, as timeout(1) has them.
const (
	exitUsage     = 2
	exitStalled   = 124 // or out of time
	exitFailed    = 125
	exitCannotRun = 126
	exitNotFound  = 127
)

func main() {
	supervisor.KeepIfAsked()
	log.SetFlags(0)
	log.SetPrefix("steprun: ")
	opts, err := parseOptions(os.Args[1:])
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err == nil {
		err = opts.loadConf()
	}
	if err != nil {
		log.Printf("%v (steprun -h lists the flags)", err)
		os.Exit(exitUsage)
	}
	if opts.checkHost {
		os.Exit(checkHost(context.Background(), opts))
	}
	// From here on no signal may end steprun before it has cleaned up.
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT)
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	record, err := run(context.Background(), opts, signals)
	if err != nil {
		log.Print(err)
	}
	os.Exit(exitStatus(record, err))
}

func run(ctx context.Context, opts *options, signals <-chan os.Signal) (record supervisor.Record, err error) {
	if err := opts.readNote(); err != nil {
		return record, err
	}
	var parts parts
	defer func() { err = errors.Join(err, parts.close()) }()
	if err := parts.open(ctx, opts); err != nil {
		return record, err
	}
	// The report is opened before the job runs, while a wrong path loses nothing.
	report, err := openReport(opts.report)
	if err != nil {
		return record, err
	}
	var reportErr error
	sup, err := supervisor.Open(ctx, supervisor.Config{
		Node: parts.node, StateDir: opts.stateDir, With: parts.attendants, Logger: warnings,
		Store: func(_ context.Context, final supervisor.Record) error {
			record = final
			record.Note = nil // it is for -resume alone
			printRecord(os.Stderr, record)
			reportErr = report(record)
			if opts.stateDir == "" {
				return nil // nobody could resume it, so it goes all the same
			}
			return reportErr
		},
	})
	if err != nil {
		return record, err
	}
	defer sup.Close()

	starting, interrupt := context.WithCancelCause(ctx)
	started := make(chan *supervisor.Step, 1)
	go passOn(signals, interrupt, started)
	step, err := startOrResume(starting, sup, opts)
	if _, interrupted := errors.AsType[interruption](err); interrupted {
		log.Printf("only %d of %d tasks were started", len(record.Tasks), opts.spec.Tasks)
	}
	if err != nil {
		return supervisor.Record{}, err // the tasks that did start were killed for it
	}
	started <- step
	if _, err := step.Wait(ctx); err != nil {
		return record, err
	}
	return record, reportErr
}

func startOrResume(ctx context.Context, sup *supervisor.Supervisor, opts *options) (*supervisor.Step, error) {
	if opts.resume {
		steps, err := sup.Recover(context.WithoutCancel(ctx))
		if len(steps) > 0 {
			return steps[0], nil
		}
		return nil, errors.Join(fmt.Errorf("no step in %s can be taken over; does another steprun have it?", opts.stateDir), err)
	}
	spec := opts.spec
	spec.Env, spec.Dir, spec.Stdout, spec.Stderr = os.Environ(), ".", os.Stdout, os.Stderr
	spec.OpenStdin = opts.listen != "" // the tasks read what viewers type
	if !spec.OpenStdin {
		spec.Stdin = os.Stdin
	}
	for fd := range 3 {
		if columns, rows, err := term.GetSize(fd); err == nil && spec.Rows == 0 {
			spec.Rows, spec.Columns = uint16(rows), uint16(columns)
		}
	}
	return sup.Start(ctx, spec)
}

// interruption is a signal as the reason for cancelling the step.
type interruption struct{ syscall.Signal }

func (i interruption) Error() string { return fmt.Sprintf("steprun got a signal: %v", i.Signal) }

// passOn gives the step the first signal, and kills it at the second.
func passOn(signals <-chan os.Signal, interrupt context.CancelCauseFunc, started <-chan *supervisor.Step) {
	first := interruption{(<-signals).(syscall.Signal)}
	interrupt(first)
	step := <-started
	step.Cancel(first.Signal, first.Error())
	<-signals
	step.Cancel(syscall.SIGKILL, first.Error())
}

func exitStatus(record supervisor.Record, err error) int {
	_, cannotRun := errors.AsType[*exec.Error](err)
	signalled, interrupted := errors.AsType[interruption](err)
	switch {
	case cannotRun && (errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist)):
		return exitNotFound
	case cannotRun:
		return exitCannotRun
	case interrupted:
		return 128 + int(signalled.Signal)
	case record.State == jobstep.StepStalled || record.State == jobstep.StepTimeout:
		return exitStalled
	case record.State == jobstep.StepLost || record.Status() < 0:
		return exitFailed
	case err != nil && record.Status() == 0:
		return exitFailed
	}
	return record.Status()
}
