package fsacct_test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/fsacct"
)

// A flag, because no variable reaches the guest. See .ci/steps/30-fsacct.
var nfsModules = flag.String("nfs-modules", "", "directory that holds the NFS modules of kernel-lab's kernel")

// serveNFS starts the guest kernel's NFS server on loopback with a tmpfs as its
// root. It fills the kernel's export caches as mountd would.
func serveNFS(t *testing.T) {
	for _, name := range strings.Fields("sunrpc grace lockd nfs_acl auth_rpcgss netfs fscache nfs dns_resolver nfsv4 nfsd") {
		image, err := os.ReadFile(filepath.Join(*nfsModules, name+".ko"))
		require.NoError(t, err)
		require.NoError(t, unix.InitModule(image, ""), name)
	}
	require.NoError(t, os.Mkdir("/export", 0o777))
	require.NoError(t, unix.Mount("tmpfs", "/export", "tmpfs", 0, ""))
	require.NoError(t, os.Mkdir("/export/sub", 0o777))
	require.NoError(t, unix.Mount("nfsd", "/proc/fs/nfsd", "nfsd", 0, ""))
	const insecure, noSubtreeCheck, hasFSID = 0x2, 0x400, 0x2000
	expiry := time.Now().Add(time.Hour).Unix()
	for _, w := range [][2]string{
		{"/proc/net/rpc/auth.unix.ip/channel", fmt.Sprintf("nfsd 127.0.0.1 %d lab", expiry)},
		{"/proc/net/rpc/nfsd.export/channel", fmt.Sprintf("lab /export %d %d 0 0 0", expiry, insecure|noSubtreeCheck|hasFSID)},
		{"/proc/net/rpc/nfsd.fh/channel", fmt.Sprintf(`lab 1 \x00000000 %d /export`, expiry)},
		{"/proc/fs/nfsd/versions", "-3 +4"},
		{"/proc/fs/nfsd/nfsv4gracetime", "10"},
		{"/proc/fs/nfsd/portlist", "tcp 2049"},
		{"/proc/fs/nfsd/threads", "2"},
	} {
		require.NoError(t, os.WriteFile(w[0], []byte(w[1]+"\n"), 0))
	}
}

func TestKernelNFS(t *testing.T) {
	if os.Getenv("KERNEL_LAB") == "" || *nfsModules == "" {
		t.Skip("needs kernel-lab and -nfs-modules")
	}
	serveNFS(t)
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
