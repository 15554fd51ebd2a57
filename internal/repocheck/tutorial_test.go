package repocheck

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// tutorial is one program in several blocks, so it is built here and not block by block.
const tutorial = "docs/tutorial.md"

var (
	commandBlock = regexp.MustCompile("(?s)```(sh|console)\n(.*?)```")
	namedBlock   = regexp.MustCompile(`^// (\w+\.go)\n`)
)

// TestTutorial does what the page says, beside a link to the checkout, and expects
// the output that it shows. The block for root would write cgroups, and is left out.
func TestTutorial(t *testing.T) {
	goList(t, "./...") // so that the test cache sees a change of the library
	checkout, err := os.Getwd()
	require.NoError(t, err)
	dir := filepath.Join(t.TempDir(), "agent")
	require.NoError(t, os.Mkdir(dir, 0o755))
	require.NoError(t, os.Symlink(checkout, dir+"/../jobstep"))
	for _, block := range readDocPage(t, tutorial).blocks {
		name := namedBlock.FindStringSubmatch(block.code)
		require.NotNil(t, name, "line %d names no file", block.line)
		require.NoError(t, os.WriteFile(filepath.Join(dir, name[1]), []byte(block.code), 0o644))
	}
	// With the project's own sums, the build needs no checksum server.
	sums, err := os.ReadFile("go.sum")
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(dir+"/go.sum", sums, 0o644))

	page, err := os.ReadFile(tutorial)
	require.NoError(t, err)
	blocks := commandBlock.FindAllStringSubmatch(string(page), -1)
	require.Len(t, blocks, 4)
	for _, block := range blocks {
		if block[1] == "sh" {
			runScript(t, dir, "set -e\n"+block[2])
			continue
		}
		var script, want string
		for line := range strings.Lines(block[2]) {
			if command, isCommand := strings.CutPrefix(line, "$ "); isCommand {
				script += command
			} else {
				want += line
			}
		}
		assert.Equal(t, want, runScript(t, dir, script))
	}
	record, err := os.ReadFile(dir + "/state/3.0.json")
	require.NoError(t, err)
	assert.Contains(t, string(record), `"processes":{"max":`)
	assert.Contains(t, string(record), `"accounting":"jobacct_gather/linux"`, "the page promises to write no cgroup")
}

func runScript(t *testing.T, dir, script string) (stdout string) {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, "sh", "-c", script)
	var stderr strings.Builder
	cmd.Dir, cmd.Stderr, cmd.WaitDelay = dir, &stderr, time.Second
	cmd.Env = append(cmd.Environ(), "GOFLAGS=-buildvcs=false")
	output, err := cmd.Output()
	require.NoError(t, err, "%s\n%s%s", script, output, &stderr)
	return string(output)
}
