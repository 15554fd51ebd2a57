package filemon

import (
	"errors"
	"fmt"
	"time"
)

// Reason is why an alert was raised.
type Reason string

// The reasons.
const (
	Stalled      Reason = "stalled"               // no sign changed, or no beat came
	Missing      Reason = "missing"               // nothing is at the path
	Unreadable   Reason = "unreadable"            // the file could not be examined
	NotAnswering Reason = "storage not answering" // the storage or a counter failed or cannot be seen
	Recovered    Reason = "recovered"             // the last alert holds no longer
)

// BlamesJob reports whether r is the job's own fault, and so a cause to end it:
// [Stalled], [Missing] or [Unreadable].
func (r Reason) BlamesJob() bool { return r == Stalled || r == Missing || r == Unreadable }

// FileState is what a check learns about a file.
type FileState struct {
	Size       int64
	AccessTime time.Time
	ModTime    time.Time
	// Inode and BirthTime tell a file from the one that replaces it. BirthTime
	// is zero where the file system does not keep it.
	Inode     uint64
	BirthTime time.Time
}

// Alert reports a change in the health of a watch.
type Alert struct {
	Requester, ID string
	Path          string // as requested; "" if no file is watched
	Counters      string // the names of the request's counters, with ", " between
	Code          int
	Range         Range

	Reason Reason
	Misses int       // checks in a row without life
	Time   time.Time // when the alert was raised
	// Err is the last check's error, for [Missing] and [Unreadable]. With
	// [NotAnswering] it says how the outage showed, and is nil if a check blocked.
	Err error
	// Mount is the mount point that does not answer, for [NotAnswering].
	// It is "" if a counter does not.
	Mount string
	// Warning, unless empty, is a cause to doubt an alert that blames the job.
	Warning string

	// Last is the file as the last successful check saw it, at LastSeen.
	// LastActive is when a check last saw life, or first saw the file.
	// All three are zero if it was never seen. Without a file there is only LastActive.
	Last       FileState
	LastSeen   time.Time
	LastActive time.Time
}

// String describes the alert on one line, with the requester's text quoted.
func (a Alert) String() string {
	text := a.subject()
	if a.Requester != "" {
		text += fmt.Sprintf(" of %q", a.Requester)
	}
	text += ": " + a.reasonText()

	checks := counted(int64(a.Misses), "check")
	switch a.Reason {
	case Stalled:
		text += ": no sign of life in " + checks
		if !a.LastActive.IsZero() {
			text += fmt.Sprintf(" over %v", a.Time.Sub(a.LastActive).Round(time.Millisecond))
		}
	case Missing:
		text += " after " + checks
	case Unreadable:
		text += fmt.Sprintf(" after %s: %q", checks, fmt.Sprint(a.Err))
	case NotAnswering:
		if a.Mount != "" {
			text += fmt.Sprintf(" at mount %q", a.Mount)
		}
		if a.Err != nil {
			text += fmt.Sprintf(": %q", a.Err.Error())
		}
	}
	if !a.LastSeen.IsZero() {
		text += fmt.Sprintf("; last seen with %s, modified %s", counted(a.Last.Size, "byte"), a.Last.ModTime.UTC().Format(time.RFC3339))
	}
	if a.Warning != "" {
		text += "; " + a.Warning
	}
	return text
}

// reasonText keeps a counter's failure from sending anyone to look at the storage.
func (a Alert) reasonText() string {
	if a.Reason == NotAnswering && a.Counters != "" && a.Mount == "" && !errors.Is(a.Err, errBlocked) {
		return "counter not answering"
	}
	return string(a.Reason)
}

func (a Alert) subject() string {
	switch {
	case a.Path != "" && a.Counters != "":
		return fmt.Sprintf("file %q and counters %q", a.Path, a.Counters)
	case a.Path != "":
		return fmt.Sprintf("file %q", a.Path)
	case a.Counters != "":
		return fmt.Sprintf("counters %q", a.Counters)
	}
	return "heartbeat"
}

func counted(n int64, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
