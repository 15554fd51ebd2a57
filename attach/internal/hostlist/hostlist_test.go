package hostlist_test

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/jobstep/jobstep/attach/internal/hostlist"
	"github.com/jobstep/jobstep/internal/testkit/seeded"
)

// printed holds lists as Slurm prints them, with their names.
var printed = map[string]string{
	"n1":                "n1",
	"login":             "login",
	"n[1-3]":            "n1 n2 n3",
	"n[3,1-2]":          "n3 n1 n2",
	"n[1,1]":            "n1 n1",
	"n[9-11]":           "n9 n10 n11",
	"n[099-101]":        "n099 n100 n101",
	"n[1,02-03,4]":      "n1 n02 n03 n4",
	"a,a,n[1-2],b,n3":   "a a n1 n2 b n3",
	"n,n[1-2]":          "n n1 n2",
	"r1n[1-2],r2n1":     "r1n1 r1n2 r2n1",
	"10.0.0.[254-255]":  "10.0.0.254 10.0.0.255",
	"n1-ib,n2-ib":       "n1-ib n2-ib",
	"gpu-[00,10],cpu-0": "gpu-00 gpu-10 cpu-0",
}

func TestPrintedLists(t *testing.T) {
	for list, names := range printed {
		got, err := hostlist.Expand(list)
		require.NoError(t, err)
		assert.Equal(t, strings.Fields(names), got)
		assert.Equal(t, list, hostlist.Compress(strings.Fields(names)))
	}
}

func TestSlurmPrintsTheSame(t *testing.T) {
	if os.Getenv("SLURM_LAB") == "" {
		t.Skip("needs scontrol: run under internal/lab/slurm-lab")
	}
	for list, names := range printed {
		out, err := exec.Command("scontrol", "show", "hostlist", strings.ReplaceAll(names, " ", ",")).Output()
		require.NoError(t, err)
		assert.Equal(t, list+"\n", string(out))
		out, err = exec.Command("scontrol", "show", "hostnames", list).Output()
		require.NoError(t, err)
		assert.Equal(t, strings.Fields(names), strings.Fields(string(out)))
	}
}

func TestExpandWhatPeopleType(t *testing.T) {
	for list, names := range map[string]string{
		"":                 "",
		" a, b\tc,,\r\n":   "a b c",
		"r[1-2]n[1-2]":     "r1n1 r1n2 r2n1 r2n2",
		"n[1-2]-ib":        "n1-ib n2-ib",
		"n[1, 3]":          "n1 n3",
		"[17001-17002],17": "17001 17002 17",
	} {
		got, err := hostlist.Expand(list)
		require.NoError(t, err)
		assert.Equal(t, names, strings.Join(got, " "))
	}
}

func TestExpandRefuses(t *testing.T) {
	for list, reason := range map[string]string{
		"n[1":                       "[ without ]",
		"n1]":                       "] without [",
		"n[]":                       "not a number",
		"n[1-]":                     "not a number",
		"n[+1]":                     "not a number",
		"n[[1]]":                    "not a number",
		"n[1-99999999999999999999]": "18 digits",
		"n[3-1]":                    "backwards",
		"n[0-999999999999999999]":   "more than 262144 hosts",
		"r[1-9999]n[1-9999]":        "more than 262144 hosts",
		"n[1-262144],x":             "more than 262144 hosts",
		strings.Repeat("[1]", 256):  "longer than 255",
	} {
		_, err := hostlist.Expand(list)
		assert.ErrorContains(t, err, reason, list)
	}
}

func TestCompressThenExpandGivesTheNames(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		names := rapid.SliceOfN(rapid.StringMatching(`(n|r1n|)[019]{1,3}|login`), 1, 30).Draw(t, "names")
		got, err := hostlist.Expand(hostlist.Compress(names))
		require.NoError(t, err)
		require.Equal(t, names, got)
	})
}

func FuzzExpand(f *testing.F) {
	for list := range printed {
		f.Add(list)
	}
	f.Fuzz(func(t *testing.T, list string) {
		names, err := hostlist.Expand(list)
		if err != nil {
			return
		}
		again, err := hostlist.Expand(hostlist.Compress(names))
		require.NoError(t, err)
		require.Equal(t, names, again)
	})
}

func Example() {
	names, _ := hostlist.Expand("n[09-11],login")
	fmt.Println(names, hostlist.Compress(names[1:]))
	// Output: [n09 n10 n11 login] n[10-11],login
}
