package hostfs

import (
	"os"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const table = `22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw
23 22 0:30 / /mnt/a/deep rw - tmpfs tmpfs rw
24 22 0:31 / /mnt/a rw - nfs4 server:/a rw
25 22 0:32 / /stack rw,noatime - tmpfs tmpfs rw
26 25 0:33 / /stack/hidden rw - tmpfs tmpfs rw
27 25 0:34 / /stack rw,nodiratime - tmpfs tmpfs rw
28 27 0:35 / /stack/a\040-\040b\134040 ro master:2 unbindable - fuse.sshfs  rw
nonsense
30 22 0:25 / /mdt rw - lustre lustre-wbcfs rw,svname=lab-fs-MDT0000
35 22 2103:616044 / /l rw - lustre 192.0.2.1@tcp:/lab-fs/sub rw,flock
`

func TestFind(t *testing.T) {
	tree := buildTree(mountEntries([]byte(table)))
	for name, want := range map[string]Mount{
		"/":                  {ID: 22, Point: "/", LazyAccessTime: true},
		"/mnt/ab":            {ID: 22, Point: "/", LazyAccessTime: true},
		"/mnt/a/deep/f":      {ID: 24, Point: "/mnt/a", LazyAccessTime: true, Remote: true, NFS: true, NFS4: true},
		"/mnt/a/../../stack": {ID: 24, Point: "/mnt/a", LazyAccessTime: true, Remote: true, NFS: true, NFS4: true},
		"/stack/hidden/f":    {ID: 27, Point: "/stack"},
		`/stack/a - b\040/f`: {ID: 28, Point: `/stack/a - b\040`, LazyAccessTime: true, Remote: true},
		"/mdt":               {ID: 30, Point: "/mdt", LazyAccessTime: true, Remote: true},
		"/l/f":               {ID: 35, Point: "/l", LazyAccessTime: true, Remote: true, Lustre: "lab-fs"},
	} {
		require.Equal(t, want, tree.find(name), name)
	}

	chroot := buildTree(mountEntries([]byte("5 4 0:1 / /proc rw - proc proc rw\n")))
	require.Equal(t, -1, chroot.find("/home").ID)
	require.Equal(t, 5, chroot.find("/proc/1").ID)
}

func FuzzMountinfo(f *testing.F) {
	f.Add(table, "/stack/hidden")
	f.Fuzz(func(t *testing.T, text, name string) {
		entries := mountEntries([]byte(text))
		name = Tidy("/" + name)
		point := buildTree(entries).find(name).Point
		require.True(t, point == "/" || strings.HasPrefix(name+"/", point+"/"), "%q is not under %q", name, point)
	})
}

func FuzzJoin(f *testing.F) {
	f.Add("a/b", "../.././..x//../c/.")
	f.Fuzz(func(t *testing.T, dir, rest string) {
		dir = path.Clean("/" + dir)
		joined := join(dir, rest)
		require.Equal(t, path.Join(dir, rest), path.Clean(joined))
		require.Equal(t, Tidy(joined), joined)
	})
}

// FuzzProbe compares our resolution of a path with the kernel's, with and
// without the system calls that older kernels lack, and with and without children.
func FuzzProbe(f *testing.F) {
	root := f.TempDir()
	require.NoError(f, os.MkdirAll(root+"/d/e", 0o755))
	require.NoError(f, os.WriteFile(root+"/d/f", []byte("abc"), 0o644))
	for link, target := range map[string]string{
		"a": root + "/d/e", "r": "d/e/../f", "d/u": "..", "d/e/s": "../../r", "l": "l", "n": "nowhere", "c": "a/./",
	} {
		require.NoError(f, os.Symlink(target, root+"/"+link))
	}
	for _, seed := range []string{"", "d/f", "a/../f", "c/s", "d/u/d/u/r", "l", "l/x", "n", "n/..", "r/x", "r/..", "d/e/../..", "a/x"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, rest string) {
		name := Tidy(root + "/" + rest)
		if len(rest) > 40 || strings.ContainsRune(rest, 0) || strings.Count(rest, "..") > 2 {
			return
		}
		var want unix.Stat_t
		wantErr := unix.Stat(name, &want)
		for _, mode := range []struct{ old, remote bool }{{false, false}, {true, false}, {false, true}, {true, true}} {
			p := Prober{noOpenat2: mode.old, noStatx: mode.old}
			state, err := resolve(&p, name, mode.remote)
			p.Release()
			require.Equal(t, wantErr, err, name)
			require.Equal(t, want.Ino, state.Inode, name)
			if want.Mode&unix.S_IFMT == unix.S_IFREG {
				require.Equal(t, want.Size, state.Size)
				require.EqualValues(t, want.Mtim.Nsec, state.ModNsec)
			}
		}
	})
}

func resolve(p *Prober, name string, remote bool) (State, error) {
	for range 100 {
		state, instead, err := p.Probe(Query{Path: name, Remote: remote})
		if instead == "" {
			return state, err
		}
		name = instead
	}
	return State{}, unix.ELOOP
}

func TestRoot(t *testing.T) {
	var want unix.Stat_t
	require.NoError(t, unix.Stat("/", &want))
	var p Prober
	defer p.Release()
	for _, name := range []string{"/", "/..", "/proc/../.."} {
		state, err := resolve(&p, name, false)
		require.NoError(t, err)
		require.Equal(t, want.Ino, state.Inode)
	}
}

func TestDirectoryIsSharedOnlyWithinARound(t *testing.T) {
	dir := t.TempDir() + "/d"
	require.NoError(t, os.MkdirAll(dir+"/f", 0o755))
	var p Prober
	defer p.Release()
	query := Query{Path: dir + "/f"}
	require.Zero(t, testing.AllocsPerRun(10, func() {
		query.Round++
		if _, _, err := p.Probe(query); err != nil {
			t.Error(err)
		}
	}))
	require.NoError(t, os.Rename(dir, dir+".old"))
	query.Round++
	_, _, err := p.Probe(query)
	require.ErrorIs(t, err, unix.ENOENT)
}
