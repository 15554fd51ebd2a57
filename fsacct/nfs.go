package fsacct

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
)

// maxMountTableSize is room for some 10,000 NFS mounts.
const maxMountTableSize = 64 << 20

// OpenNFS returns the Gatherer for the NFS mounts in the caller's mount
// namespace. Its bytes are those that applications read and wrote, cache hits
// included; its reads and writes are READ, READ_PLUS and WRITE requests sent to
// the server. Errors match [ErrNoFileSystem] or [fs.ErrPermission].
func OpenNFS(cfg Config) (*Gatherer, error) {
	reader := &nfsReader{statsPath: cfg.path("proc/self/mountstats"), infoPath: cfg.path("proc/self/mountinfo")}
	return OpenGatherer(context.Background(), "nfs", reader, cfg)
}

type nfsReader struct {
	statsPath, infoPath string
	text                bytes.Buffer
	guessed             map[nfsPlace]string // the IDs of the previous reading, without mountinfo
}

var errMountsChanged = errors.New("the two list different NFS mounts")

func (r *nfsReader) ReadMounts(_ context.Context, mounts []Mount) ([]Mount, error) {
	var blocks []nfsBlock
	err := errMountsChanged
	for try := 0; try < 5 && errors.Is(err, errMountsChanged); try++ {
		blocks, err = r.readBlocks()
	}
	if err != nil {
		return mounts, err
	}
	for _, b := range blocks {
		if b.Err != nil {
			b.Err = &fs.PathError{Op: "read", Path: r.statsPath, Err: b.Err}
		}
		mounts = append(mounts, b.Mount)
	}
	return mounts, nil
}

func (r *nfsReader) readBlocks() ([]nfsBlock, error) {
	text, err := r.readFile(r.statsPath)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w: there is no %s", ErrNoFileSystem, r.statsPath)
	} else if err != nil {
		return nil, err
	}
	blocks, err := parseMountstats(text)
	if err != nil {
		return nil, &fs.PathError{Op: "read", Path: r.statsPath, Err: err}
	}

	// Only the device number shows which mounts share their counters. The
	// counters themselves move between one block and the next.
	text, err = r.readFile(r.infoPath)
	if errors.Is(err, fs.ErrNotExist) {
		r.guessIDs(blocks)
		return blocks, nil
	} else if err != nil {
		return nil, err
	}
	devices := parseMountinfo(text)
	if !slices.EqualFunc(blocks, devices, func(b nfsBlock, d nfsDevice) bool { return b.mountPoint == d.mountPoint }) {
		return nil, fmt.Errorf("%s and %s: %w", r.statsPath, r.infoPath, errMountsChanged)
	}
	for i := range blocks {
		blocks[i].ID = devices[i].number
	}
	return blocks, nil
}

// readFile returns text that lasts until its next call.
func (r *nfsReader) readFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	r.text.Reset()
	if _, err := r.text.ReadFrom(io.LimitReader(file, maxMountTableSize+1)); err != nil {
		return nil, err
	}
	if r.text.Len() > maxMountTableSize {
		return nil, fmt.Errorf("read %s: %w: larger than %d MiB", path, ErrMalformed, maxMountTableSize>>20)
	}
	// Not plainText: a user may put a carriage return in the name of a mount.
	return bytes.TrimPrefix(r.text.Bytes(), []byte(byteOrderMark)), nil
}

type nfsPlace struct{ export, mountPoint string }

// guessIDs serves a hand-made tree that has no mountinfo. There, equal counters
// on the same export, or on a directory within it, make a bind mount.
func (r *nfsReader) guessIDs(blocks []nfsBlock) {
	guessed := map[nfsPlace]string{}
	for i := range blocks {
		b := &blocks[i]
		place := nfsPlace{b.Name, b.mountPoint}
		b.ID = r.guessed[place] // it keeps its ID if the mount that it was bound to goes
		if b.ID == "" {
			b.ID = b.Name + " on " + b.mountPoint
			if j := slices.IndexFunc(blocks[:i], b.looksBoundTo); j >= 0 {
				b.ID = blocks[j].ID
			}
		}
		guessed[place] = b.ID
	}
	r.guessed = guessed
}

func (b *nfsBlock) looksBoundTo(other nfsBlock) bool {
	within := func(dir, parent string) bool { return strings.HasPrefix(dir+"/", strings.TrimSuffix(parent, "/")+"/") }
	return b.Counters == other.Counters && b.Age == other.Age && (within(b.Name, other.Name) || within(other.Name, b.Name))
}
