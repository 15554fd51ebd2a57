package fsacct

import (
	"fmt"
	"slices"
	"strings"
)

// idGuesser gives IDs to the mounts of a hand-made tree that has no mountinfo.
// There, equal counters on the same export, or on a directory within it, make a
// bind mount.
type idGuesser struct {
	previous map[nfsPlace]string // the IDs of the previous reading
}

// nfsPlace tells a mount from the others of one reading.
type nfsPlace struct {
	export, mountPoint string
	layer              int // how many mounts of the export it covers there
}

func (g *idGuesser) assign(blocks []nfsBlock) {
	places := placesOf(blocks)
	// A mount keeps its ID even if the one that it was bound to goes.
	taken := map[string]bool{}
	for i, place := range places {
		blocks[i].ID = g.previous[place]
		taken[blocks[i].ID] = true
	}
	g.previous = map[nfsPlace]string{}
	for i, place := range places {
		b, earlier := &blocks[i], blocks[:i]
		if slices.ContainsFunc(earlier, b.hasDivergedFrom) {
			b.splitFrom, b.ID = b.ID, ""
		}
		if b.ID == "" {
			b.ID = b.guessID(earlier, taken)
		}
		g.previous[place], taken[b.ID] = b.ID, true
	}
}

func placesOf(blocks []nfsBlock) []nfsPlace {
	places := make([]nfsPlace, len(blocks))
	layers := map[nfsPlace]int{}
	for i, b := range blocks {
		lowest := nfsPlace{export: b.Name, mountPoint: b.mountPoint}
		places[i] = nfsPlace{b.Name, b.mountPoint, layers[lowest]}
		layers[lowest]++
	}
	return places
}

func (b *nfsBlock) guessID(earlier []nfsBlock, taken map[string]bool) string {
	if i := slices.IndexFunc(earlier, b.looksBoundTo); i >= 0 {
		return earlier[i].ID
	}
	plain := b.Name + " on " + b.mountPoint
	id := plain
	for n := 2; taken[id]; n++ {
		id = fmt.Sprintf("%s (%d)", plain, n)
	}
	return id
}

func (b *nfsBlock) looksBoundTo(other nfsBlock) bool {
	within := func(dir, parent string) bool { return strings.HasPrefix(dir+"/", strings.TrimSuffix(parent, "/")+"/") }
	related := within(b.Name, other.Name) || within(other.Name, b.Name)
	return related && b.Counters == other.Counters && b.Age == other.Age
}

// hasDivergedFrom is true of two mounts whose counters were equal only by chance.
func (b *nfsBlock) hasDivergedFrom(other nfsBlock) bool {
	return b.ID == other.ID && b.Err == nil && other.Err == nil && b.Counters != other.Counters
}
