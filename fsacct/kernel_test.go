package fsacct_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/fsacct"
)

// This comes first, because the next takes the lab's mounts away.
func TestKernelNFSMetadataAndMmap(t *testing.T) {
	if os.Getenv("KERNEL_LAB_NFS") == "" {
		t.Skip("needs kernel-lab --nfs")
	}
	g := open(t, fsacct.OpenNFS, fsacct.Config{})
	for _, dir := range []string{"/mnt/v3/dir3", "/mnt/v4/dir4"} {
		meter := start(t, g)
		require.NoError(t, errors.Join(
			os.Mkdir(dir, 0o755), os.WriteFile(dir+"/new", nil, 0o644), os.Rename(dir+"/new", dir+"/file"),
			os.Link(dir+"/file", dir+"/link"), os.Symlink("file", dir+"/symlink"), unix.Unlink(dir+"/link"), unix.Unlink(dir+"/symlink"),
		))
		before := read(t, meter).Metadata.Stats
		require.NoError(t, unix.Statx(unix.AT_FDCWD, dir+"/file", unix.AT_STATX_FORCE_SYNC, unix.STATX_SIZE, new(unix.Statx_t)))
		report := read(t, meter)
		assert.Greater(t, report.Metadata.Stats, before)
		assert.Equal(t, fsacct.Metadata{Opens: 1, Stats: report.Metadata.Stats, Removes: 2, NameChanges: 4}, report.Metadata, dir)

		require.NoError(t, os.WriteFile(dir+"/file", make([]byte, mib), 0o644))
		assert.False(t, read(t, meter).Incomplete, dir)
		file, err := os.OpenFile(dir+"/file", os.O_RDWR, 0)
		require.NoError(t, err)
		memory, err := unix.Mmap(int(file.Fd()), 0, mib, unix.PROT_WRITE, unix.MAP_SHARED)
		require.NoError(t, err)
		clear(memory)
		require.NoError(t, errors.Join(unix.Munmap(memory), file.Close()))
		assert.True(t, read(t, meter).Incomplete, dir)
	}
}

func TestKernelNFS(t *testing.T) {
	if os.Getenv("KERNEL_LAB_NFS") == "" {
		t.Skip("needs kernel-lab --nfs")
	}
	require.NoError(t, errors.Join(unix.Unmount("/mnt/v3", 0), unix.Unmount("/mnt/v4", 0), os.Mkdir("/export/sub", 0o777)))
	mount := func(dir, version string) {
		require.NoError(t, os.MkdirAll(dir, 0o755))
		require.NoError(t, unix.Mount("127.0.0.1:/", dir, "nfs4", 0, "addr=127.0.0.1,clientaddr=127.0.0.1,vers="+version))
	}
	mount("/mnt/a", "4.2")
	require.NoError(t, os.WriteFile("/mnt/a/before", make([]byte, 5000), 0o644))
	g := open(t, fsacct.OpenNFS, fsacct.Config{})
	meter := start(t, g)

	require.NoError(t, os.WriteFile("/mnt/a/sub/file", make([]byte, 100_000), 0o644))
	direct, err := os.OpenFile("/mnt/a/sub/file", os.O_RDWR|unix.O_DIRECT, 0)
	require.NoError(t, err)
	_, err = direct.Read(make([]byte, 4096))
	require.NoError(t, err)
	_, err = direct.Write(make([]byte, 8192))
	require.NoError(t, err)
	require.NoError(t, direct.Close())
	assert.Equal(t, procfsTotals(t, "/proc", os.Getpid()), gather(t, g, "nfs"))

	const bound = "/mnt/bound - here"
	require.NoError(t, os.Mkdir(bound, 0o755))
	require.NoError(t, unix.Mount("/mnt/a/sub", bound, "", unix.MS_BIND, ""))
	mount("/mnt/again", "4.2")
	_, err = os.ReadFile(bound + "/file")
	require.NoError(t, err)
	report := read(t, meter)
	assert.Len(t, report.Mounts, 1, "three mounts share one set of counters")
	assert.EqualValues(t, 104_096, report.Total.ReadBytes)
	assert.EqualValues(t, 108_192, report.Total.WriteBytes)
	assert.NotZero(t, report.Total.Reads)
	assert.NotZero(t, report.Total.Writes)

	require.NoError(t, unix.Unmount("/mnt/a", 0))
	require.NoError(t, unix.Unmount("/mnt/again", 0))
	report = read(t, meter)
	assert.Zero(t, report.Delta, "the bind mount carries on")
	assert.Zero(t, report.Gaps)

	state, err := meter.State()
	require.NoError(t, err)
	require.NoError(t, unix.Unmount(bound, 0))
	mount("/mnt/a", "4.1")
	require.NoError(t, os.WriteFile("/mnt/a/after", make([]byte, 8), 0o644))
	meter, err = open(t, fsacct.OpenNFS, fsacct.Config{}).Restore(state)
	require.NoError(t, err)
	report = read(t, meter)
	assert.EqualValues(t, 108_200, report.Total.WriteBytes)
	assert.True(t, report.Gap)

	// The next mount gets the same device number, and soon a greater age and greater counters.
	// Only real time ages a mount, and a longer sleep does no harm.
	time.Sleep(2 * time.Second)
	assert.False(t, read(t, meter).Gap)
	require.NoError(t, unix.Unmount("/mnt/a", 0))
	mount("/mnt/a", "4.1")
	require.NoError(t, os.WriteFile("/mnt/a/after", make([]byte, 1000), 0o644))
	time.Sleep(4 * time.Second)
	report = read(t, meter)
	assert.EqualValues(t, 1000, report.Delta.WriteBytes)
	assert.True(t, report.Gap)
}

func TestKernelHasNoLustre(t *testing.T) {
	if os.Getenv("KERNEL_LAB") == "" {
		t.Skip("needs kernel-lab")
	}
	require.NoError(t, unix.Mount("none", "/sys/kernel/debug", "debugfs", 0, ""))
	_, err := fsacct.OpenLustre(fsacct.Config{})
	assert.ErrorIs(t, err, fsacct.ErrNoFileSystem)
	asOrdinaryUser(t, t.TempDir(), func() {
		_, err := fsacct.OpenLustre(fsacct.Config{})
		assert.ErrorIs(t, err, fsacct.ErrNoFileSystem, "although debugfs is closed")
	})
}

// This comes last, because a lockdown cannot be undone.
func TestKernelLockdownAdvice(t *testing.T) {
	if os.Getenv("KERNEL_LAB") == "" {
		t.Skip("needs kernel-lab")
	}
	debugfs, securityfs, root := "/mnt/debugfs", "/sys/kernel/security", t.TempDir()
	require.NoError(t, os.MkdirAll(debugfs, 0o700))
	require.NoError(t, unix.Mount("none", debugfs, "debugfs", 0, ""))
	require.NoError(t, unix.Mount("none", securityfs, "securityfs", 0, ""))
	require.NoError(t, os.WriteFile(securityfs+"/lockdown", []byte("integrity"), 0))

	// Any writable file of debugfs is refused as stats is.
	stats := filepath.Join(root, statsFile)
	require.NoError(t, os.MkdirAll(filepath.Dir(stats), 0o755))
	require.NoError(t, os.Symlink(debugfs+"/fault_around_bytes", stats))
	_, err := fsacct.OpenLustre(fsacct.Config{Root: root})
	assert.ErrorContains(t, err, "kernel lockdown")
	assert.NotContains(t, err.Error(), "run as root")
}
