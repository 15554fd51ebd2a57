// Package munge is a client of the MUNGE daemon, which vouches for the uid of
// a local process to every host that shares its key.
package munge

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/jobstep/jobstep/attach/internal/authsock"
)

// DefaultSocket is where munged listens unless it is told otherwise.
const DefaultSocket = "/run/munge/munge.socket.2"

// Prefix starts every credential.
const Prefix = "MUNGE:"

// ErrRefused means that munged would not make or accept a credential.
var ErrRefused = errors.New("munged refused")

// A Client makes one connection for each call, and is safe for concurrent use.
type Client struct {
	Socket  string
	TTL     time.Duration       // of new credentials; zero leaves it to the daemon
	Waiting func(reason string) // see [authsock.Daemon]
}

// Encode returns a credential that carries payload and the caller's uid. Each
// host can decode it once.
func (c Client) Encode(ctx context.Context, payload []byte) (string, error) {
	body, err := c.exchange(ctx, encodeRequest(payload, c.TTL), typeEncoded)
	if err != nil {
		return "", err
	}
	return parseEncoded(body)
}

// Decode checks a credential, and returns who made it and what it carries.
func (c Client) Decode(ctx context.Context, credential string) (uid uint32, payload []byte, err error) {
	if len(credential) >= maxBody {
		return 0, nil, fmt.Errorf("%w: the credential is larger than %d bytes", ErrRefused, maxBody)
	}
	body, err := c.exchange(ctx, decodeRequest(credential), typeDecoded)
	if err != nil {
		return 0, nil, err
	}
	return parseDecoded(body)
}

func (c Client) exchange(ctx context.Context, request []byte, want uint8) (body []byte, err error) {
	daemon := authsock.Daemon{Name: "munged", Sockets: []string{c.Socket}, Waiting: c.Waiting}
	retries := uint8(0)
	err = daemon.Call(ctx, func(conn io.ReadWriter) error {
		request[retryCountOffset] = retries
		retries = min(retries+1, maxRetryCount)
		if _, err := conn.Write(request); err != nil {
			return err
		}
		body, err = readMessage(conn, want)
		return err
	})
	return body, err
}
