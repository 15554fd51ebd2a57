package native

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/hostlist"
	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
)

// Config configures a [Backend].
type Config struct {
	// Addresses has the server of each node, in the order of the layout:
	// "unix:PATH", "HOST:PORT" or a hostlist such as "n[1-3]:7000".
	Addresses []string
	// TLS is required for anything but a Unix socket; see [LoadTLS].
	TLS *tls.Config
	// Lossless asks that the tasks wait for this viewer rather than have output
	// dropped. A node whose manager does not grant that refuses the viewer.
	Lossless bool
	// Timeout is the time within which a node that fails is reported as lost;
	// 0 means 15 s. A connection that is silent for half of it is redialled. A
	// manager that is being replaced has this long to listen again.
	Timeout time.Duration
	// Dial replaces [net.Dialer.DialContext]. The network is "unix" or "tcp",
	// and the backend adds TLS to the latter. A Unix server's user is checked only
	// if the connection is a [syscall.Conn]; for a tunnel, that is up to Dial.
	Dial   func(ctx context.Context, network, address string) (net.Conn, error)
	Logger *slog.Logger // nil is silent
}

// A Backend is the [attach.Backend] for servers of this package.
type Backend struct {
	cfg       Config
	addresses []address
}

var errNoAddresses = errors.New("native: no server address is configured")

// NewBackend checks cfg. It connects to nothing yet.
func NewBackend(cfg Config) (*Backend, error) {
	switch {
	case len(cfg.Addresses) == 0:
		return nil, errNoAddresses
	case cfg.Timeout < 0:
		return nil, errors.New("native: Timeout must not be negative")
	case cfg.TLS != nil && verifiesNothing(cfg.TLS):
		return nil, errors.New("native: InsecureSkipVerify would leave the servers unauthenticated; give RootCAs instead")
	}
	cfg.Timeout = cmp.Or(cfg.Timeout, 15*time.Second)
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	if cfg.Dial == nil {
		cfg.Dial = new(net.Dialer).DialContext
	}
	b := &Backend{cfg: cfg}
	seen := map[address]bool{}
	for _, text := range cfg.Addresses {
		addresses, err := expandAddress(text)
		if err != nil {
			return nil, err
		}
		for _, addr := range addresses {
			if !addr.isUnix() && cfg.TLS == nil {
				return nil, fmt.Errorf("native: address %s: %w", addr, errNeedsTLS)
			}
			if !seen[addr] {
				seen[addr] = true
				b.addresses = append(b.addresses, addr)
			}
		}
		if len(b.addresses) > hostlist.MaxHosts {
			return nil, fmt.Errorf("native: more than %d addresses", hostlist.MaxHosts)
		}
	}
	return b, nil
}

func verifiesNothing(cfg *tls.Config) bool {
	return cfg.InsecureSkipVerify && cfg.VerifyConnection == nil && cfg.VerifyPeerCertificate == nil
}

// Plugin returns "attach/native". It declines if cfg has no addresses.
func Plugin(cfg Config) jobstep.Plugin {
	info := jobstep.PluginInfo{
		Name:        "native",
		Description: "attach to a manager that embeds jobstep's server",
		APILevel:    1,
		Priority:    100,
	}
	return attach.PluginType.Plugin(info, func(context.Context, *jobstep.Conf) (attach.Backend, error) {
		backend, err := NewBackend(cfg)
		if errors.Is(err, errNoAddresses) {
			err = jobstep.Decline(err)
		}
		if err != nil {
			return nil, err
		}
		return backend, nil
	})
}

// Layout asks every node for its tasks, and fails unless all of them answer. If
// the server or the step is not there yet, the error matches
// [attach.ErrUnreachable] or [attach.ErrNoStep]; waiting mends no other.
func (b *Backend) Layout(ctx context.Context, step jobstep.StepID) (attach.Layout, error) {
	l, err := b.connect(ctx, attach.Request{Step: step, ReadOnly: true}, true)
	if err != nil {
		return attach.Layout{}, err
	}
	defer l.Close()
	failures := l.failures()
	if len(failures) > 0 {
		return attach.Layout{}, fmt.Errorf("cannot find step %s: %w", step, failures)
	}
	return l.layout, nil
}

// Attach dials every node. The link is also an [attach.Resizer] and an
// [attach.Signaler], and detaches when the context of its Stream ends.
func (b *Backend) Attach(ctx context.Context, req attach.Request) (attach.Link, error) {
	l, err := b.connect(ctx, req, false)
	if err != nil {
		return nil, err
	}
	failures := l.failures()
	if len(failures) == len(l.nodes) {
		l.Close()
		return nil, fmt.Errorf("cannot attach to step %s: %w", req.Step, failures)
	}
	return l, nil
}

// Handshakes are paced, or thousands at once would time out for want of CPU.
// One that takes longer than its turn gives way, so that dead nodes delay nobody.
const (
	dialsAtOnce = 64
	dialTurn    = 50 * time.Millisecond
)

func (b *Backend) connect(ctx context.Context, req attach.Request, describe bool) (*link, error) {
	l := &link{cfg: &b.cfg, req: req, describe: describe}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	turns := make(chan struct{}, dialsAtOnce)
	var dials sync.WaitGroup
	for i, addr := range b.addresses {
		if ctx.Err() != nil {
			break
		}
		n := newNode(l, i, addr)
		l.nodes = append(l.nodes, n)
		turns <- struct{}{}
		dials.Go(func() {
			giveWay := sync.OnceFunc(func() { <-turns })
			defer giveWay()
			defer time.AfterFunc(dialTurn, giveWay).Stop()
			ctx, cancel := context.WithTimeout(ctx, b.cfg.Timeout/2)
			defer cancel()
			n.failure = n.connect(ctx)
			if n.failure != nil {
				n.retire()
			}
		})
	}
	dials.Wait()
	if err := cmp.Or(ctx.Err(), l.buildLayout()); err != nil {
		l.Close()
		return nil, fmt.Errorf("cannot reach step %s: %w", req.Step, err)
	}
	return l, nil
}

func (l *link) buildLayout() error {
	names := make([]string, len(l.nodes))
	seen := make(map[wire.Token]*node, len(l.nodes))
	for i, n := range l.nodes {
		twin := seen[n.instance]
		if twin != nil && n.failure == nil {
			return fmt.Errorf("%s and %s are the same server; give only one", twin.addr, n.addr)
		}
		seen[n.instance] = n
		ids := make([]int, len(n.tasks))
		for j, task := range n.tasks {
			ids[j] = task.id
		}
		names[i] = n.name
		l.layout.Nodes = append(l.layout.Nodes, attach.Node{Name: n.name, TaskIDs: ids})
	}
	l.layout.Hostlist = hostlist.Compress(names)
	return nil
}

// failures tells why nodes were not reached.
func (l *link) failures() (failures nodeErrors) {
	for _, n := range l.nodes {
		if n.failure != nil {
			failures = append(failures, n.failure)
		}
	}
	return failures
}
