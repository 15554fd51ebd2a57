package slurm

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/authsock"
	"github.com/jobstep/jobstep/attach/internal/pack"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

var httpAnswer = []byte("HTTP/1.1 405 Method Not Allowed\r\n\r\n")

func TestDiscoveryKeepsTheNewestVersion(t *testing.T) {
	for _, test := range []struct {
		version slurmwire.Version
		miss    []byte
		want    string
	}{
		{45, nil, "5021@45 5021@45"},
		{42, slurmwire.CodeReply(42, slurmwire.CodeBadCredential).Marshal(), "5021@45 5021@42 5021@42"},
		{43, httpAnswer, "5021@45 5021@44 5021@43 5021@43"},
		{39, nil, "5021@45 5021@44 5021@43 5021@42 5021@41 5021@40 5021@38 5021@38"},
	} {
		c := newCluster(t, []uint32{0})
		c.controller.speak(test.version, test.miss)
		b := c.backend(Config{})
		for range 2 {
			_, err := b.Layout(t.Context(), testStep)
			require.NoError(t, err)
		}
		assert.Equal(t, test.want, c.controller.seen())
	}
}

func TestVersionIsDiscoveredAgainAfterAnUpgrade(t *testing.T) {
	c := newCluster(t, []uint32{0})
	var only atomic.Uint32
	c.controller.intercept(func(m slurmwire.Message, next func() []byte) []byte {
		if uint32(m.Version) != only.Load() {
			return nil
		}
		return next()
	})
	b := c.backend(Config{})
	for _, v := range []uint32{38, 43} {
		only.Store(v)
		_, err := b.Layout(t.Context(), testStep)
		require.NoError(t, err)
	}
}

func TestPinnedVersion(t *testing.T) {
	c := newCluster(t, []uint32{0})
	c.controller.speak(41, nil)
	_, err := c.backend(Config{Protocol: 40}).Layout(t.Context(), testStep)
	require.NoError(t, err)
	_, err = c.backend(Config{Protocol: 42}).Layout(t.Context(), testStep)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "pinned version 42 (Slurm 24.11)")
	assert.Equal(t, "5021@40 5021@42", c.controller.seen())

	for _, protocol := range []int{39, 46, -1, 256 + 42} {
		_, err = Open(Config{Protocol: protocol, Conf: parseConf(t)})
		assert.ErrorContains(t, err, "is not one of [45 (Slurm 26.05) 44")
	}
}

func TestControllerErrors(t *testing.T) {
	code := func(code slurmwire.Code) []byte { return slurmwire.CodeReply(45, code).Marshal() }
	for _, test := range []struct {
		answer []byte
		is     error
		text   string
	}{
		{httpAnswer, errors.ErrUnsupported, "it must be Slurm 22.05 to 27.11 (23.11 from 23.11.5 on)"},
		{slurmwire.CodeReply(49, slurmwire.CodeBadCredential).Marshal(), errors.ErrUnsupported, "the daemon speaks 49"},
		{nil, errors.ErrUnsupported, "accepts none of our protocol versions"},
		{[]byte("\x15\x03\x03\x00\x02\x02\x28"), errors.ErrUnsupported, "requires TLS"},
		{code(slurmwire.CodeTLSRequired), errors.ErrUnsupported, "requires TLS"},
		{code(slurmwire.CodeBadCredential), attach.ErrDenied, "check the MUNGE key"},
		{code(slurmwire.CodeStandby), attach.ErrUnreachable, "standby"},
		{signed(strangerUID, slurmwire.CodeReply(43, 0)), attach.ErrDenied, "signed by uid 1001"},
		{[]byte("\x7f\xff\xff\xff"), pack.ErrMalformed, "over the limit"},
		{slurmwire.Message{Version: 43, Type: slurmwire.TypeCodeWithText, Body: pack.Buffer(nil).U32(2017).String("why\x1b")}.Marshal(), attach.ErrNoStep, `2017: "why\x1b"`},
	} {
		c := newCluster(t, []uint32{0})
		c.controller.speak(0, test.answer)
		_, err := c.backend(Config{}, "SlurmctldTimeout=0").Layout(t.Context(), testStep)
		assert.ErrorIs(t, err, test.is)
		assert.ErrorContains(t, err, test.text)
		assert.NotContains(t, err.Error(), "\n")
	}
}

func TestSilentControllerAndCancellation(t *testing.T) {
	c := newCluster(t, []uint32{0})
	ctx, cancel := context.WithCancel(t.Context())
	c.controller.intercept(func(slurmwire.Message, func() []byte) []byte { cancel(); <-t.Context().Done(); return nil })
	_, err := c.backend(Config{}).Layout(ctx, testStep)
	assert.ErrorIs(t, err, context.Canceled)
	_, err = c.backend(Config{}, "MessageTimeout=1").Layout(t.Context(), testStep)
	assert.ErrorIs(t, err, attach.ErrUnreachable)
	assert.ErrorContains(t, err, "no answer within MessageTimeout (1s)")
}

