package taskio

import (
	"context"

	"github.com/jobstep/jobstep"
)

// PluginType is the family of plugins that open a [Gatherer].
var PluginType = jobstep.PluginType[*Gatherer]{Name: "acct_gather_taskio", Key: "AcctGatherTaskIOType"}

// EBPFPlugin returns acct_gather_taskio/ebpf. It adds to the cost of every Lustre
// and NFS call, so it is never chosen automatically. It declines, with the
// reason, wherever [Open] fails.
func EBPFPlugin(cfg Config) jobstep.Plugin {
	info := jobstep.PluginInfo{Name: "ebpf", Description: "Lustre and NFS traffic of each task", APILevel: 1, Priority: -1}
	return PluginType.Plugin(info, func(ctx context.Context, _ *jobstep.Conf) (*Gatherer, error) {
		g, err := Open(ctx, cfg)
		if err != nil && ctx.Err() == nil {
			return nil, jobstep.Decline(err)
		}
		return g, err
	})
}

// NonePlugin returns acct_gather_taskio/none, the automatic choice, whose
// Gatherer has no metrics and attends nothing.
func NonePlugin() jobstep.Plugin {
	info := jobstep.PluginInfo{Name: "none", Description: "no traffic for each task", APILevel: 1}
	return PluginType.Plugin(info, func(context.Context, *jobstep.Conf) (*Gatherer, error) {
		return newGatherer(nil, Config{}), nil
	})
}
