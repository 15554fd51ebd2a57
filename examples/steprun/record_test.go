package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyARecordReplacesAnEarlierOne(t *testing.T) {
	t.Parallel()
	path, earlier := t.TempDir()+"/record", strings.Repeat("earlier\n", 1000)
	steprun(t, "-json", path, "-mem", "1G", "true").exits(exitFailed)
	assert.NoFileExists(t, path)

	require.NoError(t, os.WriteFile(path, []byte(earlier), 0o644))
	steprun(t, "-json", path, "-mem", "1G", "true").exits(exitFailed)
	steprun(t, "-json", path, "no-such-command").exits(exitNotFound)
	steprun(t, "-json", path, "-state", t.TempDir()+"/state", "-output", path+"/below-a-file", "true").exits(exitFailed)
	kept, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, earlier, string(kept))

	p := steprun(t, "-json", path, "false")
	p.exits(1)
	p.reportPath = path
	assert.Equal(t, 1, p.report().Status())
}

func TestFailedLaunchIsRecordedWhereThatLosesNothing(t *testing.T) {
	t.Parallel()
	p := steprun(t, "no-such-command")
	p.exits(exitNotFound)
	assert.Contains(t, p.report().Cause, "no-such-command")
}

func TestRecordMayNotReplaceOtherResults(t *testing.T) {
	for _, flag := range []string{"-output", "-error", "-profile"} {
		_, err := parseOptions([]string{"-json", "log", flag, "./log", "true"})
		require.ErrorContains(t, err, "a file of its own")
		mustParse(t, "-json", os.DevNull, flag, os.DevNull, "true")
	}
}

func TestNoStatusHidesARecordThatWasNotWritten(t *testing.T) {
	t.Parallel()
	removed := t.TempDir() + "/record"
	for _, args := range [][]string{
		{"-json", "/dev/full", "sh", "-c", "exit 3"},
		{"-json", "/dev/full", "-time", "10ms", "sleep", "600"},
		{"-json", removed, "rm", removed},
	} {
		p := steprun(t, args...)
		p.exits(exitFailed)
		assert.Contains(t, p.stderr.String(), "the record could not be written")
	}
}

func TestRecordFollowsTheOutputInAFileThatIsStdout(t *testing.T) {
	t.Parallel()
	log, err := os.Create(t.TempDir() + "/log")
	require.NoError(t, err)
	defer log.Close()
	p := prepare(t, "-json", "/dev/stdout", "echo", "result")
	p.Stdout = log
	require.NoError(t, p.Run())
	text, err := os.ReadFile(log.Name())
	require.NoError(t, err)
	assert.Regexp(t, `^result\n\{"id":`, string(text))
}
