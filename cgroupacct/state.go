package cgroupacct

import (
	"fmt"
	"math"
	"slices"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/proctree"
	"github.com/jobstep/jobstep/internal/statefile"
)

const (
	stateKind    = "cgroupacct.step"
	stateVersion = 1
)

type savedStep struct {
	Instance string      `json:"instance"`
	Finished bool        `json:"finished"`
	Report   Report      `json:"report"`
	Limits   knownLimits `json:"limits,omitzero"`
	// Processes is for a step that has a keeper and no cgroups.
	Processes *proctree.State `json:"processes,omitempty"`
}

// processTable is a [Group] that knows its processes only as long as its manager lives.
type processTable interface {
	State() *proctree.State
	Restore(state *proctree.State) (hasAllTasks bool)
}

// State returns what the kernel would not keep across a restart: the limits, exit
// statuses, sampled peaks, OOM kills in cgroups that have gone, and the last
// reading once there is one. It is one line of JSON, as of the latest samples.
// Save it when it suits, and after [Step.Finish] above all.
func (s *Step) State() ([]byte, error) {
	s.mu.RLock()
	finished := s.finished
	s.mu.RUnlock()
	saved := savedStep{Instance: s.instance(), Finished: finished, Report: s.report(), Limits: s.knownLimits()}
	if group, has := s.group.(processTable); has && s.outlivesNode.Load() && !finished {
		saved.Processes = group.State()
	}
	data, err := statefile.Encode(stateKind, stateVersion, saved)
	return data, s.wrap("save", err)
}

// Restore adds a saved state to the same step after [Node.Recover]. No peak
// or counter falls by it. An error changes nothing, and matches
// [jobstep.ErrStateCorrupt] (also for the state of another step, or of an earlier
// run under the same id) or [jobstep.ErrStateTooNew].
func (s *Step) Restore(data []byte) error {
	saved, err := decodeState(data)
	switch {
	case err != nil:
		return s.wrap("restore", err)
	case saved.Report.Step != s.id:
		return s.wrap("restore", fmt.Errorf("it is the state of step %s: %w", saved.Report.Step, jobstep.ErrStateCorrupt))
	case saved.Instance != s.instance():
		return s.wrap("restore", fmt.Errorf("it is the state of another run under this id: %w", jobstep.ErrStateCorrupt))
	}
	present, hasAllTasks := s.Tasks(), false
	if group, has := s.group.(processTable); has && s.outlivesNode.Load() && saved.Processes != nil {
		hasAllTasks = group.Restore(saved.Processes)
	}
	s.mu.Lock()
	s.limits = saved.Limits.with(s.limits)
	s.mu.Unlock()
	s.whole.restore(saved.Report.Usage, UnknownStatus, saved.Finished)
	for _, task := range saved.Report.Tasks {
		_, exists := slices.BinarySearch(present, task.Task)
		account := s.addTask(task.Task)
		account.restore(task.Usage, task.Status, saved.Finished)
		if !exists && !hasAllTasks {
			account.seal() // its cgroup has gone, so this is all there is
		}
	}
	if saved.Finished {
		s.seal()
	}
	return nil
}

// ParseState returns the readings in a saved state, for a step that
// [Node.Recover] no longer finds, as after a reboot. finished is true if they
// are the last. Errors are those of [Step.Restore].
func ParseState(data []byte) (report Report, finished bool, err error) {
	saved, err := decodeState(data)
	if err != nil {
		return Report{}, false, fmt.Errorf("cgroupacct: %w", err)
	}
	return saved.Report, saved.Finished, nil
}

func decodeState(data []byte) (savedStep, error) {
	saved, err := statefile.Decode[savedStep](data, stateKind, stateVersion)
	if err != nil {
		return saved, err
	}
	saved.Report.Usage = described(saved.Report.Usage)
	for i, task := range saved.Report.Tasks {
		if task.Task < 0 || task.Task > math.MaxInt32 {
			return saved, fmt.Errorf("%w: it has a task %d", jobstep.ErrStateCorrupt, task.Task)
		}
		saved.Report.Tasks[i].Usage = described(task.Usage)
	}
	return saved, nil
}

// described gives back the units and kinds that JSON leaves out.
func described(named jobstep.Usage) jobstep.Usage {
	var usage jobstep.Usage
	for _, m := range allMetrics() {
		if value, ok := named.Get(m); ok {
			usage.Set(m, value)
		}
	}
	return usage
}

func (s *Step) instance() string {
	if group, ok := s.group.(RecoverableGroup); ok {
		return group.Instance()
	}
	return ""
}
