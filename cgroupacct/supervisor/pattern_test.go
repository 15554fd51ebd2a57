package supervisor_test

import (
	"os"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestExpandPattern(t *testing.T) {
	id := jobstep.MustStepID("42.batch")
	for pattern, want := range map[string]string{
		"%j-%s-%t": "42-batch-7", "%J": "42.batch", "%N.out": "n1.out", "%4t %1j %10j %8s": "0007 42 0000000042 batch",
		"%%t%%%t\xff": "%t%7\xff", "%04t %010j": "0007 0000000042",
	} {
		path, err := supervisor.ExpandPattern(pattern, id, "n1.cluster", 7)
		require.NoError(t, err)
		assert.Equal(t, want, path)
	}
	for _, pattern := range []string{"%", "%x", "%4", "%11t", "%4%", "%\nt"} {
		_, err := supervisor.ExpandPattern(pattern, id, "n1", 7)
		require.ErrorContains(t, err, "is none of %j", pattern)
	}
}

func TestWhichOutputFilesAreEmptied(t *testing.T) {
	w := newWorld(t, onProc, withoutState)
	w.cfg.Host = "n1"
	w.open()
	for _, c := range []struct {
		pattern, file string
		first, total  int
		appends       bool
		want          string
	}{
		{pattern: "all", file: "all", total: 1, want: "new\n"},
		{pattern: "all", file: "all", appends: true, want: "old\nnew\n"},
		{pattern: "all", file: "all", total: 2, want: "old\nnew\n"},
		{pattern: "all", file: "all", first: 1, want: "old\nnew\n"},
		{pattern: "%2t", file: "01", first: 1, want: "new\n"},
		{pattern: "%N", file: "n1", first: 1, want: "new\n"},
	} {
		require.NoError(t, os.WriteFile(w.dir+"/"+c.file, []byte("old\n"), 0o644))
		spec := w.script("echo new")
		spec.Output, spec.FirstTask, spec.TotalTasks, spec.Append = c.pattern, c.first, c.total, c.appends
		w.run(spec)
		assert.Equal(t, c.want, w.file(c.file), "%+v", c)
	}
}
