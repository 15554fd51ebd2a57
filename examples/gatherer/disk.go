package main

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"path"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
)

// disks reads each disk's /sys/block/NAME/stat. fsacct does the rest: baselines,
// disks that come and go, and restarts.
type disks struct{ root fs.FS }

func (d disks) ReadMounts(_ context.Context, mounts []fsacct.Mount) ([]fsacct.Mount, error) {
	entries, err := fs.ReadDir(d.root, "sys/block")
	for _, e := range entries {
		dir := path.Join("sys/block", e.Name())
		if _, err := fs.Stat(d.root, dir+"/device"); err != nil {
			continue // a RAID, LVM or loop device, whose traffic the real disks count
		}
		var reads, sectorsRead, writes, sectorsWritten, other uint64
		text, err := fs.ReadFile(d.root, dir+"/stat")
		if err == nil {
			if _, err = fmt.Sscan(string(text), &reads, &other, &sectorsRead, &other, &writes, &other, &sectorsWritten); err != nil {
				err = fmt.Errorf("%s/stat: %w: %w", dir, fsacct.ErrMalformed, err)
			}
		}
		counters := fsacct.Counters{Reads: reads, ReadBytes: sectorsRead * 512, Writes: writes, WriteBytes: sectorsWritten * 512}
		mounts = append(mounts, fsacct.Mount{ID: e.Name(), Name: e.Name(), Counters: counters, Err: err})
	}
	return mounts, err
}

// diskPlugin returns acct_gather_filesystem/disk, which is used only when named.
func diskPlugin(cfg fsacct.Config) jobstep.Plugin {
	info := jobstep.PluginInfo{Name: "disk", Description: "traffic of the node's disks", APILevel: 1, Priority: -1}
	return fsacct.PluginType.Plugin(info, func(ctx context.Context, _ *jobstep.Conf) (*fsacct.Gatherer, error) {
		return fsacct.OpenGatherer(ctx, "disk", disks{os.DirFS(cmp.Or(cfg.Root, "/"))}, cfg)
	})
}
