// Package spool is a queue whose writers never wait for its reader. It holds
// a backlog in memory, then in a private temporary file, and then refuses.
package spool

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync"

	"github.com/jobstep/jobstep/internal/syncx"
)

// BlockSize is the unit of storage, and the most that one Write takes.
const BlockSize = 256 << 10

// ErrFull means that a Write found no room, and stored nothing.
var ErrFull = errors.New("the buffer is full")

// Config sets a Queue's limits, which are rounded down to whole blocks.
type Config struct {
	Memory int64  // at least one block is used
	File   int64  // less than a block means no file
	Dir    string // for the file; "" is the system's temporary directory
}

// A Queue carries bytes, and notes of type N between them, in order from many
// writers to one reader. Notes stay in memory and are never refused.
type Queue[N any] struct {
	memoryBlocks int
	ready        syncx.Wakeup // tells the reader to look again

	mu       sync.Mutex  // guards the rest, and is never held while waiting for the reader
	blocks   []*block[N] // oldest first; only the last one grows
	inMemory int
	spare    [][]byte
	lent     []byte // the buffer behind the reader's current Batch
	file     blockFile
	full     error // until the reader takes a batch, so that losses come in few runs
	err      error // io.EOF after Finish, fs.ErrClosed after Close
}

type block[N any] struct {
	data   []byte // nil if it is empty or in the file
	notes  []Note[N]
	stored extent
}

// A Note stands before the byte at Offset in its Batch's Data.
type Note[N any] struct {
	Offset int
	Value  N
}

// A Batch is a run of whole writes, and the notes among them.
type Batch[N any] struct {
	Data  []byte // valid until the next call of Next
	Notes []Note[N]
}

// New returns an empty queue. It makes its file only when it needs one.
func New[N any](cfg Config) *Queue[N] {
	return &Queue[N]{
		memoryBlocks: int(max(cfg.Memory/BlockSize, 1)),
		ready:        syncx.NewWakeup(),
		file:         blockFile{dir: cfg.Dir, limit: cfg.File / BlockSize},
	}
}

// Write stores all of data or none of it. If there is no room, the error
// matches ErrFull and gives the reason.
func (q *Queue[N]) Write(data []byte) error {
	if len(data) > BlockSize {
		return fmt.Errorf("spool: a write of %d bytes is larger than a block", len(data))
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.err != nil {
		return fs.ErrClosed
	}
	last := q.last()
	switch {
	case q.full != nil:
		return q.full
	case last.data != nil && len(last.data)+len(data) <= BlockSize:
	case q.inMemory < q.memoryBlocks:
		q.inMemory++
		last = q.grow(q.buffer())
	default:
		// The newest block is the one that the reader needs last.
		stored, err := q.file.store(last.data)
		if err != nil {
			q.full = fmt.Errorf("%w: %w", ErrFull, err)
			return q.full
		}
		buffer := last.data[:0]
		last.data, last.stored = nil, stored
		last = q.grow(buffer)
	}
	last.data = append(last.data, data...)
	q.ready.Send()
	return nil
}

// Note adds a note after all that has been written.
func (q *Queue[N]) Note(value N) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.err == nil {
		last := q.last()
		last.notes = append(last.notes, Note[N]{len(last.data), value})
		q.ready.Send()
	}
}

// Finish ends the writing. Next returns io.EOF once the rest has been read.
func (q *Queue[N]) Finish() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.err == nil {
		q.err = io.EOF
		q.ready.Send()
	}
}

// Next waits for the oldest batch. Only one goroutine may call it.
func (q *Queue[N]) Next(ctx context.Context) (Batch[N], error) {
	for ctx.Err() == nil {
		batch, ok, err := q.take()
		if ok || err != nil {
			return batch, err
		}
		select {
		case <-q.ready:
		case <-ctx.Done():
		}
	}
	return Batch[N]{}, ctx.Err()
}

func (q *Queue[N]) take() (batch Batch[N], ok bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.blocks) == 0 {
		return batch, false, q.err
	}
	if q.lent != nil {
		q.spare = append(q.spare, q.lent[:0])
	}
	first := q.blocks[0]
	q.blocks[0] = nil
	q.blocks, q.full = q.blocks[1:], nil
	q.lent = first.data
	if q.lent != nil {
		q.inMemory--
	} else if first.stored.length > 0 {
		if q.lent, err = q.file.load(first.stored, q.buffer()); err != nil {
			return batch, false, fmt.Errorf("spool: reading back the buffer file: %w", err)
		}
	}
	return Batch[N]{q.lent, first.notes}, true, nil
}

// Close discards the backlog and its file, and interrupts Next.
func (q *Queue[N]) Close() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.blocks, q.spare, q.err = nil, nil, fs.ErrClosed
	q.ready.Send()
	return q.file.close()
}

func (q *Queue[N]) last() *block[N] {
	if len(q.blocks) == 0 {
		q.blocks = append(q.blocks, &block[N]{})
	}
	return q.blocks[len(q.blocks)-1]
}

// grow makes buffer the end of the queue.
func (q *Queue[N]) grow(buffer []byte) *block[N] {
	last := q.last()
	if last.data != nil || last.stored.length > 0 {
		last = &block[N]{}
		q.blocks = append(q.blocks, last)
	}
	last.data = buffer
	return last
}

func (q *Queue[N]) buffer() []byte {
	n := len(q.spare)
	if n == 0 {
		return make([]byte, 0, BlockSize)
	}
	buffer := q.spare[n-1]
	q.spare = q.spare[:n-1]
	return buffer
}
