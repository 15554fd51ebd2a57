package lustre

import (
	"io/fs"
	"strings"
	"testing"
	"testing/fstest"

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
		{ost, "", "", "unknown state"},
		{ost + "/is-a-directory", "", "", "ost_server_uuid"},
		{mdt, "lab-fs-MDT0000_UUID\tREPLAY\n", "lab-fs-MDT0000", ""},
		{"osc/lab-OST0001-osc-ffff8880/ost_server_uuid", "lab-OST0001_UUID\tDISCONN\n", "", ""},
		{"osc/lab-fs-OST0001-osc-MDT0000/ost_server_uuid", "lab-fs-OST0001_UUID\tDISCONN\n", "", ""},
	} {
		for _, root := range roots {
			view := ReadView(fstest.MapFS{
				root + "/osc/lab-fs-OST0000-osc-ffff8880/ost_server_uuid": {Data: []byte("lab-fs-OST0000_UUID\tIDLE\n")},
				root + "/" + tt.file: {Data: []byte(tt.text)},
			}, "lab-fs")
			requireError(t, tt.outage, view.Outage)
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
	require.ErrorIs(t, ReadView(refusingTree{}, "lab-fs").Unknown, fs.ErrPermission)
	require.ErrorContains(t, ReadView(fstest.MapFS{}, "lab-fs").Unknown, "no OST of lab-fs is listed")
}

func FuzzParseState(f *testing.F) {
	f.Add("lab-fs-OST0001_UUID\tDISCONN\tDEACTIVATED\n")
	f.Add("lab-fs-OST0001_UUID\tRECOVER\n")
	f.Fuzz(func(t *testing.T, text string) {
		view := parseState([]byte(text))
		if view == (View{}) {
			require.Regexp(t, "FULL|IDLE|DEACTIVATED", strings.ReplaceAll(text, "\ufeff", ""))
		}
		require.False(t, view.Outage != nil && view.Unknown != nil)
	})
}
