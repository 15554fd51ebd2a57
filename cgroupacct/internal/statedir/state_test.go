package statedir

import (
	"os"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/stretchr/testify/require"
)

// The supervisor's tests take over the steps of these files.
const golden = "../../supervisor/testdata/golden/"

func FuzzDecode(f *testing.F) {
	for _, name := range []string{"state-v1.json", "state-v2.json"} {
		state, err := os.ReadFile(golden + name)
		require.NoError(f, err)
		f.Add(state)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if saved, err := Decode(data, jobstep.MustStepID("7.0")); err == nil {
			require.Positive(t, saved.Tasks)
		}
	})
}
