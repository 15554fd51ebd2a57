package fsacct

import (
	"context"
	"errors"
	"io/fs"

	"github.com/jobstep/jobstep"
)

// PluginType is the family of plugins that open a file system's [Gatherer].
var PluginType = jobstep.PluginType[*Gatherer]{Name: "acct_gather_filesystem", Key: "AcctGatherFilesystemType"}

// LustrePlugin returns acct_gather_filesystem/lustre, which automatic choice
// tries first. It declines where [OpenLustre] finds no Lustre, no debugfs or no
// permission.
func LustrePlugin(cfg Config) jobstep.Plugin {
	info := jobstep.PluginInfo{Name: "lustre", Description: "Lustre client traffic of the whole node", APILevel: 1, Priority: 20}
	return PluginType.Plugin(info, func(context.Context, *jobstep.Conf) (*Gatherer, error) {
		return cfg.declineIfAbsent(OpenLustre(cfg))
	})
}

// NFSPlugin returns acct_gather_filesystem/nfs. Unless the configuration names
// it or cfg.AllowAbsent is set, it declines where no NFS is mounted.
func NFSPlugin(cfg Config) jobstep.Plugin {
	info := jobstep.PluginInfo{Name: "nfs", Description: "NFS client traffic of the whole node", APILevel: 1, Priority: 10}
	return PluginType.Plugin(info, func(ctx context.Context, conf *jobstep.Conf) (*Gatherer, error) {
		g, err := cfg.declineIfAbsent(OpenNFS(cfg))
		if err != nil || cfg.AllowAbsent || conf.Get(PluginType.Key) != "" {
			return g, err
		}
		// Every kernel has mountstats, so only a mount shows that a node uses NFS.
		if _, err := g.Start(ctx); errors.Is(err, ErrNoMounts) {
			return nil, jobstep.Decline(errors.Join(err, g.Close()))
		}
		return g, nil
	})
}

// NonePlugin returns acct_gather_filesystem/none, whose Gatherer has no metrics.
// It is the last resort of automatic choice.
func NonePlugin() jobstep.Plugin {
	info := jobstep.PluginInfo{Name: "none", Description: "no file system accounting", APILevel: 1}
	return PluginType.Plugin(info, func(context.Context, *jobstep.Conf) (*Gatherer, error) {
		return newGatherer("none", nil, Config{}), nil
	})
}

func (cfg Config) declineIfAbsent(g *Gatherer, err error) (*Gatherer, error) {
	if !errors.Is(err, errors.ErrUnsupported) && !errors.Is(err, fs.ErrPermission) {
		return g, err
	}
	// Automatic choice would pass in silence over a file system that is there.
	if cfg.Logger != nil && !errors.Is(err, ErrNoFileSystem) {
		cfg.Logger.Warn("no totals for a file system", "error", err)
	}
	return nil, jobstep.Decline(err)
}
