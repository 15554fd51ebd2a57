package proctree

import (
	"maps"
	"slices"

	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
)

// State is a step's part of the table, for the manager that takes it over. /proc
// cannot tell that one which orphans are the step's, or what has ended. It is a
// stored format, whose fields mean what those of the same name do in the table.
type State struct {
	Boot      string      `json:"boot"`
	Born      uint64      `json:"born"`
	Token     string      `json:"token"`
	HasOthers bool        `json:"has_others,omitempty"`
	Tasks     []savedTask `json:"tasks,omitempty"`
}

type savedTask struct {
	Task       int            `json:"task"`
	WasStarted bool           `json:"was_started,omitempty"`
	Retired    proc.Counters  `json:"retired,omitzero"`
	Processes  []savedProcess `json:"processes,omitempty"`
}

type savedProcess struct {
	Pid    int    `json:"pid"`
	Birth  uint64 `json:"birth"`
	Parent int    `json:"parent,omitempty"`
	// AwaitsRusage is set for the task's first process.
	AwaitsRusage bool `json:"awaits_rusage,omitempty"`

	Own            proc.Counters `json:"own,omitzero"`
	Reaped         proc.Counters `json:"reaped,omitzero"`
	OfGoneChildren proc.Counters `json:"of_gone_children,omitzero"`
	Before         proc.Counters `json:"before,omitzero"`
	PassedOn       proc.Counters `json:"passed_on,omitzero"`
}

// State returns what is known of the step's processes.
func (g Group) State() *State {
	s, t := g.step, g.step.table
	t.mu.Lock()
	defer t.mu.Unlock()
	state := &State{Boot: proc.BootID(), Born: t.born, Token: s.token, HasOthers: s.hasOthers}
	for _, number := range slices.Sorted(maps.Keys(s.tasks)) {
		owner := s.tasks[number]
		processes := t.refresh(owner) // so that none has a parent that has gone
		for _, p := range owner.started {
			if p.gone {
				processes = append(processes, p)
			}
		}
		saved := savedTask{Task: number, WasStarted: owner.wasStarted, Retired: owner.retired}
		for _, p := range processes {
			saved.Processes = append(saved.Processes, p.saved())
		}
		state.Tasks = append(state.Tasks, saved)
	}
	return state
}

func (p *process) saved() savedProcess {
	saved := savedProcess{
		Pid: p.pid, Birth: p.start, AwaitsRusage: p.task.started[p.pid] == p,
		Own: p.own, Reaped: p.reaped, OfGoneChildren: p.ofGoneChildren, Before: p.before, PassedOn: p.passedOn,
	}
	if p.parent != nil {
		saved.Parent = p.parent.pid
	}
	return saved
}

// Restore carries on from a state as if nothing had been sampled for a while. It
// does nothing, and returns false, for a step that has tasks already.
func (g Group) Restore(state *State) bool {
	s, t := g.step, g.step.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(s.tasks) > 0 {
		return false
	}
	s.token, s.hasOthers = state.Token, state.HasOthers
	t.restored[s.token] = s
	// The next scan is due soon enough. One for each step would be quadratic.
	t.born, t.unrelated = min(t.born, state.Born), nil
	isSameBoot := state.Boot == proc.BootID()
	for _, saved := range state.Tasks {
		s.task(saved.Task).restore(saved, isSameBoot)
	}
	return true
}

func (owner *task) restore(state savedTask, isSameBoot bool) {
	t := owner.step.table
	owner.wasStarted, owner.retired = state.WasStarted, state.Retired
	byPid := map[int]*process{}
	var gone []*process
	for _, saved := range state.Processes {
		// Parents are saved first, so no state can make a circle.
		p := &process{
			task: owner, pid: saved.Pid, start: saved.Birth, parent: byPid[saved.Parent],
			own: saved.Own, reaped: saved.Reaped, ofGoneChildren: saved.OfGoneChildren, before: saved.Before, passedOn: saved.PassedOn,
		}
		if saved.AwaitsRusage {
			owner.started[p.pid] = p
		}
		if p.pid != unseen {
			byPid[p.pid] = p
		}
		stat, err := t.stat(p.pid)
		mayBeThere := isShortage(err) || (err == nil && stat.Birth == p.start)
		if isSameBoot && mayBeThere && t.members[p.pid] == nil {
			t.members[p.pid], owner.processes[p.pid] = p, p
		} else {
			gone = append(gone, p)
		}
	}
	for _, p := range gone {
		p.leave()
	}
}
