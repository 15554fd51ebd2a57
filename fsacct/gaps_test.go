package fsacct_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
)

// liveStats returns a file that a running Lustre 2.17 client printed.
func liveStats(t *testing.T, name string) string {
	text, err := os.ReadFile("testdata/lustre-2.17/stats-" + name)
	require.NoError(t, err)
	return string(text)
}

func warningsTo(log *bytes.Buffer) *slog.Logger {
	return slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelWarn}))
}

func TestLustreLiveSequence(t *testing.T) {
	var log bytes.Buffer
	root := t.TempDir()
	put(t, root, statsFile, liveStats(t, "fresh"))
	g := openLustre(t, fsacct.Config{Root: root, Logger: warningsTo(&log)})
	meter := start(t, g)

	put(t, root, statsFile, liveStats(t, "small-writes"))
	report := read(t, meter)
	assert.Equal(t, traffic(295, 35851584, 2362, 27541476), report.Total)
	assert.True(t, report.Gap)
	assert.Contains(t, report.Mounts[0].GapCause, "tiny_write=0")
	assert.Contains(t, log.String(), "tiny_write=0")
	assert.False(t, read(t, meter).Gap, "there are no further small writes")
	assert.Zero(t, read(t, start(t, g)).Gaps, "they came before this baseline")

	put(t, root, statsFile, liveStats(t, "after-clear"))
	assert.Equal(t, traffic(0, 0, 32, 2097152), read(t, meter).Delta)
	put(t, root, statsFile, liveStats(t, "no-header"))
	report = read(t, meter)
	assert.Equal(t, traffic(0, 0, 16, 1048576), report.Delta)
	assert.EqualValues(t, 3, report.Gaps)
}

func timedWrites(count uint64) string {
	return fmt.Sprintf("write %d samples [usecs] 1 2 3 4\n", count)
}

func TestLustreSmallWritesAddUpToAGap(t *testing.T) {
	root := t.TempDir()
	put(t, root, statsFile, statsText(traffic(1, 1, 10, 100))+timedWrites(9))
	meter := start(t, openLustre(t, fsacct.Config{Root: root}))
	put(t, root, statsFile, statsText(traffic(1, 1, 20, 200))+timedWrites(21))
	report := read(t, meter)
	assert.EqualValues(t, 11, report.Total.Writes)
	assert.False(t, report.Gap, "one write may be in flight")

	for count := uint64(30); count < 3000 && !report.Gap; count += 10 {
		put(t, root, statsFile, statsText(traffic(1, 1, 20, 200))+timedWrites(count))
		report = read(t, meter)
	}
	assert.True(t, report.Gap)
}

func TestOldStateIsNotChargedEarlierSmallWrites(t *testing.T) {
	state, err := os.ReadFile("testdata/golden/meter-v1.json")
	require.NoError(t, err)
	root := t.TempDir()
	put(t, root, statsFile, statsText(traffic(11, 1100, 23, 2300))+timedWrites(90_023))
	meter, err := openLustre(t, fsacct.Config{Root: root}).Restore(state)
	require.NoError(t, err)
	report := read(t, meter)
	assert.Equal(t, traffic(0, 0, 2, 200), report.Delta)
	assert.True(t, report.Gap, "some of them may have been the step's")
}

func TestLustreFilterIsAGap(t *testing.T) {
	for version, dir := range map[string]string{"2.5": procDir, "2.15": sysfsDir} {
		for _, name := range []string{"stats_track_pid", "stats_track_ppid", "stats_track_gid"} {
			var log bytes.Buffer
			tree := fsaccttest.NewLustre(t, version)
			tree.Mount("scratch")
			g := openLustre(t, fsacct.Config{Root: tree.Root(), Logger: warningsTo(&log)})
			meter := start(t, g)
			mounts, err := filepath.Glob(filepath.Join(tree.Root(), dir, "scratch-*"))
			require.NoError(t, err)
			put(t, mounts[0], name, "0 (all)\n")
			require.False(t, read(t, meter).Gap)

			require.NoError(t, os.WriteFile(filepath.Join(mounts[0], name), []byte("4711\n"), 0o644))
			assert.Contains(t, read(t, meter).Mounts[0].GapCause, name)
			assert.NotZero(t, read(t, start(t, g)).Gaps, "it was set before the baseline")
			put(t, mounts[0], name, "untracked\n")
			assert.True(t, read(t, meter).Gap, "it was set for part of the time")
			assert.False(t, read(t, meter).Gap)
			assert.Equal(t, 1, strings.Count(log.String(), "lctl set_param"))
		}
	}
}

func TestLustreAdviceUnderLockdown(t *testing.T) {
	for modes, want := range map[string]string{
		"[none] integrity confidentiality": "run as root",
		"none [integrity] confidentiality": "lockdown",
	} {
		root := t.TempDir()
		put(t, root, statsFile, header)
		put(t, root, "sys/kernel/security/lockdown", modes)
		require.NoError(t, os.Chmod(filepath.Join(root, statsFile), 0))
		asOrdinaryUser(t, root, func() {
			_, err := fsacct.OpenLustre(fsacct.Config{Root: root})
			_, advice, _ := strings.Cut(fmt.Sprint(err), ";")
			assert.Contains(t, advice, want)
		})
	}
}

func TestNFSRemountBetweenReadings(t *testing.T) {
	const info = "30 1 0:50 / /mnt rw - nfs s:/a rw\n"
	for name, c := range map[string]struct {
		firstAge, secondAge int
		remounted           bool
	}{
		"the age keeps pace":          {5, 35, false},
		"it is rounded down":          {5, 34, false},
		"it is new, and yet older":    {5, 20, true},
		"an old mount's clock stands": {900, 910, false},
	} {
		root := t.TempDir()
		put(t, root, mountinfo, info)
		put(t, root, "proc/uptime", "1000.25 77.00\n")
		put(t, root, mountstats, nfsBlock("s:/a", "/mnt", c.firstAge, 100))
		g := open(t, fsacct.OpenNFS, fsacct.Config{Root: root})
		state, err := start(t, g).State()
		require.NoError(t, err)

		put(t, root, "proc/uptime", "1030.20 78.00\n")
		put(t, root, mountstats, nfsBlock("s:/a", "/mnt", c.secondAge, 300))
		meter, err := g.Restore(state)
		require.NoError(t, err)
		report := read(t, meter)
		assert.Equal(t, c.remounted, report.Gap, name)
		assert.Equal(t, map[bool]uint64{false: 200, true: 302}[c.remounted], report.Total.ReadBytes, name)
		assert.False(t, read(t, meter).Gap, name)
	}
}
