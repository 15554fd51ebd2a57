package main

import (
	"context"
	"errors"
	"log"
	"os"
	"os/exec"
	"syscall"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/cgroupacct"
)

// viewers serves -listen and -pty. Without either it stands aside, and the tasks
// write straight to steprun's own stdout and stderr.
type viewers struct {
	opts   *options
	server *native.Server
	step   *native.Step
}

func openViewers(opts *options) (v *viewers, err error) {
	v = &viewers{opts: opts}
	if opts.listen == "" && !opts.terminal {
		return v, nil
	}
	cfg := native.ServerConfig{Logger: warnings()}
	if opts.tlsCert+opts.tlsKey+opts.tlsCA != "" {
		if cfg.TLS, err = native.LoadTLS(opts.tlsCert, opts.tlsKey, opts.tlsCA); err != nil {
			return nil, err
		}
	}
	if v.server, err = native.NewServer(cfg); err != nil {
		return nil, err
	}
	tasks := make([]int, opts.tasks)
	for i := range tasks {
		tasks[i] = i
	}
	v.step, err = v.server.AddStep(opts.id, native.StepConfig{TaskIDs: tasks, UID: uint32(os.Geteuid()), AllowLossless: true})
	if err == nil && opts.listen != "" {
		err = v.listen()
	}
	if err != nil {
		return nil, errors.Join(err, v.server.Close())
	}
	return v, nil
}

func (v *viewers) listen() error {
	addr, err := v.server.Listen(v.opts.listen)
	if err != nil {
		return err
	}
	where := addr.String()
	if addr.Network() == "unix" {
		where = v.opts.listen
	}
	log.Printf("attach with: stepattach --connect %s %s", where, v.opts.id)
	return nil
}

// start starts a task. Call ended once it has been waited for.
//
// With -listen, stdin comes from the viewers. Without, task 0 gets steprun's.
func (v *viewers) start(ctx context.Context, step *cgroupacct.Step, number int, cmd *exec.Cmd) (ended func() error, err error) {
	if v.server == nil {
		if number == 0 {
			cmd.Stdin = os.Stdin
		}
		return func() error { return nil }, step.Start(ctx, number, cmd)
	}
	task, err := v.step.Connect(number, cmd, native.TaskConfig{Terminal: v.opts.terminal})
	if err != nil {
		return nil, err
	}
	if err := step.Start(ctx, number, cmd); err != nil {
		return nil, errors.Join(err, task.Exited(ctx, attach.Status{Known: true, Code: statusOfFailedStart(err)}))
	}
	task.Started(cmd.Process)
	if v.opts.listen == "" {
		go feed(ctx, task, number == 0)
	}
	return func() error {
		var status attach.Status
		if cmd.ProcessState != nil {
			status = attach.StatusOf(cmd.ProcessState.Sys().(syscall.WaitStatus))
		}
		return task.Exited(ctx, status)
	}, nil
}

func feed(ctx context.Context, task *native.Task, withStdin bool) {
	for buffer := make([]byte, 4096); withStdin; {
		n, err := os.Stdin.Read(buffer)
		withStdin = task.WriteInput(ctx, buffer[:n]) == nil && err == nil
	}
	_ = task.CloseInput(ctx) // fails only if the task has ended
}

func (v *viewers) close() error {
	if v.server == nil {
		return nil
	}
	// Lossless viewers could otherwise keep steprun waiting for ever.
	ctx, cancel := context.WithTimeout(context.Background(), 10*killGrace)
	defer cancel()
	if err := v.server.Shutdown(ctx); err != nil {
		log.Printf("viewers may have missed output: %v", err)
	}
	return nil
}
