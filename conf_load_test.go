package jobstep_test

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
)

// confDir writes files into a new directory, and returns it with a final slash.
func confDir(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir() + "/"
	for name, text := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(dir+name), 0o755))
		require.NoError(t, os.WriteFile(dir+name, []byte(text), 0o600))
	}
	return dir
}

func TestLoadASitesFiles(t *testing.T) {
	conf, err := jobstep.LoadConf("internal/testdata/site/slurm.conf", "internal/testdata/site/cgroup.conf", "internal/testdata/site/acct_gather.conf")
	require.NoError(t, err)
	for key, want := range map[string]string{
		"JobAcctGatherFrequency": "task=30,filesystem=60",
		"RebootProgram":          "/sbin/shutdown -r now",
		"CgroupMountpoint":       "/sys/fs/cgroup",
		"ProfileInfluxDBHost":    "http://db:8086",
		"MaxTime":                "",
	} {
		assert.Equal(t, want, conf.Get(key), key)
	}
	nodes := conf.Records("NodeName")
	require.Len(t, nodes, 2)
	port, _ := nodes[1].Lookup("Port")
	assert.Equal(t, jobstep.Setting{Key: "Port", Value: "7000", File: "internal/testdata/site/conf.d/alpha.conf", Line: 3}, port)
}

func TestIncludeFindsItsFile(t *testing.T) {
	dir := confDir(t, map[string]string{
		"a.conf": "From=top", "with space.conf": "From=space", "alpha.conf": "From=cluster", "star*": "From=star",
		"sub/a.conf": "From=sub", "sub/b.conf": "From=beside", "sub/wants-a": "Include a.conf", "sub/wants-b": "Include b.conf",
		"sub/deep/wants-parent": "Include ../b.conf",
	})
	require.NoError(t, os.Symlink("sub/deep", dir+"link"))
	for text, want := range map[string]string{
		"From=first\ninclude a.conf # why":   "top",
		"INCLUDE\ta.conf\nFrom=last":         "last",
		"Include a.conf\nInclude a.conf":     "top",
		"Include " + dir + "sub/a.conf":      "sub",
		`Include "with space.conf"`:          "space",
		"ClusterName=ALPHA\nInclude %c.conf": "cluster",
		"Include star*":                      "star",
		"Include sub/wants-a":                "top",
		"Include sub/wants-b":                "beside",
		"Include link/wants-parent":          "beside",
		"From=first\nInclude " + os.DevNull:  "first",
	} {
		conf, err := jobstep.ParseConf(dir+"slurm.conf", strings.NewReader(text))
		require.NoError(t, err, text)
		assert.Equal(t, want, conf.Get("From"), text)
	}
}

func TestLoadConfRefuses(t *testing.T) {
	dir := confDir(t, map[string]string{
		"bad": "\n\nword", "wants-bad": "\nInclude bad", "self": "Include self", "ring": "Include ring2", "ring2": "Include link",
		"wants-dir": "Include sub", "wants-fifo": "Include fifo", "wants-glob": "Include sub/*",
		"wants-gone": "Include sub/a", "sub/a": "Include gone",
	})
	require.NoError(t, os.Symlink("ring", dir+"link"))
	require.NoError(t, syscall.Mkfifo(dir+"fifo", 0o600))
	for name, want := range map[string]string{
		"gone":       "stat gone: no such file or directory",
		"wants-bad":  `wants-bad:2: Include: bad:3: want Key=Value, found "word"`,
		"self":       "self:1: Include: include cycle: self is already being read",
		"ring":       "ring:1: Include: ring2:1: Include: include cycle: link is already being read",
		"sub":        "sub is a directory: name each file in it",
		"wants-dir":  "wants-dir:1: Include: sub is a directory: name each file in it",
		"fifo":       "fifo is a pipe to which nothing was written",
		"wants-fifo": "wants-fifo:1: Include: fifo is not a regular file",
		"wants-glob": "wants-glob:1: Include: sub/*: file does not exist (as in Slurm, wildcards are not expanded: name each file)",
		"wants-gone": "wants-gone:1: Include: sub/a:1: Include: gone or sub/gone: file does not exist",
	} {
		conf, err := jobstep.LoadConf(dir + name)
		require.Error(t, err, name)
		assert.Equal(t, "jobstep: "+want, strings.ReplaceAll(err.Error(), dir, ""))
		assert.Nil(t, conf)
		if strings.HasSuffix(name, "gone") {
			assert.ErrorIs(t, err, fs.ErrNotExist)
		}
	}
	_, err := jobstep.ParseConf("x.conf", iotest.ErrReader(io.ErrClosedPipe))
	assert.ErrorIs(t, err, io.ErrClosedPipe)
	assert.ErrorContains(t, err, "x.conf")
}

func TestLoadConfFromAPipe(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	go func() {
		defer w.Close()
		// More than a pipe holds, so that the reader has to wait for the rest.
		_, _ = w.WriteString(strings.Repeat("# filler\n", 100_000) + "A=1")
	}()
	conf, err := jobstep.LoadConf(fmt.Sprint("/dev/fd/", r.Fd()))
	require.NoError(t, err)
	assert.Equal(t, "1", conf.Get("A"))
}

func TestConfLimits(t *testing.T) {
	files := map[string]string{"empty": "", "half": strings.Repeat("#", 16<<20), "level0": ""}
	for level := 1; level <= 32; level++ {
		files[fmt.Sprint("level", level)] = fmt.Sprint("Include level", level-1)
	}
	dir := confDir(t, files)
	const includeHalf = "Include half\n"
	for _, limit := range []struct {
		most int
		text func(n int) string
		want string
	}{
		{32 << 20, func(n int) string { return includeHalf + strings.Repeat("#", n-16<<20-len(includeHalf)) }, "larger than 32 MiB"},
		{1 << 20, func(n int) string { return "NodeName=n" + strings.Repeat(" a=b", n-1) }, "more than 1048576 pairs"},
		{10_000, func(n int) string { return strings.Repeat("Include empty\n", n-1) }, "more than 10000 files"},
		{32, func(n int) string { return fmt.Sprint("Include level", n-1) }, "nested more than 32 deep"},
	} {
		t.Run(limit.want, func(t *testing.T) {
			load := func(n int) error {
				require.NoError(t, os.WriteFile(dir+"slurm.conf", []byte(limit.text(n)), 0o600))
				_, err := jobstep.LoadConf(dir + "slurm.conf")
				return err
			}
			assert.NoError(t, load(limit.most))
			assert.ErrorContains(t, load(limit.most+1), limit.want)
		})
	}
	long := strings.Repeat("x", 4097)
	for _, text := range []string{"Include " + long, "ClusterName=" + long[:3000] + "\nInclude %c%c"} {
		_, err := jobstep.ParseConf(dir+"slurm.conf", strings.NewReader(text))
		assert.ErrorContains(t, err, "longer than 4096 bytes")
	}
}

type endlessReader struct{}

func (endlessReader) Read(p []byte) (int, error) { return len(p), nil }

func TestEndlessConfIsRefused(t *testing.T) {
	_, err := jobstep.ParseConf("x.conf", endlessReader{})
	assert.ErrorContains(t, err, "larger than 32 MiB")
}

func TestIncludesThatMultiplyAreRefused(t *testing.T) {
	files := map[string]string{"0": ""}
	for level := 1; level <= 30; level++ {
		files[fmt.Sprint(level)] = strings.Repeat(fmt.Sprintln("Include", level-1), 10)
	}
	_, err := jobstep.LoadConf(confDir(t, files) + "30")
	assert.ErrorContains(t, err, "more than 10000 files")
}
