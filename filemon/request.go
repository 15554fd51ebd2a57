package filemon

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"strings"
	"time"

	"github.com/jobstep/jobstep/filemon/internal/hostfs"
	"github.com/jobstep/jobstep/internal/errkind"
)

var (
	// ErrInvalid means that a request has a field missing or out of range.
	ErrInvalid = errors.New("invalid request")
	// ErrDuplicate means that the requester already has a watch with that id.
	// It matches [fs.ErrExist].
	ErrDuplicate = errkind.New("id is in use", fs.ErrExist)
	// ErrLimit means that the requester has [Config.MaxPerRequester] watches.
	ErrLimit = errors.New("too many watches")
)

// Sign is a set of the attributes whose change shows that a job is alive.
type Sign uint8

// The signs of life. Combine them with |.
const (
	Size Sign = 1 << iota
	AccessTime
	ModTime

	allSigns = Size | AccessTime | ModTime
)

// Range says who should hear of an alert. The sensors only carry it from
// request to alert. The values are those of PMIx's pmix_data_range_t.
type Range uint8

// The ranges.
const (
	RangeUndefined Range = iota
	RangeResourceManager
	RangeLocal
	RangeNamespace
	RangeSession
	RangeGlobal
	RangeCustom
	RangeProcess
)

// User is whose permissions a file is examined with.
type User struct {
	UID, GID uint32
	Groups   []uint32 // supplementary groups
}

// Request describes a watch.
type Request struct {
	// Requester, such as a step's id, owns the watch, and ID tells it from the
	// requester's others. Each is any text of up to 4,096 bytes.
	Requester, ID string

	// Path is the absolute path of the file. It is looked up afresh for each
	// check, through symbolic links but for those in /proc.
	Path string
	// Signs are the attributes to compare. A change in any one is life, as is
	// truncation or a new file at the path, whatever is chosen.
	Signs Sign
	// Heartbeat asks for a watch on the requester's beats, in place of Path and Signs.
	Heartbeat bool
	// Counters are further signs of life, beside the file or the heartbeat or
	// without either. Life in any one sign is enough. There may be 64.
	Counters []Counter

	// Interval is the time between checks. Less than 1 ms counts as 1 ms.
	Interval time.Duration
	// Misses is how many checks in a row without life raise the alert. 0 means 1.
	Misses int
	// Grace is how long after the start a missing or unreadable file, or the
	// want of a first heartbeat, is not a miss.
	Grace time.Duration
	// Timeout is how long a check may take, or an outage last, before the alert
	// is [NotAnswering]. 0 means Interval × Misses, but at least 5 s.
	Timeout time.Duration
	// Repeat keeps the watch after an alert, to report [Recovered] and to alert
	// again. Without it the first alert ends the watch.
	Repeat bool

	// Refresh makes each check ask the server, not the client's attribute cache
	// (AT_STATX_FORCE_SYNC). Without it only a check that could blame the job
	// does, so a stall may be found later.
	Refresh bool
	// User is whose permissions the checks have; nil means the process's own.
	// Set it when the process is root and a job chose Path: otherwise alerts
	// tell the job about files that it cannot reach.
	User *User

	// Code and Range are the caller's, and come back in each alert.
	Code  int
	Range Range

	// Handler receives the alerts. Those of one requester arrive one at a time
	// and in order, on a goroutine of their own. It may take as long as it
	// likes, and call any method of the sensor but the waits.
	Handler func(Alert)
}

const (
	maxName     = 4096
	maxCounters = 64
	maxGroups   = 65536 // NGROUPS_MAX
	maxDuration = 366 * 24 * time.Hour
	minInterval = time.Millisecond
	minTimeout  = 5 * time.Second
)

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// A refusal says which request its cause is about.
type refusal struct {
	requester, id string
	cause         error
}

func (r *refusal) Error() string {
	return fmt.Sprintf("filemon: start watch %.64q of %.64q: %v", r.id, r.requester, r.cause)
}

func (r *refusal) Unwrap() error { return r.cause }

func (r *Request) refuse(cause error) error { return &refusal{r.Requester, r.ID, cause} }

// validate checks the fields that every sensor reads.
func (r *Request) validate() error {
	switch {
	case len(r.Requester) > maxName || len(r.ID) > maxName:
		return invalid("Requester and ID may have at most %d bytes", maxName)
	case r.Interval <= 0 || r.Interval > maxDuration:
		return invalid("Interval is %v; it must be positive and at most 366 days", r.Interval)
	case r.Misses < 0 || r.Misses > math.MaxInt32:
		return invalid("Misses is %d; it must be from 0 to %d", r.Misses, math.MaxInt32)
	case r.Grace < 0 || r.Grace > maxDuration:
		return invalid("Grace is %v; it must be from 0 to 366 days", r.Grace)
	case r.Timeout < 0 || r.Timeout > maxDuration:
		return invalid("Timeout is %v; it must be from 0 to 366 days", r.Timeout)
	case r.Handler == nil:
		return invalid("Handler is nil, so nobody would hear the alert")
	case len(r.Counters) > maxCounters:
		return invalid("there are %d Counters; the limit is %d", len(r.Counters), maxCounters)
	}
	for i, counter := range r.Counters {
		if counter.Name == "" || len(counter.Name) > maxName || counter.Read == nil {
			return invalid("Counters[%d] needs a Name of 1 to %d bytes, and a Read function", i, maxName)
		}
	}
	return nil
}

func (r *Request) hasOnlyCounters() bool {
	return len(r.Counters) > 0 && r.Path == "" && r.Signs == 0 && !r.Heartbeat
}

// validateFile checks the fields that only the file sensor reads.
func (r *Request) validateFile() error {
	switch {
	case r.Heartbeat:
		return invalid("the file sensor does not take heartbeats")
	case r.Path == "":
		return invalid("Path is empty")
	case len(r.Path) > hostfs.MaxPath:
		return invalid("Path has %d bytes; the limit is %d", len(r.Path), hostfs.MaxPath)
	case r.Path[0] != '/':
		return invalid("Path %q is relative; join it to the job's working directory", r.Path)
	case strings.IndexByte(r.Path, 0) >= 0:
		return invalid("Path %q holds a NUL byte", r.Path)
	case r.Signs == 0 || r.Signs&^allSigns != 0:
		return invalid("Signs is %d; choose one or more of Size, AccessTime and ModTime", r.Signs)
	case r.User == nil:
		return nil
	case r.User.UID == math.MaxUint32 || r.User.GID == math.MaxUint32:
		return invalid("User has the id -1, which is nobody's")
	case len(r.User.Groups) > maxGroups:
		return invalid("User has %d groups; the limit is %d", len(r.User.Groups), maxGroups)
	}
	return nil
}

func (r *Request) timeout() time.Duration {
	if r.Timeout != 0 {
		return r.Timeout
	}
	misses := time.Duration(max(r.Misses, 1))
	if misses > maxDuration/r.Interval {
		return maxDuration
	}
	return max(misses*r.Interval, minTimeout)
}