func TestFailover(t *testing.T) {
	c := newCluster(t, []uint32{0})
	backup := startDaemon(t, fmt.Sprint("127.0.0.2:", c.controller.address.Port), c.answerAsController)
	c.controller.refuse(slurmwire.CodeStandbyBackup)
	b := c.backend(Config{}, "SlurmctldHost=backup(127.0.0.2)", "SlurmctldTimeout=0")
	for range 2 {
		_, err := b.Layout(t.Context(), testStep)
		require.NoError(t, err)
	}
	assert.Equal(t, "5021@45", c.controller.seen())
	assert.Equal(t, "5021@45 5021@45", backup.seen())

	backup.speak(0, []byte{0, 0, 0, 9})
	_, err := b.Layout(t.Context(), testStep)
	assert.ErrorIs(t, err, attach.ErrUnreachable)
	assert.Regexp(t, "127.0.0.2:.*unexpected EOF; 127.0.0.1:.*standby", err.Error())
}

func TestRateLimitIsWaitedOut(t *testing.T) {
	c := newCluster(t, []uint32{0})
	var calls atomic.Int32
	c.controller.intercept(func(m slurmwire.Message, next func() []byte) []byte {
		if calls.Add(1) <= 3 {
			return slurmwire.CodeReply(m.Version, slurmwire.CodeRateLimited).Marshal()
		}
		return next()
	})
	var told []string
	b := c.backend(Config{Waiting: func(reason string) { told = append(told, reason) }})
	_, err := b.Layout(t.Context(), testStep)
	require.NoError(t, err)
	assert.Equal(t, "5021@45 5021@45 5021@45 5021@45", c.controller.seen())
	assert.Equal(t, []string{"our turn: the controller is limiting this user's requests (Slurm error 1804)"}, told)
}

func TestNoMunged(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "absent")
	b, err := Open(Config{Conf: parseConf(t, "SlurmctldHost=127.0.0.1", fmt.Sprint("SlurmctldPort=", deadPort(t)), "AuthInfo=socket="+socket, "MessageTimeout=1")})
	require.NoError(t, err)
	_, err = b.Layout(t.Context(), testStep)
	assert.ErrorIs(t, err, authsock.ErrNoDaemon)
	assert.ErrorContains(t, err, socket)
	assert.ErrorContains(t, err, "start munged")
}

func TestStepManagerAtTheControllersAddress(t *testing.T) {
	c := newCluster(t, []uint32{0, 1})
	manager := startDaemon(t, "127.0.0.1:0", c.answerAsController)
	c.controller.intercept(func(m slurmwire.Message, next func() []byte) []byte {
		switch m.Type {
		case slurmwire.TypeLayoutRequest:
			m.Type, m.Body = slurmwire.TypeRedirect, pack.Buffer{0}.String("n0")
		case slurmwire.TypeAddressRequest:
			payload := pack.Buffer(nil).U32(1).U16(2).U32(0x0100007f).U16(bits.ReverseBytes16(uint16(manager.address.Port))).U32(1).String("n0")
			token, _ := signer(slurmUID).Encode(t.Context(), payload)
			m.Type, m.Body = slurmwire.TypeAddressReply, pack.Buffer(nil).String(token)
		default:
			return next()
		}
		return signed(slurmUID, m)
	})
	layout, err := c.backend(Config{}, fmt.Sprint("NodeName=n0 NodeAddr=127.0.0.1 Port=", deadPort(t))).Layout(t.Context(), testStep)
	require.NoError(t, err)
	assert.Equal(t, []attach.Node{{Name: "n0", TaskIDs: []int{0, 1}}}, layout.Nodes)
	assert.Equal(t, "5021@45", manager.seen())
}

func TestTLSMattersFrom2505(t *testing.T) {
	for version, refused := range map[slurmwire.Version]bool{0: true, 41: false, 42: false, 43: true, 45: true} {
		c := newCluster(t, []uint32{0})
		c.controller.speak(version, nil)
		b := c.backend(Config{}, "TLSType=tls/s2n")
		for range 2 {
			_, err := b.Layout(t.Context(), testStep)
			assert.Equal(t, refused, err != nil, version)
			assert.Equal(t, refused, errors.Is(err, errTLS), version)
		}
	}
	_, err := Open(Config{Protocol: 43, Conf: parseConf(t, "SlurmctldHost=127.0.0.1", "TLSType=tls/s2n")})
	assert.ErrorIs(t, err, errTLS)
}
