package cgroupfs

import (
	"os"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A descriptor that was closed beneath a read could by then be another file's.
func TestDroppingTheCacheDisturbsNoRead(t *testing.T) {
	const files = 4
	budget := NewBudget(files)
	var readers sync.WaitGroup
	for n := range files {
		path, want := t.TempDir()+"/file", strconv.Itoa(n)
		require.NoError(t, os.WriteFile(path, []byte(want), 0o600))
		readers.Go(func() {
			f := NewFile(Host{}, path, budget)
			defer f.Close()
			for range 500 {
				got, err := f.Read(make([]byte, 8))
				assert.NoError(t, err)
				assert.Equal(t, want, string(got))
				budget.dropCache()
			}
		})
	}
	readers.Wait()
	assert.EqualValues(t, files, budget.room.Load())
	assert.Empty(t, budget.cache)
}
