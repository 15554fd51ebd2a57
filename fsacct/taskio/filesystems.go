package taskio

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/moby/sys/mountinfo"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/taskio/internal/probes"
)

// FileSystem is the traffic of a task or a step on one file system. Mounts that
// share a device number, as all mounts of one Lustre do, are one file system.
type FileSystem struct {
	Type   string // "lustre" or "nfs"
	Device string // "MAJOR:MINOR"
	// Source is what the manager's mount table has for the device, such as
	// "server:/home". It is empty if that is no longer mounted.
	Source string
	Total  fsacct.Counters
	// Metadata and Wait are zero for a step that a release without them began to
	// count. [Gatherer.Gather] then leaves their metrics out.
	Metadata fsacct.Metadata
	Wait     time.Duration // in reads, writes and flushes; other waits are known only by type
}

// FileSystems splits the figures of [Gatherer.Gather] by file system, in order of
// type and device. It works until the step's record has been stored. It looks for
// gaps, and with [ErrIncomplete] it still returns all that was counted.
func (g *Gatherer) FileSystems(target jobstep.Target) ([]FileSystem, error) {
	var list []FileSystem
	err := g.withStep(target, func(a *attendance) error {
		ctx, cancel := context.WithTimeout(context.Background(), kernelTimeout)
		defer cancel()
		checkErr := a.check(ctx, false)
		traffic, err := a.counter.Traffic(target.Task)
		if err != nil {
			return errors.Join(checkErr, err)
		}
		sums := map[FileSystem]probes.Traffic{}
		for _, part := range traffic {
			if part.Device == "" {
				continue
			}
			which := FileSystem{Type: part.Type.String(), Device: part.Device}
			sum := sums[which]
			add(&sum, part)
			sums[which] = sum
		}
		for f, sum := range sums {
			f.Total, f.Metadata, f.Wait = sum.Counters, sum.Metadata, sum.Wait
			list = append(list, f)
		}
		slices.SortFunc(list, func(a, b FileSystem) int { return cmp.Or(cmp.Compare(a.Type, b.Type), cmp.Compare(a.Device, b.Device)) })
		return errors.Join(checkErr, findSources(list), a.gaps(traffic))
	})
	return list, err
}

func findSources(list []FileSystem) error {
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("lustre", "nfs", "nfs4"))
	for _, m := range mounts {
		device := fmt.Sprintf("%d:%d", m.Major, m.Minor)
		for i := range list {
			if list[i].Device == device && list[i].Source == "" {
				list[i].Source = m.Source
			}
		}
	}
	return err
}
