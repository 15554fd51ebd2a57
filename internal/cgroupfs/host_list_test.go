package cgroupfs

import (
	"fmt"
	"io/fs"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSubdirsListsDirectoriesOnly(t *testing.T) {
	dir := t.TempDir()
	want := []string{"...", "a b"}
	for n := range 500 { // more than one buffer holds
		want = append(want, fmt.Sprint("task_", n))
	}
	for _, name := range want {
		require.NoError(t, os.Mkdir(dir+"/"+name, 0o755))
	}
	require.NoError(t, os.WriteFile(dir+"/file", nil, 0o600))
	require.NoError(t, os.Symlink("a b", dir+"/link"))
	got, err := Host{}.Subdirs(dir)
	require.NoError(t, err)
	require.ElementsMatch(t, want, got)

	_, err = Host{}.Subdirs(dir + "/absent")
	require.ErrorIs(t, err, fs.ErrNotExist)
}

func FuzzAppendSubdirs(f *testing.F) {
	f.Add(append(make([]byte, 16), 24, 0, 4, 'j', 'o', 'b', 0, 0))
	f.Fuzz(func(t *testing.T, entries []byte) {
		for _, name := range appendSubdirs(nil, entries) {
			require.NotContains(t, []string{".", ".."}, name)
		}
	})
}
