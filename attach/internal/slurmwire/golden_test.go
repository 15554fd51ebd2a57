package slurmwire

import (
	"bytes"
	"context"
	"encoding/hex"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A transcript is the messages of one attach to a real cluster, by name. Its
// file has a name and hex digits on each line.
type transcript map[string][]byte

func (tr transcript) marshal() (text []byte) {
	for _, name := range slices.Sorted(maps.Keys(tr)) {
		text = fmt.Appendf(text, "%s %x\n", name, tr[name])
	}
	return text
}

func goldenTranscripts(t testing.TB) map[string]transcript {
	paths, err := filepath.Glob("testdata/golden/*.txt")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	all := map[string]transcript{}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		tr := transcript{}
		for line := range strings.Lines(string(text)) {
			name, digits, _ := strings.Cut(strings.TrimSpace(line), " ")
			tr[name], err = hex.DecodeString(digits)
			require.NoError(t, err)
		}
		all[filepath.Base(path)] = tr
	}
	return all
}

var goldenReattach = Reattach{Key: "01234567", MessagePort: 20001, IOPort: 20002, UID: 61001, GID: 61001, Time: time.Unix(1_700_000_000, 0)}

// fixedAuth stands for the munged that decoded a transcript's credential.
type fixedAuth []byte

func (fixedAuth) Plugin() uint32 { return PluginMUNGE }

func (fixedAuth) Encode(_ context.Context, payload []byte) (string, error) {
	return hex.EncodeToString(payload), nil
}

func (a fixedAuth) Decode(context.Context, string) (uint32, []byte, error) { return 0, a, nil }

func TestGolden(t *testing.T) {
	for name, tr := range goldenTranscripts(t) {
		t.Run(name, func(t *testing.T) { checkTranscript(t, tr) })
	}
}

func checkTranscript(t *testing.T, tr transcript) {
	v := Version(tr["ping"][4]) // that of the request; the first transcript of 26.05 is in 43
	job, err := strconv.Atoi(string(tr["job"]))
	require.NoError(t, err)
	step := StepID{Job: uint32(job)}
	message := func(name string) Message {
		m, err := ReadMessage(bytes.NewReader(tr[name]), MaxReply)
		require.NoError(t, err, name)
		if m.Credential != "" || name == "reattach" || name == "exit" {
			_, err = m.Verify(t.Context(), fixedAuth(tr[name+".credential-payload"]))
			assert.NoError(t, err, name)
		}
		return m
	}

	// The daemons accepted these requests.
	request := goldenReattach
	request.Step = step
	assert.Equal(t, tr["reattach.request-body"], request.Message(v).Body)
	assert.Equal(t, tr["layout.request-body"], LayoutRequest(v, step).Body)

	for name, want := range map[string]Code{"ping": CodeOK, "unknown-job": CodeNoSuchJob} {
		code, _, err := ParseCode(message(name))
		require.NoError(t, err)
		assert.Equal(t, want, code)
	}

	if tr["steps"] != nil { // the oldest transcripts lack them
		checkQueries(t, v, step, message)
	}

	layout, err := ParseLayout(message("layout"))
	require.NoError(t, err)
	assert.Equal(t, Layout{Hostlist: "n[1-2]", Nodes: []string{"n1", "n2"}, Tasks: [][]uint32{{0, 1}, {2}}, StartVersion: versionOf(string(tr["release"]))}, layout)

	if v.HasNodeAddresses() {
		assert.Equal(t, tr["addresses.request-body"], AddressRequest(v, []string{"n2", "n1"}).Body)
		token, err := ParseAddressReply(message("addresses"))
		require.NoError(t, err)
		assert.Regexp(t, "^MUNGE:.*:$", token)
		addresses, err := ParseAddresses(tr["addresses.token-payload"])
		require.NoError(t, err)
		assert.Equal(t, map[string]netip.AddrPort{
			"n1": netip.MustParseAddrPort("127.0.1.1:17001"), "n2": netip.MustParseAddrPort("127.0.1.2:17002"),
		}, addresses)
	}

	reattached, err := ParseReattached(message("reattach"))
	require.NoError(t, err)
	require.Len(t, reattached.Processes, 1)
	assert.Positive(t, reattached.Processes[0].PID)
	reattached.Processes[0].PID = 0
	assert.Equal(t, Reattached{Node: "n2", Processes: []Process{{Task: 2, Executable: "/bin/sh"}}}, reattached)

	exit, err := ParseTaskExit(message("exit"))
	require.NoError(t, err)
	assert.Equal(t, TaskExit{Step: step, Status: 7 << 8, Tasks: []uint32{2}}, exit)

	stream := bytes.NewBuffer(tr["stream"])
	greeting, err := ReadGreeting(stream)
	require.NoError(t, err)
	assert.Equal(t, Greeting{Node: 1, Stdouts: 1, Stderrs: 1, Key: request.Key}, greeting)
	output := map[FrameType][]string{}
	for stream.Len() > 0 {
		frame, size, err := NextFrame(stream.Bytes())
		require.NoError(t, err)
		require.NotZero(t, size)
		assert.Equal(t, [2]uint16{2, 0}, [2]uint16{frame.Task, frame.Index})
		output[frame.Type] = append(output[frame.Type], string(frame.Data))
		stream.Next(size)
	}
	assert.Equal(t, map[FrameType][]string{FrameStdout: {fmt.Sprintln(job), ""}, FrameStderr: {"typed\n", ""}}, output)
}
