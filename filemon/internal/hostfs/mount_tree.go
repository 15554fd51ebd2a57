package hostfs

import (
	"slices"
	"strconv"
	"strings"
)

// Mount is one entry of the mount table.
type Mount struct {
	ID             int
	Point          string
	LazyAccessTime bool // a read may leave the access time as it is
}

type entry struct {
	Mount
	parent int
}

var unescape = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace

// parseMountinfo reads the format of proc_pid_mountinfo(5). It passes over a
// line that it cannot read, as one odd mount must not hide all the others.
func parseMountinfo(text string) []entry {
	var entries []entry
	for line := range strings.SplitSeq(text, "\n") {
		head, tail, ok := strings.Cut(line, " - ")
		fields := strings.Split(head, " ")
		if !ok || len(fields) < 6 || !strings.HasPrefix(fields[4], "/") {
			continue
		}
		id, idErr := strconv.Atoi(fields[0])
		parent, parentErr := strconv.Atoi(fields[1])
		if idErr != nil || parentErr != nil {
			continue
		}
		fsType, _, _ := strings.Cut(tail, " ")
		mount := Mount{ID: id, Point: Tidy(unescape(fields[4])), LazyAccessTime: lazyAccessTime(fsType, fields[5])}
		entries = append(entries, entry{mount, parent})
	}
	return entries
}

func lazyAccessTime(fsType, options string) bool {
	switch fsType {
	case "nfs", "nfs4", "lustre": // reads from the client's cache never reach the server
		return true
	}
	return slices.ContainsFunc(strings.Split(options, ","), func(option string) bool {
		return option == "noatime" || option == "relatime" || option == "ro"
	})
}

// A node is a directory on the way to a mount point.
type node struct {
	mount    Mount // the one that holds the directory
	children map[string]*node
}

// buildTree arranges the mounts that are not hidden by others.
func buildTree(entries []entry) *node {
	listed := make(map[int]bool, len(entries))
	for _, e := range entries {
		listed[e.ID] = true
	}
	// Of two mounts with one parent, the shorter path hides the longer: attach it last.
	slices.SortStableFunc(entries, func(a, b entry) int { return len(b.Point) - len(a.Point) })
	var tops []entry
	children := make(map[int][]entry)
	for _, e := range entries {
		if listed[e.parent] && e.parent != e.ID {
			children[e.parent] = append(children[e.parent], e)
		} else {
			tops = append(tops, e)
		}
	}

	root := &node{mount: Mount{ID: -1, Point: "/"}} // a chroot's own mount is not listed
	var attach func([]entry)
	attach = func(siblings []entry) {
		for _, e := range siblings {
			*root.reach(e.Point) = node{mount: e.Mount}
			below := children[e.ID]
			delete(children, e.ID) // a table read during a change may repeat an id
			attach(below)
		}
	}
	attach(tops)
	return root
}

// reach returns the node of path, which it makes if need be.
func (n *node) reach(path string) *node {
	for name := range strings.SplitSeq(path, "/") {
		if name == "" {
			continue
		}
		if n.children == nil {
			n.children = make(map[string]*node)
		}
		if n.children[name] == nil {
			n.children[name] = &node{mount: n.mount}
		}
		n = n.children[name]
	}
	return n
}

func (n *node) find(path string) Mount {
	for rest := path[1:]; rest != ""; {
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		child := n.children[name]
		if child == nil {
			break
		}
		n = child
	}
	return n.mount
}
