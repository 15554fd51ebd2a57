package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
	"github.com/jobstep/jobstep/internal/errkind"
)

// A request builds a message in whichever version the peer turns out to take.
type request func(slurmwire.Version) slurmwire.Message

var (
	// errVersion marks the answers that a daemon gives to a version it does not
	// accept. Slurm 22.05 answers a bad credential in the same way.
	errVersion = errors.New("protocol version refused")
	// errNoConnection marks a request that was never sent, and so can be repeated.
	errNoConnection = fmt.Errorf("no connection: %w", attach.ErrUnreachable)
)

// negotiate sends a request in each version from newest down, until the peer
// takes one. A refused version does not count against a rate limit, as a ping would.
func (b *Backend) negotiate(ctx context.Context, address string, newest slurmwire.Version, build request) (slurmwire.Message, slurmwire.Version, error) {
	var last error
	for _, v := range slurmwire.Versions() {
		if v > newest {
			continue
		}
		reply, err := b.call(ctx, address, build(v))
		if !errors.Is(err, errVersion) {
			return reply, v, err
		}
		b.log.Debug("stepping down", "address", address, "version", v, "error", err)
		// Some releases refuse in their own version, which saves trying the others.
		newest, last = cmp.Or(reply.Version, newest), err
	}
	if b.site.tls {
		return slurmwire.Message{}, 0, errTLS
	}
	return slurmwire.Message{}, 0, failure(errors.ErrUnsupported,
		"%s accepts none of our protocol versions (%w): it must be Slurm %s, share this host's MUNGE key or slurm.key, and not require TLS",
		address, last, slurmwire.Releases)
}

// call makes one request. A reply that is only a code other than 0 comes back
// as a [refusal].
func (b *Backend) call(ctx context.Context, address string, request slurmwire.Message) (reply slurmwire.Message, err error) {
	if err := b.sign(ctx, &request); err != nil {
		return reply, cmp.Or(ctx.Err(), err)
	}
	if reply, err = b.exchange(ctx, address, request); err != nil {
		return reply, cmp.Or(ctx.Err(), err)
	}
	b.log.Debug("request", "address", address, "type", request.Type, "version", request.Version, "reply", reply.Type)
	if err := b.checkReply(ctx, reply); err != nil {
		return reply, cmp.Or(ctx.Err(), fmt.Errorf("the reply from %s: %w", address, err))
	}
	if !reply.IsCode() {
		return reply, nil
	}
	code, text, err := slurmwire.ParseCode(reply)
	if err != nil || code == slurmwire.CodeOK {
		return reply, err
	}
	// A daemon cannot even find the credential in a version that it does not know.
	unreadable := code == slurmwire.CodeBadCredential && !reply.Version.Accepts(request.Version)
	if unreadable || code == slurmwire.CodeBadVersion {
		return reply, failure(errVersion, "the daemon speaks %v", reply.Version)
	}
	return reply, refusal{code, text}
}

func (b *Backend) exchange(ctx context.Context, address string, request slurmwire.Message) (reply slurmwire.Message, err error) {
	conn, err := b.dial(ctx, address)
	if err != nil {
		return reply, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, b.site.timeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if _, err = conn.Write(request.Marshal()); err == nil {
		reply, err = slurmwire.ReadMessage(conn, slurmwire.MaxReply)
	}
	switch {
	case err == nil:
		return reply, nil
	case request.Type == slurmwire.TypeSignalRequest:
		return reply, errSignalUnconfirmed
	case ctx.Err() != nil:
		return reply, failure(attach.ErrUnreachable, "%s gave no answer within MessageTimeout (%v)", address, b.site.timeout)
	case errors.Is(err, slurmwire.ErrTLS):
		return reply, errTLS
	case errors.Is(err, slurmwire.ErrHTTP):
		return reply, failure(errVersion, "%w", err)
	case errors.Is(err, io.EOF), errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		return reply, failure(errVersion, "the daemon closed the connection")
	}
	return reply, failure(attach.ErrUnreachable, "reading from %s: %w", address, plain(err))
}

// dial gives each of a host's addresses TCPTimeout. The name server gets longer,
// since a resolver takes seconds to pass over one that is down.
func (b *Backend) dial(ctx context.Context, address string) (net.Conn, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	lookupCtx, cancel := context.WithTimeout(ctx, b.site.timeout)
	defer cancel()
	ips, err := b.lookupHost(lookupCtx, host)
	for _, ip := range ips {
		dialer := net.Dialer{Timeout: b.site.connectTimeout}
		conn, dialErr := dialer.DialContext(ctx, "tcp", net.JoinHostPort(ip, port))
		if dialErr == nil {
			return conn, nil
		}
		// A refusal is the one failure that is worth waiting out.
		if !errors.Is(err, syscall.ECONNREFUSED) {
			err = dialErr
		}
	}
	if errkind.OutOfDescriptors(err) {
		return nil, fmt.Errorf("cannot connect to %s: %w; %s", address, plain(err), descriptorHint)
	}
	return nil, failure(errNoConnection, "cannot connect to %s: %w", address, plain(err))
}
