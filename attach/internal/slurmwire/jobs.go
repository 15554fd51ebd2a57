package slurmwire

import (
	"strconv"
	"strings"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

// A State is that of a job or step. All but its low byte are flags.
type State uint32

// The first states. All later ones are ways of having ended.
const (
	StatePending State = iota
	StateRunning
	StateSuspended
	StateComplete
)

// Pending reports whether the job or step has yet to start.
func (s State) Pending() bool { return s&0xff == StatePending }

// Ended reports whether the job or step is over.
func (s State) Ended() bool { return s&0xff >= StateComplete }

// A Bitmap is a set of numbers, as hexadecimal digits with the lowest last.
type Bitmap string

// Has reports whether n is in the set.
func (b Bitmap) Has(n uint32) bool {
	fromEnd := int(n / 4)
	if fromEnd >= len(b) {
		return false
	}
	digit, err := strconv.ParseUint(string(b[len(b)-1-fromEnd]), 16, 4)
	return err == nil && digit&(1<<(n%4)) != 0
}

func readBitmap(r *pack.Reader) Bitmap {
	size := r.U32()
	if size == Unset {
		return ""
	}
	return Bitmap(strings.TrimPrefix(r.String(), "0x"))
}

// A JobRecord is one job, or all the pending elements of an array that are not
// yet jobs of their own. The ID of the latter belongs to none of them.
type JobRecord struct {
	ID      uint32
	Array   uint32 // the array's id, or 0
	Index   uint32 // within the array; Unset if the record stands for Waiting
	Waiting Bitmap // indexes
	Leader  uint32 // the first component of a heterogeneous job, or 0
	State   State
}

// JobStateRequest asks for a job with all its elements or components, or for
// the one with an index or offset that is not [Unset]. The controller merely
// adds an offset to the job's id, so the answer may be an unrelated job.
func JobStateRequest(v Version, job, index, offset uint32) Message {
	body := pack.Buffer(nil).U32(1).U32(job).U32(index).U32(offset)
	return Message{Version: v, Type: TypeJobStateRequest, Body: body}
}

// ParseJobStates decodes the reply. An unknown job has no records.
func ParseJobStates(m Message) ([]JobRecord, error) {
	const leastRecordSize = 16
	r := bodyOf(m, TypeJobStateReply)
	jobs := make([]JobRecord, recordCount(r, leastRecordSize))
	for i := range jobs {
		job := &jobs[i]
		job.ID, job.Array = r.U32(), r.U32()
		if job.Array != 0 {
			job.Index, job.Waiting = r.U32(), readBitmap(r)
		} else {
			job.Leader = r.U32()
		}
		job.State = State(r.U32())
	}
	if err := finish(r); err != nil {
		return nil, err
	}
	return jobs, nil
}

// ComponentsRequest asks how many components a running job has. It is for the
// versions without [JobStateRequest].
func ComponentsRequest(v Version, job uint32) Message {
	return Message{Version: v, Type: TypeComponentsRequest, Body: pack.Buffer(nil).U32(job).String("")}
}

// ParseComponents returns their number, which is 1 unless the job is heterogeneous.
func ParseComponents(m Message) (uint32, error) {
	r := bodyOf(m, TypeComponentsReply)
	count := r.U16()
	return uint32(count), r.Err()
}
