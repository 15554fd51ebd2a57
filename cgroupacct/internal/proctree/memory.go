package proctree

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
)

// Sharing says how a page counts that several processes map.
type Sharing int

// The ways to count a shared page.
const (
	CountForEach      Sharing = iota // in full for each process: RSS
	CountInProportion                // divided among them: PSS
	CountNoShared                    // only anonymous memory counts
)

// liveThread finds a thread that shows the process's memory. The main thread does
// not once it has exited, though the others run on.
func (t *Table) liveThread(pid int) (tid int, status procfs.ProcStatus) {
	main, err := t.fs.Proc(pid)
	if err != nil {
		return pid, status
	}
	status, err = read(t, main.NewStatus)
	if err != nil || status.VmSize > 0 {
		return pid, status
	}
	threads, _ := read(t, func() (procfs.Procs, error) { return t.fs.AllThreads(pid) })
	for _, thread := range threads {
		if other, err := read(t, thread.NewStatus); err == nil && other.VmSize > 0 {
			return thread.PID, other
		}
	}
	return pid, status
}

// countedMemory counts shared pages as the table's user asked, and is zero for a
// process that has exited. The kernel keeps a peak only of RSS.
func (t *Table) countedMemory(p *process) Memory {
	tid, status := t.liveThread(p.pid)
	memory := Memory{status.VmRSS, status.RssAnon, status.RssShmem, status.VmSwap, status.VmHWM}
	switch {
	case t.Sharing == CountForEach || memory.Resident == 0:
		return memory
	case t.Sharing == CountNoShared:
		memory.Resident, memory.Peak = memory.Anonymous, 0
		return memory
	}
	// Adding up PSS waits for the process's memory map, which storage may hold up.
	if stat, err := t.stat(tid); err != nil || stat.State == 'D' {
		return p.proportional
	}
	path := fmt.Sprintf("/proc/%d/task/%d/smaps_rollup", p.pid, tid)
	rollup, err := read(t, func() ([]byte, error) { return os.ReadFile(path) })
	if os.IsPermission(err) {
		memory.Peak = 0
		return memory // a set-user-id program shows only its RSS
	}
	p.proportional = parseRollup(string(rollup))
	return p.proportional
}

// parseRollup reads the lines "Pss:  12 kB" and their kin.
func parseRollup(text string) Memory {
	sizes := map[string]uint64{}
	for line := range strings.Lines(text) {
		name, size, _ := strings.Cut(strings.TrimSuffix(line, " kB\n"), ":")
		if kibibytes, err := strconv.ParseUint(strings.TrimSpace(size), 10, 54); err == nil {
			sizes[name] = kibibytes << 10
		}
	}
	memory := Memory{Resident: sizes["Pss"], Anonymous: sizes["Pss_Anon"], Shared: sizes["Pss_Shmem"], Swap: sizes["SwapPss"]}
	// Linux before 5.3 does not divide PSS by kind. Slurm, too, reports it all as RSS.
	if _, divided := sizes["Pss_Anon"]; !divided {
		memory.Anonymous = memory.Resident
	}
	return memory
}
