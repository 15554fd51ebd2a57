package lustre

import (
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestFSName(t *testing.T) {
	for source, want := range map[string]string{
		"192.0.2.1@tcp:/lab-fs":                        "lab-fs",
		"192.0.2.1@o2ib:192.0.2.2@o2ib:/scratch/a:/b/": "scratch",
		"lustre-wbcfs":                                 "",
	} {
		require.Equal(t, want, FSName(source))
	}
}

func TestReadView(t *testing.T) {
	const (
		ost = "osc/lab-fs-OST0001-osc-ffff8880/ost_server_uuid"
		mdt = "mdc/lab-fs-MDT0000-mdc-ffff8880/mds_server_uuid"
	)
	for _, tt := range []struct{ file, text, outage, unknown string }{
		{ost, "lab-fs-OST0001_UUID\tFULL\n", "", ""},
		{ost, "lab-fs-OST0001_UUID\tDISCONN\n", "target lab-fs-OST0001 is in state DISCONN", ""},
		{ost, "\ufefflab-fs-OST0001_UUID  EVICTED\r\n", "EVICTED", ""},
		{ost, "lab-fs-OST0001_UUID\tDISCONN\tDEACTIVATED\n", "", ""},
		{ost, "lab-fs-OST0001_UUID\tNOVEL\n", "", "NOVEL"},
		{ost, "lab-fs-OST0001_UUID\tCONNECTING\n", "", ""},
		{"osc/lab-fs-OST0000-osc-ffff8880/import", "import:\n", "", "inflight"},
		{ost, "", "", "unknown state"},
		{ost + "/is-a-directory", "", "", "ost_server_uuid"},
		{mdt, "lab-fs-MDT0000_UUID\tREPLAY\n", "lab-fs-MDT0000", ""},
		{"osc/lab-OST0001-osc-ffff8880/ost_server_uuid", "lab-OST0001_UUID\tDISCONN\n", "", ""},
		{"osc/lab-fs-OST0001-osc-MDT0000/ost_server_uuid", "lab-fs-OST0001_UUID\tDISCONN\n", "", ""},
	} {
		for _, root := range roots {
			view := View{}.Next(Read(fstest.MapFS{
				root + "/osc/lab-fs-OST0000-osc-ffff8880/ost_server_uuid": {Data: []byte("lab-fs-OST0000_UUID\tIDLE\n")},
				root + "/" + tt.file: {Data: []byte(tt.text)},
			}, "lab-fs"), 0)
			requireError(t, tt.outage, view.Outage(time.Second))
			requireError(t, tt.unknown, view.Unknown)
		}
	}
}

func requireError(t *testing.T, want string, err error) {
	t.Helper()
	if want == "" {
		require.NoError(t, err)
	} else {
		require.ErrorContains(t, err, want)
	}
}

type refusingTree struct{}

func (refusingTree) Open(string) (fs.File, error) { return nil, fs.ErrPermission }

func TestViewThatCannotBeRead(t *testing.T) {
	require.ErrorIs(t, Read(refusingTree{}, "lab-fs").unknown, fs.ErrPermission)
	require.ErrorContains(t, Read(fstest.MapFS{}, "lab-fs").unknown, "no OST of lab-fs is listed")
}

// liveOST returns the files of a Lustre 2.17.57 client whose OST had been sitting on
// two transfers for that long, with pairs of old and new text replaced. They are
// spread over both roots.
func liveOST(t *testing.T, age string, edits ...string) Reading {
	tree := fstest.MapFS{}
	for i, file := range []string{"ost_server_uuid", "stats", "import", "rpc_stats"} {
		text, err := os.ReadFile("testdata/slow-ost-at-" + age + "-" + file)
		require.NoError(t, err)
		edited := strings.NewReplacer(edits...).Replace(string(text))
		tree[roots[i%2]+"/osc/lab-OST0000-osc-ffff888022ebd000/"+file] = &fstest.MapFile{Data: []byte(edited)}
	}
	reading := Read(tree, "lab")
	require.NoError(t, reading.unknown)
	return reading
}

func TestTwoReadingsOfALiveOST(t *testing.T) {
	const sitting = "target lab-OST0000 has requests in flight, and has completed none in 30s"
	var (
		noTransfers = []string{"in flight:  1", "in flight:  0", "in flight: 1", "in flight: 0"}
		lockGranted = []string{"105 samples", "106 samples"}
		idle        = slices.Concat(noTransfers, []string{"inflight: 2", "inflight: 0"})
		connecting  = slices.Concat(idle, []string{"FULL", "CONNECTING"})
	)
	for name, c := range map[string]struct {
		first, second []string
		outage        string
	}{
		"it sits on the transfers":       {nil, nil, sitting},
		"it grants locks meanwhile":      {nil, lockGranted, sitting},
		"it completes a read":            {nil, []string{"16 samples", "17 samples"}, ""},
		"its counters are cleared":       {nil, []string{"17 samples", "1 samples"}, ""},
		"it sits on a lock request":      {noTransfers, noTransfers, sitting},
		"it serves lock requests":        {noTransfers, slices.Concat(noTransfers, lockGranted), ""},
		"the requests are new":           {idle, nil, ""},
		"the requests have gone":         {nil, idle, ""},
		"it renews an idle connection":   {idle, connecting, ""},
		"it has served between two such": {connecting, slices.Concat(connecting, lockGranted), ""},
		"it cannot connect":              {connecting, slices.Concat(connecting, []string{" 2 samples [usecs] 1108", " 9 samples [usecs] 1108"}), "state CONNECTING"},
		"it tries again after an outage": {[]string{"FULL", "DISCONN"}, connecting, "state CONNECTING"},
		"the site has switched it off":   {nil, []string{"FULL", "DISCONN\tDEACTIVATED"}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			view := View{}.Next(liveOST(t, "10s", c.first...), 10*time.Second).Next(liveOST(t, "40s", c.second...), 40*time.Second)
			requireError(t, c.outage, view.Outage(30*time.Second))
		})
	}
}

func FuzzParsers(f *testing.F) {
	f.Add("lab-fs-OST0001_UUID\tDISCONN\tDEACTIVATED\n")
	f.Add("    rpcs:\n       inflight: 2\n")
	f.Add("ost_read 16 samples [usecs] 470\nldlm_cancel 105 samples\n")
	f.Fuzz(func(t *testing.T, text string) {
		if state, means, err := parseState(text); err == nil && means == connected {
			require.Contains(t, []string{"FULL", "IDLE"}, state)
		}
		if n, _ := parseLabelled(text, "inflight"); n > 0 {
			require.Contains(t, text, "inflight:")
		}
		if done, err := parseStats(text); err == nil {
			pinged, err := parseStats("obd_ping 9 samples\n" + text)
			require.NoError(t, err)
			require.Equal(t, done, pinged)
		}
	})
}
