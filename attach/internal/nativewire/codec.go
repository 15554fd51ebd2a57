package nativewire

import "encoding/binary"

// An encoder appends one frame. Its methods chain.
type encoder struct {
	out   []byte
	start int
}

func begin(out []byte, t Type) encoder { return encoder{append(out, byte(t), 0, 0, 0), len(out)} }

func (e encoder) u8(v uint8) encoder { return encoder{append(e.out, v), e.start} }
func (e encoder) u16(v uint16) encoder {
	return encoder{binary.BigEndian.AppendUint16(e.out, v), e.start}
}
func (e encoder) u32(v uint32) encoder {
	return encoder{binary.BigEndian.AppendUint32(e.out, v), e.start}
}
func (e encoder) u64(v uint64) encoder {
	return encoder{binary.BigEndian.AppendUint64(e.out, v), e.start}
}
func (e encoder) raw(v []byte) encoder { return encoder{append(e.out, v...), e.start} }

func (e encoder) text(v string) encoder {
	v = v[:min(len(v), MaxText)]
	return e.u16(uint16(len(v))).raw([]byte(v))
}

// flags packs its arguments into a byte, the first as the lowest bit.
func (e encoder) flags(bits ...bool) encoder {
	var packed uint8
	for i, set := range bits {
		if set {
			packed |= 1 << i
		}
	}
	return e.u8(packed)
}

func (e encoder) stream(id StreamID) encoder { return e.u16(id.Task).u8(id.FD) }

func (e encoder) tasks(indexes []uint16) encoder {
	e = e.u16(uint16(len(indexes)))
	for _, index := range indexes {
		e = e.u16(index)
	}
	return e
}

func (e encoder) end() []byte {
	size := len(e.out) - e.start - HeaderSize
	binary.BigEndian.PutUint32(e.out[e.start:], uint32(e.out[e.start])<<24|uint32(size))
	return e.out
}

// A decoder reads a payload. After a fault it yields zeros, and check tells.
// Bytes that are left over belong to a later revision and are ignored.
type decoder struct {
	rest []byte
	bad  bool
}

func (d *decoder) raw(n int) []byte {
	if n > len(d.rest) {
		d.rest, d.bad = nil, true
		return make([]byte, n)
	}
	taken := d.rest[:n]
	d.rest = d.rest[n:]
	return taken
}

func (d *decoder) u8() uint8   { return d.raw(1)[0] }
func (d *decoder) u16() uint16 { return binary.BigEndian.Uint16(d.raw(2)) }
func (d *decoder) u32() uint32 { return binary.BigEndian.Uint32(d.raw(4)) }
func (d *decoder) u64() uint64 { return binary.BigEndian.Uint64(d.raw(8)) }

func (d *decoder) require(ok bool) { d.bad = d.bad || !ok }

func (d *decoder) count(limit int) int {
	n := int(d.u16())
	d.require(n <= limit)
	return min(n, limit)
}

func (d *decoder) text() string { return string(d.raw(d.count(MaxText))) }

func (d *decoder) flags(bits ...*bool) {
	packed := d.u8()
	for i, bit := range bits {
		*bit = packed&(1<<i) != 0
	}
}

func (d *decoder) tasks() []uint16 {
	indexes := make([]uint16, d.count(MaxTasks))
	for i := range indexes {
		indexes[i] = d.u16()
	}
	return indexes
}

func (d *decoder) stream() StreamID {
	id := StreamID{d.u16(), d.u8()}
	d.require(id.FD == 1 || id.FD == 2)
	return id
}

// offset reads a position or size in a stream, which must fit an int64.
func (d *decoder) offset() int64 {
	v := int64(d.u64())
	d.require(v >= 0)
	return v
}

func (d *decoder) check(name string) error {
	if d.bad {
		return Violation("malformed %s frame", name)
	}
	return nil
}
