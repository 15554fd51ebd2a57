package slurmwire

import (
	"crypto/rand"
	"time"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

// A Reattach asks one node to connect back with a step's output and exits.
type Reattach struct {
	Step        StepID
	Key         string // from NewKey; the node's greeting repeats it
	MessagePort uint16
	IOPort      uint16

	// These only fill the blank credential of version 38, which grants nothing.
	UID, GID uint32
	Time     time.Time
}

// NewKey returns a random key that a node of version v repeats in full.
func NewKey(v Version) string {
	n := v.dialect().keyLength
	if n == 0 {
		return rand.Text()
	}
	// So short a key needs every bit; only NUL would cut it.
	key := make([]byte, n)
	rand.Read(key)
	for i := range key {
		key[i] = max(key[i], 1)
	}
	return string(key)
}

// Message returns the request in version v.
func (q Reattach) Message(v Version) Message {
	d := v.dialect()
	var b pack.Buffer
	if d.certificate {
		b = b.String("")
	}
	b = q.Step.appendTo(b, v)
	if !d.placeholderCredential {
		b = b.String(q.Key)
	}
	b = b.U16(1).U16(q.MessagePort).U16(1).U16(q.IOPort)
	if d.placeholderCredential {
		b = q.Step.appendTo(b, v).U32(q.UID).U32(q.GID).Zeros(74)
		b = b.U64(uint64(q.Time.Unix())).U32(0).U32(Unset).U32(Unset).Zeros(30)
		b = b.String(q.Key)
	}
	return Message{Version: v, Type: TypeReattachRequest, Body: b}
}

// A Process is one task as its node describes it. It may have ended.
type Process struct {
	Task, PID  uint32
	Executable string
}

// Reattached is a node's answer to a [Reattach].
type Reattached struct {
	Node      string
	Code      Code
	Processes []Process
}

// ParseReattached decodes the answer.
func ParseReattached(m Message) (Reattached, error) {
	r := bodyOf(m, TypeReattachReply)
	reply := Reattached{Node: r.String(), Code: Code(r.U32())}
	n := r.Count(12)
	tasks, pids := r.U32s(), r.U32s()
	if len(tasks) != n || len(pids) != n {
		r.Fail("its lists of tasks and pids differ in length")
		return Reattached{}, r.Err()
	}
	for i := range n {
		reply.Processes = append(reply.Processes, Process{tasks[i], pids[i], r.String()})
	}
	return reply, r.Err()
}

// StatusOutOfMemory stands for the wait status of a task that ran out of memory.
const StatusOutOfMemory = 253

// A TaskExit says that tasks of one node ended, all in the same way.
type TaskExit struct {
	Step   StepID
	Status uint32 // as from wait(2), or StatusOutOfMemory
	Tasks  []uint32
}

// ParseTaskExit decodes the message.
func ParseTaskExit(m Message) (TaskExit, error) {
	r := bodyOf(m, TypeTaskExit)
	exit := TaskExit{Status: r.U32()}
	n := r.Count(4)
	exit.Tasks = r.U32s()
	if len(exit.Tasks) != n {
		r.Fail("its two counts of tasks differ")
	}
	exit.Step, _ = readStepID(r, m.Version)
	return exit, r.Err()
}
