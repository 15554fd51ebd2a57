package filemon

// A chain is one of the lists that a watch can be in at the same time. The
// links are inside the watch, so that moving it allocates nothing and removing
// it needs no search.
type chain int

const (
	byTime      chain = iota // in a slot of the calendar
	byMount                  // in a lane's queue
	byRequester              // among its requester's watches
	chains
)

type link struct{ prev, next *watch }

type list struct{ first, last *watch }

func (l *list) push(c chain, w *watch) {
	w.links[c] = link{prev: l.last}
	if l.last == nil {
		l.first = w
	} else {
		l.last.links[c].next = w
	}
	l.last = w
}

func (l *list) remove(c chain, w *watch) {
	prev, next := w.links[c].prev, w.links[c].next
	if prev == nil {
		l.first = next
	} else {
		prev.links[c].next = next
	}
	if next == nil {
		l.last = prev
	} else {
		next.links[c].prev = prev
	}
	w.links[c] = link{}
}

// each visits the watches in order. visit may remove the one that it is given.
func (l *list) each(c chain, visit func(*watch)) {
	for w := l.first; w != nil; {
		next := w.links[c].next
		visit(w)
		w = next
	}
}
