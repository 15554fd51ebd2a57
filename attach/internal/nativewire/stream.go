package nativewire

// A StreamID names one output of one task.
type StreamID struct {
	Task uint16 // position among the Task frames
	FD   uint8  // 1 or 2
}

// Output carries the next bytes of a stream.
type Output struct {
	Stream StreamID
	Data   []byte
}

// Append appends the frame to out.
func (m Output) Append(out []byte) []byte {
	return begin(out, TypeOutput).stream(m.Stream).raw(m.Data).end()
}

// Decode reads a payload, to which Data then points.
func (m *Output) Decode(payload []byte) error {
	d := decoder{rest: payload}
	m.Stream = d.stream()
	m.Data = d.rest
	return d.check("output")
}

// Gap stands for bytes of a stream that the server no longer has.
type Gap struct {
	Stream StreamID
	Size   int64
}

// Append appends the frame to out.
func (m Gap) Append(out []byte) []byte {
	return begin(out, TypeGap).stream(m.Stream).u64(uint64(m.Size)).end()
}

// Decode reads a payload.
func (m *Gap) Decode(payload []byte) error {
	d := decoder{rest: payload}
	*m = Gap{d.stream(), d.offset()}
	return d.check("gap")
}

// Exit follows a task's last output.
type Exit struct {
	Task               uint16
	Known, OutOfMemory bool
	Code, Signal       uint8
}

// Append appends the frame to out.
func (m Exit) Append(out []byte) []byte {
	return begin(out, TypeExit).u16(m.Task).flags(m.Known, m.OutOfMemory).u8(m.Code).u8(m.Signal).end()
}

// Decode reads a payload.
func (m *Exit) Decode(payload []byte) error {
	d := decoder{rest: payload}
	m.Task = d.u16()
	d.flags(&m.Known, &m.OutOfMemory)
	m.Code, m.Signal = d.u8(), d.u8()
	return d.check("exit")
}

// Input carries bytes for the stdin of some tasks, and may then end it.
type Input struct {
	Tasks []uint16
	End   bool
	Data  []byte
}

// Cost is what the frame takes of InputWindow. The constant stands for the
// receiver's bookkeeping, and so bounds the number of frames too.
func (m Input) Cost() int { return 64 + 2*len(m.Tasks) + len(m.Data) }

// Append appends the frame to out.
func (m Input) Append(out []byte) []byte {
	return begin(out, TypeInput).tasks(m.Tasks).flags(m.End).raw(m.Data).end()
}

// Decode reads a payload, to which Data then points.
func (m *Input) Decode(payload []byte) error {
	d := decoder{rest: payload}
	m.Tasks = d.tasks()
	d.flags(&m.End)
	m.Data = d.rest
	return d.check("input")
}

// InputAck says how many of a viewer's Input frames the tasks have taken.
type InputAck struct{ Frames uint64 }

// Append appends the frame to out.
func (m InputAck) Append(out []byte) []byte { return begin(out, TypeInputAck).u64(m.Frames).end() }

// Decode reads a payload.
func (m *InputAck) Decode(payload []byte) error {
	d := decoder{rest: payload}
	m.Frames = d.u64()
	return d.check("input ack")
}

// Resize sets the size of some tasks' terminals.
type Resize struct {
	Tasks         []uint16
	Rows, Columns uint16
}

// Append appends the frame to out.
func (m Resize) Append(out []byte) []byte {
	return begin(out, TypeResize).tasks(m.Tasks).u16(m.Rows).u16(m.Columns).end()
}

// Decode reads a payload.
func (m *Resize) Decode(payload []byte) error {
	d := decoder{rest: payload}
	*m = Resize{d.tasks(), d.u16(), d.u16()}
	return d.check("resize")
}

// MaxSignal is the highest signal number.
const MaxSignal = 64

// Signal sends a signal to some tasks.
type Signal struct {
	Tasks  []uint16
	Number uint8
}

// Append appends the frame to out.
func (m Signal) Append(out []byte) []byte {
	return begin(out, TypeSignal).tasks(m.Tasks).u8(m.Number).end()
}

// Decode reads a payload.
func (m *Signal) Decode(payload []byte) error {
	d := decoder{rest: payload}
	*m = Signal{d.tasks(), d.u8()}
	d.require(1 <= m.Number && m.Number <= MaxSignal)
	return d.check("signal")
}
