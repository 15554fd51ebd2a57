package jobstep_test

import (
	"context"
	"fmt"
	"log"
	"strconv"
	"sync/atomic"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
)

// outputCap is an attendant that ends a step which prints too much.
type outputCap struct{ mostBytes uint64 }

func (outputCap) Name() string { return "output-cap" }

func (c outputCap) Attend(_ context.Context, step jobstep.AttendedStep) (jobstep.Attendance, error) {
	attendance := &cappedStep{mostBytes: c.mostBytes, control: step.Control}
	if step.State != nil { // from the manager before this one
		longest, err := strconv.ParseUint(string(step.State), 10, 64)
		if err != nil {
			return nil, err
		}
		attendance.longest.Store(longest)
	}
	return attendance, nil
}

// cappedStep is its part in one step.
type cappedStep struct {
	mostBytes uint64
	control   jobstep.StepControl
	longest   atomic.Uint64 // the bytes of the longest stream
}

// The supervisor finds the optional interfaces by itself. These lines catch a
// misspelt method, which would otherwise never be called.
var (
	_ jobstep.TaskObserver   = (*cappedStep)(nil)
	_ jobstep.OutputObserver = (*cappedStep)(nil)
	_ jobstep.StateSaver     = (*cappedStep)(nil)
)

func (s *cappedStep) TaskStarted(task jobstep.TaskStart) { fmt.Println("task", task.Task, "started") }

func (s *cappedStep) TaskExited(exit jobstep.TaskExit) {
	fmt.Println("task", exit.Task, "got SIGTERM:", exit.Status.Signal() == syscall.SIGTERM)
}

func (s *cappedStep) Output(_ context.Context, task int, _ jobstep.OutputStream, offset uint64, data []byte) {
	printed := offset + uint64(len(data))
	s.longest.Store(max(s.longest.Load(), printed))
	if printed > s.mostBytes {
		s.control.Stop(jobstep.StepFailed, fmt.Sprintf("task %d printed too much", task))
	}
}

func (s *cappedStep) State() ([]byte, error) {
	return strconv.AppendUint(nil, s.longest.Load(), 10), nil
}

func (s *cappedStep) End(context.Context) error {
	fmt.Println("its longest stream had", s.longest.Load(), "bytes")
	return nil
}

func ExampleAttendant() {
	node, err := cgroupacct.OpenLinux(cgroupacct.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer node.Close()
	sup, err := supervisor.Open(context.Background(), supervisor.Config{Node: node, With: []jobstep.Attendant{outputCap{mostBytes: 8}}})
	if err != nil {
		fmt.Println(err)
		return
	}
	defer sup.Close()

	record, err := sup.Run(context.Background(), supervisor.Spec{
		ID:      jobstep.MustStepID("42.0"),
		User:    supervisor.CurrentUser(),
		Command: []string{"/bin/sh", "-c", "echo far too much; exec sleep 60"},
	})
	fmt.Println(record.State, record.Cause, err)
	// Output:
	// task 0 started
	// task 0 got SIGTERM: true
	// its longest stream had 13 bytes
	// failed task 0 printed too much <nil>
}
