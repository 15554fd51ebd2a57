package slurm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/munge"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// A request builds a message in whichever version the peer turns out to take.
type request func(slurmwire.Version) slurmwire.Message

// errVersion marks the answers that a daemon gives to a version it does not
// accept. Slurm 22.05 answers a bad credential in the same way.
var errVersion = errors.New("protocol version refused")

// negotiate sends a request in each version from newest down, until the peer
// takes one.
func (b *Backend) negotiate(ctx context.Context, address string, newest slurmwire.Version, build request) (slurmwire.Message, slurmwire.Version, error) {
	versions := slurmwire.Versions()
	versions = versions[slices.Index(versions, newest):]
	var last error
	for _, v := range versions {
		reply, err := b.call(ctx, address, build(v))
		if !errors.Is(err, errVersion) {
			return reply, v, err
		}
		b.log.Debug("stepping down", "address", address, "version", v, "error", err)
		last = err
	}
	return slurmwire.Message{}, 0, fmt.Errorf("%s accepts none of the protocol versions %d: it must be Slurm %s, use this host's MUNGE key, and not require TLS (%w): %w",
		address, versions, slurmwire.Releases, errors.ErrUnsupported, last)
}

// call makes one request, again if it is rate-limited. A reply that is only a
// code other than 0 comes back as a [refusal].
func (b *Backend) call(ctx context.Context, address string, request slurmwire.Message) (slurmwire.Message, error) {
	giveUp := time.Now().Add(b.site.timeout)
	for pause := 100 * time.Millisecond; ; pause *= 2 {
		reply, err := b.callOnce(ctx, address, request)
		if ctx.Err() != nil {
			return reply, ctx.Err()
		}
		if !refusedWith(err, slurmwire.CodeRateLimited) || time.Now().After(giveUp) {
			return reply, err
		}
		if err := sleep(ctx, pause); err != nil {
			return reply, err
		}
	}
}

func (b *Backend) callOnce(ctx context.Context, address string, request slurmwire.Message) (reply slurmwire.Message, err error) {
	ctx, cancel := context.WithTimeout(ctx, b.site.timeout)
	defer cancel()
	if err := request.Sign(ctx, b.auth); err != nil {
		return reply, explainAuth(err)
	}
	if reply, err = b.exchange(ctx, address, request); err != nil {
		return reply, err
	}
	b.log.Debug("request", "address", address, "type", request.Type, "version", request.Version, "reply", reply.Type)
	if err := b.checkReply(ctx, reply); err != nil {
		return reply, fmt.Errorf("the reply from %s: %w", address, explainAuth(err))
	}
	if !reply.IsCode() {
		return reply, nil
	}
	code, text, err := slurmwire.ParseCode(reply)
	switch {
	case err != nil || code == slurmwire.CodeOK:
		return reply, err
	case code == slurmwire.CodeBadVersion, code == slurmwire.CodeBadCredential && !reply.Version.Accepts(request.Version):
		return reply, fmt.Errorf("%w: the daemon speaks %v", errVersion, reply.Version)
	}
	return reply, refusal{code, text}
}

func (b *Backend) exchange(ctx context.Context, address string, request slurmwire.Message) (reply slurmwire.Message, err error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return reply, fmt.Errorf("%w: %w", attach.ErrUnreachable, err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if _, err = conn.Write(request.Marshal()); err == nil {
		reply, err = slurmwire.ReadMessage(conn, slurmwire.MaxReply)
	}
	switch {
	case err == nil:
		return reply, nil
	case ctx.Err() != nil:
		return reply, fmt.Errorf("%w: %s gave no answer within MessageTimeout (%v)", attach.ErrUnreachable, address, b.site.timeout)
	case errors.Is(err, slurmwire.ErrTLS):
		return reply, errTLS
	case errors.Is(err, slurmwire.ErrHTTP):
		return reply, fmt.Errorf("%w: %w", errVersion, err)
	case errors.Is(err, io.EOF), errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		return reply, fmt.Errorf("%w: the daemon closed the connection", errVersion)
	}
	return reply, fmt.Errorf("%w: reading from %s: %w", attach.ErrUnreachable, address, err)
}

// checkReply verifies a reply that has a credential. Most have none from
// version 39 on, but a node always signs its answer to a reattach.
func (b *Backend) checkReply(ctx context.Context, reply slurmwire.Message) error {
	if reply.Credential == "" && reply.Type != slurmwire.TypeReattachReply {
		return nil
	}
	uid, err := reply.Verify(ctx, b.auth)
	if err != nil {
		return err
	}
	return b.checkReplier(uid)
}

// checkReplier lets any uid answer a request if SlurmUser's is not known.
func (b *Backend) checkReplier(uid uint32) error {
	if !b.site.slurmUserKnown {
		return nil
	}
	return b.checkSender(uid)
}

func (b *Backend) checkSender(uid uint32) error {
	if uid != 0 && uid != b.site.slurmUser && uid != b.uid {
		return fmt.Errorf("%w: it is signed by uid %d, which is not root, SlurmUser or this user", slurmwire.ErrUnauthentic, uid)
	}
	return nil
}

func explainAuth(err error) error {
	if errors.Is(err, munge.ErrNoDaemon) {
		return fmt.Errorf("%w; start munged on this host, or correct AuthInfo in slurm.conf", err)
	}
	return fmt.Errorf("%w: %w", attach.ErrDenied, err)
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
