package probes

import (
	"context"
	"errors"
	"os"
	"runtime"
	"time"

	"github.com/cilium/ebpf"

	"github.com/jobstep/jobstep/internal/syncx"
)

const (
	ftraceSwitch  = "/proc/sys/kernel/ftrace_enabled"
	kprobesSwitch = "/sys/kernel/debug/kprobes/enabled"
)

// health is how the probes of one type of file system have fared on the whole
// node. The kernel does not say whose call it missed, so a change is a gap for
// every step that is being counted.
type health struct {
	Module uint64 // see [Type.moduleID]
	// Missed counts the calls for which the kernel says that it ran no program,
	// and the gaps of unknown steps.
	Missed uint64
	// Skipped is the hits of the kprobes less the runs of their programs. The
	// kernel skips a program while its CPU is in other eBPF work, and before
	// Linux 6.7 this is the only sign. The two counts cannot be read at one
	// moment, so it is a bound, and hides a small loss while the node is busy.
	Skipped int64
}

func (s *set) runs(t Type) (total int64) {
	for _, which := range runTallies[t] {
		total += int64(s.maps.tallies.sum(which))
	}
	return total
}

// readHealth leaves the hits in Skipped, for the caller to take the runs from.
func (s *set) readHealth() (all [TypeCount]health, err error) {
	profile, err := readProfile()
	if err != nil {
		return all, err
	}
	for t := range Type(TypeCount) {
		h := health{Module: t.moduleID(), Missed: s.maps.tallies.sum(orphanTally(t))}
		// A missed completion is not among these. It leaves a note, which tells whose it was.
		for _, p := range s.place.format.probesOf(t) {
			skips, err := reportedSkips(s.path(p.name() + programSuffix))
			if err != nil {
				return all, err
			}
			counts := profile[s.event(p)]
			h.Missed += counts.misses + skips
			h.Skipped += int64(counts.hits)
		}
		all[t] = h
	}
	return all, nil
}

func reportedSkips(programPin string) (uint64, error) {
	program, err := ebpf.LoadPinnedProgram(programPin, nil)
	if err != nil {
		return 0, ignoreAbsent(err)
	}
	defer program.Close()
	stats, err := program.Stats()
	if err != nil {
		return 0, err
	}
	return stats.RecursionMisses, nil
}

// baseline gives Skipped as an upper bound, since it reads the runs first.
func (s *set) baseline() ([TypeCount]health, error) {
	var runs [TypeCount]int64
	for t := range Type(TypeCount) {
		runs[t] = s.runs(t)
	}
	all, err := s.readHealth()
	for t := range all {
		all[t].Skipped -= runs[t]
	}
	return all, err
}

// healthSince gives Skipped as a lower bound, since it reads the runs last.
func (s *set) healthSince(ctx context.Context, before [TypeCount]health) ([TypeCount]health, error) {
	all, err := s.readHealth()
	if err != nil {
		return all, err
	}
	for t := range Type(TypeCount) {
		// A CPU may be between the hit and the run, for long if it is a virtual one.
		hits := all[t].Skipped
		backoff := syncx.Backoff{First: time.Millisecond, Max: 256 * time.Millisecond}
		for try := 0; try < 10 && hits-s.runs(t) > before[t].Skipped; try++ {
			if err := backoff.Wait(ctx); err != nil {
				return all, err
			}
		}
		all[t].Skipped = hits - s.runs(t)
	}
	return all, nil
}

// kprobesAreOff reports whether the node's kprobes have been switched off. They
// then count neither hits nor misses.
func kprobesAreOff() bool {
	isZero := func(path string) bool {
		text, _ := os.ReadFile(path) // a switch that is out of sight is taken to be on
		return string(text) == "0\n"
	}
	// On amd64 a kprobe at the start of a function is served by ftrace.
	lacksFtrace := runtime.GOARCH == "amd64" && isZero(ftraceSwitch)
	return lacksFtrace || isZero(kprobesSwitch)
}

// lacksProbe reports whether a loaded file system has calls that no probe sees.
func (s *set) lacksProbe(t Type) bool {
	for _, p := range s.place.format.probesOf(t) {
		successor := probe{p.role, function{symbol: p.renamed}}
		if !p.optional && !s.isPinned(p) && !s.isPinned(successor) {
			return true
		}
	}
	return false
}

// examineModule asks the kernel which functions a loaded module has, and returns
// the gaps that follow. The kernel tells nobody when it cannot place a probe in a
// module that comes later.
func (s *set) examineModule(ctx context.Context, t Type, kernel *kernelLayout) ([]Cause, error) {
	lock, err := lockNode(ctx)
	if err != nil {
		return nil, err
	}
	defer lock.unlock()
	// Each trial takes the kernel milliseconds, so one step makes them for all.
	examined, module := s.maps.tallies.cell(0, examinedTally(t)), t.moduleID()
	if examined.Load() != module {
		err := s.tryFunctions(lock, t)
		if errors.Is(err, errNoFunction) {
			return []Cause{ProbeAbsent}, nil
		} else if err != nil {
			return nil, err
		}
		examined.Store(module)
	}
	symbol := spliceFunctions[t]
	if symbol == "" || !kernel.splicesFromCache {
		return nil, nil
	}
	err = s.tryProbe(lock, function{symbol: symbol, fsType: t})
	if errors.Is(err, errNoFunction) {
		return []Cause{SpliceUnseen}, nil
	}
	return nil, err
}

func (s *set) tryFunctions(lock nodeLock, t Type) error {
	for _, f := range s.place.format.functionsOf(t) {
		if f.optional {
			continue
		}
		err := s.tryProbe(lock, f)
		if errors.Is(err, errNoFunction) && f.renamed != "" {
			err = s.tryProbe(lock, function{symbol: f.renamed, fsType: t})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// tryProbe makes a kprobe and deletes it again.
func (s *set) tryProbe(lock nodeLock, f function) error {
	event := s.eventPrefix + "trial"
	return errors.Join(lock.deleteEvent(event), lock.defineEvent(event, probe{role: onEntry, function: f}), lock.deleteEvent(event))
}
