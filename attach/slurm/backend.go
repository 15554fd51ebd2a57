package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"slices"
	"sync/atomic"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/munge"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
	"github.com/jobstep/jobstep/attach/internal/spool"
)

const (
	memoryBuffer      = 8 << 20
	defaultBufferSize = 1 << 30
)

// Config says which cluster to use and how. The zero value uses this host's.
type Config struct {
	// Conf is the cluster's slurm.conf. If it is nil, Open reads $SLURM_CONF,
	// or else the first slurm.conf in /etc/slurm, /etc/slurm-llnl,
	// /usr/local/etc and /run/slurm/conf.
	Conf *jobstep.Conf

	// Protocol pins the controller's protocol version: 38 for Slurm 22.05 and
	// 23.02, 40 for 23.11, 41 for 24.05, 42 for 24.11, and 43 from 25.05 on.
	// Zero discovers it, once for each Backend, at the cost of a few error
	// lines in the log of a controller older than 25.05.
	Protocol int

	// NodeAddress, if set, is asked first where a node's slurmd listens. It
	// returns "host:port", a host alone for the configured port, or "" to
	// leave the node to the controller and slurm.conf. Dynamic and cloud nodes
	// need it before Slurm 23.11. It is called from many goroutines.
	NodeAddress func(ctx context.Context, node string) (string, error)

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
	auth        slurmwire.Authenticator
	uid         uint32
	pinned      slurmwire.Version
	nodeAddress func(context.Context, string) (string, error)
	buffer      spool.Config
	log         *slog.Logger

	version atomic.Uint32 // of the controller that answered last; 0 until then
	active  atomic.Int32  // that controller's index
}

var _ attach.Backend = (*Backend)(nil)

// Open reads the configuration. It contacts no daemon.
func Open(cfg Config) (*Backend, error) {
	b, err := open(cfg)
	if err != nil {
		return nil, fmt.Errorf("slurm: %w", err)
	}
	return b, nil
}

func open(cfg Config) (b *Backend, err error) {
	pinned := slurmwire.Version(cfg.Protocol)
	if cfg.Protocol != 0 && (int(pinned) != cfg.Protocol || !slices.Contains(slurmwire.Versions(), pinned)) {
		return nil, fmt.Errorf("protocol version %d is not one of %v: %w", cfg.Protocol, slurmwire.Versions(), errors.ErrUnsupported)
	}
	if cfg.Conf == nil {
		if cfg.Conf, err = loadSiteConf(os.Getenv("SLURM_CONF"), confPaths); err != nil {
			return nil, err
		}
	}
	fileSize := int64(min(cmp.Or(cfg.BufferSize, defaultBufferSize), math.MaxInt64))
	b = &Backend{
		uid:         uint32(os.Geteuid()),
		pinned:      pinned,
		nodeAddress: cfg.NodeAddress,
		buffer:      spool.Config{Memory: memoryBuffer, File: fileSize, Dir: cfg.BufferDir},
		log:         cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)),
	}
	if b.site, err = readSite(cfg.Conf); err != nil {
		return nil, err
	}
	if !b.site.slurmUserKnown {
		b.log.Debug("SlurmUser is not a known user, so the controller's uid goes unchecked", "name", cfg.Conf.Get("SlurmUser"))
	}
	b.auth = mungeAuth{b.site.munge}
	return b, nil
}

// Plugin returns the plugin attach/slurm. Unless cfg has a Conf, it uses the
// registry's configuration if that names a controller, and else this host's
// slurm.conf. It declines on a host that has none.
func Plugin(cfg Config) jobstep.Plugin {
	info := jobstep.PluginInfo{Name: "slurm", Description: "steps of a Slurm cluster, " + slurmwire.Releases, APILevel: 1}
	return attach.PluginType.Plugin(info, func(_ context.Context, conf *jobstep.Conf) (attach.Backend, error) {
		cfg := cfg
		if cfg.Conf == nil && cmp.Or(conf.Get("SlurmctldHost"), conf.Get("ControlMachine")) != "" {
			cfg.Conf = conf
		}
		b, err := Open(cfg)
		if errors.Is(err, errNoConf) {
			return nil, jobstep.Decline(err)
		}
		if err != nil {
			return nil, err
		}
		return b, nil
	})
}

type mungeAuth struct{ munge.Client }

func (mungeAuth) Plugin() uint32 { return slurmwire.PluginMUNGE }
