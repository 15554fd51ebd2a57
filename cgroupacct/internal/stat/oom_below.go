package stat

import (
	"bytes"
	"fmt"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// largeTree is the number of cgroups from which a walk costs more than a reading
// of /proc/vmstat.
const largeTree = 32

// oomKillsBelow adds up the OOM kills in a cgroup's descendants. A job chooses how
// many those are, so a large tree is walked again only when the node has had a kill.
type oomKillsBelow struct {
	sum       uint64
	cgroups   int       // in the last walk
	nodeKills NodeKills // just before that walk
	// settled says that the walk before had the same nodeKills. One is not enough:
	// the kernel counts a kill for the node a moment before it does for the cgroup.
	settled bool
}

func (o *oomKillsBelow) read(sys cgroupfs.Files, c cgroupfs.Cgroup) (uint64, error) {
	var nodeKills NodeKills
	if o.cgroups >= largeTree {
		nodeKills = NodeOOMKills(sys)
	}
	unchanged := nodeKills.Known() && nodeKills == o.nodeKills
	if unchanged && o.settled {
		return o.sum, nil
	}
	next := oomKillsBelow{nodeKills: nodeKills, settled: unchanged}
	err := cgroupfs.Walk(sys, c.Dir, func(cursor cgroupfs.Cursor) error {
		next.cgroups++
		if next.cgroups == 1 {
			return nil // c itself
		}
		kills, err := readOOMKills(cursor, oomFile(c))
		next.sum += kills
		return err
	})
	if err != nil {
		return 0, err
	}
	*o = next
	return o.sum, nil
}

func readOOMKills(cursor cgroupfs.Cursor, file string) (uint64, error) {
	data, err := cursor.ReadFile(file)
	if err != nil {
		return 0, err
	}
	var s stats
	if line := s.parse(data); line != nil {
		return 0, fmt.Errorf("%s/%s: want a name and a whole number, found %.60q", cursor.Dir(), file, line)
	}
	return s[keyOOMKill].value, nil
}

// NodeKills is the whole node's count of OOM kills, to compare with an earlier one.
type NodeKills reading

// Known is false if the count could not be read.
func (k NodeKills) Known() bool { return k.ok }

// NodeOOMKills reads /proc/vmstat.
func NodeOOMKills(sys cgroupfs.Files) NodeKills {
	vmstat, _ := sys.ReadFile("/proc/vmstat")
	_, rest, _ := bytes.Cut(vmstat, []byte("\noom_kill "))
	number, _, _ := bytes.Cut(rest, []byte("\n"))
	value, ok := parseNumber(number)
	return NodeKills{value, ok}
}
