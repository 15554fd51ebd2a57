package supervisor

import (
	"context"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
)

// Accounting is the part of a [cgroupacct.Step] that a manager may use beside the
// supervisor. Starting, signalling, freezing, limiting and removing are missing,
// since the keeper and the record would not learn of them.
type Accounting struct{ step *cgroupacct.Step }

// Sample is [cgroupacct.Step.Sample].
func (a *Accounting) Sample(task int, usage *jobstep.Usage) error { return a.step.Sample(task, usage) }

// SampleDetails is [cgroupacct.Step.SampleDetails].
func (a *Accounting) SampleDetails(task int, usage *jobstep.Usage) error {
	return a.step.SampleDetails(task, usage)
}

// Pids is [cgroupacct.Step.Pids].
func (a *Accounting) Pids(task int) ([]int, error) { return a.step.Pids(task) }

// Dir is [cgroupacct.Step.Dir].
func (a *Accounting) Dir() (dir string, ok bool) { return a.step.Dir() }

// Limits is [cgroupacct.Step.Limits].
func (a *Accounting) Limits() cgroupacct.Limits { return a.step.Limits() }

// Suspended is [cgroupacct.Step.Suspended].
func (a *Accounting) Suspended() (bool, error) { return a.step.Suspended() }

// WatchOOM is [cgroupacct.Step.WatchOOM].
func (a *Accounting) WatchOOM(ctx context.Context, report func(cgroupacct.OOMKill)) error {
	return a.step.WatchOOM(ctx, report)
}

// ReadControl is [cgroupacct.Step.ReadControl].
func (a *Accounting) ReadControl(name string) (string, error) { return a.step.ReadControl(name) }

// WriteControl is [cgroupacct.Step.WriteControl].
func (a *Accounting) WriteControl(name, value string) error { return a.step.WriteControl(name, value) }

// Attach is [cgroupacct.Step.Attach]. The process ends with the step.
func (a *Accounting) Attach(ctx context.Context, task, pid int) error {
	return a.step.Attach(ctx, task, pid)
}
