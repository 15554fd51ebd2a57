package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/filemon"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
)

const bytesPerStep = 4096

// job is a kind of step, of one task.
type job struct {
	script  string
	limits  cgroupacct.Limits
	time    time.Duration
	watched bool
	during  func(*manager, context.Context, *supervisor.Step) error
	outlive bool // it is left to the next manager

	state  jobstep.StepState
	status int
}

// There is an odd number of them, so that each runs with and without a state directory.
var jobs = []job{
	{script: "echo done; exit 3", state: jobstep.StepFailed, status: 3},
	{script: "exec dd if=/dev/zero of=/dev/null bs=32M count=1", limits: cgroupacct.Limits{Memory: 4 << 20}, state: jobstep.StepOutOfMemory, status: 137},
	{script: "for i in 1 2 3; do (setsid sleep 3600 &); done", state: jobstep.StepCompleted},
	{script: "exec sleep 3600", watched: true, state: jobstep.StepStalled, status: 143},
	{script: "exec sleep 3600", time: time.Second, state: jobstep.StepTimeout, status: 143},
	{script: `read word; echo "got $word"; exit 5`, during: (*manager).visit, state: jobstep.StepFailed, status: 5},
	{
		script: "read word; ! head -c1 /dev/zero", during: (*manager).suspendAndResume, state: jobstep.StepCompleted,
		limits: cgroupacct.Limits{Pids: 8, CPUQuota: 1, CPUs: []int{0}, DenyDevices: []string{"/dev/zero"}},
	},
}

var survivor = job{script: "exec sleep 3600", outlive: true, state: jobstep.StepCancelled, status: 143}

func (m *manager) run(ctx context.Context, number int, j job) error {
	uid := uint32(1000 + number/2%3)
	spec := supervisor.Spec{
		ID: jobstep.MustStepID(fmt.Sprint(number/2, ".", number%2)), User: &jobstep.User{UID: uid, GID: uid},
		Command: []string{"sh", "-c", j.script}, OpenStdin: true, BufferSize: 64 << 10,
		Limits: j.limits, Time: j.time, Grace: patient,
		With: []jobstep.Attendant{writer{m.scratch}},
	}
	if j.watched {
		request := filemon.Request{Path: "/etc/hosts", Signs: filemon.Size, Interval: 100 * time.Millisecond, Misses: 2, Timeout: patient}
		spec.With = append(spec.With, m.sensor.Attendant(request, cgroupacct.CPUUser, cgroupacct.CPUSystem))
	}
	sup := m.keeperless
	if j.outlive || number%2 == 0 {
		sup = m.keeping
	}
	step, err := sup.Start(ctx, spec)
	if err != nil || j.outlive {
		return err
	}
	if j.during != nil {
		if err := j.during(m, ctx, step); err != nil {
			step.Cancel(syscall.SIGKILL, err.Error()) // it would wait for input for ever
		}
	}
	return m.end(ctx, step, j)
}

// writer plays a step's traffic on Lustre, once the sampler has its baseline.
type writer struct{ mount *fsaccttest.Mount }

func (writer) Name() string { return "writer" }

func (w writer) Attend(context.Context, jobstep.AttendedStep) (jobstep.Attendance, error) {
	w.mount.Add(fsacct.Counters{Writes: 1, WriteBytes: bytesPerStep})
	return nil, nil
}

func (m *manager) suspendAndResume(ctx context.Context, step *supervisor.Step) error {
	return errors.Join(step.Suspend(ctx), step.Resume(ctx), step.CloseInput(ctx, 0))
}

// visit sends one viewer who leaves at once, and one who stays to the end.
func (m *manager) visit(ctx context.Context, step *supervisor.Step) error {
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

// unhurried gives an attendant the time that an emulated machine may need.
type unhurried struct{ jobstep.Attendant }

func (unhurried) Timeout() time.Duration { return patient }
