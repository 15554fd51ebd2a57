// Command steprun runs copies of a command as one job step on this node, and
// reports what each used. It shows how a workload manager puts jobstep together.
//
//	steprun -n 4 -mem 1G -- ./simulate input.dat
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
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
	o, err := parseOptions(os.Args[1:])
	if err != nil {
		log.Printf("%v (steprun -h lists the flags)", err)
		os.Exit(exitUsage)
	}
	if o.check {
		os.Exit(checkHost(context.Background(), o))
	}
	record, err := run(context.Background(), o)
	// Only now, since stderr may block and the clean-up must not wait for it.
	if !record.Step.IsZero() {
		fmt.Fprintln(os.Stderr, record)
	}
	warn(err)
	os.Exit(exitStatus(record, err))
}

func run(ctx context.Context, o *options) (record supervisor.Record, err error) {
	// No signal may end steprun before it has cleaned up.
	signals := make(chan os.Signal, 2)
	defer signal.Stop(signals)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT)
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	forScripts := make(chan os.Signal, 8)
	signal.Notify(forScripts, syscall.SIGUSR1, syscall.SIGUSR2)

	if err := o.readNote(); err != nil {
		return record, err
	}
	p := newParts(o)
	defer p.close()
	leaveMPI, err := p.openMPI(ctx, signals)
	defer func() { leaveMPI(record, err) }()
	if err != nil {
		return record, err
	}
	if err := p.open(ctx); err != nil {
		return record, err
	}
	if err := o.bindTasks(p.Node); err != nil {
		return record, err
	}
	for _, unread := range o.conf.Unread() {
		if unread.File == "" { // most keys in a site's files are for Slurm
			log.Printf("-set %s has no effect: nothing in this run reads that key", unread.Key)
		}
	}
	report, err := openRecordFile(cmp.Or(o.report, os.DevNull))
	if err != nil {
		return record, err
	}
	p.opened = append(p.opened, report)
	p.Store = func(_ context.Context, final supervisor.Record) error {
		if final.Job != nil {
			return nil // it says no more than that of its one step
		}
		record = final
		record.Note = nil // it is for -resume alone
		return report.store(record)
	}
	p.writeNote()
	sup, err := supervisor.Open(ctx, p.Config)
	if err != nil {
		return record, err
	}
	defer sup.Close()
	defer awaitJob(ctx, sup)

	starting, interrupt := context.WithCancelCause(ctx)
	defer interrupt(nil)
	started := make(chan *supervisor.Step, 1)
	go func() { // the step gets the first signal, and is killed at the second
		first := interruption{(<-signals).(syscall.Signal)}
		interrupt(first)
		step := <-started
		step.Cancel(first.Signal, first.Error())
		<-signals
		step.Cancel(syscall.SIGKILL, first.Error())
	}()
	hasTerminals := o.spec.Terminal && !o.resume // a resumed step still prints where it began
	if hasTerminals {
		restore := passKeysThrough(o.spec)
		defer restore()
	}
	step, err := p.startOrResume(starting, sup)
	if err != nil {
		return record, err
	}
	started <- step
	go func() {
		for signal := range forScripts {
			warn(step.SignalFirst(ctx, jobstep.WholeStep, signal.(syscall.Signal)))
		}
	}()
	if hasTerminals {
		go followWindow(starting, step, o.spec)
	}
	return step.Wait(ctx)
}

// interruption is a signal as the reason for cancelling the step.
type interruption struct{ syscall.Signal }

func (i interruption) Error() string { return fmt.Sprintf("steprun got a signal: %v", i.Signal) }

// EndSignal is for the tasks that had started when the signal came.
func (i interruption) EndSignal() syscall.Signal { return i.Signal }

func exitStatus(record supervisor.Record, err error) int {
	_, cannotRun := errors.AsType[*exec.Error](err)
	signalled, interrupted := errors.AsType[interruption](err)
	switch {
	case errors.Is(err, errRecordNotWritten):
		return exitFailed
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
	case err != nil && (record.Status() == 0 || len(record.Tasks) < record.PlannedTasks): // a failed launch kills those that started
		return exitFailed
	}
	return record.Status()
}

func warn(err error) {
	if err != nil {
		log.Print(err)
	}
}
