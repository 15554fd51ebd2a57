package fsacct_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	debugfsDir = "sys/kernel/debug/lustre/llite"
	procDir    = "proc/fs/lustre/llite"
	sysfsDir   = "sys/fs/lustre/llite"
)

var lustre = fsacct.MetricsOf("lustre")

func traffic(reads, readBytes, writes, writeBytes uint64) fsacct.Counters {
	return fsacct.Counters{Reads: reads, ReadBytes: readBytes, Writes: writes, WriteBytes: writeBytes}
}

func openLustre(tb testing.TB, cfg fsacct.Config) *fsacct.Gatherer {
	return open(tb, fsacct.OpenLustre, cfg)
}

func open(tb testing.TB, opener func(fsacct.Config) (*fsacct.Gatherer, error), cfg fsacct.Config) *fsacct.Gatherer {
	tb.Helper()
	g, err := opener(cfg)
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, g.Close()) })
	return g
}

// put writes a file of a hand-made tree, replacing any earlier one by rename.
func put(tb testing.TB, root, name, text string) {
	tb.Helper()
	path := filepath.Join(root, name)
	require.NoError(tb, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(tb, os.WriteFile(path+".new", []byte(text), 0o644))
	require.NoError(tb, os.Rename(path+".new", path))
}

// countersIn returns a file system's four totals, which must have been measured.
func countersIn(tb testing.TB, usage jobstep.Usage, fsType string) fsacct.Counters {
	tb.Helper()
	get := func(m jobstep.Metric) uint64 {
		value, ok := usage.Get(m)
		require.True(tb, ok, "%s is missing from {%v}", m.Name, usage)
		return value
	}
	m := fsacct.MetricsOf(fsType)
	return traffic(get(m.Reads), get(m.ReadBytes), get(m.Writes), get(m.WriteBytes))
}

func gather(tb testing.TB, g *fsacct.Gatherer, fsType string) fsacct.Counters {
	tb.Helper()
	var usage jobstep.Usage
	require.NoError(tb, g.Gather(tb.Context(), jobstep.Target{}, &usage))
	return countersIn(tb, usage, fsType)
}

func start(t *testing.T, g *fsacct.Gatherer) *fsacct.Meter {
	t.Helper()
	meter, err := g.Start(t.Context())
	require.NoError(t, err)
	return meter
}

func read(t *testing.T, meter *fsacct.Meter) fsacct.Report {
	t.Helper()
	report, err := meter.Read(t.Context())
	require.NoError(t, err)
	return report
}
