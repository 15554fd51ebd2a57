package stat

import (
	"cmp"
	"slices"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// memoryFiles reads a cgroup's memory controller. A file that is lacking is nil.
type memoryFiles struct {
	sys                            cgroupfs.Files
	cgroup                         cgroupfs.Cgroup
	stat, current, peak, oom, swap *cgroupfs.File
	dir                            *cgroupfs.File

	highest  uint64 // of current, for a kernel without a peak file
	oomKills uint64 // as last reported
	below    oomKillsBelow
}

func newMemoryFiles(sys cgroupfs.Files, c cgroupfs.Cgroup, budget *cgroupfs.Budget) *memoryFiles {
	file := func(name string) *cgroupfs.File { return optionalFile(sys, c.File(name), budget) }
	m := &memoryFiles{sys: sys, cgroup: c, stat: file("memory.stat"), oom: file(oomFile(c)), dir: cgroupfs.NewFile(sys, c.Dir, budget)}
	if c.V2 {
		m.current, m.peak, m.swap = file("memory.current"), file("memory.peak"), file("memory.swap.current")
	} else {
		m.current, m.peak = file("memory.usage_in_bytes"), file("memory.max_usage_in_bytes")
	}
	return m
}

func oomFile(c cgroupfs.Cgroup) string {
	if c.V2 {
		return "memory.events"
	}
	return "memory.oom_control"
}

func (m *memoryFiles) sample(buffer []byte, usage *jobstep.Usage) error {
	var s stats
	statErr := readStats(m.stat, buffer, &s)
	current, currentErr := readNumber(m.current, buffer)
	peak, peakErr := readNumber(m.peak, buffer)
	swap, swapErr := readNumber(m.swap, buffer)
	oomErr := readStats(m.oom, buffer, &s)
	if oomErr == nil && s[keyOOMKill].ok {
		oomErr = m.addOOMKillsBelow(&s)
	}

	current.setIn(usage, MemoryCurrent)
	m.highest = max(m.highest, current.value)
	if peak.ok {
		usage.Set(MemoryPeak, max(peak.value, current.value))
		usage.Set(MemoryPeakIsSampled, 0)
	} else if current.ok && m.peak == nil {
		usage.Set(MemoryPeak, m.highest)
		usage.Set(MemoryPeakIsSampled, 1)
	}
	s[keyRSS].setIn(usage, MemoryRSS)
	s[keyCache].setIn(usage, MemoryCache)
	s[keyShared].setIn(usage, MemoryShared)
	if swap.ok {
		// v2 counts a page that is back in memory while its slot is kept; v1 does not.
		s[keySwap] = reading{less(swap.value, s[keySwapCached].value), true}
	}
	s[keySwap].setIn(usage, MemorySwap)
	if current.ok && s[keyInactiveFile].ok {
		usage.Set(MemoryWorkingSet, less(current.value, s[keyInactiveFile].value))
	}
	s[keyMajorFaults].setIn(usage, MajorFaults)
	if oomErr == nil {
		s[keyOOMKill].setIn(usage, OOMKills)
	}
	return cmp.Or(statErr, currentErr, peakErr, swapErr, oomErr)
}

// addOOMKillsBelow makes up for v1, which counts a kill only in the victim's own
// cgroup and forgets it with that cgroup.
func (m *memoryFiles) addOOMKillsBelow(s *stats) error {
	kills := &s[keyOOMKill].value
	if m.cgroup.V2 && !slices.Contains(m.cgroup.Options, "memory_localevents") {
		return nil
	}
	// If every page fault was the cgroup's own, no sub-cgroup has run anything.
	if !s[keyTreeFaults].ok || s[keyTreeFaults] != s[keyOwnFaults] {
		below, err := m.oomKillsBelow()
		if err != nil {
			return err
		}
		*kills += below
	}
	m.oomKills = max(m.oomKills, *kills)
	*kills = m.oomKills
	return nil
}

func (m *memoryFiles) oomKillsBelow() (uint64, error) {
	if has, err := m.dir.HasSubdirs(); !has {
		return 0, err
	}
	return m.below.read(m.sys, m.cgroup)
}

func (m *memoryFiles) close() { closeFiles(m.stat, m.current, m.peak, m.oom, m.swap, m.dir) }
