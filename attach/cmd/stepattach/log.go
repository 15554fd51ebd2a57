package main

import (
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
)

// logBacklog is how many log lines may wait for a blocked stderr.
const logBacklog = 4096

// A logQueue never blocks. The backends log from goroutines that the job waits
// for, such as the one that acknowledges an exit.
type logQueue struct {
	lines   chan string // an empty one ends the log
	dropped atomic.Int64
}

func (q *logQueue) Write(record []byte) (int, error) {
	select {
	case q.lines <- strings.TrimSuffix(string(record), "\n"):
	default:
		q.dropped.Add(1)
	}
	return len(record), nil
}

// startLog returns a logger, and what ends it once its lines are written.
func startLog(console *console, verbose int) (logger *slog.Logger, finish func()) {
	if verbose == 0 {
		return slog.New(slog.DiscardHandler), func() {}
	}
	level := slog.LevelInfo
	if verbose > 1 {
		level = slog.LevelDebug
	}
	queue, written := &logQueue{lines: make(chan string, logBacklog)}, make(chan struct{})
	go func() {
		defer close(written)
		for line := <-queue.lines; line != ""; line = <-queue.lines {
			console.say(line)
		}
		if n := queue.dropped.Load(); n > 0 {
			console.say(fmt.Sprintf("%d log lines were dropped, because stderr was too slow", n))
		}
	}()
	return slog.New(slog.NewTextHandler(queue, &slog.HandlerOptions{Level: level})), func() {
		queue.lines <- ""
		<-written
	}
}
