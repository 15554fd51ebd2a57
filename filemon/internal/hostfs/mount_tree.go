package hostfs

import (
	"slices"
	"strings"
)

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
