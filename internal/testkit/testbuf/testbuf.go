// Package testbuf collects output that a test reads while it is still being written.
package testbuf

import (
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

const patience = time.Minute

// A Buffer is an io.Writer that is safe for concurrent use. The zero value is empty.
type Buffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *Buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

// String returns all that has been written, without copying it.
func (b *Buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

// Len returns the number of bytes written.
func (b *Buffer) Len() int { return len(b.String()) }

// Count returns how often text has been written.
func (b *Buffer) Count(text string) int { return strings.Count(b.String(), text) }

// Lines returns the lines without their newlines.
func (b *Buffer) Lines() []string { return strings.Split(strings.TrimSuffix(b.String(), "\n"), "\n") }

// SortedLines returns the lines with their newlines, for output whose order is not fixed.
func (b *Buffer) SortedLines() []string { return slices.Sorted(strings.Lines(b.String())) }

// Await waits until text has been written, and ends the test if that takes a minute.
func (b *Buffer) Await(t testing.TB, text string) {
	t.Helper()
	for deadline := time.Now().Add(patience); !strings.Contains(b.String(), text); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("no %q in %.2000q", text, b.String())
		}
	}
}
