package fsacct

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"

	"github.com/jobstep/jobstep/internal/kerneltext"
)

// nfsBlock is one NFS mount in mountstats, which has no ID for it:
//
//	device server:/home mounted on /home with fstype nfs4 statvers=1.1
//		age:	13968
//		events:	four numbers, OPENS, and more
//		bytes:	NORMAL_READ NORMAL_WRITTEN DIRECT_READ DIRECT_WRITTEN SERVER_READ SERVER_WRITTEN and two more
//		        READ: OPERATIONS and seven or eight more
type nfsBlock struct {
	Mount
	mountPoint                        string
	isVersion4                        bool
	bytesLines, readLines, writeLines int
}

// parseMountstats returns the NFS mounts in order. A bad one has its Err set.
func parseMountstats(data []byte) ([]nfsBlock, error) {
	var blocks []nfsBlock
	var anyMount, inNFS bool
	for number := 1; len(data) > 0; number++ {
		var line []byte
		line, data, _ = cutLine(data)
		if !isMountHeader(line) {
			if inNFS {
				blocks[len(blocks)-1].take(number, line)
			}
			continue
		}
		export, mountPoint, fsType, ok := parseMountHeader(line)
		if !ok {
			// It could be an NFS mount, which would seem to have gone.
			return nil, fmt.Errorf("%w: line %d: %.100q", ErrMalformed, number, line)
		}
		anyMount = true
		inNFS = string(fsType) == "nfs" || string(fsType) == "nfs4"
		if inNFS {
			blocks = append(blocks, nfsBlock{
				Mount: Mount{Name: unescapeMount(export)}, mountPoint: unescapeMount(mountPoint), isVersion4: string(fsType) == "nfs4",
			})
		}
	}
	if !anyMount {
		return nil, fmt.Errorf("%w: it lists no mount of any type", ErrMalformed)
	}
	for i := range blocks {
		b := &blocks[i]
		complete := b.bytesLines == 1 && b.readLines == 1 && b.writeLines == 1
		if b.Err == nil && !complete {
			b.Err = fmt.Errorf("%w: the mount on %.200q needs one each of the lines bytes, READ and WRITE", ErrMalformed, b.mountPoint)
		}
	}
	return blocks, nil
}

func isMountHeader(line []byte) bool {
	first, rest := cutField(line)
	if string(first) == "no" {
		first, _ = cutField(rest)
	}
	return string(first) == "device"
}

// cleanEnd is for the end of a line, where there is no name that a user chose.
func cleanEnd(end []byte) []byte { return bytes.TrimSpace(kerneltext.Clean(end)) }

// parseMountHeader reads "device D mounted on P with fstype T". The kernel
// escapes spaces and newlines in D and P, so no user's mount can pose as another.
// D can be empty or missing.
func parseMountHeader(line []byte) (export, mountPoint, fsType []byte, ok bool) {
	device, rest, hasMountPoint := bytes.Cut(line, []byte(" mounted on "))
	mountPoint, rest, hasType := bytes.Cut(rest, []byte(" with fstype "))
	_, export = cutField(device)
	fsType, _ = cutField(cleanEnd(rest))
	return bytes.TrimSpace(export), mountPoint, fsType, hasMountPoint && hasType && len(fsType) > 0
}

// take reads one line of the block. The first bad one sets Err.
func (b *nfsBlock) take(number int, line []byte) {
	sound := true
	switch key, values := cutField(line); string(key) {
	case "age:":
		var seconds uint64
		seconds, _, sound = cutUint(cleanEnd(values))
		b.Age = time.Duration(min(seconds, 1<<32))*time.Second + 1 // never zero, which is "unknown"
	case "bytes:":
		b.bytesLines++
		sound = b.takeBytes(cleanEnd(values))
	case "READ:":
		b.readLines++
		sound = addOperations(&b.Counters.Reads, cleanEnd(values))
	case "READ_PLUS:":
		sound = addOperations(&b.Counters.Reads, cleanEnd(values))
	case "WRITE:":
		b.writeLines++
		sound = addOperations(&b.Counters.Writes, cleanEnd(values))
	case "events:":
		// These are the opens that no request stands for: all of NFS 3's, and those of directories.
		for range 4 {
			_, values = cutField(values)
		}
		sound = addOperations(&b.metadata.Opens, cleanEnd(values))
	case "OPEN:", "OPEN_NOATTR:":
		sound = addOperations(&b.metadata.Opens, cleanEnd(values))
	case "GETATTR:":
		sound = addOperations(&b.metadata.Stats, cleanEnd(values))
	case "REMOVE:", "RMDIR:":
		sound = addOperations(&b.metadata.Removes, cleanEnd(values))
	case "MKDIR:", "RENAME:", "LINK:", "SYMLINK:":
		sound = addOperations(&b.metadata.NameChanges, cleanEnd(values))
	case "CREATE:":
		if b.isVersion4 { // it makes a directory there, and in NFS 3 a file
			sound = addOperations(&b.metadata.NameChanges, cleanEnd(values))
		}
	}
	if !sound && b.Err == nil {
		b.Err = badLine(number, line)
	}
}

func (b *nfsBlock) takeBytes(values []byte) (sound bool) {
	var n [8]uint64
	for i := range n {
		n[i], values, sound = cutUint(values)
		if !sound {
			return false
		}
	}
	b.Counters.ReadBytes, b.Counters.WriteBytes = saturatingAdd(n[0], n[2]), saturatingAdd(n[1], n[3])
	b.network, b.hasNetwork = byteCounts{n[4], n[5]}, true
	return true
}

func addOperations(to *uint64, values []byte) (sound bool) {
	n, rest, ok := cutUint(values)
	_, _, followed := cutUint(rest) // or the line may be cut inside the number
	*to = saturatingAdd(*to, n)
	return ok && followed
}

// nfsDevice is one NFS mount in mountinfo.
type nfsDevice struct{ number, mountPoint string }

// parseMountinfo returns the NFS mounts in order. It parses each line alone, so
// that an odd mount of another type, which any user can make, spoils nothing.
func parseMountinfo(data []byte) []nfsDevice {
	var devices []nfsDevice
	for line := range bytes.Lines(data) {
		if !bytes.Contains(line, []byte(" - nfs")) {
			continue
		}
		// A line that is refused shows as a difference from mountstats.
		mounts, _ := mountinfo.GetMountsFromReader(bytes.NewReader(line), mountinfo.FSTypeFilter("nfs", "nfs4"))
		for _, m := range mounts {
			devices = append(devices, nfsDevice{fmt.Sprintf("%d:%d", m.Major, m.Minor), m.Mountpoint})
		}
	}
	return devices
}

// unescapeMount undoes the kernel's "\040" for a space, and the like.
func unescapeMount(text []byte) string {
	var plain strings.Builder
	for i := 0; i < len(text); i++ {
		c := text[i]
		if c == '\\' && i+4 <= len(text) {
			if n, err := strconv.ParseUint(string(text[i+1:i+4]), 8, 8); err == nil {
				c, i = byte(n), i+3
			}
		}
		plain.WriteByte(c)
	}
	return plain.String()
}
