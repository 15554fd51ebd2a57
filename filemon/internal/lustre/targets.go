// Package lustre reads a Lustre client's view of its targets. That never
// touches the file system, so it works during an outage.
package lustre

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/jobstep/jobstep/internal/kerneltext"
)

// maxFileSize is far more than any of a target's files has.
const maxFileSize = 1 << 20

// A Reading is what a client knows, at one moment, of the targets of one file system.
type Reading struct {
	targets []target
	unknown error // why some target could not be read
}

// A target is an OST or an MDT, as one mount sees it.
type target struct {
	device, name string
	state        string
	connection   connection
	inFlight     uint64 // requests, pings among them

	// These are read only for a target that the client is waiting for.
	transfersInFlight uint64
	completed         completed
}

func (t *target) isAwaited() bool { return t.inFlight > 0 || t.connection == connecting }

// Lustre 2.12 and 2.15 spread a device's files over both. 2.17 has them in debugfs.
var roots = []string{"proc/fs/lustre", "sys/kernel/debug/lustre"}

// A targetKind says where the states of one kind of target are:
//
//	osc/<fsname>-OST<hex>-osc-<mount>/ost_server_uuid
//	mdc/<fsname>-MDT<hex>-mdc-<mount>/mds_server_uuid
type targetKind struct{ client, target, file string }

var (
	objectTargets   = targetKind{"osc", "OST", "ost_server_uuid"}
	metadataTargets = targetKind{"mdc", "MDT", "mds_server_uuid"}
)

// FSName returns the file system's name from a client's mount source, such as
// "192.0.2.1@tcp:/scratch/subdir". It is "" for a server's own mount.
func FSName(source string) string {
	_, fileset, _ := strings.Cut(source, ":/")
	name, _, _ := strings.Cut(fileset, "/")
	return name
}

// Read looks at the targets in a tree that holds proc/ and sys/.
func Read(tree fs.FS, fsName string) Reading {
	if tree == nil {
		return Reading{unknown: errors.New("Config.FS is set, and Config.KernelFiles is not")}
	}
	var r Reading
	listErr := r.addTargets(tree, fsName, objectTargets)
	// Without an MDT a check blocks, so only the OSTs are essential.
	if len(r.targets) == 0 {
		r.unknown = cmp.Or(r.unknown, listErr, fmt.Errorf("no OST of %s is listed in /%s", fsName, strings.Join(roots, " or /")))
	}
	_ = r.addTargets(tree, fsName, metadataTargets)
	return r
}

// addTargets returns the error of a directory that could not be listed.
func (r *Reading) addTargets(tree fs.FS, fsName string, kind targetKind) (listErr error) {
	var devices []string
	for _, root := range roots {
		entries, err := fs.ReadDir(tree, path.Join(root, kind.client))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			listErr = err
		}
		for _, entry := range entries {
			if kind.isClientOf(fsName, entry.Name()) {
				devices = append(devices, entry.Name())
			}
		}
	}
	slices.Sort(devices)
	for _, device := range slices.Compact(devices) {
		t, err := kind.readTarget(tree, device)
		if err == nil {
			r.targets = append(r.targets, t)
		} else if !errors.Is(err, fs.ErrNotExist) { // or else its mount has just gone
			r.unknown = cmp.Or(r.unknown, err)
		}
	}
	return listErr
}

func (k targetKind) readTarget(tree fs.FS, device string) (t target, err error) {
	t.device = device
	t.name, _, _ = strings.Cut(device, "-"+k.client+"-")
	dir := path.Join(k.client, device)
	state, err := readFile(tree, dir, k.file)
	if err != nil {
		return t, err
	}
	t.state, t.connection, err = parseState(state)
	if err != nil || t.connection == lost || t.connection == switchedOff {
		return t, err
	}

	requests, err := readIfPresent(tree, dir, "import")
	if err != nil {
		return t, err
	}
	t.inFlight, err = parseLabelled(requests, "inflight")
	if err != nil || !t.isAwaited() {
		return t, err
	}

	stats, err := readIfPresent(tree, dir, "stats")
	if err != nil {
		return t, err
	}
	t.completed, err = parseStats(stats)
	if err != nil || k != objectTargets {
		return t, err
	}

	transfers, err := readIfPresent(tree, dir, "rpc_stats")
	if err != nil {
		return t, err
	}
	t.transfersInFlight, err = parseLabelled(transfers, "read RPCs in flight", "write RPCs in flight")
	return t, err
}

// readFile reads a device's file under the first root that has it.
func readFile(tree fs.FS, dir, name string) (string, error) {
	for _, root := range roots {
		file, err := tree.Open(path.Join(root, dir, name))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return "", err
		}
		text, err := io.ReadAll(io.LimitReader(file, maxFileSize))
		return string(kerneltext.Clean(text)), errors.Join(err, file.Close())
	}
	return "", fs.ErrNotExist
}

func readIfPresent(tree fs.FS, dir, name string) (string, error) {
	text, err := readFile(tree, dir, name)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return text, err
}

func (k targetKind) isClientOf(fsName, device string) bool {
	rest, sameFS := strings.CutPrefix(device, fsName+"-"+k.target)
	index, mount, isClient := strings.Cut(rest, "-"+k.client+"-")
	// A metadata server has devices of its own for the OSTs.
	ofServer := strings.HasPrefix(mount, "MDT")
	return sameFS && isClient && !strings.Contains(index, "-") && !ofServer
}
