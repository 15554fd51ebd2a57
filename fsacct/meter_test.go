package fsacct_test

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
	"github.com/jobstep/jobstep/internal/testkit/seeded"
)

// fileSystem is a kind of tree, for tests that every kind must pass.
type fileSystem struct {
	name    string
	newTree func(testing.TB) *fsaccttest.Tree
	open    func(fsacct.Config) (*fsacct.Gatherer, error)
}

func forEachFileSystem(t *testing.T, test func(*testing.T, fileSystem)) {
	for _, f := range []fileSystem{
		{"lustre 2.5", func(tb testing.TB) *fsaccttest.Tree { return fsaccttest.NewLustre(tb, "2.5") }, fsacct.OpenLustre},
		{"lustre 2.16", func(tb testing.TB) *fsaccttest.Tree { return fsaccttest.NewLustre(tb, "2.16") }, fsacct.OpenLustre},
		{"nfs", fsaccttest.NewNFS, fsacct.OpenNFS},
	} {
		t.Run(f.name, func(t *testing.T) { test(t, f) })
	}
}

var earlier = traffic(1000, 1<<40, 1000, 1<<41)

func TestMetersAreIndependent(t *testing.T) {
	forEachFileSystem(t, func(t *testing.T, f fileSystem) {
		tree := f.newTree(t)
		a, b := tree.Mount("a"), tree.Mount("b")
		a.Add(earlier)
		g := open(t, f.open, tree.Config())
		first := start(t, g)
		a.Add(traffic(1, 10, 0, 0))
		second := start(t, g)
		b.Add(traffic(0, 0, 2, 20))

		report := read(t, first)
		assert.Equal(t, traffic(1, 10, 2, 20), report.Total)
		byName := map[string]fsacct.Counters{}
		for _, m := range report.Mounts {
			byName[m.Name] = m.Total
		}
		assert.Equal(t, map[string]fsacct.Counters{"a": traffic(1, 10, 0, 0), "b": traffic(0, 0, 2, 20)}, byName)
		assert.Zero(t, read(t, first).Delta)
		assert.Equal(t, traffic(0, 0, 2, 20), read(t, second).Delta)
	})
}

func TestResetCountsTheWholeMountFromZero(t *testing.T) {
	forEachFileSystem(t, func(t *testing.T, f fileSystem) {
		tree := f.newTree(t)
		m := tree.Mount("a")
		m.Add(traffic(5, 50, 1, 10))
		var log bytes.Buffer
		cfg := tree.Config()
		cfg.Logger = slog.New(slog.NewTextHandler(&log, nil))
		g := open(t, f.open, cfg)
		meter := start(t, g)

		m.Clear()
		m.Add(traffic(0, 0, 3, 30)) // the writes have grown past their old values
		report := read(t, meter)
		assert.Equal(t, traffic(0, 0, 3, 30), report.Total)
		assert.True(t, report.Gap)
		assert.True(t, report.Mounts[0].Gap)

		report = read(t, meter)
		assert.False(t, report.Gap)
		assert.EqualValues(t, 1, report.Gaps)
		assert.Equal(t, 1, strings.Count(log.String(), "were reset"))
	})
}

func TestStartTimeShowsAReset(t *testing.T) {
	root := t.TempDir()
	set := func(startTime string, writes uint64) {
		put(t, root, statsFile, header+startTime+fmt.Sprintf("write_bytes %d samples [bytes] 1 1 %[1]d\n", writes))
	}
	set("start_time 100.000000001 secs.nsecs\n", 5)
	meter := start(t, openLustre(t, fsacct.Config{Root: root}))
	set("start_time 100.000000002 secs.nsecs\n", 7)
	assert.EqualValues(t, 7, read(t, meter).Delta.Writes)
	set("", 8) // enable_stats_header=0
	assert.EqualValues(t, 1, read(t, meter).Delta.Writes)
	set("start_time 100.000000002 secs.nsecs\n", 9)
	assert.EqualValues(t, 1, read(t, meter).Delta.Writes)
}

