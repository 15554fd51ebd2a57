package slurmwire

import (
	"fmt"
	"time"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

// MaxRecords is the most steps or jobs in one reply. Slurm's default limit is
// 10,000 jobs, and large sites set a few hundred thousand.
const MaxRecords = 1 << 20

// A StepRecord describes a step, or one component of a heterogeneous step.
type StepRecord struct {
	ID       StepID
	Unique   uint64 // of the job; 0 before Slurm 26.05
	Array    uint32 // the array's id, or 0
	Index    uint32 // within the array
	UID      uint32
	Tasks    uint32
	State    State
	Start    time.Time
	Hostlist string
	Name     string
}

// A ManagedJob is a job whose numbered steps only its step manager lists.
type ManagedJob struct {
	Job  uint32
	Node string
}

// Steps is the answer to a [StepsRequest].
type Steps struct {
	Records []StepRecord
	Managed []ManagedJob // only if the request named a job
}

// StepsRequest asks for the steps of a job, or of every element of an array.
// With job [Unset] it asks for all steps, or for those of the job with a unique
// id other than 0. Releases before 26.05 ignore the unique id.
func StepsRequest(v Version, job uint32, unique uint64) Message {
	const includeHiddenPartitions = 1
	body := pack.Buffer(nil).U64(0) // changed since
	body = StepID{Job: job, Step: Unset}.appendWithUnique(body, v, unique)
	return Message{Version: v, Type: TypeStepsRequest, Body: body.U16(includeHiddenPartitions)}
}

// ParseSteps decodes the reply. Its records have no length of their own, so
// bytes left over mean that they were misread.
func ParseSteps(m Message) (Steps, error) {
	const leastRecordSize = 128
	r := bodyOf(m, TypeStepsReply)
	count := recordCount(r, leastRecordSize)
	r.Skip(8) // time
	var steps Steps
	for i := 0; i < count && r.Err() == nil; i++ {
		steps.Records = append(steps.Records, readStepRecord(r, m.Version))
	}
	if m.Version.HasStepManagers() {
		steps.Managed = readManagedJobs(r, m.Version)
	}
	if err := finish(r); err != nil {
		return Steps{}, err
	}
	return steps, nil
}

func readStepRecord(r *pack.Reader, v Version) StepRecord {
	d := v.dialect()
	s := StepRecord{Array: r.U32(), Index: r.U32()}
	s.ID, s.Unique = readStepID(r, v)
	s.UID = r.U32()
	r.Skip(16)
	s.Tasks = r.U32()
	r.Skip(8)
	s.State = State(r.U32())
	r.Skip(4)
	s.Start = time.Unix(int64(readU64(r)), 0)
	r.Skip(8) // run time
	skipStrings(r, d.stepTexts-3)
	s.Hostlist, s.Name = r.String(), r.String()
	skipStrings(r, 1) // network
	readBitmap(r)
	if d.stepSelectData {
		r.Skip(4)
	}
	skipStrings(r, 1)
	r.Skip(2)
	skipStrings(r, d.stepLateTexts)
	return s
}

func readManagedJobs(r *pack.Reader, v Version) []ManagedJob {
	count := r.U32()
	if count == Unset {
		return nil
	}
	if count > MaxRecords {
		r.Fail(fmt.Sprintf("it has more than %d step managers", MaxRecords))
	}
	var jobs []ManagedJob
	for i := uint32(0); i < count && r.Err() == nil; i++ {
		var id StepID
		if v.dialect().managedByStepID {
			id, _ = readStepID(r, v)
		} else {
			id.Job = r.U32()
		}
		jobs = append(jobs, ManagedJob{Job: id.Job, Node: r.String()})
	}
	return jobs
}

// SignalRequest asks the controller to send a signal to every task of a step.
func SignalRequest(v Version, id StepID, signal uint16) Message {
	body := id.appendTo(nil, v).String("").String("").U16(signal).U16(0)
	return Message{Version: v, Type: TypeSignalRequest, Body: body}
}

func recordCount(r *pack.Reader, leastSize int) int {
	count := r.Count(leastSize)
	if count > MaxRecords {
		r.Fail(fmt.Sprintf("it has more than %d records", MaxRecords))
		return 0
	}
	return count
}

func skipStrings(r *pack.Reader, n int) {
	for range n {
		r.Bytes()
	}
}

// finish returns the reader's error, which it is also to have bytes left.
func finish(r *pack.Reader) error {
	if len(r.Rest()) > 0 {
		r.Fail(fmt.Sprintf("%d bytes follow its last field", len(r.Rest())))
	}
	return r.Err()
}
