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
	"time"

	"github.com/jobstep/jobstep/internal/kerneltext"
)

// maxMountTableSize is room for some 10,000 NFS mounts.
const maxMountTableSize = 64 << 20

// OpenNFS returns the Gatherer for the NFS mounts in the caller's mount
// namespace. Its bytes are those that applications read and wrote, cache hits
// included; its reads and writes are READ, READ_PLUS and WRITE requests sent to
// the server. Errors match [ErrNoFileSystem] or [fs.ErrPermission].
func OpenNFS(cfg Config) (*Gatherer, error) {
	reader := &nfsReader{statsPath: cfg.path("proc/self/mountstats"), infoPath: cfg.path("proc/self/mountinfo"), uptimePath: cfg.path("proc/uptime")}
	return OpenGatherer(context.Background(), "nfs", reader, cfg)
}

type nfsReader struct {
	statsPath, infoPath, uptimePath string
	text                            bytes.Buffer
}

var errMountsChanged = errors.New("the two list different NFS mounts")

func (r *nfsReader) ReadMounts(_ context.Context, mounts []Mount) ([]Mount, error) {
	var blocks []nfsBlock
	before := r.uptime()
	err := errMountsChanged
	for try := 0; try < 5 && errors.Is(err, errMountsChanged); try++ {
		blocks, err = r.readBlocks()
	}
	if err != nil {
		return mounts, err
	}
	after := r.uptime()
	for _, b := range blocks {
		b.uptimeBefore, b.uptimeAfter = before, after
		if b.Err != nil {
			b.Err = &fs.PathError{Op: "read", Path: r.statsPath, Err: b.Err}
		}
		mounts = append(mounts, b.Mount)
	}
	return mounts, nil
}

func (*nfsReader) readsMetadata() {}

// uptime is the clock beside which the mounts' ages are judged. It is the tree's
// own, or 0, because the ages in a hand-made tree do not follow ours.
func (r *nfsReader) uptime() time.Duration {
	text, err := r.readFile(r.uptimePath)
	if err != nil {
		return 0
	}
	seconds, _ := cutField(text)
	uptime, _ := time.ParseDuration(string(seconds) + "s")
	return uptime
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
		// Only a tree made by hand lacks the file.
		for i, b := range blocks {
			blocks[i].ID = b.Name + " on " + b.mountPoint
		}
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
	return kerneltext.TrimMark(r.text.Bytes()), nil
}
