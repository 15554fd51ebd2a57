package stdio

// A Ring keeps the latest bytes of a stream, addressed by their offsets from the
// stream's start. It takes memory only as it fills. It is not safe for
// concurrent use.
type Ring struct {
	buf   []byte
	limit int
	base  int64 // the offset that was first stored at buf[0]
	end   int64
}

// NewRing returns an empty Ring that keeps up to limit bytes, at least one.
func NewRing(limit int) *Ring { return &Ring{limit: max(limit, 1)} }

// Limit is the most that the ring keeps.
func (r *Ring) Limit() int { return r.limit }

// Start is the offset of the oldest byte that is kept.
func (r *Ring) Start() int64 { return max(r.end-int64(r.limit), r.base) }

// End is the offset of the next byte to be appended.
func (r *Ring) End() int64 { return r.end }

// Append adds data, and forgets the oldest bytes to make room.
func (r *Ring) Append(data []byte) {
	needed := min(r.end-r.base+int64(len(data)), int64(r.limit))
	if needed > int64(len(r.buf)) {
		// Quarters of the limit leave the least garbage on the way to it.
		size := int64(r.limit)
		for size/4 >= needed {
			size /= 4
		}
		grown := make([]byte, size)
		copy(grown, r.buf)
		r.buf = grown
	}
	for len(data) > 0 {
		n := copy(r.from(r.end), data)
		r.end += int64(n)
		data = data[n:]
	}
}

// SkipTo forgets all that is kept and continues at offset, if that lies past End.
func (r *Ring) SkipTo(offset int64) {
	if offset > r.end {
		r.base, r.end = offset, offset
	}
}

// Clear forgets all that is kept, and gives up the memory.
func (r *Ring) Clear() { r.buf, r.base = nil, r.end }

// Peek returns up to n bytes from offset, fewer where the ring wraps, and none if
// offset is not kept. They are valid until the ring next changes.
func (r *Ring) Peek(offset int64, n int) []byte {
	if offset < r.Start() || offset >= r.end {
		return nil
	}
	rest := r.from(offset)
	return rest[:min(int64(n), int64(len(rest)), r.end-offset)]
}

func (r *Ring) from(offset int64) []byte { return r.buf[(offset-r.base)%int64(r.limit):] }
