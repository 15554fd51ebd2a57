package native

import "bytes"

// A ring keeps the last limit bytes of a stream, addressed by their offsets in
// it. It takes memory only as it fills.
type ring struct {
	buf   []byte
	limit int
	end   int64
}

func (r *ring) start() int64 { return max(r.end-int64(r.limit), 0) }

func (r *ring) write(data []byte) {
	if need := r.end + int64(len(data)); need > int64(len(r.buf)) && len(r.buf) < r.limit {
		grown := make([]byte, min(max(need, 4*int64(len(r.buf))), int64(r.limit)))
		copy(grown, r.buf)
		r.buf = grown
	}
	for len(data) > 0 {
		n := copy(r.buf[r.end%int64(r.limit):], data)
		r.end += int64(n)
		data = data[n:]
	}
}

// peek returns up to n bytes from offset, fewer where the ring wraps.
func (r *ring) peek(offset int64, n int) []byte {
	rest := r.buf[offset%int64(r.limit):]
	return rest[:min(int64(n), int64(len(rest)), r.end-offset)]
}

// replayStart returns where the last size bytes begin, moved on to the start of
// a line if one is near.
func (r *ring) replayStart(size int64) int64 {
	const near = 1024
	offset := max(r.end-size, r.start())
	if offset == 0 {
		return 0
	}
	for at := offset; at < min(offset+near, r.end); {
		part := r.peek(at, int(offset+near-at))
		if i := bytes.IndexByte(part, '\n'); i >= 0 && at+int64(i)+1 < r.end {
			return at + int64(i) + 1
		}
		at += int64(len(part))
	}
	return offset
}
