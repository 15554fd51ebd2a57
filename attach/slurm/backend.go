package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
	"github.com/jobstep/jobstep/attach/internal/spool"
)

const (
	memoryBuffer      = 8 << 20
	defaultBufferSize = 1 << 30
	defaultLaunchWait = time.Second
)

// Config says which cluster to use and how. The zero value uses this host's.
type Config struct {
	// Conf is the cluster's slurm.conf. If it is nil, Open reads $SLURM_CONF,
	// or else the first slurm.conf in /etc/slurm, /etc/slurm-llnl,
	// /usr/local/etc and /run/slurm/conf. Failing those, it fetches the file
	// from the controllers in $SLURM_CONF_SERVER, or in the DNS record
	// _slurmctld._tcp.
	Conf *jobstep.Conf

	// Protocol pins the controller's protocol version: 38 for Slurm 22.05 and
	// 23.02, 40 for 23.11, 41 for 24.05, 42 for 24.11, 43 for 25.05, 44 for
	// 25.11 and 45 from 26.05 on. Zero discovers it, once for each Backend, at
	// the cost of a few error lines in the log of a controller older than 26.05.
	Protocol int

	// NodeAddress, if set, is asked first where a node's slurmd listens. It
	// returns "host:port", a host alone for the configured port, or "" to
	// leave the node to slurm.conf and the controller. Dynamic and cloud nodes
	// need it before Slurm 23.11. It is called from many goroutines.
	NodeAddress func(ctx context.Context, node string) (string, error)

	// LaunchWait is how long Attach asks a node again that does not have the
	// step, as while its prolog runs. A node whose tasks have all ended looks the
	// same, and delays Attach that long. Zero means one second.
	LaunchWait time.Duration

	// Waiting, if set, is told when a call begins to wait for a daemon that is
	// away or busy. The reason is a line that reads well after "waiting for".
	// It is called from many goroutines, and like Logger it must not block.
	Waiting func(reason string)

	// BufferSize is how far each link's temporary file may grow while the viewer
	// is behind. Zero means 1 GiB. With any other size below 256 KiB there is no file.
	BufferSize jobstep.Size
	// BufferDir is where that file goes; "" means [os.TempDir].
	BufferDir string

	// Logger must not block, since the nodes wait for the goroutines that write
	// to it. Nil is silent.
	Logger *slog.Logger
}

// A Backend reaches the steps of one Slurm cluster. It is safe for concurrent
// use, and holds nothing that needs closing.
type Backend struct {
	site        site
	auth        slurmwire.Authenticator // of messages
	munge       slurmwire.Authenticator // of addresses that come in a MUNGE credential
	uid         uint32
	pinned      slurmwire.Version
	nodeAddress func(context.Context, string) (string, error)
	lookupHost  func(context.Context, string) ([]string, error)
	retryPause  time.Duration
	launchWait  time.Duration
	buffer      spool.Config
	log         *slog.Logger
	onWaiting   func(reason string)

	version atomic.Uint32 // of the controller that answered last; 0 until then
	active  atomic.Int32  // that controller's index
}

var _ attach.Backend = (*Backend)(nil)

// Open is [OpenContext] without a way to interrupt it.
func Open(cfg Config) (*Backend, error) { return OpenContext(context.Background(), cfg) }

// OpenContext reads the configuration. It contacts a name server or a controller
// only on a host that has no slurm.conf, and ctx bounds only that.
func OpenContext(ctx context.Context, cfg Config) (*Backend, error) {
	b, err := open(ctx, cfg, hostConfSources())
	if err != nil {
		return nil, fmt.Errorf("slurm: %w", err)
	}
	return b, nil
}

func open(ctx context.Context, cfg Config, sources confSources) (b *Backend, err error) {
	pinned := slurmwire.Version(cfg.Protocol)
	isKnown := int(pinned) == cfg.Protocol && slices.Contains(slurmwire.Versions(), pinned)
	if cfg.Protocol != 0 && !isKnown {
		return nil, failure(errors.ErrUnsupported, "protocol version %d is not one of %v", cfg.Protocol, slurmwire.Versions())
	}
	fileSize := int64(min(cmp.Or(cfg.BufferSize, defaultBufferSize), math.MaxInt64))
	b = &Backend{
		uid:         uint32(os.Geteuid()),
		pinned:      pinned,
		nodeAddress: cfg.NodeAddress,
		lookupHost:  net.DefaultResolver.LookupHost,
		launchWait:  cmp.Or(cfg.LaunchWait, defaultLaunchWait),
		retryPause:  time.Second,
		buffer:      spool.Config{Memory: memoryBuffer, File: fileSize, Dir: cfg.BufferDir},
		log:         cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)),
		onWaiting:   cfg.Waiting,
	}
	if cfg.Conf == nil {
		if cfg.Conf, err = b.findConf(ctx, sources); err != nil {
			return nil, err
		}
	}
	if b.site, err = readSite(cfg.Conf); err != nil {
		return nil, err
	}
	known := cmp.Or(pinned, slurmwire.Version(b.version.Load()))
	if b.site.tls && known.HasTLS() {
		return nil, errTLS
	}
	b.chooseAuth()
	return b, nil
}

func (b *Backend) waiting(reason string) {
	b.log.Debug("waiting", "for", reason)
	if b.onWaiting != nil {
		b.onWaiting(reason)
	}
}

// Plugin returns the plugin attach/slurm. Unless cfg has a Conf, it uses the
// registry's configuration if that names a controller, and else this host's
// slurm.conf. It declines on a host that neither has one nor can fetch one.
func Plugin(cfg Config) jobstep.Plugin {
	info := jobstep.PluginInfo{Name: "slurm", Description: "steps of a Slurm cluster, " + slurmwire.Releases, APILevel: 1}
	return attach.PluginType.Plugin(info, func(ctx context.Context, conf *jobstep.Conf) (attach.Backend, error) {
		cfg := cfg
		if cfg.Conf == nil && cmp.Or(conf.Get("SlurmctldHost"), conf.Get("ControlMachine")) != "" {
			cfg.Conf = conf
		}
		b, err := OpenContext(ctx, cfg)
		if errors.Is(err, errNoConf) {
			return nil, jobstep.Decline(err)
		}
		if err != nil {
			return nil, err
		}
		return b, nil
	})
}
