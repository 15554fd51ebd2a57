package spool

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"github.com/jobstep/jobstep/internal/testkit/seeded"
)

func TestMain(m *testing.M) {
	// The command line, parsed later, wins.
	_ = flag.Set("rapid.checks", "30")
	goleak.VerifyTestMain(m)
}

// What was accepted comes out once and in order, with each note in its place.
func TestOrderIsKept(t *testing.T) {
	dir := t.TempDir()
	seeded.Check(t, func(t *rapid.T) {
		memory, file := rapid.Int64Range(1, 3).Draw(t, "memory"), rapid.Int64Range(0, 3).Draw(t, "file")
		q := New[int](Config{Memory: memory * BlockSize, File: file * BlockSize, Dir: dir})
		defer q.Close()
		var written, read []byte
		var notesWritten, notesRead int
		take := func() error {
			batch, ok, err := q.take()
			for _, note := range batch.Notes {
				require.Equal(t, note.Value, len(read)+note.Offset)
				notesRead++
			}
			require.Equal(t, ok, len(batch.Data)+len(batch.Notes) > 0)
			read = append(read, batch.Data...)
			return err
		}
		for i := range 40 {
			switch size := rapid.SampledFrom([]int{-1, 0, 1, 100, BlockSize / 2, BlockSize}).Draw(t, "action"); size {
			case -1:
				require.NoError(t, take())
			case 0:
				q.Note(len(written))
				notesWritten++
			default:
				data := bytes.Repeat([]byte{byte(i)}, size)
				if err := q.Write(data); err != nil {
					require.ErrorIs(t, err, ErrFull)
					require.NotEqual(t, len(written), len(read), "an empty queue refused")
					continue
				}
				written = append(written, data...)
				require.LessOrEqual(t, int64(len(written)-len(read)), (memory+file)*BlockSize)
			}
		}
		q.Finish()
		for take() == nil {
			continue
		}
		require.True(t, bytes.Equal(written, read))
		require.Equal(t, notesWritten, notesRead)
	})
}

func fill(t *testing.T, q *Queue[int]) (blocks int, err error) {
	t.Helper()
	for ; ; blocks++ {
		if err := q.Write(make([]byte, BlockSize)); err != nil {
			require.ErrorIs(t, err, ErrFull)
			return blocks, err
		}
	}
}

func TestFileIsPrivateBoundedAndGivenBack(t *testing.T) {
	dir := t.TempDir()
	q := New[int](Config{Memory: 2 * BlockSize, File: 4 * BlockSize, Dir: dir})
	blocks, err := fill(t, q)
	assert.Equal(t, 6, blocks)
	assert.ErrorContains(t, err, "limit of 1 MiB")

	names, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, names)
	file := q.file.file
	info, err := file.Stat()
	require.NoError(t, err)
	assert.Equal(t, fs.FileMode(0o600), info.Mode())
	assert.EqualValues(t, 4*BlockSize, info.Size())

	for range blocks {
		_, err := q.Next(t.Context())
		require.NoError(t, err)
	}
	info, err = file.Stat()
	require.NoError(t, err)
	assert.Zero(t, info.Size())

	require.NoError(t, q.Close())
	require.NoError(t, q.Close())
	assert.ErrorIs(t, file.Close(), fs.ErrClosed)
	assert.ErrorIs(t, q.Write([]byte("x")), fs.ErrClosed)
}

func TestUnusableDirectoryIsNamedAndLosesNothingStored(t *testing.T) {
	q := New[int](Config{File: 4 * BlockSize, Dir: filepath.Join(t.TempDir(), "absent")})
	defer q.Close()
	_, err := fill(t, q)
	assert.ErrorIs(t, err, fs.ErrNotExist)
	q.Note(7)
	batch, err := q.Next(t.Context())
	require.NoError(t, err)
	assert.Len(t, batch.Data, BlockSize)
	assert.Equal(t, []Note[int]{{BlockSize, 7}}, batch.Notes)
	assert.NoError(t, q.Write([]byte("room again")))
}

func TestNextIsInterrupted(t *testing.T) {
	q := New[int](Config{})
	ctx, cancel := context.WithCancel(t.Context())
	go cancel()
	_, err := q.Next(ctx)
	assert.ErrorIs(t, err, context.Canceled)
	go q.Close()
	_, err = q.Next(t.Context())
	assert.ErrorIs(t, err, fs.ErrClosed)
}

func TestManyWriters(t *testing.T) {
	q := New[int](Config{File: 64 << 20, Dir: t.TempDir()})
	defer q.Close()
	var writers sync.WaitGroup
	for w := range 4 {
		writers.Go(func() {
			for range 500 {
				assert.NoError(t, q.Write(bytes.Repeat([]byte{byte(w)}, 1000)))
			}
		})
	}
	go func() { writers.Wait(); q.Finish() }()
	var counts [4]int
	for {
		batch, err := q.Next(t.Context())
		if errors.Is(err, io.EOF) {
			break
		}
		require.NoError(t, err)
		for w := range counts {
			counts[w] += bytes.Count(batch.Data, []byte{byte(w)})
		}
	}
	assert.Equal(t, [4]int{500_000, 500_000, 500_000, 500_000}, counts)
}
