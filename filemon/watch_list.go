package filemon

// A listKind is one of the lists that a watch can be in at the same time. The
// links are inside the watch, so that moving it allocates nothing and removing
// it needs no search.
type listKind int

const (
	byTime      listKind = iota // in a slot of the calendar
	byMount                     // in a mount's queue
	byRequester                 // among its requester's watches
	listKinds
)

type link struct{ prev, next *watch }

type watchList struct{ first, last *watch }

func (l *watchList) push(kind listKind, w *watch) {
	w.links[kind] = link{prev: l.last}
	if l.last == nil {
		l.first = w
	} else {
		l.last.links[kind].next = w
	}
	l.last = w
}

func (l *watchList) remove(kind listKind, w *watch) {
	prev, next := w.links[kind].prev, w.links[kind].next
	if prev == nil {
		l.first = next
	} else {
		prev.links[kind].next = next
	}
	if next == nil {
		l.last = prev
	} else {
		next.links[kind].prev = prev
	}
	w.links[kind] = link{}
}

// each visits the watches in order. visit may remove the one that it is given.
func (l *watchList) each(kind listKind, visit func(*watch)) {
	for w := l.first; w != nil; {
		next := w.links[kind].next
		visit(w)
		w = next
	}
}
