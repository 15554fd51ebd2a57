package fsacct_test

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
)

var stepA, stepB = jobstep.MustStepID("1.0"), jobstep.MustStepID("2.0")

func newSampler(t *testing.T, g *fsacct.Gatherer) *jobstep.Sampler {
	sampler, err := jobstep.NewSampler(jobstep.SamplerConfig{
		Sources: []jobstep.Source{{Name: jobstep.FilesystemSource, Gatherer: g}},
	})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sampler.Close()) })
	return sampler
}

func finish(t *testing.T, sampler *jobstep.Sampler, id jobstep.StepID) fsacct.Counters {
	summary, err := sampler.Finish(t.Context(), id)
	require.NoError(t, err)
	return countersIn(t, summary.Usage, "lustre")
}

func TestSamplerGivesEachStepItsOwnBaseline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tree := fsaccttest.NewLustre(t, "2.15")
		m := tree.Mount("scratch")
		m.Add(earlier)
		sampler := newSampler(t, openLustre(t, tree.Config()))
		require.NoError(t, sampler.AddStep(t.Context(), stepA, 2))

		m.SetMalformed(true)
		m.Add(traffic(1, 100, 0, 0))
		require.NoError(t, sampler.AddStep(t.Context(), stepB, 2))
		m.SetMalformed(false)
		time.Sleep(31 * time.Second)
		m.Clear()
		m.Add(traffic(1, 5, 0, 0))

		assert.Equal(t, traffic(2, 105, 0, 0), finish(t, sampler, stepA))
		assert.Equal(t, traffic(1, 5, 0, 0), finish(t, sampler, stepB), "what came before it is not charged to it")
	})
}

func TestSamplerNeverReportsUnknownAsZero(t *testing.T) {
	for failing, want := range map[string]string{"baseline": "lustre_gaps=1", "last reading": ""} {
		tree := fsaccttest.NewLustre(t, "2.15")
		m := tree.Mount("scratch")
		sampler := newSampler(t, openLustre(t, tree.Config()))
		m.SetMalformed(failing == "baseline")
		require.NoError(t, sampler.AddStep(t.Context(), stepA, 1))
		m.Add(earlier)
		m.SetMalformed(failing != "baseline")
		summary, err := sampler.Finish(t.Context(), stepA)
		assert.Equal(t, failing != "baseline", errors.Is(err, fsacct.ErrMalformed), failing)
		assert.Equal(t, want, summary.Usage.String(), failing)
		assert.Equal(t, []string{jobstep.FilesystemSource}, summary.Incomplete, failing)
	}
}

func TestSamplerOnANodeWithAnAutomounter(t *testing.T) {
	forEachFileSystem(t, func(t *testing.T, f fileSystem) {
		tree := f.newTree(t)
		sampler := newSampler(t, open(t, f.open, tree.Config()))
		require.NoError(t, sampler.AddStep(t.Context(), stepA, 1))
		require.NoError(t, sampler.AddStep(t.Context(), stepB, 1))
		idle, err := sampler.Finish(t.Context(), stepA)
		require.NoError(t, err)
		assert.Zero(t, idle.Usage.Len())
		assert.Empty(t, idle.Incomplete)

		tree.Mount("home").Add(traffic(1, 10, 2, 20))
		busy, err := sampler.Finish(t.Context(), stepB)
		require.NoError(t, err)
		assert.Equal(t, traffic(1, 10, 2, 20), countersIn(t, busy.Usage, strings.Fields(f.name)[0]))
		assert.Empty(t, busy.Incomplete, "a mount that counts from zero is exact")
		assert.Zero(t, sampler.Stats().Outages)
	})
}

func TestSamplerShowsThatTheOnlyMountWentUnread(t *testing.T) {
	tree := fsaccttest.NewLustre(t, "2.15")
	m := tree.Mount("scratch")
	sampler := newSampler(t, openLustre(t, tree.Config()))
	require.NoError(t, sampler.AddStep(t.Context(), stepA, 1))
	m.Add(earlier)
	m.Unmount()
	summary, err := sampler.Finish(t.Context(), stepA)
	require.NoError(t, err)
	assert.Equal(t, "lustre_gaps=1", summary.Usage.String())
	assert.Equal(t, []string{jobstep.FilesystemSource}, summary.Incomplete)
}

