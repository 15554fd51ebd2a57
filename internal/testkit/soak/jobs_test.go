package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/filemon"
	"github.com/jobstep/jobstep/fsacct"
)

const bytesPerStep = 4096

// job is a kind of step, of one task.
type job struct {
	script  string
	limit   jobstep.Size
	during  func(*manager, context.Context, *cgroupacct.Step) error
	status  int
	oom     bool
	outlive bool // it is left to the next manager
}

var jobs = []job{
	{script: "echo done; exit 3", status: 3},
	{script: "exec dd if=/dev/zero of=/dev/null bs=32M count=1", limit: 4 << 20, status: 137, oom: true},
	{script: "for i in 1 2 3; do (setsid sleep 3600 >/dev/null 2>&1 &); done"},
	{script: "exec sleep 3600", during: (*manager).killOnStall, status: 137},
	{script: `read word; echo "got $word"; exit 5`, during: (*manager).visit, status: 5},
}

var survivor = job{script: "exec sleep 3600", outlive: true}

func (m *manager) run(ctx context.Context, number int, j job) error {
	id := jobstep.MustStepID(fmt.Sprint(number/2, ".", number%2))
	step, err := m.node.Create(ctx, id, cgroupacct.StepConfig{UID: uint32(1000 + number/2%3), MemoryLimit: j.limit})
	if err != nil {
		return err
	}
	if err := m.sampler.AddStep(ctx, id, 1); err != nil {
		return err
	}
	served, err := m.server.AddStep(id, native.StepConfig{TaskIDs: []int{0}, BufferSize: 64 << 10})
	if err != nil {
		return err
	}
	cmd := exec.Command("sh", "-c", j.script)
	task, err := served.Connect(0, cmd, native.TaskConfig{})
	if err != nil {
		return err
	}
	if err := step.Start(ctx, 0, cmd); err != nil {
		return err
	}
	task.Started(cmd.Process)
	m.scratch.Add(fsacct.Counters{Writes: 1, WriteBytes: bytesPerStep})
	if j.outlive {
		return m.leaveRunning(step, func() { _ = cmd.Wait() })
	}

	during := make(chan error, 1)
	if j.during != nil {
		go func() { during <- j.during(m, ctx, step) }()
	} else {
		during <- nil
	}
	status, waitErr := step.Wait(0, cmd)
	exitErr := task.Exited(ctx, attach.StatusOf(cmd.ProcessState.Sys().(syscall.WaitStatus)))
	if err := errors.Join(waitErr, exitErr, <-during, served.Shutdown(ctx)); err != nil {
		return err
	}
	report, err := m.end(ctx, step)
	if kills, _ := report.Usage.Get(cgroupacct.OOMKills); err == nil && (status != j.status || (kills > 0) != j.oom) {
		err = fmt.Errorf("status %d and %d OOM kills", status, kills)
	}
	return err
}

func (m *manager) killOnStall(ctx context.Context, step *cgroupacct.Step) error {
	path := m.dir + "/progress-" + step.ID().String()
	if err := os.WriteFile(path, nil, 0o644); err != nil {
		return err
	}
	alert, err := m.sensor.Wait(ctx, filemon.Request{
		Requester: step.ID().String(), Path: path, Signs: filemon.Size, Interval: 100 * time.Millisecond, Misses: 2, Timeout: patient,
	})
	if err == nil && alert.Reason != filemon.Stalled {
		err = errors.New(alert.String())
	}
	return errors.Join(err, step.Kill(ctx), os.Remove(path))
}

// visit sends one viewer who leaves at once, and one who stays to the end.
func (m *manager) visit(ctx context.Context, step *cgroupacct.Step) (err error) {
	defer func() {
		if err != nil {
			_ = step.Kill(ctx) // it would wait for input for ever
		}
	}()
	backend, err := native.NewBackend(native.Config{Addresses: []string{m.address()}, Timeout: patient})
	if err != nil {
		return err
	}
	passerBy, err := attach.Open(ctx, backend, step.ID(), attach.Config{})
	if err != nil {
		return err
	}
	if err := passerBy.Close(); err != nil {
		return err
	}
	session, err := attach.Open(ctx, backend, step.ID(), attach.Config{})
	if err != nil {
		return err
	}
	defer session.Close()
	typed := make(chan error, 1)
	go func() { typed <- session.WriteInput(ctx, []byte("it\n")) }()
	var seen bytes.Buffer
	result, err := session.Copy(ctx, attach.CopyConfig{Stdout: &seen})
	if err == nil && (seen.String() != "got it\n" || result.ExitCode() != 5) {
		err = fmt.Errorf("the viewer saw %q and status %d", &seen, result.ExitCode())
	}
	return errors.Join(err, <-typed)
}
