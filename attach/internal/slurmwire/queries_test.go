package slurmwire

import (
	"bytes"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

// checkQueries checks the part of a transcript that lists the step and its job.
func checkQueries(t *testing.T, v Version, step StepID, message func(name string) Message) {
	steps, err := ParseSteps(message("steps"))
	require.NoError(t, err)
	var found []StepRecord
	for _, s := range steps.Records {
		if s.ID == step {
			found = append(found, s)
		}
	}
	require.Len(t, found, 1)
	assert.Equal(t, v.HasSLUIDs(), found[0].Unique != 0)
	assert.Equal(t, StepRecord{
		ID: step, Unique: found[0].Unique, Index: Unset, UID: 61001, Tasks: 3, State: StateRunning, Start: found[0].Start, Hostlist: "n[1-2]", Name: "sh",
	}, found[0])

	if !v.HasJobStates() {
		count, err := ParseComponents(message("components"))
		require.NoError(t, err)
		assert.EqualValues(t, 1, count)
		return
	}
	jobs, err := ParseJobStates(message("job-states"))
	require.NoError(t, err)
	assert.Equal(t, []JobRecord{{ID: step.Job, State: StateRunning}}, jobs)
}

func TestBitmap(t *testing.T) {
	var members []uint32
	for n := range uint32(100) {
		if Bitmap("81A").Has(n) {
			members = append(members, n)
		}
	}
	assert.Equal(t, []uint32{1, 3, 4, 11}, members)
}

const addressClaims = `{"netcred":{"addrs":[{"name":"n1","ip":"::1","port":17001},{"name":"n2","ip":"0.0.0.0","port":1},{"name":"n3"}]}}`

func TestAddressClaims(t *testing.T) {
	addresses, err := ParseAddressClaims([]byte(addressClaims))
	require.NoError(t, err)
	assert.Equal(t, map[string]netip.AddrPort{"n1": netip.MustParseAddrPort("[::1]:17001")}, addresses)
	addresses, err = ParseAddressClaims([]byte(`{"context":"net"}`))
	require.NoError(t, err)
	assert.Empty(t, addresses)
	_, err = ParseAddressClaims([]byte(addressClaims + strings.Repeat(" ", maxAddressClaims)))
	assert.ErrorIs(t, err, pack.ErrMalformed)
}

func configReply(names ...string) Message {
	body := pack.Buffer(nil).U32(uint32(len(names)))
	for _, name := range names {
		body = body.U8(1).U8(0).String(name).String("text")
	}
	return Message{Version: 42, Type: TypeConfigReply, Body: body.String("")}
}

func TestConfigNamesAreNeverPaths(t *testing.T) {
	files, err := ParseConfig(configReply("slurm.conf", "../up", "/abs", "a/b", "..", ""))
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"slurm.conf": "text"}, files)
}

func TestQueryLimits(t *testing.T) {
	_, err := ParseConfig(configReply(make([]string, MaxConfigFiles+1)...))
	assert.ErrorContains(t, err, "more than 10000 files")
	_, err = ParseJobStates(Message{Type: TypeJobStateReply, Body: pack.Buffer(nil).U32(MaxRecords + 1).Zeros(16 * (MaxRecords + 1))})
	assert.ErrorContains(t, err, "more than 1048576 records")
	_, err = ParseSteps(Message{Version: 40, Type: TypeStepsReply, Body: pack.Buffer(nil).U32(0).U64(0).U8(0)})
	assert.ErrorContains(t, err, "1 bytes follow")
}

func FuzzQueries(f *testing.F) {
	f.Add(uint8(42), []byte(addressClaims))
	f.Add(uint8(42), configReply("slurm.conf").Body)
	for _, tr := range goldenTranscripts(f) {
		for _, name := range []string{"steps", "job-states", "components"} {
			if m, err := ReadMessage(bytes.NewReader(tr[name]), MaxReply); err == nil {
				f.Add(uint8(m.Version), m.Body)
			}
		}
	}
	f.Fuzz(func(t *testing.T, v uint8, body []byte) {
		as := func(typ Type) Message { return Message{Version: Version(v), Type: typ, Body: body} }
		steps, _ := ParseSteps(as(TypeStepsReply))
		require.LessOrEqual(t, len(steps.Records)+len(steps.Managed), len(body)/8)
		jobs, _ := ParseJobStates(as(TypeJobStateReply))
		for _, job := range jobs {
			require.False(t, job.Waiting.Has(uint32(4*len(body))))
		}
		files, _ := ParseConfig(as(TypeConfigReply))
		for name := range files {
			require.NotContains(t, name, "/")
		}
		addresses, _ := ParseAddressClaims(body)
		for _, address := range addresses {
			require.True(t, address.IsValid())
		}
		_, _ = ParseComponents(as(TypeComponentsReply))
	})
}
