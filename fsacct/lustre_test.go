package fsacct_test

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
)

const (
	header    = "snapshot_time             1700000000.57342 secs.usecs\n"
	statsFile = debugfsDir + "/scratch-ffff888000001000/stats"
)

func statsText(c fsacct.Counters) string {
	return header + fmt.Sprintf("read_bytes %d samples [bytes] 1 2 %d\nwrite_bytes %d samples [bytes] 1 2 %d\n",
		c.Reads, c.ReadBytes, c.Writes, c.WriteBytes)
}

func TestLustreVersions(t *testing.T) {
	for _, version := range strings.Fields("1.8 2.1 2.5 2.9 2.10 2.11 2.12 2.14 2.15 2.16 2.17") {
		t.Run(version, func(t *testing.T) {
			tree := fsaccttest.NewLustre(t, version)
			tree.Mount("idle")
			tree.Mount("out").Add(traffic(0, 0, 5, 1<<53+1))
			tree.Mount("in").Add(traffic(1<<33, 96, 0, 0))
			g := openLustre(t, tree.Config())
			assert.Equal(t, traffic(1<<33, 96, 5, 1<<53+1), gather(t, g, "lustre"))

			var want jobstep.Usage
			want.Set(lustre.WriteBytes, 1<<53+1)
			assert.NoError(t, jobstep.CheckGatherer(t.Context(), g, jobstep.CheckConfig{Want: want}))
		})
	}
}

func TestLustreStatsFormats(t *testing.T) {
	clean := statsText(traffic(3, 96, 45, 176653))
	filler := strings.Repeat("getattr                   215 samples [usecs] 1 5960 119527 417009569\n", 200)
	for name, c := range map[string]struct {
		text string
		want fsacct.Counters
	}{
		"header alone":       {header, traffic(0, 0, 0, 0)},
		"no header":          {strings.TrimPrefix(clean, header), traffic(3, 96, 45, 176653)},
		"no final newline":   {strings.TrimSpace(clean), traffic(3, 96, 45, 176653)},
		"saved on Windows":   {"\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"), traffic(3, 96, 45, 176653)},
		"old Mac line ends":  {strings.ReplaceAll(clean, "\n", "\r"), traffic(3, 96, 45, 176653)},
		"from a web page":    {strings.ReplaceAll(clean, " ", "\u00a0"), traffic(3, 96, 45, 176653)},
		"tabs and indents":   {strings.NewReplacer(" ", "\t", "\n", "\n\n  ").Replace(clean), traffic(3, 96, 45, 176653)},
		"pasted from lctl":   {"llite.scratch-ffff.stats=\n" + clean, traffic(3, 96, 45, 176653)},
		"counters come late": {header + filler + strings.TrimPrefix(clean, header), traffic(3, 96, 45, 176653)},
		"sum of squares wraps": {
			header + "read_bytes 2 samples [bytes] 1 9 10 -4611686018427387904\nwrite_bytes 1 samples [bytes] 7 7 7 99999999999999999999999\n",
			traffic(2, 10, 1, 7),
		},
		"largest values": {statsText(traffic(1<<64-1, 1<<64-1, 1, 0)), traffic(1<<64-1, 1<<64-1, 1, 0)},
		"only look-alikes for reads": {
			header + "write_bytes 1 samples [bytes] 7 7 7\nhybrid_read_bytes 9 samples [bytes] 1 1 9\ncached_read_bytes 9 samples [bytes] 1 1 9\n" +
				"read_bytes_x 9 samples [bytes] 1 1 9\nosc_read 9 samples [bytes] 1 1 9\nread 9 samples [usecs] 1 1 9\nreaddir 9 samples [regs]\n",
			traffic(0, 0, 1, 7),
		},
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			put(t, root, statsFile, c.text)
			assert.Equal(t, c.want, gather(t, openLustre(t, fsacct.Config{Root: root}), "lustre"))
		})
	}
}

func TestLustreCounterLineAcrossReads(t *testing.T) {
	root := t.TempDir()
	g := openLustre(t, fsacct.Config{Root: root, AllowAbsent: true})
	for padding := 350; padding < 520; padding++ {
		put(t, root, statsFile, strings.Repeat("\n", padding)+statsText(traffic(3, 123456789, 45, 987654321)))
		require.Equal(t, traffic(3, 123456789, 45, 987654321), gather(t, g, "lustre"), "after %d bytes", padding)
	}
}

