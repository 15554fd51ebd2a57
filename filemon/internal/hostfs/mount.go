package hostfs

import (
	"bytes"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/jobstep/jobstep/filemon/internal/lustre"
)

// Mount is one entry of the mount table.
type Mount struct {
	ID             int
	Point          string
	LazyAccessTime bool // a read may leave the access time as it is

	Remote    bool   // calls may wait for a server, or for a FUSE daemon
	NFS, NFS4 bool   // NFS4 implies NFS
	Lustre    string // the file system's name, on a Lustre client
}

// localTypes are the file systems that are known not to be Remote.
var localTypes = []string{
	"bcachefs", "btrfs", "cgroup", "cgroup2", "devpts", "devtmpfs", "erofs", "ext2", "ext3", "ext4", "f2fs",
	"hugetlbfs", "overlay", "proc", "ramfs", "rootfs", "squashfs", "sysfs", "tmpfs", "vfat", "xfs", "zfs",
}

type entry struct {
	Mount
	parent int
}

// mountEntries parses a line at a time, as one odd mount, such as a user's with
// a very long path, must not hide all the others.
func mountEntries(table []byte) []entry {
	var entries []entry
	for line := range bytes.Lines(table) {
		parsed, err := mountinfo.GetMountsFromReader(bytes.NewReader(line), nil)
		if err == nil && len(parsed) == 1 && strings.HasPrefix(parsed[0].Mountpoint, "/") {
			entries = append(entries, entry{describe(parsed[0]), parsed[0].Parent})
		}
	}
	return entries
}

func describe(info *mountinfo.Info) Mount {
	mount := Mount{
		ID: info.ID, Point: Tidy(info.Mountpoint),
		Remote: !slices.Contains(localTypes, info.FSType),
		NFS:    info.FSType == "nfs" || info.FSType == "nfs4",
		NFS4:   info.FSType == "nfs4",
	}
	if info.FSType == "lustre" {
		mount.Lustre = lustre.FSName(info.Source)
	}
	// Reads from a client's cache never reach the server.
	cachesReads := mount.NFS || info.FSType == "lustre"
	mount.LazyAccessTime = cachesReads || slices.ContainsFunc(strings.Split(info.Options, ","), skipsAccessTime)
	return mount
}

func skipsAccessTime(option string) bool {
	return option == "noatime" || option == "relatime" || option == "ro"
}
