// Package pack reads and writes the big-endian, length-prefixed fields that
// Slurm's, MUNGE's and our own messages are made of. A length or count in the
// input never causes an allocation larger than the input itself.
package pack

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// ErrMalformed matches every error about the form of a message.
var ErrMalformed = errors.New("malformed message")

// A Buffer is a message being built. Its methods work like append.
type Buffer []byte

// U8 appends one byte.
func (b Buffer) U8(v uint8) Buffer { return append(b, v) }

// U16 appends two bytes.
func (b Buffer) U16(v uint16) Buffer { return binary.BigEndian.AppendUint16(b, v) }

// U32 appends four bytes.
func (b Buffer) U32(v uint32) Buffer { return binary.BigEndian.AppendUint32(b, v) }

// U64 appends eight bytes.
func (b Buffer) U64(v uint64) Buffer { return binary.BigEndian.AppendUint64(b, v) }

// Raw appends data as it is.
func (b Buffer) Raw(data []byte) Buffer { return append(b, data...) }

// Zeros appends n zero bytes.
func (b Buffer) Zeros(n int) Buffer { return append(b, make([]byte, n)...) }

// Bytes appends a length and data.
func (b Buffer) Bytes(data []byte) Buffer { return b.U32(uint32(len(data))).Raw(data) }

// String appends a length, s and a NUL. The empty string is a length of 0.
func (b Buffer) String(s string) Buffer {
	if s == "" {
		return b.U32(0)
	}
	return append(b.U32(uint32(len(s)+1)), s...).U8(0)
}

// U32s appends a count and the values.
func (b Buffer) U32s(values []uint32) Buffer {
	b = b.U32(uint32(len(values)))
	for _, v := range values {
		b = b.U32(v)
	}
	return b
}

// A Reader takes fields from the front of a message. After its first error it
// returns zero values, so a parser need only check Err at the end.
type Reader struct {
	rest []byte
	err  error
}

// NewReader returns a Reader whose results share data's memory.
func NewReader(data []byte) *Reader { return &Reader{rest: data} }

// Err returns the first error.
func (r *Reader) Err() error { return r.err }

// Fail records an error in the meaning of the fields, unless there is one already.
func (r *Reader) Fail(reason string) {
	if r.err == nil {
		r.rest, r.err = nil, fmt.Errorf("%w: %s", ErrMalformed, reason)
	}
}

// Rest returns what has not been read.
func (r *Reader) Rest() []byte { return r.rest }

// Take returns the next n bytes, or nil if there are fewer.
func (r *Reader) Take(n int) []byte {
	if n > len(r.rest) {
		r.Fail("it ends too soon")
		return nil
	}
	field := r.rest[:n:n]
	r.rest = r.rest[n:]
	return field
}

// Skip passes over n bytes.
func (r *Reader) Skip(n int) { r.Take(n) }

func (r *Reader) uint(size int) (v uint32) {
	for _, b := range r.Take(size) {
		v = v<<8 | uint32(b)
	}
	return v
}

// U8 reads one byte.
func (r *Reader) U8() uint8 { return uint8(r.uint(1)) }

// U16 reads two bytes.
func (r *Reader) U16() uint16 { return uint16(r.uint(2)) }

// U32 reads four bytes.
func (r *Reader) U32() uint32 { return r.uint(4) }

// U64 reads eight bytes.
func (r *Reader) U64() uint64 {
	high, low := r.U32(), r.U32()
	return uint64(high)<<32 | uint64(low)
}

// Count reads the number of elements that follow, each of at least size bytes.
func (r *Reader) Count(size int) int {
	n := r.U32()
	if uint64(n)*uint64(size) > uint64(len(r.rest)) {
		r.Fail("a length or count reaches past its end")
		return 0
	}
	return int(n)
}

// Bytes reads a length and that many bytes.
func (r *Reader) Bytes() []byte { return r.Take(r.Count(1)) }

// String reads a length and that many bytes, and drops the final NUL.
func (r *Reader) String() string { return TrimNUL(r.Bytes()) }

// U32s reads a count and that many values.
func (r *Reader) U32s() []uint32 {
	values := make([]uint32, r.Count(4))
	for i := range values {
		values[i] = r.U32()
	}
	return values
}

// TrimNUL converts a C string.
func TrimNUL(b []byte) string { return string(bytes.TrimSuffix(b, []byte{0})) }

// ReadExactly reads the n bytes that a peer announced, refusing more than
// limit. Memory grows only as the bytes arrive.
func ReadExactly(from io.Reader, n, limit uint32) ([]byte, error) {
	if n > limit {
		return nil, fmt.Errorf("%w: its length, %d bytes, is over the limit of %d", ErrMalformed, n, limit)
	}
	data, err := io.ReadAll(io.LimitReader(from, int64(n)))
	if err == nil && len(data) < int(n) {
		err = io.ErrUnexpectedEOF
	}
	return data, err
}