func TestSamplerMarksOnlyTheStepsThatAResetTouched(t *testing.T) {
	tree := fsaccttest.NewLustre(t, "2.15")
	m := tree.Mount("scratch")
	m.Add(earlier)
	sampler := newSampler(t, openLustre(t, tree.Config()))
	require.NoError(t, sampler.AddStep(t.Context(), stepA, 1))
	m.Clear()
	require.NoError(t, sampler.AddStep(t.Context(), stepB, 1))
	m.Add(traffic(1, 5, 0, 0))
	for id, want := range map[jobstep.StepID][]string{stepA: {jobstep.FilesystemSource}, stepB: nil} {
		summary, err := sampler.Finish(t.Context(), id)
		require.NoError(t, err)
		assert.Equal(t, traffic(1, 5, 0, 0), countersIn(t, summary.Usage, "lustre"), id)
		assert.Equal(t, want, summary.Incomplete, id)
	}
}

func TestSamplerCountsTrafficWhileTheManagerWasDown(t *testing.T) {
	tree := fsaccttest.NewLustre(t, "2.15")
	m := tree.Mount("scratch")
	m.Add(earlier)
	sampler := newSampler(t, openLustre(t, tree.Config()))
	require.NoError(t, sampler.AddStep(t.Context(), stepA, 1))
	state, err := sampler.State(stepA)
	require.NoError(t, err)
	require.NoError(t, sampler.Close())
	m.Add(traffic(1, 10, 2, 20))

	// A manager that came up once without Lustre does not lose the baseline.
	sampler = newSampler(t, open(t, fsacct.OpenNFS, fsaccttest.NewNFS(t).Config()))
	_, err = sampler.Restore(t.Context(), state)
	require.NoError(t, err)
	state, err = sampler.State(stepA)
	require.NoError(t, err)

	sampler = newSampler(t, openLustre(t, tree.Config()))
	id, err := sampler.Restore(t.Context(), state)
	require.NoError(t, err)
	m.Add(traffic(1, 1, 0, 0))
	assert.Equal(t, traffic(2, 11, 2, 20), finish(t, sampler, id))
}

func TestPluginChoice(t *testing.T) {
	nfs := fsaccttest.NewNFS(t)
	nfs.Mount("server:/home")
	for _, c := range []struct {
		cfg         fsacct.Config
		named, want string
	}{
		{fsaccttest.NewLustre(t, "2.15").Config(), "", "lustre"},
		{nfs.Config(), "", "nfs"},
		{fsaccttest.NewNFS(t).Config(), "", "none"},
		{fsaccttest.NewNFS(t).Config(), "acct_gather_filesystem/nfs", "nfs"},
		{nfs.Config(), "none", "none"},
		{nfs.Config(), "lustre", ""},
	} {
		registry, err := jobstep.NewRegistry(fsacct.NonePlugin(), fsacct.NFSPlugin(c.cfg), fsacct.LustrePlugin(c.cfg))
		require.NoError(t, err)
		var conf jobstep.Conf
		conf.Set("AcctGatherFilesystemType", c.named)
		g, choice, err := fsacct.PluginType.Choose(t.Context(), registry, &conf)
		if c.want == "" {
			assert.ErrorIs(t, err, fsacct.ErrNoFileSystem)
			continue
		}
		require.NoError(t, err)
		assert.Equal(t, c.want, choice.Plugin.Name)
		if c.want == "none" {
			assert.Empty(t, g.Metrics())
			assert.NoError(t, g.Gather(t.Context(), jobstep.Target{}, &jobstep.Usage{}))
		} else {
			assert.True(t, strings.HasPrefix(g.Metrics()[0].Name, c.want))
		}
		assert.NoError(t, g.Close())
	}
}
