package slurm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/authsock"
	"github.com/jobstep/jobstep/attach/internal/munge"
	"github.com/jobstep/jobstep/attach/internal/sack"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
	"github.com/jobstep/jobstep/internal/errkind"
)

type mungeAuth struct{ munge.Client }

func (mungeAuth) Plugin() uint32 { return slurmwire.PluginMUNGE }

type slurmAuth struct{ sack.Client }

func (slurmAuth) Plugin() uint32 { return slurmwire.PluginSlurm }

// chooseAuth sets up MUNGE even under auth/slurm, since CredType is a key of its own.
func (b *Backend) chooseAuth() {
	client := b.site.munge
	client.Waiting = b.waiting
	b.munge = mungeAuth{client}
	b.auth = b.munge
	if b.site.authSlurm {
		sockets := sack.Sockets(os.Getenv("SLURM_SACK_SOCKET"), b.site.cluster)
		b.auth = slurmAuth{sack.Client{Sockets: sockets, Waiting: b.waiting}}
	}
}

func (b *Backend) sign(ctx context.Context, m *slurmwire.Message) error {
	ctx, cancel := context.WithTimeout(ctx, b.site.timeout)
	defer cancel()
	return b.explainAuth(m.Sign(ctx, b.auth))
}

// verify checks that m's credential was made for it, by root, SlurmUser or this user.
func (b *Backend) verify(ctx context.Context, m slurmwire.Message) error {
	ctx, cancel := context.WithTimeout(ctx, b.site.timeout)
	defer cancel()
	uid, err := m.Verify(ctx, b.auth)
	if err == nil {
		err = b.checkSigner(uid)
	}
	return b.explainAuth(err)
}

// checkReply verifies a reply that has a credential. Most have none from
// version 39 on, but a node always signs its answer to a reattach.
func (b *Backend) checkReply(ctx context.Context, reply slurmwire.Message) error {
	if reply.Credential == "" && reply.Type != slurmwire.TypeReattachReply {
		return nil
	}
	return b.verify(ctx, reply)
}

func (b *Backend) checkSigner(uid uint32) error {
	switch {
	case uid == 0 || uid == b.site.slurmUser || uid == b.uid:
		return nil
	case b.site.unknownUser != "":
		return fmt.Errorf("%w: it is signed by uid %d, which is not root or this user, and %s", slurmwire.ErrUnauthentic, uid, b.site.unknownUser)
	}
	return fmt.Errorf("%w: it is signed by uid %d, which is not root, SlurmUser or this user", slurmwire.ErrUnauthentic, uid)
}

// openAddressToken reads the node addresses that the controller sent.
func (b *Backend) openAddressToken(ctx context.Context, token string) (map[string]netip.AddrPort, error) {
	if !strings.HasPrefix(token, munge.Prefix) {
		// Only slurmd can verify a token of cred/slurm. Unverified, it is as
		// trustworthy as the layout, which has no signature either.
		claims, err := sack.Claims(token)
		if err != nil {
			return nil, err
		}
		return slurmwire.ParseAddressClaims(claims)
	}
	ctx, cancel := context.WithTimeout(ctx, b.site.timeout)
	defer cancel()
	uid, payload, err := b.munge.Decode(ctx, token)
	if err != nil {
		return nil, err
	}
	if err := b.checkSigner(uid); err != nil {
		return nil, err
	}
	return slurmwire.ParseAddresses(payload)
}

func (b *Backend) explainAuth(err error) error {
	switch {
	case err == nil:
		return nil
	case errkind.OutOfDescriptors(err):
		return fmt.Errorf("%w; %s", err, descriptorHint)
	case errors.Is(err, authsock.ErrNoDaemon) && b.site.authSlurm:
		return fmt.Errorf("%w; start sackd on this host, or name its socket in SLURM_SACK_SOCKET", err)
	case errors.Is(err, authsock.ErrNoDaemon):
		return fmt.Errorf("%w; start munged on this host, or correct AuthInfo in slurm.conf", err)
	}
	return fmt.Errorf("%w: %w", attach.ErrDenied, err)
}
