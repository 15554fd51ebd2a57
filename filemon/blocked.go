package filemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep"
)

// A step may wait for storage other than that of its watched file, or have no such
// file. Then only its threads tell: the kernel shows one that waits for a disk or NFS
// in state D, and one that waits for Lustre in state D or I. Any job passes through
// those states, so it is an outage only if a thread has not run since the check before.

var errBlocked = errors.New("is blocked in the kernel")

// blockedThreads belongs to the goroutine that reads a watch's counters.
type blockedThreads struct {
	kernelFiles fs.FS
	pids        func(task int) ([]int, error)
	cpuTimes    map[string]string // of those that the last look found, by thread id
}

// needsThreads reports whether nothing in result so far speaks for a step.
func (w *watch) needsThreads(result *checkResult) bool {
	return w.rare != nil && w.rare.threads != nil && result.outage == nil && !w.fileShowsLife(result)
}

// look adds to result what the step's threads say of its storage. A thread that cannot
// be read has ended, or is hidden from us, and is no excuse.
func (b *blockedThreads) look(ctx context.Context, result *checkResult) {
	before := b.cpuTimes
	b.cpuTimes = map[string]string{}
	pids, _ := b.pids(jobstep.WholeStep)
	for _, pid := range pids {
		dir := "proc/" + strconv.Itoa(pid) + "/task"
		threads, _ := fs.ReadDir(b.kernelFiles, dir)
		for _, thread := range threads {
			if ctx.Err() != nil {
				return
			}
			id := thread.Name()
			stat, _ := fs.ReadFile(b.kernelFiles, dir+"/"+id+"/stat")
			cpuTime, isBlocked := parseBlocked(string(stat))
			if !isBlocked {
				continue
			}
			b.cpuTimes[id], result.storageIsBusy = cpuTime, true
			if before[id] == cpuTime {
				result.outage, result.mount = fmt.Errorf("thread %s %w", id, errBlocked), ""
			}
		}
	}
}

// parseBlocked reads "tid (name) state ...". The name may hold any byte.
func parseBlocked(stat string) (cpuTime string, isBlocked bool) {
	const state, user, system = 0, 11, 12 // counted from after the name
	fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:])
	if len(fields) <= system {
		return "", false
	}
	return fields[user] + " " + fields[system], fields[state] == "D" || fields[state] == "I"
}
