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
	b := appendStream(begin(out, TypeOutput), m.Stream)
	return finish(out, b.Raw(m.Data))
}

// Decode reads a payload, to which Data then points.
func (m *Output) Decode(payload []byte) error {
	d := newDecoder(payload)
	m.Stream = d.stream()
	m.Data = d.Rest()
	return d.check("output")
}

// Gap stands for bytes of a stream that the server no longer has.
type Gap struct {
	Stream StreamID
	Size   int64
}

// Append appends the frame to out.
func (m Gap) Append(out []byte) []byte {
	b := appendStream(begin(out, TypeGap), m.Stream)
	return finish(out, b.U64(uint64(m.Size)))
}

// Decode reads a payload.
func (m *Gap) Decode(payload []byte) error {
	d := newDecoder(payload)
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
	b := begin(out, TypeExit).U16(m.Task).U8(flags(m.Known, m.OutOfMemory))
	return finish(out, b.U8(m.Code).U8(m.Signal))
}

// Decode reads a payload.
func (m *Exit) Decode(payload []byte) error {
	d := newDecoder(payload)
	m.Task = d.U16()
	d.flags(&m.Known, &m.OutOfMemory)
	m.Code, m.Signal = d.U8(), d.U8()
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
	b := appendTasks(begin(out, TypeInput), m.Tasks)
	return finish(out, b.U8(flags(m.End)).Raw(m.Data))
}

// Decode reads a payload, to which Data then points.
func (m *Input) Decode(payload []byte) error {
	d := newDecoder(payload)
	m.Tasks = d.tasks()
	d.flags(&m.End)
	m.Data = d.Rest()
	return d.check("input")
}

// InputAck says how many of a viewer's Input frames the tasks have taken.
type InputAck struct{ Frames uint64 }

// Append appends the frame to out.
func (m InputAck) Append(out []byte) []byte {
	return finish(out, begin(out, TypeInputAck).U64(m.Frames))
}

// Decode reads a payload.
func (m *InputAck) Decode(payload []byte) error {
	d := newDecoder(payload)
	m.Frames = d.U64()
	return d.check("input ack")
}

// Resize sets the size of some tasks' terminals.
type Resize struct {
	Tasks         []uint16
	Rows, Columns uint16
}

// Append appends the frame to out.
func (m Resize) Append(out []byte) []byte {
	b := appendTasks(begin(out, TypeResize), m.Tasks)
	return finish(out, b.U16(m.Rows).U16(m.Columns))
}

// Decode reads a payload.
func (m *Resize) Decode(payload []byte) error {
	d := newDecoder(payload)
	*m = Resize{d.tasks(), d.U16(), d.U16()}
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
	b := appendTasks(begin(out, TypeSignal), m.Tasks)
	return finish(out, b.U8(m.Number))
}

// Decode reads a payload.
func (m *Signal) Decode(payload []byte) error {
	d := newDecoder(payload)
	*m = Signal{d.tasks(), d.U8()}
	d.require(1 <= m.Number && m.Number <= MaxSignal)
	return d.check("signal")
}
