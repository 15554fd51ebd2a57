package taskio

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/taskio/internal/probes"
)

// Fake stands in for the kernel of a node that has both Lustre and NFS, and needs
// no privilege and no cgroups. The zero value is ready, and safe for concurrent
// use. Its methods panic on a type other than "lustre" or "nfs".
type Fake struct {
	mu    sync.Mutex // guards steps and what they point to
	steps map[jobstep.StepID]*fakeStep
}

type fakeStep struct {
	fake    *Fake
	id      jobstep.StepID
	traffic []probes.Traffic
	causes  [probes.TypeCount][]probes.Cause
}

// Open returns a Gatherer that counts in f. Open another to play a manager that
// restarts: f goes on counting meanwhile.
func (f *Fake) Open(cfg Config) *Gatherer { return newGatherer(fakeKernel{f}, cfg) }

// Add plays traffic by a task. Like the kernel, it ignores a step that is not
// being counted.
func (f *Fake) Add(task jobstep.Target, fsType string, traffic fsacct.Counters) {
	f.play(task, fsType, probes.Traffic{Counters: traffic})
}

// AddMetadata plays a task's metadata calls.
func (f *Fake) AddMetadata(task jobstep.Target, fsType string, calls fsacct.Metadata) {
	f.play(task, fsType, probes.Traffic{Metadata: calls})
}

// AddWait plays time that a task spends waiting.
func (f *Fake) AddWait(task jobstep.Target, fsType string, wait time.Duration) {
	f.play(task, fsType, probes.Traffic{Wait: wait})
}

// Mmap plays a task's mapping of a file, which is a gap for it and its step.
func (f *Fake) Mmap(task jobstep.Target, fsType string) {
	f.play(task, fsType, probes.Traffic{Mapped: true})
}

func (f *Fake) play(task jobstep.Target, fsType string, part probes.Traffic) {
	part.Task, part.Type, part.Device = task.Task, typeNamed(fsType), "0:0"
	f.mu.Lock()
	defer f.mu.Unlock()
	if step := f.steps[task.Step]; step != nil {
		step.traffic = append(step.traffic, part)
	}
}

// Miss plays a missed probe, which is a gap for every step that is being counted.
func (f *Fake) Miss(fsType string) {
	t := typeNamed(fsType)
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, step := range f.steps {
		step.causes[t] = []probes.Cause{probes.ProbeMissed}
	}
}

func typeNamed(fsType string) probes.Type {
	for t := range probes.Type(probes.TypeCount) {
		if t.String() == fsType {
			return t
		}
	}
	panic(fmt.Sprintf("taskio: file system type %q: want lustre or nfs", fsType))
}

type fakeKernel struct{ *Fake }

func (f fakeKernel) count(_ context.Context, step jobstep.AttendedStep) (counter, bool, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.steps == nil {
		f.steps = map[jobstep.StepID]*fakeStep{}
	}
	// A new step has a new cgroup, even if its id was used before.
	found := step.Recovered && f.steps[step.ID] != nil
	if !found {
		f.steps[step.ID] = &fakeStep{fake: f.Fake, id: step.ID}
	}
	return f.steps[step.ID], found, nil
}

func (fakeKernel) Close(context.Context) error { return nil }

func (s *fakeStep) Traffic(task int) ([]probes.Traffic, error) {
	s.fake.mu.Lock()
	defer s.fake.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(s.traffic), func(part probes.Traffic) bool {
		return task != jobstep.WholeStep && part.Task != task
	}), nil
}

func (*fakeStep) HasOnlyCounters() bool { return false }

func (s *fakeStep) Check(context.Context, bool) (all [probes.TypeCount]probes.Status, _ error) {
	s.fake.mu.Lock()
	defer s.fake.mu.Unlock()
	for t := range all {
		all[t] = probes.Status{Present: true, Causes: s.causes[t]}
	}
	return all, nil
}

func (s *fakeStep) Release(context.Context) error {
	s.fake.mu.Lock()
	defer s.fake.mu.Unlock()
	delete(s.fake.steps, s.id)
	return nil
}