func TestLustreMalformed(t *testing.T) {
	for name, text := range map[string]string{
		"empty":          "",
		"not statistics": "<html>\x00\x01</html>\n",
		"cut short":      header + "read_bytes 3 samples [bytes] 28 40",
		"no sums":        header + "read_bytes 3 samples [bytes]\n",
		"negative":       header + "read_bytes 3 samples [bytes] 28 40 -96\n",
		"overflow":       header + "read_bytes 3 samples [bytes] 28 40 18446744073709551616\n",
		"separators":     header + "read_bytes 3 samples [bytes] 28 40 1,096\n",
		"wrong unit":     header + "write_bytes 3 samples [pages] 28 40 96\n",
		"repeated":       header + strings.Repeat("read_bytes 3 samples [bytes] 28 40 96\n", 2),
		"bad start time": header + "start_time yesterday\n",
		"huge":           header + strings.Repeat("x", 2<<20),
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			put(t, root, statsFile, text)
			var usage jobstep.Usage
			err := openLustre(t, fsacct.Config{Root: root}).Gather(t.Context(), jobstep.Target{}, &usage)
			require.ErrorIs(t, err, fsacct.ErrMalformed)
			assert.ErrorContains(t, err, statsFile)
			assert.Zero(t, usage.Len(), "unknown is not zero")
		})
	}
}

// asOrdinaryUser runs check without root's right to read every file.
func asOrdinaryUser(t *testing.T, root string, check func()) {
	if os.Geteuid() == 0 {
		require.NoError(t, os.Chmod(filepath.Dir(root), 0o755))
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		require.NoError(t, unix.Setfsuid(65534))
		defer func() { require.NoError(t, unix.Setfsuid(0)) }()
	}
	check()
}

func TestLustreFailuresAreDistinct(t *testing.T) {
	causes := []error{fsacct.ErrNoFileSystem, fsacct.ErrNoMounts, fsacct.ErrNoDebugfs, fs.ErrPermission, fsacct.ErrMalformed}
	const listed = sysfsDir + "/scratch-ffff888000001000/uuid"
	for name, c := range map[string]struct {
		files  []string
		closed string
		want   error
		opens  bool
	}{
		"no Lustre":                 {nil, "", fsacct.ErrNoFileSystem, false},
		"no Lustre, debugfs closed": {[]string{"sys/fs/ext4/x", "sys/kernel/debug/x"}, "sys/kernel/debug", fsacct.ErrNoFileSystem, false},
		"no mounts":                 {[]string{debugfsDir + "/not-a-directory"}, "", fsacct.ErrNoMounts, true},
		"only the module":           {[]string{"sys/fs/lustre/version"}, "", fsacct.ErrNoMounts, true},
		"no debugfs":                {[]string{listed}, "", fsacct.ErrNoDebugfs, false},
		"no debugfs, empty proc":    {[]string{listed, procDir + "/x"}, "", fsacct.ErrNoDebugfs, false},
		"debugfs closed":            {[]string{listed, statsFile}, "sys/kernel/debug", fs.ErrPermission, false},
		"stats closed":              {[]string{statsFile}, statsFile, fs.ErrPermission, false},
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			for _, file := range c.files {
				put(t, root, file, header)
			}
			if c.closed != "" {
				require.NoError(t, os.Chmod(filepath.Join(root, c.closed), 0))
				defer func() { require.NoError(t, os.Chmod(filepath.Join(root, c.closed), 0o755)) }()
			}
			asOrdinaryUser(t, root, func() {
				if g, err := fsacct.OpenLustre(fsacct.Config{Root: root}); c.opens {
					require.NoError(t, err)
					require.NoError(t, g.Close())
				} else {
					require.ErrorIs(t, err, c.want)
				}
				var usage jobstep.Usage
				g := openLustre(t, fsacct.Config{Root: root, AllowAbsent: true})
				assert.Equal(t, c.opens, g.Gather(t.Context(), jobstep.Target{}, &usage) == nil)
				_, err := g.Start(t.Context())
				for _, cause := range causes {
					assert.Equal(t, errors.Is(c.want, cause), errors.Is(err, cause), "%v as %q", err, cause)
				}
				assert.Zero(t, usage.Len())
			})
		})
	}
}

