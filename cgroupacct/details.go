package cgroupacct

import (
	"context"
	"errors"
	"fmt"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/stat"
)

// The details: metrics that take further files, and so are left out of a plain
// sample. [Step.SampleDetails] and the last reading have them. Most need a
// controller that [Config.Details] or a limit brings, and are absent without it.
var (
	// HugePages is the explicit huge pages in use, which no memory metric includes.
	HugePages = stat.HugePages
	// PidsPeak is the most processes and threads that there have been at once. On v1
	// it is absent after [Step.Start], whose own thread would count.
	PidsPeak = stat.PidsPeak

	// BlockReads counts the read requests that reached a local disk. On v1 it is
	// absent until the kernel has counted one, which Linux 6.1 does only under a throttle.
	BlockReads = stat.BlockReads
	// BlockReadBytes is their size.
	BlockReadBytes = stat.BlockReadBytes
	// BlockWrites counts the write requests that have reached a local disk so far.
	// It is absent on v1, which charges those from the page cache to no job.
	BlockWrites = stat.BlockWrites
	// BlockWriteBytes is their size.
	BlockWriteBytes = stat.BlockWriteBytes

	// CPUThrottled is the time that a CPU quota held the tasks back, summed over
	// the CPUs. Only the step or job that has the quota has this metric.
	CPUThrottled = stat.CPUThrottled
	// CPUThrottledPeriods counts the periods in which that happened.
	CPUThrottledPeriods = stat.CPUThrottledPeriods

	// MemoryPressure is the time in which some process stalled for memory. The
	// pressure metrics need cgroup v2, which a hybrid host has.
	MemoryPressure = stat.MemoryPressure
	// CPUPressure is the time in which some process waited for a CPU.
	CPUPressure = stat.CPUPressure
	// IOPressure is the time in which some process waited for I/O.
	IOPressure = stat.IOPressure
)

func detailMetrics() []jobstep.Metric {
	return []jobstep.Metric{
		HugePages, PidsPeak, BlockReads, BlockReadBytes, BlockWrites, BlockWriteBytes,
		CPUThrottled, CPUThrottledPeriods, MemoryPressure, CPUPressure, IOPressure,
	}
}

// detailedGroup is a [Group] that can measure details.
type detailedGroup interface {
	SampleDetails(task int, usage *jobstep.Usage) error
}

// SampleDetails is [Step.Sample] with the details, such as [HugePages]. It opens
// a file for each, and allocates.
func (s *Step) SampleDetails(task int, usage *jobstep.Usage) error {
	usage.Reset()
	return s.gatherDetails(task, usage)
}

func (s *Step) gatherDetails(task int, usage *jobstep.Usage) error {
	account, err := s.account(task)
	if err == nil {
		err = errors.Join(account.sampleDetails(s.group, task, usage), account.sample(s.group, task, usage))
	}
	return s.wrapTask("sample", task, err)
}

// sampleDetails reads the details and adds them to usage. Once the account is
// sealed they are part of its last reading.
func (a *account) sampleDetails(group Group, task int, usage *jobstep.Usage) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	detailed, ok := group.(detailedGroup)
	if !ok || a.sealed || a.closed {
		return nil
	}
	var details jobstep.Usage
	err := detailed.SampleDetails(task, &details)
	keepHighest(&details, a.details)
	a.details = details
	usage.Merge(details)
	return err
}

// SampleDetails is [Job.Sample] with the details, such as [HugePages].
func (j *Job) SampleDetails(usage *jobstep.Usage) error {
	if err := j.Sample(usage); err != nil {
		return err
	}
	return j.locked(context.Background(), "sample", func() error {
		if j.released {
			usage.Merge(j.latest)
			return nil
		}
		return j.job.SampleDetails(usage)
	})
}

// SampleDetails is [Reader.Sample] with the details, such as [HugePages]. On v1
// they come from the directories in hugetlb, pids, blkio and cpu, if those were
// given to [OpenReader].
func (r *Reader) SampleDetails(usage *jobstep.Usage) error {
	usage.Reset()
	// The details come first, so that the error is Sample's if the cgroup goes meanwhile.
	if err := errors.Join(r.files.SampleDetails(usage), r.files.Sample(usage)); err != nil {
		return fmt.Errorf("cgroupacct: sample: %w", err)
	}
	return nil
}
