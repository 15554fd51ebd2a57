package cgroupfs

import (
	"context"
	"io/fs"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func plainTree(t *testing.T, dirs ...string) string {
	top := t.TempDir()
	for _, dir := range dirs {
		require.NoError(t, os.MkdirAll(top+"/"+dir, 0o755))
	}
	return top
}

func TestWalkGoesOnPastWhatVanishes(t *testing.T) {
	top := plainTree(t, "a/x/gone", "b/y")
	var seen []string
	require.NoError(t, Walk(Host{}, top, func(c Cursor) error {
		seen = append(seen, c.Dir()[len(top):])
		if c.Dir() == top+"/a/x" {
			return os.RemoveAll(top + "/a")
		}
		return nil
	}))
	assert.ElementsMatch(t, []string{"", "/a", "/a/x", "/b", "/b/y"}, seen)
	assert.NoError(t, Walk(Host{}, top+"/a", func(Cursor) error { return assert.AnError }))
}

func TestWalkEndsWhenAsked(t *testing.T) {
	top := plainTree(t, "a/b", "c")
	visits := 0
	require.NoError(t, Walk(Host{}, top, func(Cursor) error {
		visits++
		return fs.SkipAll
	}))
	assert.Equal(t, 1, visits)

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, RemoveBelow(ended, Host{}, top), context.Canceled)
	assert.DirExists(t, top+"/c")
}
