package fsacct_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
)

const (
	mountstats = "proc/self/mountstats"
	mountinfo  = "proc/self/mountinfo"
)

// nfsBlock has 2n reads, n+2 bytes read, 3n writes and n+30 bytes written.
func nfsBlock(export, mountPoint string, age, n int) string {
	return fmt.Sprintf("device %s mounted on %s with fstype nfs statvers=1.1\n\tage:\t%d\n\tbytes:\t%[4]d %[4]d 2 30 500 600 7 8\n"+
		"\tper-op statistics\n\t READ: %[4]d 0 0\n\t WRITE: %d 0 0\n\t READDIR: 9 0 0\n\t READ_PLUS: %[4]d 0 0\n\n", export, mountPoint, age, n, 3*n)
}

func openHandMadeNFS(t *testing.T, stats, info string) (root string, g *fsacct.Gatherer) {
	root = t.TempDir()
	put(t, root, mountstats, stats)
	if info != "" {
		put(t, root, mountinfo, info)
	}
	return root, open(t, fsacct.OpenNFS, fsacct.Config{Root: root, AllowAbsent: true})
}

// procfsTotals sums the NFS mounts of a process as prometheus/procfs reads them.
func procfsTotals(t *testing.T, proc string, pid int) (total fsacct.Counters) {
	procFS, err := procfs.NewFS(proc)
	require.NoError(t, err)
	process, err := procFS.Proc(pid)
	require.NoError(t, err)
	mounts, err := process.MountStats()
	require.NoError(t, err)
	for _, m := range mounts {
		stats, ok := m.Stats.(*procfs.MountStatsNFS)
		if !ok {
			continue
		}
		total.ReadBytes += stats.Bytes.Read + stats.Bytes.DirectRead
		total.WriteBytes += stats.Bytes.Write + stats.Bytes.DirectWrite
		for _, op := range stats.Operations {
			switch op.Operation {
			case "READ", "READ_PLUS":
				total.Reads += op.Requests
			case "WRITE":
				total.Writes += op.Requests
			}
		}
	}
	return total
}

func TestNFSAgreesWithProcfs(t *testing.T) {
	tree := fsaccttest.NewNFS(t)
	tree.Mount("server:/home").Add(traffic(3, 4001, 5, 1<<53+1))
	tree.Mount("server:/my data").Add(traffic(1, 7, 0, 0))
	require.NoError(t, os.Symlink("self", filepath.Join(tree.Root(), "proc/1")))
	g := open(t, fsacct.OpenNFS, tree.Config())
	want := traffic(4, 4008, 5, 1<<53+1)
	assert.Equal(t, want, gather(t, g, "nfs"))
	assert.Equal(t, want, procfsTotals(t, filepath.Join(tree.Root(), "proc"), 1))
	assert.Equal(t, "server:/my data", read(t, start(t, g)).Mounts[1].Name)
	assert.NoError(t, jobstep.CheckGatherer(t.Context(), g, jobstep.CheckConfig{}))
}

func TestNFSBindMountCountsOnce(t *testing.T) {
	// The counters moved between the first block and the second.
	stats := nfsBlock("s:/home", "/home", 9, 10) + nfsBlock("s:/home/u", `/a\040-\040b`, 9, 11) + nfsBlock("s:/home", "/own", 9, 10)
	_, g := openHandMadeNFS(t, stats, `30 1 0:50 / /home rw - nfs s:/home rw
31 1 0:50 /u /a\040-\040b rw shared:1 master:2 - nfs s:/home/u rw
32 1 0:51 / /own rw - nfs s:/home rw,nosharecache
`)
	assert.Equal(t, traffic(40, 24, 60, 80), gather(t, g, "nfs"))
}

func TestNFSWithoutMountinfo(t *testing.T) {
	other := nfsBlock("s:/homework", "/work", 9, 10)
	root, g := openHandMadeNFS(t, nfsBlock("s:/home/u", "/u", 9, 10)+other, "")
	assert.Equal(t, traffic(40, 24, 60, 80), gather(t, g, "nfs"))

	meter := start(t, g)
	put(t, root, mountstats, "\ufeff"+strings.ReplaceAll(nfsBlock("s:/home/u", "/u", 9, 11)+other, "\n", "\r\n"))
	assert.Equal(t, traffic(2, 1, 3, 1), read(t, meter).Total)
}

func TestNFSDeviceNumberIsReused(t *testing.T) {
	const info = "30 1 0:50 / /mnt rw - nfs s:/a rw\n"
	root, g := openHandMadeNFS(t, nfsBlock("s:/a", "/mnt", 300, 1), info)
	meter := start(t, g)
	put(t, root, mountstats, nfsBlock("s:/b", "/mnt", 0, 10))
	report := read(t, meter)
	assert.Equal(t, traffic(20, 12, 30, 40), report.Total, "its age shows a new mount, although no counter fell")
	require.Len(t, report.Mounts, 2)
	assert.True(t, report.Mounts[0].Gone)
	assert.Equal(t, "s:/b", report.Mounts[1].Name)
}

func TestNFSIgnoresOtherMounts(t *testing.T) {
	_, g := openHandMadeNFS(t, `no device mounted on / with fstype rootfs
device  mounted on /empty with fstype fuse
device x\040mounted\040on\040/y\040with\040fstype\040nfs mounted on /home/u/z with fstype fuse.nfs
	bytes:	9 9 9 9 9 9 9 9
`+"device \rdevice\u00a0x mounted on /home/u/\r with fstype fuse\n"+nfsBlock("s:/a", "/mnt", 1, 1), "")
	assert.Equal(t, traffic(2, 3, 3, 31), gather(t, g, "nfs"))
}

func TestNFSFailures(t *testing.T) {
	good := nfsBlock("s:/a", "/mnt", 1, 1)
	for name, stats := range map[string]string{
		"empty":         "",
		"cut header":    "device s:/a mounted on /mn",
		"no statistics": "device s:/a mounted on /mnt with fstype nfs4\n",
		"few bytes":     strings.Replace(good, " 500 600 7 8", "", 1),
		"cut in a row":  good[:strings.Index(good, "WRITE: 3")+len("WRITE: 3")],
	} {
		_, g := openHandMadeNFS(t, stats, "")
		var usage jobstep.Usage
		assert.ErrorIs(t, g.Gather(t.Context(), jobstep.Target{}, &usage), fsacct.ErrMalformed, name)
		assert.Zero(t, usage.Len(), name)
	}

	_, g := openHandMadeNFS(t, good, "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n")
	assert.ErrorContains(t, g.Gather(t.Context(), jobstep.Target{}, &jobstep.Usage{}), "different NFS mounts")
	_, err := fsacct.OpenNFS(fsacct.Config{Root: t.TempDir()})
	assert.ErrorIs(t, err, fsacct.ErrNoFileSystem)
}
