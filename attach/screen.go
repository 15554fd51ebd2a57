package attach

import (
	"bytes"
	"io"
	"time"
)

// maxLine is the longest line, in bytes, that [Session.Copy] keeps whole while
// other tasks are printing. A longer one loses nothing, but may be broken.
const maxLine = 1 << 20

const (
	// maxUnfinished bounds the unfinished lines of all tasks on one screen.
	maxUnfinished = 16 << 20
	// maxQueued bounds the whole lines that wait behind an open one.
	maxQueued = 1 << 20
	// maxSpare is the largest buffer that a source keeps between lines.
	maxSpare = 16 << 10
	// stdioBlock is the size in which C's stdio writes to a pipe.
	stdioBlock = 4096

	// Waits are counted in reviews rather than by the clock, so that time spent
	// stopped or in a blocked write does not make a line look abandoned.
	showAfter  = int(250 * time.Millisecond / reviewEvery)
	breakAfter = int(2 * time.Second / reviewEvery)
)

// A source is one stream of one task.
type source struct {
	screen     *screen
	label      string
	unfinished []byte // the start of a line, not shown yet
	age        int    // reviews since unfinished began
	listed     bool   // in screen.waiting
	position   int64  // bytes that the task has written
	exited     bool
}

// A screen merges sources into the bytes for one writer.
type screen struct {
	name     string
	w        io.Writer
	labelled bool
	tasks    int

	ready      []byte  // to be written
	open       *source // whose unfinished line ends the output so far
	patience   int     // reviews for which the open line may still hold up others
	queued     []byte  // whole lines that wait for the open one to end
	waiting    []*source
	unfinished int // bytes held by the waiting sources
}

func (s *screen) isVerbatim() bool { return !s.labelled && s.tasks <= 1 }

func (s *screen) add(src *source, data []byte) {
	if s.isVerbatim() {
		s.ready = append(s.ready, data...)
		return
	}
	src.position += int64(len(data))
	if s.open == src {
		end := bytes.IndexByte(data, '\n')
		if end < 0 {
			s.ready = append(s.ready, data...)
			return
		}
		s.ready = append(s.ready, data[:end]...)
		s.endOpenLine()
		data = data[end+1:]
	}
	whole := bytes.LastIndexByte(data, '\n') + 1
	if whole > 0 {
		s.addLines(src, data[:whole])
	}
	if whole < len(data) {
		s.holdBack(src, data[whole:])
	}
}

// addLines adds text that ends in a newline, after what src held back.
func (s *screen) addLines(src *source, text []byte) {
	fitsQueue := len(s.queued)+len(src.unfinished)+len(text) <= maxQueued
	if !s.isHeld() || !fitsQueue {
		s.endOpenLine()
	}
	target := &s.ready
	if s.open != nil {
		target = &s.queued
	}
	out := s.takeUnfinished(*target, src)
	for s.labelled {
		end := bytes.IndexByte(text, '\n') + 1
		if end == len(text) {
			break
		}
		out = append(append(out, text[:end]...), src.label...)
		text = text[end:]
	}
	out = append(out, text...)
	*target = out
}

// takeUnfinished appends the label and what src held back.
func (s *screen) takeUnfinished(out []byte, src *source) []byte {
	out = append(append(out, src.label...), src.unfinished...)
	s.unfinished -= len(src.unfinished)
	src.unfinished, src.age = src.unfinished[:0], 0
	if cap(src.unfinished) > maxSpare {
		src.unfinished = nil
	}
	return out
}

func (s *screen) holdBack(src *source, text []byte) {
	src.unfinished = append(src.unfinished, text...)
	s.unfinished += len(text)
	if len(src.unfinished) > maxLine || s.unfinished > maxUnfinished {
		s.show(src)
	} else if !src.listed {
		src.listed = true
		s.waiting = append(s.waiting, src)
	}
}

// show puts src's unfinished line on the screen, where it stays open.
func (s *screen) show(src *source) {
	s.endOpenLine()
	s.ready = s.takeUnfinished(s.ready, src)
	s.open, s.patience = src, breakAfter
}

func (s *screen) isHeld() bool { return s.open != nil && s.patience > 0 && !s.open.exited }

func (s *screen) endOpenLine() {
	if s.open != nil {
		s.ready = append(append(s.ready, '\n'), s.queued...)
		s.open, s.queued = nil, s.queued[:0]
	}
}

// skip ends src's line at a gap, since what follows belongs to another one.
func (s *screen) skip(src *source, missed int64) {
	src.position += max(missed, 0)
	if s.open == src {
		s.endOpenLine()
	} else if len(src.unfinished) > 0 {
		s.addLines(src, []byte{'\n'})
	}
}

func (s *screen) needsReview() bool {
	return len(s.waiting) > 0 || len(s.queued) > 0 || s.isHeld()
}

// review lets one tick pass, and shows what has waited long enough.
func (s *screen) review() {
	s.patience = max(s.patience-1, 0)
	// Once one line has run out of time, all overdue ones show together. They
	// would otherwise take their turns at two seconds each.
	timedOut := s.open != nil && !s.isHeld()
	if timedOut && len(s.queued) > 0 {
		s.endOpenLine()
	}
	stillWaiting := s.waiting[:0]
	for _, src := range s.waiting {
		if len(src.unfinished) > 0 {
			src.age++
			if s.mustWait(src, timedOut) {
				stillWaiting = append(stillWaiting, src)
				continue
			}
			s.show(src)
		}
		src.listed = false
	}
	s.waiting = stillWaiting
}

// mustWait reports whether src's unfinished line stays hidden for another review.
func (s *screen) mustWait(src *source, timedOut bool) bool {
	isYoung := src.age < showAfter
	isBehindOpenLine := s.isHeld() && !timedOut
	awaitsItsRest := s.tasks > 1 && src.isCutByStdio()
	return isYoung || isBehindOpenLine || awaitsItsRest
}

// isCutByStdio reports whether the line seems unfinished only because a buffer
// in the task filled up. That is no prompt, and the rest may take hours.
func (src *source) isCutByStdio() bool {
	return !src.exited && src.position%stdioBlock == 0 && len(src.unfinished) < stdioBlock
}

func (s *screen) finish() {
	for _, src := range s.waiting {
		if len(src.unfinished) > 0 {
			s.show(src)
		}
	}
	if s.labelled || len(s.queued) > 0 {
		s.endOpenLine()
	}
}