func TestLustreProbesBothLocationsEveryTime(t *testing.T) {
	root := t.TempDir()
	g := openLustre(t, fsacct.Config{Root: root, AllowAbsent: true})
	meter, err := g.Start(t.Context())
	require.ErrorIs(t, err, errors.ErrUnsupported)

	require.NoError(t, os.MkdirAll(filepath.Join(root, debugfsDir, "old-fs-ffff1"), 0o755))
	put(t, root, procDir+"/old-fs-ffff1/stats", statsText(traffic(1, 10, 0, 0)))
	report := read(t, meter)
	assert.Equal(t, traffic(1, 10, 0, 0), report.Total, "a directory without stats does not win")
	assert.Equal(t, "old-fs", report.Mounts[0].Name)

	put(t, root, debugfsDir+"/old-fs-ffff1/stats", statsText(traffic(1, 10, 0, 0)))
	put(t, root, statsFile, statsText(traffic(2, 20, 0, 0)))
	assert.Equal(t, traffic(3, 30, 0, 0), read(t, meter).Total, "a mount in both places counts once")
}

func TestLustreSeesEveryWayOfChangingAFile(t *testing.T) {
	// The reader checks a file in one way while it is new, and in another later.
	for _, settled := range []bool{false, true} {
		root := t.TempDir()
		path := filepath.Join(root, statsFile)
		put(t, root, statsFile, statsText(traffic(1, 1, 0, 0)))
		meter := start(t, openLustre(t, fsacct.Config{Root: root}))
		link := func(path, target string) error {
			return errors.Join(os.MkdirAll(filepath.Join(root, target), 0o755), os.RemoveAll(path), os.Symlink(filepath.Join(root, target), path))
		}
		for i, prepare := range []func() error{
			func() error { return nil },
			func() error { return os.Remove(path) },
			func() error { return os.Rename(path, path+".old") },
			func() error { return errors.Join(os.Link(path, path+".kept"), os.Remove(path)) },
			func() error { return os.Rename(filepath.Dir(path), filepath.Join(root, "old-mount")) },
			func() error { return os.Rename(filepath.Join(root, "sys"), filepath.Join(root, "old-sys")) },
			func() error { return link(filepath.Dir(path), "a") },
			func() error { return link(filepath.Dir(path), "b") },
			func() error { return errors.Join(os.Remove(path), os.Symlink(filepath.Join(root, "c"), path)) },
			func() error { return errors.Join(os.Remove(path), os.Symlink(filepath.Join(root, "d"), path)) },
		} {
			if settled {
				changed := unix.NsecToTimespec(time.Now().UnixNano())
				require.Eventually(t, func() bool { return fsacct.HasSettled(changed) }, time.Minute, 10*time.Millisecond)
			}
			require.Zero(t, read(t, meter).Delta)
			require.NoError(t, prepare())
			require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
			require.NoError(t, os.WriteFile(path, []byte(statsText(traffic(1, uint64(2+i), 0, 0))), 0o644))
			require.Equal(t, traffic(0, 1, 0, 0), read(t, meter).Delta, "change %d, settled: %v", i, settled)
		}
	}
}

func TestLustreOutOfSightIsNotUnmounted(t *testing.T) {
	tree := fsaccttest.NewLustre(t, "2.12")
	scratch := tree.Mount("scratch")
	scratch.Add(traffic(1000, 1<<40, 0, 0))
	meter := start(t, openLustre(t, tree.Config()))

	debugfs, away := filepath.Join(tree.Root(), "sys/kernel/debug"), filepath.Join(tree.Root(), "away")
	require.NoError(t, os.Rename(debugfs, away))
	_, err := meter.Read(t.Context())
	require.ErrorIs(t, err, fsacct.ErrNoDebugfs)
	require.ErrorContains(t, err, "mount -t debugfs")
	require.NoError(t, os.Rename(away, debugfs))

	scratch.Add(traffic(1, 5, 0, 0))
	report := read(t, meter)
	assert.Equal(t, traffic(1, 5, 0, 0), report.Total)
	assert.Zero(t, report.Gaps)
}