func TestRemountAtTheSameAddress(t *testing.T) {
	for startTime, want := range map[string]uint64{"": 7, "start_time 100.5 secs.nsecs\n": 2} {
		root := t.TempDir()
		put(t, root, statsFile, startTime+statsText(traffic(0, 0, 5, 5)))
		meter := start(t, openLustre(t, fsacct.Config{Root: root}))
		require.NoError(t, os.RemoveAll(filepath.Dir(filepath.Join(root, statsFile))))
		_, err := meter.Read(t.Context())
		require.ErrorIs(t, err, fsacct.ErrNoMounts)
		put(t, root, statsFile, startTime+statsText(traffic(0, 0, 7, 7)))
		assert.Equal(t, want, read(t, meter).Total.Writes, "only an equal start time shows the same counters")
	}
}

func TestMountsComeAndGo(t *testing.T) {
	forEachFileSystem(t, func(t *testing.T, f fileSystem) {
		tree := f.newTree(t)
		meter, err := open(t, f.open, tree.Config()).Start(t.Context())
		require.ErrorIs(t, err, fsacct.ErrNoMounts)
		a := tree.Mount("a")
		a.Add(traffic(1, 10, 0, 0))
		assert.Equal(t, traffic(1, 10, 0, 0), read(t, meter).Total)

		a.Unmount()
		tree.Mount("a").Add(traffic(2, 20, 0, 0))
		report := read(t, meter)
		assert.Equal(t, traffic(3, 30, 0, 0), report.Total)
		assert.True(t, report.Gap)
		require.Len(t, report.Mounts, 2)
		assert.True(t, report.Mounts[0].Gone)
		assert.Equal(t, traffic(1, 10, 0, 0), report.Mounts[0].Total)
	})
}

func TestUnreadableMount(t *testing.T) {
	forEachFileSystem(t, func(t *testing.T, f fileSystem) {
		tree := f.newTree(t)
		good, bad := tree.Mount("good"), tree.Mount("bad")
		bad.Add(earlier)
		g := open(t, f.open, tree.Config())
		before := start(t, g)
		bad.SetMalformed(true)
		bad.Add(traffic(1, 100, 0, 0))
		during, err := g.Start(t.Context())
		require.ErrorIs(t, err, fsacct.ErrMalformed)

		good.Add(traffic(1, 1, 0, 0))
		report, err := before.Read(t.Context())
		require.ErrorIs(t, err, fsacct.ErrMalformed)
		assert.Equal(t, traffic(1, 1, 0, 0), report.Total, "one bad mount spoils no other")

		bad.SetMalformed(false)
		report = read(t, before)
		assert.Equal(t, traffic(2, 101, 0, 0), report.Total, "it kept its baseline")
		assert.Zero(t, report.Gaps)
		report = read(t, during)
		assert.Equal(t, traffic(1, 1, 0, 0), report.Total, "it got its first baseline on recovery")
		assert.True(t, report.Gap)
	})
}

func TestNothingButABaselineIsUnknown(t *testing.T) {
	tree := fsaccttest.NewLustre(t, "2.15")
	m := tree.Mount("a")
	meter := start(t, openLustre(t, tree.Config()))
	m.SetMalformed(true)
	report, err := meter.Read(t.Context())
	require.Error(t, err)
	assert.False(t, report.Measured)
}

// listReader is a Reader of whatever a test puts in it.
type listReader struct{ mounts []fsacct.Mount }

func (r *listReader) ReadMounts(_ context.Context, mounts []fsacct.Mount) ([]fsacct.Mount, error) {
	return append(mounts, r.mounts...), nil
}

func openList(t *testing.T, r *listReader) *fsacct.Gatherer {
	return open(t, func(cfg fsacct.Config) (*fsacct.Gatherer, error) {
		return fsacct.OpenGatherer(t.Context(), "list", r, cfg)
	}, fsacct.Config{Root: t.TempDir()})
}

func TestAutomounterCannotGrowAMeterForEver(t *testing.T) {
	r := &listReader{[]fsacct.Mount{{ID: "first"}}}
	meter := start(t, openList(t, r))
	var report fsacct.Report
	for i := range 1100 {
		r.mounts[0] = fsacct.Mount{ID: fmt.Sprint(i), Counters: traffic(1, 2, 0, 0)}
		report = read(t, meter)
	}
	assert.Equal(t, traffic(1100, 2200, 0, 0), report.Total)
	assert.Len(t, report.Mounts, 1024+1)
}

