package fsaccttest_test

import (
	"bytes"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A manager's test changes the tree while its sampler reads it.
func TestReadersNeverSeeHalfAChange(t *testing.T) {
	for tree, open := range map[*fsaccttest.Tree]func(fsacct.Config) (*fsacct.Gatherer, error){
		fsaccttest.NewLustre(t, "2.16"): fsacct.OpenLustre,
		fsaccttest.NewNFS(t):            fsacct.OpenNFS,
	} {
		m := tree.Mount("fs")
		g, err := open(tree.Config())
		require.NoError(t, err)
		meter, err := g.Start(t.Context())
		require.NoError(t, err)

		var writers sync.WaitGroup
		for range 2 {
			writers.Go(func() {
				for range 50 {
					m.Add(fsacct.Counters{Writes: 1, WriteBytes: 1001})
				}
			})
		}
		for report := (fsacct.Report{}); report.Total.Writes < 100 && !t.Failed(); {
			report, err = meter.Read(t.Context())
			assert.NoError(t, err)
			assert.Zero(t, report.Gaps)
			assert.Equal(t, 1001*report.Total.Writes, report.Total.WriteBytes)
		}
		writers.Wait()
		require.NoError(t, g.Close())
	}
}

// The reader compares mountstats with mountinfo, so they must change together.
func TestNFSMountsAppearInBothTablesAtOnce(t *testing.T) {
	tree := fsaccttest.NewNFS(t)
	var writer sync.WaitGroup
	defer writer.Wait()
	const mounts = 20
	writer.Go(func() {
		for range mounts {
			tree.Mount("server:/home")
		}
	})
	count := func(table string) int {
		text, err := os.ReadFile(filepath.Join(tree.Root(), "proc/self", table))
		require.NoError(t, err)
		return bytes.Count(text, []byte("server:/home"))
	}
	for seen := 0; seen < mounts; {
		for _, table := range []string{"mountinfo", "mountstats"} {
			now := count(table)
			require.GreaterOrEqual(t, now, seen, "%s is behind the other table", table)
			seen = now
		}
	}
}
