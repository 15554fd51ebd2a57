package pack

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFieldsAndEveryTruncation(t *testing.T) {
	message := Buffer(nil).U8(1).U16(0x0203).U32(0x04050607).String("hi").String("").Bytes([]byte{9}).U32s([]uint32{8})
	require.Equal(t, "\x01\x02\x03\x04\x05\x06\x07"+"\x00\x00\x00\x03hi\x00"+"\x00\x00\x00\x00"+"\x00\x00\x00\x01\x09"+"\x00\x00\x00\x01\x00\x00\x00\x08", string(message))
	for n := range len(message) + 1 {
		r := NewReader(message[:n])
		fields := []any{r.U8(), r.U16(), r.U32(), r.String(), r.String(), r.Bytes(), r.U32s()}
		if n < len(message) {
			assert.ErrorIs(t, r.Err(), ErrMalformed, "cut at %d", n)
			continue
		}
		require.NoError(t, r.Err())
		assert.Equal(t, []any{uint8(1), uint16(0x0203), uint32(0x04050607), "hi", "", []byte{9}, []uint32{8}}, fields)
	}
}

func TestCountCannotExceedTheInput(t *testing.T) {
	r := NewReader(Buffer(nil).U32(0xffffffff).U32(1))
	assert.Empty(t, r.U32s())
	assert.ErrorContains(t, r.Err(), "reaches past its end")
}

func TestReadExactly(t *testing.T) {
	from := strings.NewReader("abcdef")
	_, err := ReadExactly(from, 5, 4)
	require.ErrorIs(t, err, ErrMalformed)
	data, err := ReadExactly(from, 4, 4)
	require.NoError(t, err)
	assert.Equal(t, "abcd", string(data))
	_, err = ReadExactly(from, 4, 4)
	assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
}

func FuzzReader(f *testing.F) {
	f.Add([]byte(Buffer(nil).U16(1).Bytes([]byte("x")).U32s([]uint32{1, 2})))
	f.Fuzz(func(t *testing.T, data []byte) {
		r := NewReader(data)
		again := Buffer(nil).U16(r.U16()).Bytes(r.Bytes()).U32s(r.U32s()).Raw(r.Rest())
		if r.Err() == nil && !bytes.Equal(again, data) {
			t.Fatalf("%x was read as %x", data, again)
		}
	})
}
