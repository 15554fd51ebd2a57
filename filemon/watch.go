package filemon

import (
	"context"
	"time"

	"github.com/jobstep/jobstep/filemon/internal/hostfs"
	"github.com/jobstep/jobstep/internal/fsuser"
)

// A watch is a request and what its checks have found. There may be hundreds
// of thousands, so it is kept within 256 bytes. The engine's lock guards it.
type watch struct {
	links [listKinds]link
	slot  *slot       // of its next check or, during one, of that check's deadline
	queue *mountQueue // while a check waits for a mount or is made on it
	rare  *rareFields // nil until one of them is needed
	owner *requester

	id, path          string
	handler           func(Alert)
	user              *fsuser.User
	code              int
	interval, timeout time.Duration
	allowed           int32
	misses            int32

	due      moment // of the next check, or of the one under way
	graceEnd moment // while paused, the grace that is left

	last             hostfs.State
	seenAt, activeAt moment

	phase    phase
	stage    stage
	health   health
	presence presence

	signs           Sign
	alertRange      Range
	repeat, refresh bool

	seen           bool // last is set
	excused        bool // the next check has no whole interval behind it, so cannot miss
	extended       bool // the deadline of this check has been put off once
	lazyAccessTime bool // AccessTime is chosen, and the mount does not keep it
}

// rareFields are the fields of a watch that most watches never need.
type rareFields struct {
	// The path as it is asked about, if it is not tidy or leads through links.
	tidyPath   string
	linkTarget string
	linksTaken int // by the check under way

	counters   []counterState
	threads    *blockedThreads    // of an attendant's step
	cancelRead context.CancelFunc // set while the counters are being read

	inOutage    bool // the latest check returned, and found an outage
	outageBegan moment
	settledAt   moment // from when errors are believed again, after an outage
}

func (w *watch) needRare() *rareFields {
	if w.rare == nil {
		w.rare = &rareFields{}
	}
	return w.rare
}

// A phase is how far a watch is in its life.
type phase uint8

const (
	active  phase = iota
	paused        // until Resume
	spent         // its only alert is raised, and waits to be delivered
	stopped       // the sensor has forgotten it
)

// A stage is how far a watch's check has come.
type stage uint8

const (
	idle    stage = iota // no check is under way
	queued               // it waits for one of the mount's threads
	running              // a goroutine has it, and cannot be made to give it up
)

// A presence is what the checks know of whether the file is there.
type presence uint8

const (
	unknown presence = iota
	present          // the latest check found it
	absent           // a check found it missing, and none has found it since
)
