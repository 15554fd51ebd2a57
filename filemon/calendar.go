package filemon

import (
	"container/heap"
	"math"
	"time"
)

// A moment is the time since the sensor was made.
type moment = time.Duration

const never moment = math.MaxInt64

// A slot holds the watches that need attention at one moment, in the order in
// which they were added.
type slot struct {
	at      moment
	index   int
	watches watchList
}

// A calendar orders watches by time. Watches share slots, so the heap stays
// small, and moving a watch costs the same however many there are.
type calendar struct {
	slots  map[moment]*slot
	order  slotHeap
	recent *slot // neighbours mostly go to the same slot
}

// put moves w to the slot of a moment.
func (c *calendar) put(w *watch, at moment) {
	c.remove(w)
	s := c.recent
	if s == nil || s.at != at {
		s = c.slots[at]
		if s == nil {
			s = &slot{at: at}
			c.slots[at] = s
			heap.Push(&c.order, s)
		}
		c.recent = s
	}
	s.watches.push(byTime, w)
	w.slot = s
}

func (c *calendar) remove(w *watch) {
	s := w.slot
	if s == nil {
		return
	}
	s.watches.remove(byTime, w)
	w.slot = nil
	if s.watches.first == nil {
		heap.Remove(&c.order, s.index)
		delete(c.slots, s.at)
		if c.recent == s {
			c.recent = nil
		}
	}
}

// first returns the earliest watch and its moment, or nil and never.
func (c *calendar) first() (*watch, moment) {
	if len(c.order) == 0 {
		return nil, never
	}
	return c.order[0].watches.first, c.order[0].at
}

type slotHeap []*slot

func (h slotHeap) Len() int           { return len(h) }
func (h slotHeap) Less(i, j int) bool { return h[i].at < h[j].at }

func (h slotHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *slotHeap) Push(x any) {
	s := x.(*slot)
	s.index = len(*h)
	*h = append(*h, s)
}

func (h *slotHeap) Pop() any {
	last := len(*h) - 1
	s := (*h)[last]
	(*h)[last] = nil
	*h = (*h)[:last]
	return s
}
