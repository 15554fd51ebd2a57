package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLoggingNeverWaitsForStderr(t *testing.T) {
	t.Parallel()
	file, err := os.Create(t.TempDir() + "/stderr")
	require.NoError(t, err)
	defer file.Close()
	console := newConsole(file, file)
	messages := startMessages(console, 1)
	console.stderr.mu.Lock() // as in a write that blocks
	for range 2 * logBacklog {
		messages.logger.Info("hello")
	}
	console.stderr.mu.Unlock()
	messages.finish()

	text, err := os.ReadFile(file.Name())
	require.NoError(t, err)
	written := strings.Count(string(text), "msg=hello\n")
	require.GreaterOrEqual(t, written, logBacklog)
	require.Contains(t, string(text), fmt.Sprintf(": %d log lines were dropped", 2*logBacklog-written))
}
