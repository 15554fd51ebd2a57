package cgroupacct

import "github.com/jobstep/jobstep"

// UnknownStatus is the status of a task that [Step.Wait] has not seen end.
const UnknownStatus = -1

// Report is the usage of a step and its tasks. Its JSON form is stable.
type Report struct {
	Step jobstep.StepID `json:"id"`
	// Accounting names the gatherer, such as "jobacct_gather/cgroup".
	Accounting string       `json:"accounting"`
	Tasks      []TaskReport `json:"tasks"`
	// Usage is the step's as a whole. Its peak is that of all tasks at one
	// moment, not the sum of their peaks.
	Usage jobstep.Usage `json:"usage"`
}

// TaskReport is one task's part of a [Report].
type TaskReport struct {
	Task int `json:"task"`
	// Status is the highest that [Step.Wait] returned for the task's commands,
	// or [UnknownStatus].
	Status int           `json:"status"`
	Usage  jobstep.Usage `json:"usage"`
}

// Status returns the highest status of any task. It is 0 only if every task is
// known to have succeeded, and [UnknownStatus] if none is known to have failed.
func (r Report) Status() int {
	// UnknownStatus is below every other, so lowest shows whether there is one.
	highest, lowest := UnknownStatus, 0
	for _, task := range r.Tasks {
		highest, lowest = max(highest, task.Status), min(lowest, task.Status)
	}
	if highest == 0 {
		return lowest
	}
	return highest
}

// report collects the latest readings.
func (s *Step) report() Report {
	report := Report{Step: s.id, Accounting: s.node.driver.Name(), Tasks: []TaskReport{}}
	report.Usage, _ = s.whole.snapshot()
	var ofTasks jobstep.Usage
	for _, task := range s.Tasks() {
		account, _ := s.account(task)
		usage, status := account.snapshot()
		report.Tasks = append(report.Tasks, TaskReport{task, status, usage})
		if peak, ok := usage.Get(MemoryPeak); ok {
			raise(&ofTasks, MemoryPeak, peak)
		}
		if kills, ok := usage.Get(OOMKills); ok {
			sum, _ := ofTasks.Get(OOMKills)
			ofTasks.Set(OOMKills, sum+kills)
		}
	}
	// A task's sample may have caught a peak that the step's missed, and v1
	// forgets the OOM kills of a task whose cgroup has gone.
	keepHighest(&report.Usage, ofTasks)
	return report
}
