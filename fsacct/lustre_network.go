package fsacct

import (
	"bytes"
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"
)

// A mount has a device for each OST, whose stats file counts the bytes that cross
// the network. Releases differ in which of these has it.
const (
	targetsDebugfsDir = "sys/kernel/debug/lustre/osc"
	targetsProcDir    = "proc/fs/lustre/osc"
)

// addNetworkBytes sums the targets of each mount of this round. A mount with one
// that cannot be read gets no sum, which would seem to leap at the next reading.
func (r *lustreReader) addNetworkBytes(mounts []Mount) {
	allListed := true
	for i := range r.targetDirs {
		d := &r.targetDirs[i]
		dir, err := d.file.open(unix.AT_FDCWD, d.path, unix.O_DIRECTORY, false)
		if err == nil {
			err = eachSubdirectory(dir, r.dirents, func(device []byte, _ uint64) { r.addTarget(dir, device, mounts) })
		}
		outOfSight := d.file.absent || errors.Is(err, fs.ErrPermission)
		allListed = allListed && (err == nil || outOfSight)
	}
	for _, m := range r.known {
		if m.round == r.round && (!allListed || m.targetFailed == r.round) {
			mounts[m.position].hasNetwork = false
		}
	}
}

// addTarget reads "<fsname>-OST<hex>-osc-<instance>" for the mount "<fsname>-<instance>".
// There may be thousands, so their files are not held open.
func (r *lustreReader) addTarget(dir int, device []byte, mounts []Mount) {
	target, instance, _ := bytes.Cut(device, []byte("-osc-"))
	fsNameEnd := bytes.LastIndexByte(target, '-') + 1
	r.name = append(append(r.name[:0], target[:fsNameEnd]...), instance...)
	m := r.known[string(r.name)]
	if m == nil || m.round != r.round {
		return
	}

	r.name = append(append(r.name[:0], device...), "/stats\x00"...)
	var stats lustreStats
	fd, err := openAt(dir, r.name, 0)
	if err == nil {
		stats, err = r.readOpenStats(fd)
		_ = unix.Close(fd) // it was only read
	}
	switch mount := &mounts[m.position]; {
	case err == nil:
		mount.network = mount.network.plus(byteCounts{stats.counters.ReadBytes, stats.counters.WriteBytes})
		mount.hasNetwork = true
	case !errors.Is(err, unix.ENOENT):
		m.targetFailed = r.round
	}
}
