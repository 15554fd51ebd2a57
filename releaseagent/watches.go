package releaseagent

import (
	"path/filepath"
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// maxWatchedPath leaves room below PATH_MAX for the name of a control file.
const maxWatchedPath = 4000

type watchKind int

const (
	dirWatch watchKind = iota
	eventsWatch
	claimWatch
	watchKinds
)

// watches keeps track of a Notifier's watches, which the kernel does not drop
// when their cgroup goes.
type watches struct {
	notifier cgroupfs.Notifier
	byDir    map[string]*watched
	byID     map[int]*watched
}

// watched is one cgroup.
type watched struct {
	dir      string
	ids      [watchKinds]int // 0 where there is no watch
	children map[string]bool
	since    time.Time
	used     bool // it has had a process
}

func newWatches(sys cgroupfs.System) (*watches, error) {
	notifier, err := sys.NewNotifier()
	return &watches{notifier, map[string]*watched{}, map[int]*watched{}}, err
}

func (ws *watches) close() { _ = ws.notifier.Close() }

// add watches path on behalf of the cgroup at dir.
func (ws *watches) add(dir string, kind watchKind, path string, changes cgroupfs.Change) error {
	id, err := ws.notifier.Add(path, changes)
	if err != nil {
		return err
	}
	node := ws.byDir[dir]
	if node != nil && node.ids[kind] != 0 && node.ids[kind] != id {
		ws.forget(dir) // it was removed and made again
		node = nil
	}
	if node == nil {
		node = &watched{dir: dir, children: map[string]bool{}, since: time.Now()}
		ws.byDir[dir] = node
		parent := ws.byDir[filepath.Dir(dir)]
		if parent != nil {
			parent.children[dir] = true
		}
	}
	node.ids[kind], ws.byID[id] = id, node
	return nil
}

// forget drops the watches at and below dir.
func (ws *watches) forget(dir string) {
	node := ws.byDir[dir]
	if node == nil {
		return
	}
	for child := range node.children {
		ws.forget(child)
	}
	for _, id := range node.ids {
		if id != 0 {
			ws.notifier.Remove(id)
			delete(ws.byID, id)
		}
	}
	delete(ws.byDir, dir)
	parent := ws.byDir[filepath.Dir(dir)]
	if parent != nil {
		delete(parent.children, dir)
	}
}
