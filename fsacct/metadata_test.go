package fsacct_test

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
)

func TestMetadataOfALiveLustre(t *testing.T) {
	root := t.TempDir()
	put(t, root, statsFile, liveStats(t, "metadata"))
	var usage jobstep.Usage
	require.NoError(t, openLustre(t, fsacct.Config{Root: root}).Gather(t.Context(), jobstep.Target{}, &usage))
	assert.Subset(t, strings.Fields(usage.String()), []string{"lustre_opens=458", "lustre_stats=438", "lustre_removes=203", "lustre_name_changes=3"})
}

func TestMetadataFollowsBaselinesResetsAndRestarts(t *testing.T) {
	forEachFileSystem(t, func(t *testing.T, f fileSystem) {
		calls := func(n uint64) fsacct.Metadata {
			return fsacct.Metadata{Opens: 10 * n, Stats: 20 * n, Removes: 30 * n, NameChanges: 40 * n}
		}
		tree := f.newTree(t)
		m := tree.Mount("scratch")
		m.AddMetadata(calls(100))
		g := open(t, f.open, tree.Config())
		meter := start(t, g)
		m.AddMetadata(calls(1))
		report := read(t, meter)
		assert.True(t, report.HasMetadata)
		assert.Equal(t, calls(1), report.Mounts[0].Metadata)

		state, err := meter.State()
		require.NoError(t, err)
		m.Clear() // which only the metadata's fall may show
		m.AddMetadata(calls(2))
		tree.Mount("home").AddMetadata(calls(4))
		meter, err = g.Restore(state)
		require.NoError(t, err)
		report = read(t, meter)
		assert.Equal(t, calls(7), report.Metadata)
		assert.True(t, report.Incomplete)
	})
}

func TestStateWithoutABaselineForMetadataReportsNone(t *testing.T) {
	state, err := os.ReadFile("testdata/golden/meter-v1.json")
	require.NoError(t, err)
	root := t.TempDir()
	put(t, root, statsFile, liveStats(t, "metadata"))
	g := openLustre(t, fsacct.Config{Root: root})
	baseline, err := g.NewBaseline(state)
	require.NoError(t, err)
	var usage jobstep.Usage
	baseline.Advance(&usage)
	assert.Contains(t, usage.String(), "lustre_reads")
	assert.NotContains(t, usage.String(), "lustre_opens")
}
