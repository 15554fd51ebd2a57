package nativewire

import "math"

const magic = "jobstep\x00"

// A Token is a random name for a viewer, or for one registration of a step.
type Token [16]byte

// Hello opens a connection.
type Hello struct {
	MinVersion, MaxVersion uint8
	// Describe asks only for the tasks. InputPending says that a resuming
	// viewer has input that was not acknowledged.
	Describe, ReadOnly, Lossless, Resume, InputPending bool
	// HeartbeatMillis is how often the sender wants to hear from its peer.
	HeartbeatMillis uint32
	Viewer          Token
	Instance        Token  // from the first Welcome, when resuming
	InputSent       uint64 // Input frames so far, when resuming
	Step            string
}

// Append appends the frame to out.
func (m Hello) Append(out []byte) []byte {
	return begin(out, TypeHello).raw([]byte(magic)).u8(m.MinVersion).u8(m.MaxVersion).
		flags(m.Describe, m.ReadOnly, m.Lossless, m.Resume, m.InputPending).u32(m.HeartbeatMillis).
		raw(m.Viewer[:]).raw(m.Instance[:]).u64(m.InputSent).text(m.Step).end()
}

// Decode reads a payload. If the sender does not speak this version, it reads
// no further than the versions.
func (m *Hello) Decode(payload []byte) error {
	d := decoder{rest: payload}
	d.require(string(d.raw(len(magic))) == magic)
	*m = Hello{MinVersion: d.u8(), MaxVersion: d.u8()}
	if m.Compatible() {
		d.flags(&m.Describe, &m.ReadOnly, &m.Lossless, &m.Resume, &m.InputPending)
		m.HeartbeatMillis = d.u32()
		m.Viewer, m.Instance = Token(d.raw(len(Token{}))), Token(d.raw(len(Token{})))
		m.InputSent, m.Step = d.u64(), d.text()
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
	Tasks           uint16
	Node            string
}

// Append appends the frame to out.
func (m Welcome) Append(out []byte) []byte {
	return begin(out, TypeWelcome).u8(m.Version).flags(m.Control).u32(m.HeartbeatMillis).
		raw(m.Instance[:]).u64(m.InputReceived).u16(m.Tasks).text(m.Node).end()
}

// Decode reads a payload.
func (m *Welcome) Decode(payload []byte) error {
	d := decoder{rest: payload}
	m.Version = d.u8()
	d.flags(&m.Control)
	m.HeartbeatMillis, m.Instance = d.u32(), Token(d.raw(len(Token{})))
	m.InputReceived, m.Tasks, m.Node = d.u64(), uint16(d.count(MaxTasks)), d.text()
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
)

// Refusal is the last frame of a connection that the server will not serve.
type Refusal struct {
	Reason Reason
	Text   string
}

// Append appends the frame to out.
func (m Refusal) Append(out []byte) []byte {
	return begin(out, TypeRefusal).u8(uint8(m.Reason)).text(m.Text).end()
}

// Decode reads a payload.
func (m *Refusal) Decode(payload []byte) error {
	d := decoder{rest: payload}
	*m = Refusal{Reason(d.u8()), d.text()}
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
	return begin(out, TypeTask).u16(m.Index).u32(m.ID).u32(m.PID).flags(m.Terminal).
		u64(uint64(m.Replay[0])).u64(uint64(m.Replay[1])).text(m.Executable).end()
}

// Decode reads a payload.
func (m *Task) Decode(payload []byte) error {
	d := decoder{rest: payload}
	m.Index, m.ID, m.PID = d.u16(), d.u32(), d.u32()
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
	return begin(out, TypeSubscribe).stream(m.Stream).u64(uint64(m.Offset)).end()
}

// Decode reads a payload.
func (m *Subscribe) Decode(payload []byte) error {
	d := decoder{rest: payload}
	*m = Subscribe{d.stream(), d.offset()}
	return d.check("subscribe")
}

// AppendEmpty appends a frame without a payload: Start, Heartbeat or Goodbye.
func AppendEmpty(out []byte, t Type) []byte { return begin(out, t).end() }
