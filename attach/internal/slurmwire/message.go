package slurmwire

import (
	"context"
	"crypto/sha3"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"

	"github.com/cloudflare/circl/xof/k12"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

// A Type says what a message's body holds.
type Type uint16

// The types that attaching needs. The numbers are the same in every release.
const (
	TypePing              Type = 1008
	TypeStepsRequest      Type = 2005
	TypeStepsReply        Type = 2006
	TypeConfigRequest     Type = 2015
	TypeConfigReply       Type = 2016
	TypeJobStateRequest   Type = 2057
	TypeJobStateReply     Type = 2058
	TypeAddressRequest    Type = 3016
	TypeAddressReply      Type = 3017
	TypeComponentsReply   Type = 4026
	TypeComponentsRequest Type = 4027
	TypeSignalRequest     Type = 5005
	TypeLayoutRequest     Type = 5021
	TypeLayoutReply       Type = 5022
	TypeTaskExit          Type = 6003
	TypeReattachRequest   Type = 6007
	TypeReattachReply     Type = 6008
	TypeCode              Type = 8001
	TypeCodeWithText      Type = 8002
	TypeRedirect          Type = 8003
)

// Limits on the length of a message.
const (
	// MaxReply has room for the layout of millions of tasks.
	MaxReply = 64 << 20
	// MaxCallback has room for the exit of all 65,536 tasks that a node can have.
	MaxCallback = 272 << 10
)

const flagNoCredential = 0x40

// The kinds of digest that tie a credential to its message.
const (
	digestTypeOnly = 1
	digestK12      = 2
	digestSHA3     = 4
)

var (
	// ErrHTTP is how Slurm 26.05 answers a version that it does not accept.
	ErrHTTP = errors.New("the answer is HTTP")
	// ErrTLS means that the peer answered with a TLS record.
	ErrTLS = errors.New("the answer is TLS")
	// ErrUnauthentic means that a message does not prove who sent it.
	ErrUnauthentic = errors.New("message is not authentic")
)

// An Authenticator makes and checks the credentials of one of Slurm's
// authentication plugins.
type Authenticator interface {
	// Plugin returns the plugin's number on the wire.
	Plugin() uint32
	// Encode returns a new credential that carries payload.
	Encode(ctx context.Context, payload []byte) (string, error)
	// Decode returns who made a credential, and its payload.
	Decode(ctx context.Context, credential string) (uid uint32, payload []byte, err error)
}

// The numbers of the authentication plugins.
const (
	PluginMUNGE = 101 // auth/munge
	PluginSlurm = 103 // auth/slurm
)

// A Message is one request or reply.
type Message struct {
	Version Version
	Type    Type
	Body    []byte
	// Credential is empty in a message that is not signed.
	Credential string
	Plugin     uint32
}

// Sign gives m a new credential, which is good for sending it once.
func (m *Message) Sign(ctx context.Context, auth Authenticator) (err error) {
	m.Plugin = auth.Plugin()
	m.Credential, err = auth.Encode(ctx, m.digest(digestK12))
	return err
}

// Verify checks that m has a credential made for it, and returns the sender.
func (m Message) Verify(ctx context.Context, auth Authenticator) (uid uint32, err error) {
	if m.Credential == "" {
		return 0, fmt.Errorf("%w: it has no credential", ErrUnauthentic)
	}
	if m.Plugin != auth.Plugin() {
		return 0, fmt.Errorf("%w: it uses authentication plugin %d, not %d", ErrUnauthentic, m.Plugin, auth.Plugin())
	}
	uid, payload, err := auth.Decode(ctx, m.Credential)
	if err != nil {
		return 0, err
	}
	if len(payload) == 0 || subtle.ConstantTimeCompare(payload, m.digest(payload[0])) != 1 {
		return 0, fmt.Errorf("%w: its credential was made for another message", ErrUnauthentic)
	}
	return uid, nil
}

// digest returns a credential's payload for m, or nil for an unknown kind.
func (m Message) digest(kind uint8) []byte {
	typ := pack.Buffer(nil).U16(uint16(m.Type))
	switch kind {
	case digestTypeOnly:
		return pack.Buffer{kind}.Raw(typ)
	case digestK12:
		var sum [32]byte
		k12.Draft10Sum(sum[:], m.Body, typ)
		return pack.Buffer{kind}.Raw(sum[:])
	case digestSHA3:
		sum := sha3.Sum256(pack.Buffer(nil).Raw(m.Body).Raw(typ))
		return pack.Buffer{kind}.Raw(sum[:])
	}
	return nil
}

// Marshal returns m as it goes on the wire.
func (m Message) Marshal() []byte {
	var flags uint16
	if m.Credential == "" {
		flags = flagNoCredential
	}
	b := pack.Buffer{uint8(m.Version), 0}.U16(flags).U16(uint16(m.Type)).U32(uint32(len(m.Body)))
	b = b.U16(0).U16(0).U16(familyNone) // nothing to forward, no replies, no origin
	if m.Credential != "" {
		b = b.U32(m.Plugin).String(m.Credential)
	}
	return pack.Buffer(nil).Bytes(b.Raw(m.Body))
}

// ReadMessage reads one message of at most limit bytes. It does not verify it.
func ReadMessage(from io.Reader, limit uint32) (Message, error) {
	prefix := make([]byte, 4)
	if _, err := io.ReadFull(from, prefix); err != nil {
		return Message{}, err
	}
	switch {
	case string(prefix) == "HTTP":
		return Message{}, ErrHTTP
	case prefix[0] == 21 && prefix[1] == 3: // an alert
		return Message{}, ErrTLS
	}
	data, err := pack.ReadExactly(from, pack.NewReader(prefix).U32(), limit)
	if err != nil {
		return Message{}, err
	}

	r := pack.NewReader(data)
	m := Message{Version: Version(r.U16() >> 8)}
	flags := r.U16()
	m.Type = Type(r.U16())
	length := r.U32()
	forwards, replies := r.U16(), r.U16()
	if forwards != 0 || replies != 0 {
		r.Fail("it is part of a forwarding tree")
	}
	readAddress(r) // origin
	if flags&flagNoCredential == 0 {
		m.Plugin = r.U32()
		m.Credential = r.String()
	}
	m.Body = r.Rest()
	if uint64(len(m.Body)) != uint64(length) {
		r.Fail("its body is not as long as its header says")
	}
	return m, r.Err()
}
