package fsacct

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"
	"time"
)

// nfsBlock is one NFS mount in mountstats, which has no ID for it:
//
//	device server:/home mounted on /home with fstype nfs4 statvers=1.1
//		age:	13968
//		bytes:	NORMAL_READ NORMAL_WRITTEN DIRECT_READ DIRECT_WRITTEN and four more
//		        READ: OPERATIONS and seven or eight more
type nfsBlock struct {
	Mount
	mountPoint string
	hasBytes   bool
	hasOps     [2]bool // READ, WRITE
}

// parseMountstats returns the NFS mounts in order. A bad one has its Err set.
func parseMountstats(data []byte) ([]nfsBlock, error) {
	var blocks []nfsBlock
	var anyMount, inNFS bool
	for number := 1; len(data) > 0; number++ {
		var line []byte
		line, data, _ = cutLine(data)
		key, values := cutField(line)
		if string(key) == "device" || string(key) == "no" && bytes.HasPrefix(values, []byte(" device ")) {
			export, mountPoint, fsType, ok := parseMountHeader(line)
			if !ok {
				// It could be an NFS mount, which would seem to have gone.
				return nil, fmt.Errorf("%w: line %d: %.100q", ErrMalformed, number, line)
			}
			if anyMount, inNFS = true, isNFS(fsType); inNFS {
				blocks = append(blocks, nfsBlock{Mount: Mount{Name: unescapeMount(export)}, mountPoint: unescapeMount(mountPoint)})
			}
		} else if inNFS {
			if b := &blocks[len(blocks)-1]; !b.take(key, values) && b.Err == nil {
				b.Err = fmt.Errorf("%w: line %d is cut short, garbled or repeated: %.100q", ErrMalformed, number, line)
			}
		}
	}
	if !anyMount {
		return nil, fmt.Errorf("%w: it lists no mount of any type", ErrMalformed)
	}
	for i := range blocks {
		if b := &blocks[i]; b.Err == nil && (!b.hasBytes || !b.hasOps[0] || !b.hasOps[1]) {
			b.Err = fmt.Errorf("%w: the mount on %.200q lacks its bytes, READ or WRITE line", ErrMalformed, b.mountPoint)
		}
	}
	return blocks, nil
}

// parseMountHeader reads "device D mounted on P with fstype T". The kernel
// escapes spaces and newlines in D and P, so no user's mount can pose as another.
// D can be empty or missing.
func parseMountHeader(line []byte) (export, mountPoint, fsType []byte, ok bool) {
	device, rest, hasMountPoint := bytes.Cut(line, []byte(" mounted on "))
	mountPoint, rest, hasType := bytes.Cut(rest, []byte(" with fstype "))
	_, export = cutField(device)
	fsType, _ = cutField(rest)
	return bytes.TrimSpace(export), mountPoint, fsType, hasMountPoint && hasType && len(fsType) > 0
}

func isNFS(fsType []byte) bool { return string(fsType) == "nfs" || string(fsType) == "nfs4" }

// take reads one line of the block, and reports whether it was sound.
func (b *nfsBlock) take(key, values []byte) bool {
	c := &b.Counters
	switch string(key) {
	case "age:":
		seconds, _, ok := cutUint(values)
		b.Age = time.Duration(min(seconds, 1<<32))*time.Second + 1 // never zero, which is "unknown"
		return ok
	case "bytes:":
		var n [8]uint64
		for i := range n {
			var ok bool
			if n[i], values, ok = cutUint(values); !ok {
				return false
			}
		}
		c.ReadBytes, c.WriteBytes = saturatingAdd(n[0], n[2]), saturatingAdd(n[1], n[3])
		return setOnce(&b.hasBytes)
	case "READ:":
		return addOperations(&c.Reads, values) && setOnce(&b.hasOps[0])
	case "READ_PLUS:":
		return addOperations(&c.Reads, values)
	case "WRITE:":
		return addOperations(&c.Writes, values) && setOnce(&b.hasOps[1])
	}
	return true
}

func addOperations(to *uint64, values []byte) bool {
	n, rest, ok := cutUint(values)
	_, _, followed := cutUint(rest) // or the line may be cut inside the number
	*to = saturatingAdd(*to, n)
	return ok && followed
}

func setOnce(flag *bool) (first bool) {
	first, *flag = !*flag, true
	return first
}

// nfsDevice is one NFS mount in mountinfo.
type nfsDevice struct{ number, mountPoint string }

// parseMountinfo returns the NFS mounts in order, from lines of the form
// "ID PARENT MAJOR:MINOR ROOT MOUNT_POINT OPTIONS... - TYPE ...".
func parseMountinfo(data []byte) []nfsDevice {
	var devices []nfsDevice
	for line := range bytes.Lines(data) {
		mount, rest, _ := bytes.Cut(line, []byte(" - "))
		if fsType, _ := cutField(rest); !isNFS(fsType) {
			continue
		}
		if fields := bytes.SplitN(mount, []byte{' '}, 6); len(fields) == 6 {
			devices = append(devices, nfsDevice{string(fields[2]), unescapeMount(fields[4])})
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
