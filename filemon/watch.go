package filemon

import (
	"errors"
	"io/fs"
	"math"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/filemon/internal/hostfs"
)

// A watch is a request and what its checks have found. There may be hundreds
// of thousands, so it is kept small. The engine's lock guards it.
type watch struct {
	links [chains]link
	slot  *slot // of its next check or, while busy, of that check's deadline
	lane  *lane // while busy
	route *route
	owner *requester

	id, path          string
	handler           func(Alert)
	user              *hostfs.User
	code              int
	interval, timeout time.Duration
	allowed           int32
	misses            int32

	due      moment // of the next check, or of the one under way
	graceEnd moment // while paused, the grace that is left

	last             hostfs.State
	seenAt, activeAt moment

	presence        presence
	signs           Sign
	reach           Range
	repeat, refresh bool

	queued  bool // waiting in lane; if busy and not queued, a thread has it
	paused  bool
	spent   bool // its only alert is raised
	stopped bool

	seen     bool // last is set
	excused  bool // the next check has no whole interval behind it, so cannot miss
	extended bool // the deadline of this check has been put off once
	lazy     bool // AccessTime is chosen, and the mount does not keep it

	failing bool // the job was reported, and has not recovered
	silent  bool // the storage was reported, and has not answered
	alerted bool // the latest alert was not Recovered
}

func (w *watch) busy() bool { return w.lane != nil }

// wanted reports whether the result of a check is still of use.
func (w *watch) wanted() bool { return !w.stopped && !w.spent && !w.paused }

// A presence is what the checks know of whether the file is there.
type presence uint8

const (
	unknown presence = iota
	present          // the latest check found it
	absent           // a check found it missing, and none has found it since
)

// An outcome is what follows from a check.
type outcome struct {
	reason    Reason // of the alert to raise, if any
	lookAgain bool   // soon, before believing that the file is gone
	putOff    bool   // the alert is left to the next check
}

// judge takes in the result of a check.
func (w *watch) judge(state hostfs.State, err error, now moment) outcome {
	excused, was, wasSilent := w.excused, w.presence, w.silent
	w.excused, w.silent = false, false
	if wasSilent && !w.failing {
		// The job could not write either, so it starts over.
		w.misses, excused = 0, true
	}

	reason := Stalled
	if err == nil {
		// A file that is back may have its old inode number, and no birth time.
		alive := !w.seen || was == absent || showsLife(w.signs, w.last, state)
		// A slow check may have seen the file only just before this one did.
		excused = excused || was == present && now-w.seenAt < w.shortestGap()
		w.last, w.seen, w.seenAt, w.presence = state, true, now, present
		if alive {
			w.misses, w.failing, w.activeAt, excused = 0, false, now, true
		}
		if w.alerted && !w.failing {
			return outcome{reason: Recovered}
		}
	} else {
		if reason = reasonOf(err); reason == Missing {
			w.presence = absent
		} else if was == present {
			w.presence = unknown
		}
		excused = excused || now < w.graceEnd
	}

	if !excused {
		if reason == Missing && was == present && !w.failing && w.misses >= w.allowed-1 {
			return outcome{lookAgain: true}
		}
		w.misses = min(w.misses, math.MaxInt32-1) + 1
	}
	switch {
	case w.failing && wasSilent:
		return outcome{reason: reason}
	case w.failing || excused || w.misses < w.allowed:
		return outcome{}
	case w.misses == w.allowed && now-w.due > w.tolerance():
		// What held up the check may have held up the job's write.
		return outcome{putOff: true}
	}
	w.failing = true
	return outcome{reason: reason}
}

// showsLife compares for inequality only. The file's times come from another
// clock, which may be wrong or may step.
func showsLife(signs Sign, was, is hostfs.State) bool {
	replaced := is.Inode != was.Inode || is.Birth != was.Birth && is.Birth != 0 && was.Birth != 0
	return replaced || is.Size < was.Size ||
		signs&Size != 0 && is.Size != was.Size ||
		signs&AccessTime != 0 && (is.AccessSec != was.AccessSec || is.AccessNsec != was.AccessNsec) ||
		signs&ModTime != 0 && (is.ModSec != was.ModSec || is.ModNsec != was.ModNsec)
}

func reasonOf(err error) Reason {
	switch {
	case errors.Is(err, errNoBeat):
		return Stalled
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR):
		return Missing
	}
	return Unreadable
}
