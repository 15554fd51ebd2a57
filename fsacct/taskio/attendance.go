package taskio

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct/taskio/internal/probes"
	"github.com/jobstep/jobstep/internal/statefile"
)

const (
	stateKind    = "taskio.step"
	stateVersion = 1

	beganLate probes.Cause = "counting began after the step"
	stateLost probes.Cause = "the saved list of gaps cannot be read"
	// usedMmap is one task's own, and is kept with its totals, not in findings.
	usedMmap probes.Cause = "a file was mapped, and what moves through mmap is not counted"
)

// findings is the saved state: the causes of gaps, for each type of file system
// whose client has been loaded. The totals themselves stay in the kernel.
type findings map[string][]probes.Cause

// attendance is a [Gatherer]'s part in one step. mu guards the fields below it, and
// is never held during a call to the kernel.
type attendance struct {
	gatherer *Gatherer
	id       jobstep.StepID
	start    time.Time
	tasks    []int

	counter counter
	failure error          // why there is no counter
	general []probes.Cause // of gaps in every type

	mu           sync.Mutex
	findings     findings
	warnedOfMmap [probes.TypeCount]bool
}

func newAttendance(g *Gatherer, step jobstep.AttendedStep) *attendance {
	return &attendance{gatherer: g, id: step.ID, start: step.Start, tasks: slices.Sorted(slices.Values(step.Tasks)), findings: findings{}}
}

func (a *attendance) begin(ctx context.Context, step jobstep.AttendedStep) error {
	if step.State != nil {
		saved, err := statefile.Decode[findings](step.State, stateKind, stateVersion)
		if err != nil {
			a.general = append(a.general, stateLost)
		}
		maps.Copy(a.findings, saved)
	}
	c, found, err := a.gatherer.kernel.count(ctx, step)
	if err != nil {
		return err
	}
	a.counter = c
	if step.Recovered && !found {
		a.general = append(a.general, beganLate)
	}
	// This learns which clients are loaded. Later checks report their own errors.
	_ = a.check(ctx, false)
	return nil
}

func (a *attendance) hasTask(task int) bool {
	_, found := slices.BinarySearch(a.tasks, task)
	return found || task == jobstep.WholeStep
}

// use runs work if the step is being counted, and names the step in its error.
func (a *attendance) use(work func() error) error {
	var err error
	if a.failure != nil {
		// Not wrapped: to a sampler, fs.ErrNotExist means a task that is yet to start.
		err = fmt.Errorf("%w: %s", ErrIncomplete, a.failure.Error())
	} else {
		err = a.gatherer.use(work)
	}
	if err != nil {
		return fmt.Errorf("taskio: step %s: %w", a.id, err)
	}
	return nil
}

// check looks for gaps, and keeps what it finds for good.
func (a *attendance) check(ctx context.Context, ended bool) error {
	statuses, err := a.counter.Check(ctx, ended)
	for t, status := range statuses {
		if status.Present {
			a.record(probes.Type(t), status.Causes)
		}
	}
	return err
}

func (a *attendance) record(t probes.Type, causes []probes.Cause) {
	a.mu.Lock()
	defer a.mu.Unlock()
	known := a.findings[t.String()]
	for _, cause := range slices.Concat(a.general, causes) {
		if !slices.Contains(known, cause) {
			known = append(known, cause)
			a.warn(t, cause)
		}
	}
	a.findings[t.String()] = known
}

func (a *attendance) warn(t probes.Type, cause probes.Cause) {
	a.gatherer.logger.Warn("the step's traffic may have gone uncounted", "step", a.id, "type", t.String(), "cause", cause)
}

func (a *attendance) gather(ctx context.Context, task int, usage *jobstep.Usage) error {
	traffic, err := a.counter.Traffic(task)
	if err != nil {
		return err
	}
	if task == jobstep.WholeStep {
		err = a.check(ctx, false)
	}
	a.total(traffic, usage)
	return errors.Join(err, a.gaps(traffic))
}

func sumByType(traffic []probes.Traffic) (sums [probes.TypeCount]probes.Traffic) {
	for _, part := range traffic {
		add(&sums[part.Type], part)
	}
	return sums
}

// causes says why a sum may be too low. It runs with a.mu held.
func (a *attendance) causes(t probes.Type, sum probes.Traffic) []probes.Cause {
	causes := a.findings[t.String()]
	if !sum.Mapped {
		return causes
	}
	if !a.warnedOfMmap[t] {
		a.warnedOfMmap[t] = true
		a.warn(t, usedMmap)
	}
	return append(slices.Clip(causes), usedMmap)
}

// total sets the sums of traffic, and zeros for the other types that are present.
func (a *attendance) total(traffic []probes.Traffic, usage *jobstep.Usage) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for i, sum := range sumByType(traffic) {
		t := probes.Type(i)
		_, present := a.findings[t.String()]
		if !present && sum == (probes.Traffic{}) {
			continue
		}
		setCounters(usage, t.String(), sum.Counters, len(a.causes(t, sum)))
		if !a.counter.HasOnlyCounters() {
			setMetadataAndWait(usage, t.String(), sum)
		}
	}
}

// gaps returns an error for each type in which traffic has one.
func (a *attendance) gaps(traffic []probes.Traffic) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	var err error
	for i, sum := range sumByType(traffic) {
		t := probes.Type(i)
		if causes := a.causes(t, sum); len(causes) > 0 {
			err = errors.Join(err, fmt.Errorf("%s %w: %q", t, ErrIncomplete, causes))
		}
	}
	return err
}

// Summarize implements [jobstep.Summarizer]. A gap is no error here.
func (a *attendance) Summarize(ctx context.Context) (jobstep.Summary, error) {
	summary := jobstep.Summary{Step: a.id, Start: a.start}
	var gaps error
	err := a.use(func() error {
		// Gaps come first: a request that completes between the two is then counted.
		checkErr := a.check(ctx, true)
		traffic, err := a.counter.Traffic(jobstep.WholeStep)
		if err != nil {
			return errors.Join(checkErr, err)
		}
		a.total(traffic, &summary.Usage)
		gaps = a.gaps(traffic)
		byTask := map[int][]probes.Traffic{}
		for _, part := range traffic {
			byTask[part.Task] = append(byTask[part.Task], part)
		}
		for _, task := range a.tasks {
			own := jobstep.TaskUsage{Task: task}
			a.total(byTask[task], &own.Usage)
			summary.Tasks = append(summary.Tasks, own)
		}
		return checkErr
	})
	if err != nil || gaps != nil {
		summary.Incomplete = []string{name}
	}
	return summary, err
}

// State implements [jobstep.StateSaver].
func (a *attendance) State() ([]byte, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return statefile.Encode(stateKind, stateVersion, a.findings)
}

// Detach implements [jobstep.Detacher]. The kernel goes on counting.
func (a *attendance) Detach() { a.gatherer.forget(a) }

// End drops the step's totals, even if ctx has ended.
func (a *attendance) End(ctx context.Context) error {
	a.gatherer.forget(a)
	if a.failure != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), kernelTimeout)
	defer cancel()
	return a.use(func() error { return a.counter.Release(ctx) })
}
