package cgrouptest

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"strings"
)

// readProc serves the few files of /proc that the library reads.
func (k *kernel) readProc(name string) (content string, ok bool) {
	if name == "/proc/sys/kernel/random/boot_id" {
		return "00000000-0000-4000-8000-000000000000\n", true
	}
	if name == "/proc/vmstat" {
		return fmt.Sprintf("pgfault 0\noom_kill %d\n", k.hierarchies[0].top.total[oomKills]), true
	}
	rest, inProc := strings.CutPrefix(name, "/proc/")
	owner, file, _ := strings.Cut(rest, "/")
	pid, _ := strconv.Atoi(owner)
	if owner == "self" {
		pid = os.Getpid()
	}
	p := k.processes[pid]
	if !inProc || p == nil {
		return "", false
	}
	var text strings.Builder
	switch file {
	case "mountinfo":
		for i, h := range k.hierarchies {
			fsType, options := "cgroup", strings.Join(h.controllers, ",")
			if h.isV2() {
				fsType, options = "cgroup2", "nsdelegate"
			}
			fmt.Fprintf(&text, "%d 1 0:%[1]d / %s rw,nosuid shared:%[1]d - %[3]s %[3]s rw,%s\n", 30+i, h.top.dir, fsType, options)
		}
	case "cgroup":
		for i, h := range k.hierarchies {
			id := i + 1
			if h.isV2() {
				id = 0
			}
			fmt.Fprintf(&text, "%d:%s:%s\n", id, strings.Join(h.controllers, ","), cmp.Or(strings.TrimPrefix(p.cgroups[i].dir, h.top.dir), "/"))
		}
	case "stat":
		state := "S"
		if p.unkillable {
			state = "D"
		}
		fmt.Fprintf(&text, "%d (task) %s 1\n", pid, state)
	default:
		return "", false
	}
	return text.String(), true
}
