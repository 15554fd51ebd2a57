package slurmwire

import (
	"bytes"
	"encoding/hex"
	"errors"
	"io"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

func TestDigestVectors(t *testing.T) {
	for want, m := range map[string]Message{
		"025d5247bbb9ae435b2674a601f4a615de08d36c074c352457612d21db790784f9": {Type: TypePing},
		"02b01d82304f71c33c198d216968682f7a9502b50d72fa7b1d254f599773f85c10": LayoutRequest(38, StepID{Job: 1}),
	} {
		require.NoError(t, m.Sign(t.Context(), fixedAuth(nil)))
		assert.Equal(t, want, m.Credential)
	}
}

func TestVerifyRefuses(t *testing.T) {
	signed := Message{Type: TypeTaskExit, Body: []byte("body"), Plugin: PluginMUNGE, Credential: "x"}
	for _, kind := range []uint8{digestTypeOnly, digestK12, digestSHA3} {
		auth := fixedAuth(signed.digest(kind))
		_, err := signed.Verify(t.Context(), auth)
		require.NoError(t, err)
		for name, change := range map[string]func(*Message){
			"type":          func(m *Message) { m.Type = TypePing },
			"body":          func(m *Message) { m.Body = []byte("other") },
			"plugin":        func(m *Message) { m.Plugin = 100 },
			"no credential": func(m *Message) { m.Credential = "" },
		} {
			if name == "body" && kind == digestTypeOnly {
				continue
			}
			m := signed
			change(&m)
			_, err := m.Verify(t.Context(), auth)
			assert.ErrorIs(t, err, ErrUnauthentic, "%s, kind %d", name, kind)
		}
	}
	for _, payload := range []fixedAuth{nil, {0}, {9}, {digestK12}} {
		_, err := signed.Verify(t.Context(), payload)
		assert.ErrorIs(t, err, ErrUnauthentic)
	}
}

func TestReadMessageRefuses(t *testing.T) {
	good := CodeReply(42, CodeOK).Marshal()
	patched := func(at int) string { b := bytes.Clone(good); b[at]++; return string(b) }
	for input, want := range map[string]error{
		"":                                io.EOF,
		"HTTP/1.1 405 Method Not Allowed": ErrHTTP,
		"\x15\x03\x03\x00\x02\x02\x28":    ErrTLS,
		"\xff\xff\xff\xff":                pack.ErrMalformed,
		string(good[:len(good)-1]):        io.ErrUnexpectedEOF,
		patched(13):                       pack.ErrMalformed, // body length
		patched(15):                       pack.ErrMalformed, // forward count
		patched(19):                       pack.ErrMalformed, // address family
	} {
		_, err := ReadMessage(strings.NewReader(input), MaxReply)
		assert.ErrorIs(t, err, want, "%q", input)
	}
}

func TestRequestsInEveryVersion(t *testing.T) {
	const (
		id    = "00000001" + "00000002" + "fffffffe"
		wide  = "0000000000000000" + id
		key   = "00000009" + "303132333435363700"
		ports = "00014e21" + "00014e22"
	)
	blank := id + "0000ee490000ee49" + strings.Repeat("00", 74) + "000000006553f100" + "00000000fffffffefffffffe" + strings.Repeat("00", 30)
	require.Len(t, blank, 2*144)
	want := map[Version]string{38: id + ports + blank + key, 40: id + key + ports, 41: id + key + ports, 42: wide + key + ports, 43: "00000000" + wide + key + ports}
	want[44], want[45] = want[43], want[43]
	require.Equal(t, []Version{45, 44, 43, 42, 41, 40, 38}, Versions())
	request := goldenReattach
	request.Step = StepID{1, 2}
	for _, v := range Versions() {
		assert.Equal(t, want[v], hex.EncodeToString(request.Message(v).Body), v)
	}
}

func TestKeys(t *testing.T) {
	for _, v := range Versions() {
		assert.NotEqual(t, NewKey(v), NewKey(v))
		assert.GreaterOrEqual(t, len(NewKey(v)), 8)
	}
	for range 1000 {
		require.NotContains(t, NewKey(38), "\x00")
	}
}

func TestAddressesAreUnswappedAndPairedWithTheReturnedList(t *testing.T) {
	v6 := netip.MustParseAddr("2001:db8::1")
	payload := pack.Buffer(nil).U32(3).
		U16(2).U32(0x0101007f).U16(0x6942).
		U16(0).
		U16(10).Bytes(v6.AsSlice()).U16(0x6942).
		U32(3).String("z,unset,a")
	addresses, err := ParseAddresses(payload)
	require.NoError(t, err)
	assert.Equal(t, map[string]netip.AddrPort{"z": netip.MustParseAddrPort("127.0.1.1:17001"), "a": netip.AddrPortFrom(v6, 17001)}, addresses)
}

func TestLayoutKeepsNodeOrderAndChecksCounts(t *testing.T) {
	reply := func(nodes string) Message {
		body := pack.Buffer(nil).U16(1).String("").String(nodes).U32(2).U16(0).U32(2).U32(1).U32s([]uint32{1}).U32s([]uint32{0})
		return Message{Type: TypeLayoutReply, Body: body}
	}
	layout, err := ParseLayout(reply("n[3,1]"))
	require.NoError(t, err)
	assert.Equal(t, []string{"n3", "n1"}, layout.Nodes)
	for _, nodes := range []string{"n[1-3]", "n[1-", "n[1-999999999]"} {
		_, err = ParseLayout(reply(nodes))
		assert.ErrorIs(t, err, pack.ErrMalformed, nodes)
	}
	_, err = ParseLayout(CodeReply(42, CodeOK))
	assert.ErrorContains(t, err, "its type is 8001, not 5022")
}

func TestRedirectToAnotherCluster(t *testing.T) {
	_, err := ParseRedirect(Message{Type: TypeRedirect, Body: []byte{1}})
	assert.ErrorIs(t, err, errors.ErrUnsupported)
}

func TestInputIsSplitAndEndsOnlyOnRequest(t *testing.T) {
	assert.Empty(t, AppendInput(nil, 5, nil))
	assert.Equal(t, "00000005000000000000", hex.EncodeToString(AppendInputEnd(nil, 5)))
	data := bytes.Repeat([]byte{'x'}, MaxFrameData+1)
	want := pack.Buffer(nil).U16(0).U16(5).U16(0).Bytes(data[1:]).U16(0).U16(5).U16(0).Bytes(data[:1])
	assert.Equal(t, []byte(want), AppendInput(nil, 5, data))
}

func TestStreamLimits(t *testing.T) {
	_, _, err := NextFrame(pack.Buffer(nil).U16(1).U16(0).U16(0).U32(MaxFrameData + 1))
	assert.ErrorIs(t, err, pack.ErrMalformed)
	_, _, err = NextFrame(AppendInputEnd(nil, 0))
	assert.ErrorIs(t, err, pack.ErrMalformed)
	_, err = ReadGreeting(bytes.NewReader(pack.Buffer(nil).U32(maxGreeting + 1)))
	assert.ErrorIs(t, err, pack.ErrMalformed)
}

func FuzzMessage(f *testing.F) {
	for _, tr := range goldenTranscripts(f) {
		for _, name := range []string{"ping", "layout", "addresses", "reattach", "exit"} {
			f.Add(tr[name])
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := ReadMessage(bytes.NewReader(data), MaxCallback)
		if err != nil || m.Credential == "" && m.Plugin != 0 {
			return
		}
		again, err := ReadMessage(bytes.NewReader(m.Marshal()), MaxReply)
		require.NoError(t, err)
		require.Equal(t, m, again)
	})
}

func FuzzBodies(f *testing.F) {
	for _, tr := range goldenTranscripts(f) {
		f.Add(uint8(42), tr["addresses.token-payload"])
		for _, name := range []string{"ping", "layout", "reattach", "exit"} {
			m, err := ReadMessage(bytes.NewReader(tr[name]), MaxReply)
			require.NoError(f, err)
			f.Add(uint8(m.Version), m.Body)
		}
	}
	f.Fuzz(func(t *testing.T, v uint8, body []byte) {
		as := func(typ Type) Message { return Message{Version: Version(v), Type: typ, Body: body} }
		if layout, err := ParseLayout(as(TypeLayoutReply)); err == nil {
			require.Len(t, layout.Tasks, len(layout.Nodes))
		}
		if addresses, err := ParseAddresses(body); err == nil {
			for _, address := range addresses {
				require.True(t, address.IsValid())
			}
		}
		reattached, _ := ParseReattached(as(TypeReattachReply))
		require.LessOrEqual(t, len(reattached.Processes), len(body))
		exit, _ := ParseTaskExit(as(TypeTaskExit))
		require.LessOrEqual(t, len(exit.Tasks), len(body))
		_, _, _ = ParseCode(as(TypeCodeWithText))
		_, _ = ParseRedirect(as(TypeRedirect))
		_, _ = ParseAddressReply(as(TypeAddressReply))
	})
}

func FuzzStream(f *testing.F) {
	for _, tr := range goldenTranscripts(f) {
		f.Add(tr["stream"])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		stream := bytes.NewBuffer(data)
		_, _ = ReadGreeting(stream)
		for {
			frame, size, _ := NextFrame(stream.Bytes())
			if size == 0 {
				return
			}
			require.LessOrEqual(t, len(frame.Data), MaxFrameData)
			require.Equal(t, stream.Next(size), []byte(pack.Buffer(nil).U16(uint16(frame.Type)).U16(frame.Task).U16(frame.Index).Bytes(frame.Data)))
		}
	})
}
