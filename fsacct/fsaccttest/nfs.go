package fsaccttest

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
)

// NewNFS returns a tree with a mount table that has no NFS mounts yet.
func NewNFS(tb testing.TB) *Tree {
	tb.Helper()
	t := newTree(tb, &nfsFormat{})
	t.format.publish(t, nil)
	return t
}

type nfsFormat struct {
	mountinfo string // as last written
}

func (f *nfsFormat) publish(t *Tree, _ *Mount) {
	var stats, info strings.Builder
	stats.WriteString("device /dev/sda1 mounted on / with fstype ext4\ndevice nfsd mounted on /proc/fs/nfsd with fstype nfsd\n")
	info.WriteString("20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n21 20 0:27 / /proc/fs/nfsd rw - nfsd nfsd rw\n")
	escape := strings.NewReplacer(" ", `\040`, "\t", `\011`, "\n", `\012`, `\`, `\134`)
	for _, m := range t.mounts {
		export, c := escape.Replace(m.name), m.counters
		fmt.Fprintf(&info, "%d 20 0:%d / /mnt/%d rw,relatime shared:7 - nfs4 %s rw,vers=4.2\n", 100+m.serial, 100+m.instance, m.serial, export)

		// A quarter of the bytes are direct I/O, and half go to the server.
		byteCounts := fmt.Sprint(c.ReadBytes-c.ReadBytes/4, c.WriteBytes-c.WriteBytes/4, c.ReadBytes/4, c.WriteBytes/4,
			c.ReadBytes/2, c.WriteBytes/2, c.ReadBytes>>13, c.WriteBytes>>13)
		if m.corrupt {
			byteCounts = "many"
		}
		fmt.Fprintf(&stats, nfsBlock, export, m.serial, m.age, byteCounts, c.Reads, c.Writes,
			m.metadata.Opens, m.metadata.Stats, m.metadata.Removes, m.metadata.NameChanges)
	}
	if info.String() == f.mountinfo {
		t.write("proc/self/mountstats", stats.String())
		return
	}
	// The two tables must change together, so proc/self is a link that moves on.
	f.mountinfo = info.String()
	pid := strconv.Itoa(t.next())
	t.write("proc/"+pid+"/mountinfo", info.String())
	t.write("proc/"+pid+"/mountstats", stats.String())
	t.must(os.Symlink(pid, t.path("incoming")))
	t.must(os.Rename(t.path("incoming"), t.path("proc/self")))
}

const nfsBlock = `device %s mounted on /mnt/%d with fstype nfs4 statvers=1.1
	opts:	rw,vers=4.2,rsize=1048576,wsize=1048576,hard,proto=tcp,sec=sys
	age:	%d
	sec:	flavor=1,pseudoflavor=1
	events:	0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0
	bytes:	%s
	RPC iostats version: 1.1  p/v: 100003/4 (nfs)
	xprt:	tcp 832 0 1 0 11 64 64 0 64 0 2 0 0
	per-op statistics
	        NULL: 1 1 0 44 24 0 0 0 0
	        READ: %[5]d %[5]d 0 0 0 0 0 0 0
	       WRITE: %[6]d %[6]d 0 0 0 0 0 0 0
	        OPEN: %[7]d %[7]d 0 0 0 0 0 0 0
	     GETATTR: %[8]d %[8]d 0 0 0 0 0 0 0
	      REMOVE: %[9]d %[9]d 0 0 0 0 0 0 0
	      RENAME: %[10]d %[10]d 0 0 0 0 0 0 0
	     READDIR: 9 9 0 1800 5400 0 3 3 0
	    READLINK: 2 2 0 360 260 0 1 1 0

`
