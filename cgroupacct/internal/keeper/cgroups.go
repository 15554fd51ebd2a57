package keeper

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/internal/syncx"
	"golang.org/x/sys/unix"
)

// This is all that a keeper does with cgroup files. Package cgroupfs does it too, but
// links libraries that would double a keeper's memory.

// walkCgroups visits dir and the cgroups below it, as far as their paths are short
// enough to open. The processes of any deeper ones are found as descendants.
func walkCgroups(dir string, visit func(dir string)) {
	visit(dir)
	var stat unix.Stat_t
	if isLeaf := unix.Stat(dir, &stat) != nil || stat.Nlink <= 2; isLeaf {
		return
	}
	entries, _ := os.ReadDir(dir) // the job may remove its own at any time
	for _, entry := range entries {
		if entry.IsDir() {
			walkCgroups(dir+"/"+entry.Name(), visit)
		}
	}
}

// pidsIn adds the processes in and below the cgroups to found.
func pidsIn(cgroups []spawn.Cgroup, found map[int]bool) {
	for _, c := range cgroups {
		walkCgroups(c.Dir, func(dir string) {
			list, _ := os.ReadFile(dir + "/cgroup.procs")
			for word := range bytes.FieldsSeq(list) {
				// A process of another pid namespace is listed as 0, which would mean our group.
				if pid, _ := strconv.Atoi(string(word)); pid > 0 {
					found[pid] = true
				}
			}
		})
	}
}

func isPopulated(c spawn.Cgroup) bool {
	if c.V2 {
		return fileHas(c.Dir+"/cgroup.events", "populated 1")
	}
	found := map[int]bool{}
	pidsIn([]spawn.Cgroup{c}, found)
	return len(found) > 0
}

func isV1Memory(c spawn.Cgroup) bool { return !c.V2 && slices.Contains(c.Options, "memory") }

func hasOOMKills(c spawn.Cgroup) (has bool) {
	look := func(path string) {
		counts, _ := os.ReadFile(path)
		has = has || (bytes.Contains(counts, []byte("\noom_kill ")) && !bytes.Contains(counts, []byte("\noom_kill 0\n")))
	}
	switch {
	case c.V2:
		look(c.Dir + "/memory.events")
	case isV1Memory(c): // where each cgroup counts only its own
		walkCgroups(c.Dir, func(dir string) { look(dir + "/memory.oom_control") })
	}
	return has
}

func fileHas(path, text string) bool {
	content, _ := os.ReadFile(path)
	return bytes.Contains(content, []byte(text))
}

func writeControl(path, value string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}

// freeze leaves the cgroup running if its processes have not stopped within a second.
func freeze(c spawn.Cgroup) error {
	control, value, state, frozen := c.Dir+"/freezer.state", "FROZEN", c.Dir+"/freezer.state", "FROZEN"
	if c.V2 {
		control, value, state, frozen = c.Dir+"/cgroup.freeze", "1", c.Dir+"/cgroup.events", "frozen 1"
	}
	pause := syncx.Backoff{Max: 100 * time.Millisecond}
	for began := time.Now(); time.Since(began) < time.Second; time.Sleep(pause.Next()) {
		// v1 asks each process once for each write, and can miss one that is forking.
		if err := writeControl(control, value); err != nil {
			return err
		}
		if fileHas(state, frozen) {
			return nil
		}
	}
	return errors.Join(ErrNotFrozen, thaw(c))
}

func thaw(c spawn.Cgroup) error {
	if c.V2 {
		return writeControl(c.Dir+"/cgroup.freeze", "0")
	}
	return writeControl(c.Dir+"/freezer.state", "THAWED")
}

// thawForKill also frees what the job froze itself: on v1 that outlasts SIGKILL.
func thawForKill(c spawn.Cgroup) {
	if c.V2 {
		_ = thaw(c)
		return
	}
	walkCgroups(c.Dir, func(dir string) { _ = thaw(spawn.Cgroup{Dir: dir}) })
}
