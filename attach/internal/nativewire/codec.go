package nativewire

import (
	"encoding/binary"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

// begin appends a frame's header to out. Once the payload follows, finish fills in its size.
func begin(out []byte, t Type) pack.Buffer { return pack.Buffer(out).U32(uint32(t) << 24) }

// finish completes the frame that begin appended to out, and that ends frames.
func finish(out []byte, frames pack.Buffer) []byte {
	frame := frames[len(out):]
	binary.BigEndian.PutUint32(frame, uint32(frame[0])<<24|uint32(len(frame)-HeaderSize))
	return frames
}

// flags packs its arguments into a byte, the first as the lowest bit.
func flags(bits ...bool) uint8 {
	var packed uint8
	for i, set := range bits {
		if set {
			packed |= 1 << i
		}
	}
	return packed
}

func appendText(b pack.Buffer, text string) pack.Buffer {
	text = text[:min(len(text), MaxText)]
	return append(b.U16(uint16(len(text))), text...)
}

func appendStream(b pack.Buffer, id StreamID) pack.Buffer { return b.U16(id.Task).U8(id.FD) }

func appendTasks(b pack.Buffer, indexes []uint16) pack.Buffer {
	b = b.U16(uint16(len(indexes)))
	for _, index := range indexes {
		b = b.U16(index)
	}
	return b
}

// A decoder reads this protocol's forms from a payload. Bytes that are left over
// belong to a later revision and are ignored.
type decoder struct{ pack.Reader }

func newDecoder(payload []byte) decoder { return decoder{*pack.NewReader(payload)} }

func (d *decoder) require(ok bool) {
	if !ok {
		d.Fail("a field is out of range")
	}
}

func (d *decoder) count(limit int) int {
	n := int(d.U16())
	d.require(n <= limit)
	return min(n, limit)
}

func (d *decoder) text() string { return string(d.Take(d.count(MaxText))) }

func (d *decoder) token() (token Token) {
	copy(token[:], d.Take(len(token)))
	return token
}

func (d *decoder) flags(bits ...*bool) {
	packed := d.U8()
	for i, bit := range bits {
		*bit = packed&(1<<i) != 0
	}
}

func (d *decoder) tasks() []uint16 {
	indexes := make([]uint16, d.count(MaxListed))
	for i := range indexes {
		indexes[i] = d.U16()
	}
	return indexes
}

func (d *decoder) stream() StreamID {
	id := StreamID{d.U16(), d.U8()}
	d.require(id.FD == 1 || id.FD == 2)
	return id
}

// offset reads a position or size in a stream, which must fit an int64.
func (d *decoder) offset() int64 {
	v := int64(d.U64())
	d.require(v >= 0)
	return v
}

func (d *decoder) check(name string) error {
	if d.Err() != nil {
		return Violation("malformed %s frame", name)
	}
	return nil
}
