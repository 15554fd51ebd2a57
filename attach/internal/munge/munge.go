// Package munge is a client of the MUNGE daemon, which vouches for the uid of
// a local process to every host that shares its key.
package munge

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"
)

// DefaultSocket is where munged listens unless it is told otherwise.
const DefaultSocket = "/run/munge/munge.socket.2"

var (
	// ErrNoDaemon means that munged did not answer on its socket.
	ErrNoDaemon = errors.New("munged does not answer")
	// ErrRefused means that munged would not make or accept a credential.
	ErrRefused = errors.New("munged refused")
)

// A Client makes one connection for each call, and is safe for concurrent use.
type Client struct {
	Socket string
	TTL    time.Duration // of new credentials; zero leaves it to the daemon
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
	defer func() {
		if err == nil {
			return
		}
		if ctx.Err() != nil {
			err = ctx.Err()
		}
		err = fmt.Errorf("%w on %s: %w", ErrNoDaemon, c.Socket, err)
	}()
	conn, err := c.dial(ctx)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if _, err := conn.Write(request); err != nil {
		return nil, err
	}
	return readMessage(conn, want)
}

// dial waits out a full backlog, which fails a Unix socket's connect at once.
func (c Client) dial(ctx context.Context) (net.Conn, error) {
	var dialer net.Dialer
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		conn, err := dialer.DialContext(ctx, "unix", c.Socket)
		if !errors.Is(err, syscall.EAGAIN) {
			if op, ok := errors.AsType[*net.OpError](err); ok {
				err = op.Err // the caller names the socket
			}
			return conn, err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
