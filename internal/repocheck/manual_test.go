package repocheck

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestManualStaysShort(t *testing.T) {
	words := 0
	for _, page := range readDocPages(t) {
		text, err := os.ReadFile(page.path)
		require.NoError(t, err)
		words += len(strings.Fields(string(text)))
	}
	assert.Less(t, words, 28_000)
}

// The page draws the folders as a tree, in which a line's indentation gives its
// parent, and the words that end in a slash are folders.
func TestArchitectureMatchesTheFolders(t *testing.T) {
	page, err := os.ReadFile("docs/architecture.md")
	require.NoError(t, err)
	_, tree, _ := strings.Cut(string(page), "```text\n")
	tree, _, _ = strings.Cut(tree, "```")

	drawn := map[string]bool{}
	parents := []string{""}
	for line := range strings.Lines(tree) {
		depth := (len(line) - len(strings.TrimLeft(line, " "))) / 2
		for _, word := range strings.Fields(line) {
			if !strings.HasSuffix(word, "/") {
				break
			}
			folder := parents[depth] + word
			parents, drawn[strings.TrimSuffix(folder, "/")] = append(parents[:depth+1], folder), true
		}
	}
	for folder := range drawn {
		assert.DirExists(t, folder)
	}
	for _, p := range goList(t, "./...") {
		folder, isBelowRoot := strings.CutPrefix(p.ImportPath, modulePath+"/")
		if isBelowRoot && !isBeneath(folder, "internal/testkit") && !isBeneath(folder, "internal/release") {
			assert.True(t, drawn[folder], "%s is not on the page", folder)
		}
	}
}