// openFlags returns the flags of each descriptor that is open below root.
func openFlags(t *testing.T, root string) (flags []int) {
	root, err := filepath.EvalSymlinks(root)
	require.NoError(t, err)
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	for _, e := range entries {
		if target, _ := os.Readlink("/proc/self/fd/" + e.Name()); strings.HasPrefix(target, root) {
			fd, _ := strconv.Atoi(e.Name())
			f, err := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
			require.NoError(t, err)
			flags = append(flags, f&unix.O_ACCMODE)
		}
	}
	return flags
}

func TestLustreDescriptors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tree := fsaccttest.NewLustre(t, "2.15")
		tree.Mount("home")
		scratch := tree.Mount("scratch")
		g := openLustre(t, tree.Config())
		assert.Equal(t, []int{unix.O_RDONLY, unix.O_RDONLY, unix.O_RDONLY}, openFlags(t, tree.Root()))

		scratch.Unmount()
		gather(t, g, "lustre")
		assert.Len(t, openFlags(t, tree.Root()), 2)

		time.Sleep(time.Hour)
		assert.Empty(t, openFlags(t, tree.Root()), "an idle node pins no module")

		for range 100 {
			tree.Mount("many").Add(traffic(1, 1, 0, 0))
		}
		assert.Equal(t, traffic(100, 100, 0, 0), gather(t, g, "lustre"))
		assert.Len(t, openFlags(t, tree.Root()), 1+64)

		require.NoError(t, g.Close())
		assert.Empty(t, openFlags(t, tree.Root()))
		assert.ErrorIs(t, g.Gather(t.Context(), jobstep.Target{}, &jobstep.Usage{}), fs.ErrClosed)
	})
}

func TestLustreSampleAllocatesNothing(t *testing.T) {
	tree := fsaccttest.NewLustre(t, "2.17")
	tree.Mount("idle")
	tree.Mount("busy").Add(traffic(1, 2, 3, 4))
	g := openLustre(t, tree.Config())
	var usage jobstep.Usage
	var err error
	assert.Zero(t, testing.AllocsPerRun(100, func() { err = g.Gather(t.Context(), jobstep.Target{}, &usage) }))
	assert.NoError(t, err)
}

// TestLustreCaptures reads stats files from real clients. The folder that
// JOBSTEP_TEST_LUSTRE_CAPTURES names has a root for each, and their totals in expected.tsv.
func TestLustreCaptures(t *testing.T) {
	dir := os.Getenv("JOBSTEP_TEST_LUSTRE_CAPTURES")
	if dir == "" {
		t.Skip("JOBSTEP_TEST_LUSTRE_CAPTURES is not set")
	}
	table, err := os.ReadFile(filepath.Join(dir, "expected.tsv"))
	require.NoError(t, err)
	rows := strings.Split(strings.TrimSpace(string(table)), "\n")[1:]
	require.NotEmpty(t, rows)
	for _, row := range rows {
		var name string
		var want fsacct.Counters
		_, err := fmt.Sscan(row, &name, &want.Reads, &want.ReadBytes, &want.Writes, &want.WriteBytes)
		require.NoError(t, err)
		t.Run(name, func(t *testing.T) {
			g := openLustre(t, fsacct.Config{Root: filepath.Join(dir, name)})
			meter := start(t, g)
			for range 3 {
				assert.Equal(t, want, gather(t, g, "lustre"))
				report := read(t, meter)
				assert.True(t, report.Measured)
				assert.Zero(t, report.Total)
				assert.Zero(t, report.Delta)
			}
		})
	}
}

func TestPluginWarnsOfALustreThatItCannotRead(t *testing.T) {
	var log strings.Builder
	cfg := fsacct.Config{Root: t.TempDir(), Logger: slog.New(slog.NewTextHandler(&log, nil))}
	registry, err := jobstep.NewRegistry(fsacct.LustrePlugin(cfg))
	require.NoError(t, err)
	_, _, err = fsacct.PluginType.Choose(t.Context(), registry, nil)
	require.ErrorIs(t, err, fsacct.ErrNoFileSystem)
	assert.Empty(t, log.String())

	require.NoError(t, os.MkdirAll(filepath.Join(cfg.Root, sysfsDir, "scratch-ffff888000001000"), 0o755))
	_, _, err = fsacct.PluginType.Choose(t.Context(), registry, nil)
	require.ErrorIs(t, err, jobstep.ErrDeclined)
	assert.Contains(t, log.String(), "mount -t debugfs")
}
