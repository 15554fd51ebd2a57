package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
)

func setStat(t *testing.T, root, disk, stat string) {
	dir := filepath.Join(root, "sys/block", disk)
	require.NoError(t, os.MkdirAll(filepath.Join(dir, "device"), 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "stat"), []byte(stat+"\n"), 0o644))
}

func TestDisksKeepTheContract(t *testing.T) {
	root := t.TempDir()
	setStat(t, root, "sda", "   10 1 80 5   20 2 160 9   0 14 14")
	setStat(t, root, "md0", "   10 1 80 5   20 2 160 9   0 14 14")
	require.NoError(t, os.Remove(filepath.Join(root, "sys/block/md0/device")))
	g, err := fsacct.OpenGatherer(t.Context(), "disk", disks{os.DirFS(root)}, fsacct.Config{Root: root})
	require.NoError(t, err)
	defer g.Close()

	var check jobstep.CheckConfig
	check.Want.Set(fsacct.MetricsOf("disk").ReadBytes, 80*512)
	assert.NoError(t, jobstep.CheckGatherer(t.Context(), g, check))

	setStat(t, root, "sda", "10 1")
	assert.ErrorIs(t, g.Gather(t.Context(), jobstep.Target{}, &jobstep.Usage{}), fsacct.ErrMalformed)
}

func TestConfigurationSelectsDisks(t *testing.T) {
	root := t.TempDir()
	setStat(t, root, "sda", "10 1 80 5 20 2 160 9 0 14 14")
	var conf jobstep.Conf
	conf.Set("AcctGatherFilesystemType", "acct_gather_filesystem/disk")
	usage, err := measure(t.Context(), &conf, fsacct.Config{Root: root}, func() error {
		setStat(t, root, "sda", "11 1 88 5 20 2 160 9 0 14 14")
		setStat(t, root, "sdb", "0 0 0 0 3 0 2 0 0 0 0") // plugged in meanwhile
		return nil
	})
	require.NoError(t, err)
	assert.Equal(t, "disk_reads=1 disk_read_bytes=4096 disk_writes=3 disk_write_bytes=1024 disk_gaps=0", usage.String())
}
