package main

import (
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
)

// logBacklog is how many lines may wait for a blocked stderr.
const logBacklog = 4096

// A messageQueue takes log lines and notices, and never blocks. The backends send
// them from goroutines that the job waits for, such as the one that answers an exit.
type messageQueue struct {
	logger  *slog.Logger
	quiet   bool
	lines   chan string // an empty one ends the queue
	written chan struct{}
	dropped atomic.Int64
	latest  atomic.Value // the last notice
}

func startMessages(console *console, verbose int) *messageQueue {
	q := &messageQueue{quiet: console.quiet, lines: make(chan string, logBacklog), written: make(chan struct{})}
	switch verbose {
	case 0:
		q.logger = slog.New(slog.DiscardHandler)
	case 1:
		q.logger = slog.New(slog.NewTextHandler(q, nil))
	default:
		q.logger = slog.New(slog.NewTextHandler(q, &slog.HandlerOptions{Level: slog.LevelDebug}))
	}
	go q.writeTo(console)
	return q
}

func (q *messageQueue) writeTo(console *console) {
	defer close(q.written)
	for line := range q.lines {
		if line == "" {
			break
		}
		console.say(line)
	}
	if n := q.dropped.Load(); n > 0 {
		console.say(fmt.Sprintf("%d log lines were dropped, because stderr was too slow", n))
	}
}

// finish returns once the lines so far are written.
func (q *messageQueue) finish() {
	q.lines <- ""
	<-q.written
}

func (q *messageQueue) Write(record []byte) (int, error) {
	q.add(strings.TrimSuffix(string(record), "\n"))
	return len(record), nil
}

func (q *messageQueue) waiting(reason string) { q.notice("waiting for " + reason) }

// notice does not repeat itself, and puts several nodes' reasons on one line.
func (q *messageQueue) notice(text string) {
	previous := q.latest.Swap(text)
	if !q.quiet && previous != text {
		q.add(strings.ReplaceAll(text, "\n", "; "))
	}
}

func (q *messageQueue) add(line string) {
	select {
	case q.lines <- line:
	default:
		q.dropped.Add(1)
	}
}