func TestTotalsDoNotWrap(t *testing.T) {
	r := &listReader{[]fsacct.Mount{{ID: "a", Counters: traffic(1<<63, 0, 0, 0)}, {ID: "b", Counters: traffic(1<<63, 0, 0, 0)}}}
	assert.Equal(t, traffic(1<<64-1, 0, 0, 0), gather(t, openList(t, r), "list"))
}

func TestOpenGathererRefusesABadType(t *testing.T) {
	_, err := fsacct.OpenGatherer(t.Context(), "Bee GFS", &listReader{}, fsacct.Config{})
	assert.ErrorContains(t, err, `"Bee GFS"`)
}

func TestMountsWithoutAnIDAreRefused(t *testing.T) {
	_, err := fsacct.OpenGatherer(t.Context(), "list", &listReader{[]fsacct.Mount{{Name: "a"}, {Name: "b"}}}, fsacct.Config{})
	assert.ErrorContains(t, err, `mount "a" no ID`)
}

func add(a, b fsacct.Counters) fsacct.Counters {
	return traffic(a.Reads+b.Reads, a.ReadBytes+b.ReadBytes, a.Writes+b.Writes, a.WriteBytes+b.WriteBytes)
}

func atMost(a, b fsacct.Counters) bool {
	return a.Reads <= b.Reads && a.ReadBytes <= b.ReadBytes && a.Writes <= b.Writes && a.WriteBytes <= b.WriteBytes
}

// TestRandomHistories drives traffic, resets, remounts, damage and restarts.
func TestRandomHistories(t *testing.T) {
	if checks := flag.Lookup("rapid.checks"); checks.Value.String() == checks.DefValue {
		require.NoError(t, checks.Value.Set("30"))
	}
	forEachFileSystem(t, func(t *testing.T, f fileSystem) {
		seeded.Check(t, func(rt *rapid.T) {
			tree := f.newTree(t)
			mounts := []*fsaccttest.Mount{tree.Mount("fs")}
			mounts[0].Add(earlier)
			g := open(t, f.open, tree.Config())
			meter := start(t, g)
			var done, deltas, previous fsacct.Counters
			exact := true
			pick := func() int { return rapid.IntRange(0, len(mounts)-1).Draw(rt, "mount") }
			check := func() {
				report, _ := meter.Read(t.Context()) // it fails while a mount is damaged
				deltas = add(deltas, report.Delta)
				var summed fsacct.Counters
				for _, m := range report.Mounts {
					summed = add(summed, m.Total)
				}
				require.True(rt, atMost(previous, report.Total), "the total fell")
				require.True(rt, atMost(report.Total, done), "the total is more than was done")
				require.Equal(rt, report.Total, deltas)
				require.Equal(rt, report.Total, summed)
				previous = report.Total
			}
			// With a reading on either side of a reset, nothing at all may be lost.
			careful := rapid.Bool().Draw(rt, "careful")
			disturb := func(m *fsaccttest.Mount, change func()) {
				if exact = exact && careful; !careful {
					change()
					return
				}
				m.SetMalformed(false)
				check()
				change()
				check()
			}
			rt.Repeat(map[string]func(*rapid.T){
				"traffic": func(rt *rapid.T) {
					c := traffic(1, rapid.Uint64Range(0, 1<<45).Draw(rt, "bytes"), 0, 0)
					if rapid.Bool().Draw(rt, "write") {
						c = traffic(0, 0, c.Reads, c.ReadBytes)
					}
					mounts[pick()].Add(c)
					done = add(done, c)
				},
				"read":   func(*rapid.T) { check() },
				"mount":  func(*rapid.T) { mounts = append(mounts, tree.Mount("fs")) },
				"bind":   func(*rapid.T) { mounts = append(mounts, mounts[pick()].Bind()) },
				"damage": func(rt *rapid.T) { mounts[pick()].SetMalformed(rapid.Bool().Draw(rt, "on")) },
				"clear":  func(*rapid.T) { m := mounts[pick()]; disturb(m, m.Clear) },
				"remount": func(*rapid.T) {
					i := pick()
					disturb(mounts[i], mounts[i].Unmount)
					mounts = append(slices.Delete(mounts, i, i+1), tree.Mount("fs"))
				},
				"restart": func(rt *rapid.T) {
					state, err := meter.State()
					require.NoError(rt, err)
					require.NoError(rt, g.Close())
					g = open(t, f.open, tree.Config())
					meter, err = g.Restore(state)
					require.NoError(rt, err)
				},
			})
			for _, m := range mounts {
				m.SetMalformed(false)
			}
			if check(); exact {
				require.Equal(rt, done, previous)
			}
			require.NoError(rt, g.Close())
		})
	})
}

