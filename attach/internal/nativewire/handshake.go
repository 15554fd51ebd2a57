package nativewire

import (
	"cmp"
	"math"
)

const magic = "jobstep\x00"

// A Token is a random name for a viewer, or for one registration of a step.
type Token [16]byte

// Hello opens a connection.
type Hello struct {
	MinVersion, MaxVersion uint8
	// Describe asks only for the tasks. InputPending says that a resuming
	// viewer has input that was not acknowledged.
	Describe, ReadOnly, Lossless, Resume, InputPending bool
	// AwaitsTakeover says that a resuming viewer knows the reason TakingOver. Without it,
	// a server of the second release hangs up instead.
	AwaitsTakeover bool
	// HeartbeatMillis is how often the sender wants to hear from its peer.
	HeartbeatMillis uint32
	Viewer          Token
	Instance        Token  // from the first Welcome, when resuming
	InputSent       uint64 // Input frames so far, when resuming
	Step            string
}

// Append appends the frame to out.
func (m Hello) Append(out []byte) []byte {
	b := begin(out, TypeHello).Raw([]byte(magic)).U8(m.MinVersion).U8(m.MaxVersion)
	b = b.U8(flags(m.Describe, m.ReadOnly, m.Lossless, m.Resume, m.InputPending, m.AwaitsTakeover))
	b = b.U32(m.HeartbeatMillis).Raw(m.Viewer[:]).Raw(m.Instance[:]).U64(m.InputSent)
	return finish(out, appendText(b, m.Step))
}

// Decode reads a payload. If the sender does not speak this version, it reads
// no further than the versions.
func (m *Hello) Decode(payload []byte) error {
	d := newDecoder(payload)
	d.require(string(d.Take(len(magic))) == magic)
	*m = Hello{MinVersion: d.U8(), MaxVersion: d.U8()}
	if m.Compatible() {
		d.flags(&m.Describe, &m.ReadOnly, &m.Lossless, &m.Resume, &m.InputPending, &m.AwaitsTakeover)
		m.HeartbeatMillis = d.U32()
		m.Viewer, m.Instance = d.token(), d.token()
		m.InputSent, m.Step = d.U64(), d.text()
	}
	return d.check("hello")
}

// Compatible reports whether the sender speaks this version.
func (m Hello) Compatible() bool { return m.MinVersion <= Version && Version <= m.MaxVersion }

// Welcome admits a viewer. A Task frame follows for each task.
type Welcome struct {
	Version         uint8
	Control         bool
	HeartbeatMillis uint32
	Instance        Token
	InputReceived   uint64 // Input frames that need not be sent again
	Tasks           int    // 1 to MaxTasks, which is sent as 0
	Node            string
}

// Append appends the frame to out.
func (m Welcome) Append(out []byte) []byte {
	b := begin(out, TypeWelcome).U8(m.Version).U8(flags(m.Control)).U32(m.HeartbeatMillis)
	b = b.Raw(m.Instance[:]).U64(m.InputReceived).U16(uint16(m.Tasks))
	return finish(out, appendText(b, m.Node))
}

// Decode reads a payload.
func (m *Welcome) Decode(payload []byte) error {
	d := newDecoder(payload)
	m.Version = d.U8()
	d.flags(&m.Control)
	m.HeartbeatMillis, m.Instance = d.U32(), d.token()
	m.InputReceived, m.Tasks, m.Node = d.U64(), cmp.Or(int(d.U16()), MaxTasks), d.text()
	return d.check("welcome")
}

// A Reason says why a server refuses a viewer.
type Reason uint8

// The reasons for a Refusal.
const (
	BadVersion Reason = iota + 1
	Denied
	NoStep
	Busy
	StepClosed
	CannotResume
	TakingOver
)

// Refusal is the last frame of a connection that the server will not serve.
type Refusal struct {
	Reason Reason
	Text   string
}

// Append appends the frame to out.
func (m Refusal) Append(out []byte) []byte {
	b := begin(out, TypeRefusal).U8(uint8(m.Reason))
	return finish(out, appendText(b, m.Text))
}

// Decode reads a payload.
func (m *Refusal) Decode(payload []byte) error {
	d := newDecoder(payload)
	*m = Refusal{Reason(d.U8()), d.text()}
	return d.check("refusal")
}

// Task describes a task. It comes again if the task starts later.
type Task struct {
	Index      uint16
	ID, PID    uint32
	Terminal   bool
	Replay     [2]int64 // where the replay of stdout and of stderr starts
	Executable string
}

// Append appends the frame to out.
func (m Task) Append(out []byte) []byte {
	b := begin(out, TypeTask).U16(m.Index).U32(m.ID).U32(m.PID).U8(flags(m.Terminal))
	b = b.U64(uint64(m.Replay[0])).U64(uint64(m.Replay[1]))
	return finish(out, appendText(b, m.Executable))
}

// Decode reads a payload.
func (m *Task) Decode(payload []byte) error {
	d := newDecoder(payload)
	m.Index, m.ID, m.PID = d.U16(), d.U32(), d.U32()
	d.require(m.ID <= math.MaxInt32 && m.PID <= math.MaxInt32)
	d.flags(&m.Terminal)
	m.Replay, m.Executable = [2]int64{d.offset(), d.offset()}, d.text()
	return d.check("task")
}

// Subscribe asks for a stream from an offset on.
type Subscribe struct {
	Stream StreamID
	Offset int64
}

// Append appends the frame to out.
func (m Subscribe) Append(out []byte) []byte {
	b := appendStream(begin(out, TypeSubscribe), m.Stream)
	return finish(out, b.U64(uint64(m.Offset)))
}

// Decode reads a payload.
func (m *Subscribe) Decode(payload []byte) error {
	d := newDecoder(payload)
	*m = Subscribe{d.stream(), d.offset()}
	return d.check("subscribe")
}

// AppendEmpty appends a frame without a payload: Start, Heartbeat, Goodbye or Handover.
func AppendEmpty(out []byte, t Type) []byte { return begin(out, t) }
