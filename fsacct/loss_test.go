package fsacct_test

import (
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/fsacct"
)

const (
	mib      = 1 << 20
	ostStats = "sys/kernel/debug/lustre/osc/scratch-OST0000-osc-ffff888000001000/stats"
)

// A clientView is what a Lustre client shows of one mount.
type clientView struct {
	counted       fsacct.Counters
	smallWrites   uint64
	fetched, sent uint64
}

// publish spreads the network's bytes over two OSTs, one in each of the places
// that releases use.
func (v clientView) publish(t *testing.T, root string) {
	put(t, root, statsFile, statsText(v.counted)+timedWrites(v.counted.Writes+v.smallWrites))
	half := statsText(traffic(1, v.fetched/2, 1, v.sent/2))
	put(t, root, ostStats, half)
	put(t, root, "proc/fs/lustre/osc/scratch-OST0001-osc-ffff888000001000/stats", half)
}

func TestTheFlagFollowsTheLoss(t *testing.T) {
	bulk := traffic(100, 100*mib, 100, 100*mib)
	for name, c := range map[string]struct {
		before, after clientView
		cause         string
	}{
		"short lines beside much data": {after: clientView{bulk, 40, 100 * mib, 100*mib + 4096}},
		"only short lines":             {after: clientView{traffic(0, 0, 1, 100), 19, 0, 2000}, cause: "tiny_write=0"},
		"many short lines":             {after: clientView{bulk, 100_000, 100 * mib, 110 * mib}, cause: "tiny_write=0"},
		"only direct reads":            {after: clientView{fetched: mib}, cause: "asynchronous"},
		"direct writes beside others":  {after: clientView{bulk, 0, 100 * mib, 120 * mib}, cause: "asynchronous"},
		"a few direct writes":          {after: clientView{bulk, 0, 100 * mib, 102 * mib}},
		"cache hits":                   {after: clientView{bulk, 0, 0, 100 * mib}},
		"reading ahead":                {after: clientView{traffic(1, 100, 0, 0), 0, 4 * mib, 0}},
		"whole pages for single bytes": {after: clientView{traffic(0, 0, 1000, 1000), 0, 0, 1000 * 4096}},
		"writes of the job before":     {before: clientView{bulk, 0, 0, 98 * mib}, after: clientView{bulk, 0, 0, 100 * mib}},
		"losses of the job before":     {before: clientView{bulk, 1e6, 900 * mib, 900 * mib}, after: clientView{bulk, 1e6, 900 * mib, 900 * mib}},
		"the targets are cleared":      {before: clientView{bulk, 0, 100 * mib, 100 * mib}, after: clientView{counted: bulk}},
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			c.before.publish(t, root)
			meter := start(t, openLustre(t, fsacct.Config{Root: root}))
			c.after.publish(t, root)
			report := read(t, meter)
			assert.Equal(t, c.cause != "", report.Incomplete)
			assert.Equal(t, c.cause != "", report.Gap)
			assert.Contains(t, report.Mounts[0].GapCause, c.cause)
			assert.False(t, read(t, meter).Gap, "nothing more was lost")
		})
	}
}

func TestTargetsAreMatchedToTheirMount(t *testing.T) {
	root := t.TempDir()
	put(t, root, statsFile, liveStats(t, "fresh"))
	meter := start(t, openLustre(t, fsacct.Config{Root: root}))
	for _, other := range []string{"home-OST0000-osc-ffff888000001000", "scratch-OST0000-osc-ffff888000002000", "scratch-OST0000-osc-MDT0000", "odd"} {
		put(t, root, "sys/kernel/debug/lustre/osc/"+other+"/stats", liveStats(t, "of-an-ost"))
	}
	assert.False(t, read(t, meter).Incomplete)

	// The first sight of a mount's targets is their baseline.
	put(t, root, ostStats, header)
	read(t, meter)
	put(t, root, ostStats, liveStats(t, "of-an-ost"))
	assert.True(t, read(t, meter).Incomplete)
}

func TestATargetThatCannotBeReadForAWhileIsNoLoss(t *testing.T) {
	root, view := t.TempDir(), clientView{fetched: 900 * mib}
	view.publish(t, root)
	meter := start(t, openLustre(t, fsacct.Config{Root: root}))
	put(t, root, ostStats, "garbled")
	read(t, meter)
	view.publish(t, root)
	assert.False(t, read(t, meter).Incomplete)
}

func TestAStepOutgrowsItsFirstShortLines(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := t.TempDir()
		clientView{}.publish(t, root)
		sampler := newSampler(t, openLustre(t, fsacct.Config{Root: root}))
		require.NoError(t, sampler.AddStep(t.Context(), stepA, 1))
		require.NoError(t, sampler.AddStep(t.Context(), stepB, 1))
		clientView{traffic(0, 0, 1, 8), 39, 0, 320}.publish(t, root)
		time.Sleep(31 * time.Second)
		summary, err := sampler.Finish(t.Context(), stepA)
		require.NoError(t, err)
		assert.NotEmpty(t, summary.Incomplete)

		clientView{traffic(0, 0, 101, 100*mib), 39, 0, 100 * mib}.publish(t, root)
		summary, err = sampler.Finish(t.Context(), stepB)
		require.NoError(t, err)
		assert.Empty(t, summary.Incomplete)
	})
}

func TestALossIsKeptThroughARestart(t *testing.T) {
	root := t.TempDir()
	clientView{traffic(0, 0, 2, 2*mib), 5, 0, mib}.publish(t, root)
	g := openLustre(t, fsacct.Config{Root: root})
	meter := start(t, g)
	lossy := clientView{traffic(0, 0, 3, 3*mib), 50, 0, 9 * mib}
	lossy.publish(t, root)
	put(t, root, statsFile, statsText(lossy.counted)+timedWrites(53)+"open 7 samples [regs]\n")
	require.True(t, read(t, meter).Incomplete)
	state, err := meter.State()
	require.NoError(t, err)
	golden, err := os.ReadFile("testdata/golden/meter-v1-losses.json")
	require.NoError(t, err)
	assert.JSONEq(t, string(golden), string(state))

	meter, err = g.Restore(golden)
	require.NoError(t, err)
	report := read(t, meter)
	assert.True(t, report.Incomplete)
	assert.False(t, report.Gap)
	assert.EqualValues(t, 7, report.Metadata.Opens)
}