func TestResume(t *testing.T) {
	forEachFileSystem(t, func(t *testing.T, f fileSystem) {
		for name, c := range map[string]struct {
			meanwhile func(*fsaccttest.Tree, *fsaccttest.Mount)
			want      fsacct.Counters
			gaps      uint64
		}{
			"traffic":   {func(_ *fsaccttest.Tree, m *fsaccttest.Mount) { m.Add(traffic(2, 20, 0, 0)) }, traffic(3, 30, 0, 0), 0},
			"new mount": {func(tree *fsaccttest.Tree, _ *fsaccttest.Mount) { tree.Mount("b").Add(traffic(2, 20, 0, 0)) }, traffic(3, 30, 0, 0), 0},
			"reset":     {func(_ *fsaccttest.Tree, m *fsaccttest.Mount) { m.Clear(); m.Add(traffic(2, 20, 0, 0)) }, traffic(3, 30, 0, 0), 1},
			"reboot":    {func(tree *fsaccttest.Tree, _ *fsaccttest.Mount) { tree.Reboot(); tree.Mount("a").Add(earlier) }, traffic(1, 10, 0, 0), 2},
		} {
			t.Run(name, func(t *testing.T) {
				tree := f.newTree(t)
				m := tree.Mount("a")
				m.Add(earlier)
				meter := start(t, open(t, f.open, tree.Config()))
				m.Add(traffic(1, 10, 0, 0))
				read(t, meter)
				state, err := meter.State()
				require.NoError(t, err)

				c.meanwhile(tree, m)
				meter, err = open(t, f.open, tree.Config()).Restore(state)
				require.NoError(t, err)
				report := read(t, meter)
				assert.Equal(t, c.want, report.Total)
				assert.Equal(t, c.gaps, report.Gaps)
				assert.Equal(t, c.gaps > 0, report.Gap)
			})
		}
	})
}

// goldenTree has a mount that went on from the state in testdata/golden.
func goldenTree(t *testing.T, bootID string) fsacct.Config {
	root := t.TempDir()
	put(t, root, "proc/sys/kernel/random/boot_id", bootID+"\n")
	put(t, root, statsFile, "start_time 100.5 secs.nsecs\n"+statsText(traffic(12, 1200, 23, 2300)))
	return fsacct.Config{Root: root}
}

const goldenBootID = "6f1d3c52-7a0e-4b8e-9c55-0d2a4e7b1f90"

func TestGoldenState(t *testing.T) {
	state, err := os.ReadFile("testdata/golden/meter-v1.json")
	require.NoError(t, err)
	for bootID, want := range map[string]fsacct.Counters{
		goldenBootID: traffic(6, 600, 3, 300),
		"another":    traffic(5, 500, 1, 100), // the same address and higher counters, by chance
	} {
		meter, err := openLustre(t, goldenTree(t, bootID)).Restore(state)
		require.NoError(t, err)
		assert.Equal(t, want, read(t, meter).Total)
	}

	g := openLustre(t, goldenTree(t, goldenBootID))
	meter, err := g.Restore(state)
	require.NoError(t, err)
	again, err := meter.State()
	require.NoError(t, err)
	assert.JSONEq(t, string(state), string(again))

	for cut := range len(bytes.TrimSpace(state)) {
		_, err := g.Restore(state[:cut])
		require.ErrorIs(t, err, jobstep.ErrStateCorrupt)
	}
	_, err = g.Restore(bytes.Replace(state, []byte(`"version":1`), []byte(`"version":2`), 1))
	assert.ErrorIs(t, err, jobstep.ErrStateTooNew)
	_, err = open(t, fsacct.OpenNFS, fsaccttest.NewNFS(t).Config()).Restore(state)
	assert.ErrorIs(t, err, jobstep.ErrStateCorrupt)
}
