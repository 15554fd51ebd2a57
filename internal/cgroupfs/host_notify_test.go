package cgroupfs

import (
	"context"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestNotifierWorksAfterAnInterruptedWait(t *testing.T) {
	dir := t.TempDir()
	notifier, err := Host{}.NewNotifier()
	require.NoError(t, err)
	defer notifier.Close()
	id, err := notifier.Add(dir, Created|Deleted)
	require.NoError(t, err)

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = notifier.Wait(ended)
	require.ErrorIs(t, err, context.Canceled)

	require.NoError(t, os.Mkdir(dir+"/a b", 0o755))
	require.NoError(t, os.Remove(dir+"/a b"))
	events, err := notifier.Wait(t.Context())
	require.NoError(t, err)
	require.Equal(t, []Event{{id, Created, "a b"}, {id, Deleted, "a b"}}, events)
}

func FuzzParseEvents(f *testing.F) {
	f.Add([]byte("\x01\x00\x00\x00\x00\x01\x00\x00\x00\x00\x00\x00\x04\x00\x00\x00job\x00"))
	f.Fuzz(func(t *testing.T, data []byte) {
		events := parseEvents(data)
		require.LessOrEqual(t, len(events), len(data)/unix.SizeofInotifyEvent*len(inotifyBits))
		for _, event := range events {
			require.NotContains(t, event.Name, "\x00")
		}
	})
}
