// Package sack is a client of the socket through which slurmd, slurmctld or
// sackd makes and checks the tokens of auth/slurm. The daemon learns the
// caller's uid from the socket, so a client needs no key.
//
// A token is a secret for a minute or so. No error or log line may contain one.
package sack

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/jobstep/jobstep/attach/internal/authsock"
	"github.com/jobstep/jobstep/attach/internal/pack"
)

const (
	version    = 0x2800 // the daemon does not check it
	typeCreate = 64001
	typeVerify = 64002
	anyone     = 0xffffffff

	// maxToken is far above a token that lists a user's groups.
	maxToken = 1 << 20
)

// ErrRefused means that a token is not valid, or not meant for this user.
var ErrRefused = errors.New("this host's Slurm daemon refused the token; check slurm.key and that the hosts' clocks agree")

// Sockets returns where to look for the daemon, in order. named is the value
// of $SLURM_SACK_SOCKET, and cluster that of ClusterName.
func Sockets(named, cluster string) []string {
	if named != "" {
		return []string{named}
	}
	var sockets []string
	if cluster != "" && !strings.Contains(cluster, "/") {
		sockets = append(sockets, "/run/slurm-"+strings.ToLower(cluster)+"/sack.socket")
	}
	return append(sockets, "/run/slurm/sack.socket", "/run/slurmctld/sack.socket", "/run/slurmdbd/sack.socket")
}

// A Client makes one connection for each call, and is safe for concurrent use.
type Client struct {
	Sockets []string
	Waiting func(reason string) // see [authsock.Daemon]
}

// Encode returns a token that carries payload and the caller's uid.
func (c Client) Encode(ctx context.Context, payload []byte) (token string, err error) {
	err = c.call(ctx, typeCreate, pack.Buffer(nil).U32(anyone).Bytes(payload), func(from io.Reader) error {
		token, err = readToken(from)
		return err
	})
	return token, err
}

// Decode checks a token, and returns who made it and what it carries.
func (c Client) Decode(ctx context.Context, token string) (uid uint32, payload []byte, err error) {
	if len(token) >= maxToken {
		return 0, nil, fmt.Errorf("%w: the token is larger than %d bytes", pack.ErrMalformed, maxToken)
	}
	// The daemon would check only what comes before a NUL.
	if strings.ContainsRune(token, 0) {
		return 0, nil, fmt.Errorf("%w: the token contains a NUL", pack.ErrMalformed)
	}
	valid := false
	err = c.call(ctx, typeVerify, pack.Buffer(nil).String(token), func(from io.Reader) error {
		valid, err = readVerdict(from)
		return err
	})
	if err != nil {
		return 0, nil, err
	}
	if !valid {
		return 0, nil, ErrRefused
	}
	return parseSender(token)
}

func (c Client) call(ctx context.Context, typ uint32, body []byte, read func(io.Reader) error) error {
	daemon := authsock.Daemon{Name: "sackd or slurmd", Sockets: c.Sockets, Waiting: c.Waiting}
	// The length counts itself, the type and the body.
	request := pack.Buffer(nil).U16(version).U32(uint32(4 + 4 + len(body))).U32(typ).Raw(body)
	return daemon.Call(ctx, func(conn io.ReadWriter) error {
		if _, err := conn.Write(request); err != nil {
			return err
		}
		return read(conn)
	})
}

func readToken(from io.Reader) (string, error) {
	length := make([]byte, 4)
	if _, err := io.ReadFull(from, length); err != nil {
		return "", err
	}
	data, err := pack.ReadExactly(from, pack.NewReader(length).U32(), maxToken)
	if err != nil {
		return "", err
	}
	token := pack.TrimNUL(data)
	if token == "" {
		return "", fmt.Errorf("%w: the token is empty", pack.ErrMalformed)
	}
	return token, nil
}

// readVerdict takes only four zero bytes as consent. Slurm 26.05 refuses a token
// by closing the connection, so that is an answer and no fault.
func readVerdict(from io.Reader) (valid bool, err error) {
	verdict, err := io.ReadAll(io.LimitReader(from, 4))
	return err == nil && bytes.Equal(verdict, []byte{0, 0, 0, 0}), err
}
