package supervisor

import (
	"strings"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/stretchr/testify/require"
)

func FuzzExpand(f *testing.F) {
	f.Add("/scratch/%j.%s.%t%%.out")
	f.Add("%")
	id := jobstep.MustStepID("7.0")
	f.Fuzz(func(t *testing.T, text string) {
		_, _ = ExpandPattern(text, id, "n1", 3)
		path, err := ExpandPattern(strings.ReplaceAll(text, "%", "%%")+"%t", id, "n1", 3)
		require.NoError(t, err)
		require.Equal(t, text+"3", path)
	})
}
