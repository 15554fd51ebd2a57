package fsaccttest

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
)

// NewLustre returns a tree with a Lustre client and no mounts. The version, from
// "1.8" to "2.17", decides where the stats files lie and what they look like.
// Each has that version's lines that are easily mistaken for the byte counters.
//
// As in Lustre, a direction with no calls has no line, so add bytes only along
// with reads or writes.
func NewLustre(tb testing.TB, version string) *Tree {
	tb.Helper()
	var major, minor int
	if _, err := fmt.Sscanf(version, "%d.%d", &major, &minor); err != nil || major*100+minor < 108 {
		tb.Fatalf("fsaccttest: Lustre version %q: want one from 1.8 on, such as 2.15", version)
	}
	f := lustreFormat(major*100 + minor)
	t := newTree(tb, f)
	for _, dir := range f.dirs() {
		t.must(os.MkdirAll(t.path(dir), 0o755))
	}
	return t
}

// lustreFormat is a version: 215 for 2.15.
type lustreFormat int

// dirs returns the directories that list the mounts; the first has their stats.
func (v lustreFormat) dirs() []string {
	if v < 212 {
		return []string{"proc/fs/lustre/llite"}
	}
	return []string{"sys/kernel/debug/lustre/llite", "sys/fs/lustre/llite"}
}

func (v lustreFormat) publish(t *Tree, m *Mount) {
	if strings.ContainsAny(m.name, "/\x00") || m.name == "" || m.name[0] == '.' {
		t.tb.Fatalf("fsaccttest: %q is no name for a Lustre file system", m.name)
	}
	name := fmt.Sprintf("/%s-ffff8880%08x", m.name, m.instance<<11)
	alive := slices.ContainsFunc(t.mounts, func(other *Mount) bool { return other.superblock == m.superblock })
	for i, dir := range v.dirs() {
		_, err := os.Stat(t.path(dir + name))
		switch {
		case !alive: // directories come and go whole, by rename
			t.must(os.Rename(t.path(dir+name), t.path("outgoing")))
			t.must(os.RemoveAll(t.path("outgoing")))
		case i > 0:
			t.must(os.MkdirAll(t.path(dir+name), 0o755))
			if err != nil {
				t.write(dir+name+"/stats_track_pid", "untracked\n")
				t.write(dir+name+"/stats_track_ppid", "untracked\n")
				t.write(dir+name+"/stats_track_gid", "0 (all)\n")
			}
		case err != nil:
			t.write("staging/stats", v.stats(m))
			t.must(os.Rename(t.path("staging"), t.path(dir+name)))
		default:
			t.write(dir+name+"/stats", v.stats(m))
		}
	}
}

func (v lustreFormat) stats(m *Mount) string {
	var text strings.Builder
	line := func(name, format string, args ...any) {
		fmt.Fprintf(&text, "%-25s %s\n", name, fmt.Sprintf(format, args...))
	}
	sums := func(name, unit string, count, sum uint64) {
		switch {
		case count == 0:
		case v < 214:
			line(name, "%d samples [%s] %d %d %d", count, unit, sum/count/2, sum, sum)
		default:
			line(name, "%d samples [%s] %d %d %d %d", count, unit, sum/count/2, sum, sum, sum*sum)
		}
	}

	const bootTime = 1_750_000_000
	if v < 210 {
		line("snapshot_time", "%d.57342 secs.usecs", bootTime+m.tree.serial)
	} else {
		line("snapshot_time", "%d.057342118 secs.nsecs", bootTime+m.tree.serial)
	}
	if v >= 215 {
		started := m.epoch
		if v == 215 {
			started = m.instance // a clear moves it only from 2.16 on
		}
		line("start_time", "%d.000731950 secs.nsecs", bootTime+started)
		line("elapsed_time", "%d.056610168 secs.nsecs", m.tree.serial-started)
	}
	if m.corrupt {
		line("read_bytes", "many samples [bytes]")
		return text.String()
	}

	c := m.counters
	sums("read_bytes", "bytes", c.Reads, c.ReadBytes)
	sums("write_bytes", "bytes", c.Writes, c.WriteBytes)
	var lookAlikes []string
	switch {
	case v <= 201:
		lookAlikes = []string{"lockless_read_bytes", "lockless_write_bytes"}
	case 203 <= v && v <= 207:
		lookAlikes = []string{"osc_read", "osc_write"}
	case v >= 217:
		lookAlikes = []string{"hybrid_read_bytes", "hybrid_write_bytes"}
	}
	for _, name := range lookAlikes {
		sums(name, "bytes", 7, 28672)
	}
	if v >= 214 {
		sums("read", "usecs", c.Reads, 31*c.Reads)
		sums("write", "usecs", c.Writes, 17*c.Writes)
	}
	d := m.metadata
	calls := map[string]uint64{
		"open": d.Opens, "getattr": d.Stats,
		"unlink": d.Removes - d.Removes/4, "rmdir": d.Removes / 4,
		"mkdir": d.NameChanges / 4, "rename": d.NameChanges - d.NameChanges/4,
	}
	for i, name := range strings.Fields(`ioctl open close seek fsync readdir setattr truncate getattr unlink mkdir rmdir
		mknod rename setxattr getxattr inode_permission opencount`) {
		count, isMetadata := calls[name]
		if !isMetadata {
			count = uint64(40 + i)
		}
		if v < 214 && count > 0 {
			line(name, "%d samples [regs]", count)
		} else {
			sums(name, "usecs", count, 403*count)
		}
	}
	return text.String()
}
