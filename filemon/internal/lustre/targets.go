// Package lustre reads a Lustre client's view of its targets. That never
// touches the file system, so it works during an outage.
package lustre

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"

	"github.com/jobstep/jobstep/internal/kerneltext"
)

// View is what a client knows of the targets of one file system.
type View struct {
	Outage  error // names a target that is in use and does not serve
	Unknown error // says why some target's state could not be read
}

// Lustre 2.12 and 2.15 have the files in /proc, and 2.17 in debugfs.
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

// ReadView reads the states from a tree that holds proc/ and sys/.
func ReadView(tree fs.FS, fsName string) View {
	if tree == nil {
		return View{Unknown: errors.New("Config.FS is set, and Config.KernelFiles is not")}
	}
	var view View
	for _, kind := range []targetKind{objectTargets, metadataTargets} {
		count, err := view.addTargets(tree, fsName, kind)
		// Without an MDT a check blocks, so only the OSTs' states are essential.
		if count == 0 && kind == objectTargets {
			view.Unknown = cmp.Or(view.Unknown, err,
				fmt.Errorf("no OST of %s is listed in /%s", fsName, strings.Join(roots, " or /")))
		}
	}
	return view
}

// addTargets counts the states that it read. Its error is that of a directory.
func (v *View) addTargets(tree fs.FS, fsName string, kind targetKind) (count int, listErr error) {
	for _, root := range roots {
		dir := path.Join(root, kind.client)
		devices, err := fs.ReadDir(tree, dir)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			listErr = err
		}
		for _, device := range devices {
			if !kind.isClientOf(fsName, device.Name()) {
				continue
			}
			text, err := fs.ReadFile(tree, path.Join(dir, device.Name(), kind.file))
			if errors.Is(err, fs.ErrNotExist) {
				continue // a device's files are spread over both roots
			}
			if err != nil {
				v.Unknown = cmp.Or(v.Unknown, err)
				continue
			}
			count++
			state := parseState(text)
			v.Outage, v.Unknown = cmp.Or(v.Outage, state.Outage), cmp.Or(v.Unknown, state.Unknown)
		}
	}
	return count, listErr
}

func (k targetKind) isClientOf(fsName, device string) bool {
	rest, sameFS := strings.CutPrefix(device, fsName+"-"+k.target)
	index, mount, isClient := strings.Cut(rest, "-"+k.client+"-")
	// A metadata server has devices of its own for the OSTs.
	ofServer := strings.HasPrefix(mount, "MDT")
	return sameFS && isClient && !strings.Contains(index, "-") && !ofServer
}

// parseState reads "<target>_UUID\t<state>", with "\tDEACTIVATED" after it if
// the site has switched the target off.
func parseState(text []byte) View {
	fields := strings.Fields(string(kerneltext.Clean(text)))
	if len(fields) == 3 && fields[2] == "DEACTIVATED" {
		// This is often for good. A file on such a target fails with ESHUTDOWN.
		return View{}
	}
	if len(fields) == 2 {
		switch fields[1] {
		case "FULL", "IDLE":
			return View{}
		case "CLOSED", "NEW", "DISCONN", "CONNECTING", "REPLAY", "REPLAY_LOCKS", "REPLAY_WAIT", "RECOVER", "EVICTED":
			return View{Outage: fmt.Errorf("target %s is in state %s", strings.TrimSuffix(fields[0], "_UUID"), fields[1])}
		}
	}
	return View{Unknown: fmt.Errorf("unknown state of a target: %.80q", text)}
}
