package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/internal/printable"
)

var errDetached = errors.New("detached")

// watch attaches and stays until the step ends, the user detaches or ctx ends.
func watch(ctx context.Context, finder finder, opts *options, console *console, logger *slog.Logger) (int, error) {
	if opts.holdsTasks() {
		refuseSuspension(console)
	}
	readOnly := opts.readOnly || isNullDevice(os.Stdin)
	session, step, err := finder.open(ctx, attach.Config{
		Stdin: opts.stdin, Stdout: opts.stdout, Stderr: opts.stderr, ReadOnly: readOnly, Logger: logger,
	})
	if err != nil {
		return 0, err
	}
	defer session.Close()
	if err := checkFilters(opts, session.Layout(), console); err != nil {
		return 0, err
	}
	processes := session.Processes()
	publishMPIR(processes)
	if opts.debuggerTest {
		for _, p := range processes {
			console.notice("task:%d, host:%s, pid:%d, executable:%s", p.Task.ID, p.Host, p.PID, printable.String(p.Executable))
		}
	}

	ctx, detach := context.WithCancelCause(ctx)
	defer detach(nil)
	input := &input{session: session, console: console, readOnly: readOnly}
	restore, err := input.start(ctx, opts, func() { detach(errDetached) })
	if err != nil {
		return 0, err
	}
	defer restore()
	// Copy may be stuck in a write when a signal comes.
	context.AfterFunc(ctx, restore)

	reporter := &reporter{console: console, logger: logger, layout: session.Layout()}
	result, err := session.Copy(ctx, attach.CopyConfig{
		Stdout: console.stdout, Stderr: console.stderr, Label: opts.label, Notify: reporter.report,
	})
	restore()
	status := max(result.Status(), 0) // one that is unknown comes with an error
	if err != nil {
		result.Tasks = nil // they are still running, which is no fault
		if errors.Is(err, context.Canceled) && errors.Is(context.Cause(ctx), errDetached) {
			console.notice("detached from step %s", step)
			status, err = 0, nil
		}
	}
	return status, errors.Join(err, input.failure(), summarize(result))
}

// summarize is Result.Err without a second line for each lost node.
func summarize(result attach.Result) error {
	var lost error
	if n := len(result.Lost); n > 0 {
		lost = fmt.Errorf("%d node(s) lost", n)
	}
	result.Lost = nil
	return errors.Join(lost, result.Err())
}

func checkFilters(opts *options, layout attach.Layout, console *console) error {
	var ids []int
	for _, task := range layout.Tasks() {
		ids = append(ids, task.ID)
	}
	if opts.pty && !slices.Contains(ids, opts.ptyTask) {
		return fmt.Errorf("no task %d to join; choose one of %s with --pty-task", opts.ptyTask, attach.TaskIDs(ids...))
	}
	for i, filter := range []attach.TaskSet{opts.stdin, opts.stdout, opts.stderr} {
		if !slices.ContainsFunc(ids, filter.Contains) && filter.String() != "none" {
			console.notice("the %s filter %s matches none of tasks %s", []string{"input", "output", "error"}[i], filter, attach.TaskIDs(ids...))
		}
	}
	return nil
}

// A reporter tells the user about events other than output.
type reporter struct {
	console *console
	logger  *slog.Logger
	layout  attach.Layout

	toldReplay, toldRedirected bool
}

func (r *reporter) report(e attach.Event) {
	node := r.layout.Nodes[e.Task.Node].Name
	switch e.Kind {
	case attach.TaskExit:
		if e.Status.ExitCode() > 0 || e.Status.OutOfMemory {
			r.console.fail(fmt.Errorf("task %d %s", e.Task.ID, e.Status))
		} else {
			r.logger.Info("task ended", "task", e.Task.ID, "node", node, "status", e.Status)
		}
	case attach.NodeLost:
		r.console.fail(fmt.Errorf("lost node %s: %w", node, e.Err))
	case attach.InputLost:
		r.console.fail(cmp.Or(e.Err, attach.ErrInputLost))
	case attach.Redirected:
		r.logger.Info("output is redirected", "node", node)
		if !r.toldRedirected {
			r.toldRedirected = true
			r.console.notice("the step sends its output to files, so there is nothing to show; waiting for it to end")
		}
	case attach.Gap:
		r.reportGap(e, node)
	}
}

func (r *reporter) reportGap(e attach.Event, node string) {
	if e.BeforeAttach {
		r.logger.Info("output is too old to replay", "task", e.Task.ID, "stream", e.Stream, "bytes", e.Missed)
		if !r.toldReplay {
			r.toldReplay = true
			r.console.notice("showing only the latest of the output so far")
		}
		return
	}
	amount, source := fmt.Sprintf("%d bytes", e.Missed), fmt.Sprintf("task %d", e.Task.ID)
	if e.Missed == attach.Unknown {
		amount = "an unknown amount"
	}
	if e.Task.ID == attach.Unknown {
		source = "node " + node
	}
	err := fmt.Errorf("missed %s of the %s of %s", amount, e.Stream, source)
	if e.Err != nil {
		err = fmt.Errorf("%w: %w", err, e.Err)
	}
	r.console.fail(err)
}
