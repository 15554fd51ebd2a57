package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// It would never see a sign of life, and kill a healthy step.
func TestWatchInAPrivateTmpIsRefused(t *testing.T) {
	p := steprun(t, "-private-tmp", "-watch", "/tmp/progress", "-output", "/tmp/out", "--", "true")
	p.exits(exitFailed)
	assert.Contains(t, p.stderr.String(), "-watch cannot see /tmp/progress")
	assert.Contains(t, p.stderr.String(), "goes with the job")
}

func TestKernelPrivateTmp(t *testing.T) {
	inKernelLab(t)
	const litter = "ls -A /tmp; echo x >/tmp/litter; echo x >/dev/shm/litter; "
	for _, flags := range []string{"-private-tmp", "-set JobContainerType=job_container/tmpfs", "-set NamespaceType=namespace/tmpfs -set JobAcctGatherType=linux"} {
		p := steprun(t, append(strings.Fields(flags), "-id", "7.0", "--", "sh", "-c", litter+"exit 3")...)
		assert.Empty(t, p.exits(3), flags)
		assert.Equal(t, "7.0", p.report().Step.String())
	}
	steprun(t, "-private-tmp", "--", "no-such-program").exits(exitNotFound)
	steprun(t, "-private-tmp", "-check").exits(0)

	state, signal := filepath.Join(t.TempDir(), "state"), "/"+t.Name()
	first := steprun(t, "-private-tmp", "-state", state, "--", "sh", "-c", litter+"echo ready; until rm "+signal+" 2>/dev/null; do sleep 0.1; done; test -e /tmp/litter")
	first.awaitLine("ready")
	require.NoError(t, first.Process.Kill())
	require.NoError(t, os.WriteFile(signal, nil, 0o600))
	steprun(t, "-state", state, "-resume").exits(0)

	left, err := os.ReadDir(state)
	require.NoError(t, err)
	assert.Empty(t, left)
	assert.NoFileExists(t, "/tmp/litter")
	assert.NoFileExists(t, "/dev/shm/litter")
}
