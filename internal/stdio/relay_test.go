package stdio

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/internal/testkit/testbuf"
)

func outputPipe(t testing.TB) (ours, theirs *os.File) {
	ours, theirs, err := openPipe(readingEnd)
	require.NoError(t, err)
	t.Cleanup(func() { ours.Close(); theirs.Close() })
	return ours, theirs
}

func start(relay *Relay) (ended chan bool) {
	ended = make(chan bool, 1)
	go func() { ended <- relay.Run() }()
	return ended
}

func TestRelayWidensAFullPipeAndLosesNothing(t *testing.T) {
	ours, theirs := outputPipe(t)
	text := []byte(strings.Repeat("a line that no chunk's size divides\n", 30_000))
	_, err := theirs.Write(text[:MaxChunk])
	require.NoError(t, err)
	var written testbuf.Buffer
	relay := NewRelay(ours, &written, nil)
	relay.AllowWide(300_000)
	ended := start(relay)
	_, err = theirs.Write(text[MaxChunk:])
	require.NoError(t, err)

	size, err := unix.FcntlInt(theirs.Fd(), unix.F_GETPIPE_SZ, 0)
	require.NoError(t, err)
	assert.Equal(t, 256<<10, size)
	require.NoError(t, theirs.Close())
	<-ended
	assert.True(t, string(text) == written.String(), "the output differs")
}

func TestRelaysKeepLinesWholeInASharedPipe(t *testing.T) {
	const tasks, lines = 4, 5000
	shared, sharedEnd := outputPipe(t)
	var relays sync.WaitGroup
	for task := range tasks {
		// A descriptor each, as when stdout and stderr are one pipe.
		fd, err := unix.FcntlInt(sharedEnd.Fd(), unix.F_DUPFD_CLOEXEC, 0)
		require.NoError(t, err)
		to := os.NewFile(uintptr(fd), "shared")
		ours, theirs := outputPipe(t)
		// A pipe that holds more than a chunk is read in the middle of a line.
		_, err = unix.FcntlInt(theirs.Fd(), unix.F_SETPIPE_SZ, 4*MaxChunk)
		require.NoError(t, err)
		relays.Go(func() {
			defer theirs.Close()
			for range lines {
				_, err := theirs.WriteString(strings.Repeat(string(rune('0'+task)), 99) + "\n")
				assert.NoError(t, err)
			}
		})
		relays.Go(func() { defer to.Close(); NewRelay(ours, to, nil).Run() })
	}
	sharedEnd.Close()
	counts := map[string]int{}
	for scanner := bufio.NewScanner(shared); scanner.Scan(); {
		counts[scanner.Text()]++
	}
	relays.Wait()
	require.Equal(t, tasks, len(counts), "kinds of line")
	for _, count := range counts {
		require.Equal(t, lines, count)
	}
}

func TestRelayHoldsNothingBack(t *testing.T) {
	for _, text := range []string{"password: ", strings.Repeat("x", MaxChunk-3) + "\n> "} {
		ours, theirs := outputPipe(t)
		_, err := theirs.WriteString(text)
		require.NoError(t, err)
		var written, observed testbuf.Buffer
		ended := start(NewRelay(ours, &written, func(chunk []byte) { _, _ = observed.Write(chunk) }))
		observed.Await(t, text)
		require.Equal(t, text, written.String())
		theirs.Close()
		require.True(t, <-ended)
	}
}

func TestClosedWriterBreaksTheTasksPipe(t *testing.T) {
	reader, writer := outputPipe(t)
	reader.Close()
	ours, theirs := outputPipe(t)
	relay := NewRelay(ours, writer, nil)
	ended := start(relay)
	_, err := theirs.Write(make([]byte, 4*MaxChunk))
	require.ErrorIs(t, err, syscall.EPIPE)
	require.True(t, <-ended)
	require.NoError(t, relay.Err())
}

func TestFullDiskSparesTheTask(t *testing.T) {
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	require.NoError(t, err)
	defer full.Close()
	ours, theirs := outputPipe(t)
	observed := 0
	relay := NewRelay(ours, full, func(chunk []byte) { observed += len(chunk) })
	ended := start(relay)
	_, err = theirs.Write(make([]byte, 4*MaxChunk))
	require.NoError(t, err)
	theirs.Close()
	<-ended
	require.Equal(t, 4*MaxChunk, observed)
	require.ErrorIs(t, relay.Err(), syscall.ENOSPC)
}

func TestInterruptedRelayCatchesUpAndGoesOn(t *testing.T) {
	ours, theirs := outputPipe(t)
	var written bytes.Buffer
	relay := NewRelay(ours, &written, nil)
	_, err := theirs.WriteString("task\n")
	require.NoError(t, err)
	relay.Interrupt(time.Now())
	require.False(t, relay.Run())
	require.Equal(t, "task\n", written.String())
	require.Nil(t, relay.buf)

	_, err = theirs.WriteString("child\n")
	require.NoError(t, err)
	theirs.Close()
	require.True(t, relay.Run())
	require.Equal(t, "task\nchild\n", written.String())
}

func TestInputWaitsForTheTaskUntilItsContextEnds(t *testing.T) {
	wiring, err := Wire(Wanted{Input: true})
	input, theirs := wiring.Input, wiring.TaskEnds[0]
	require.NoError(t, err)
	defer theirs.Close()
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		_, _ = theirs.Read(make([]byte, 1))
		cancel()
	}()
	require.ErrorIs(t, input.WriteInput(ctx, make([]byte, 4<<20)), context.Canceled)
	go func() {
		assert.NoError(t, input.WriteInput(t.Context(), []byte("last")))
		assert.NoError(t, input.CloseInput(t.Context()))
	}()
	rest, err := io.ReadAll(theirs)
	require.NoError(t, err)
	require.True(t, bytes.HasSuffix(rest, []byte("last")))
	require.NoError(t, input.WriteInput(t.Context(), []byte("dropped")))
}

// BenchmarkRelay carries 80-byte lines, 500 to a write, from a pipe to a file or a pipe.
func BenchmarkRelay(b *testing.B) {
	block := []byte(strings.Repeat(strings.Repeat("x", 79)+"\n", 500))
	openFile := func(b *testing.B) *os.File {
		file, err := os.Create(b.TempDir() + "/out")
		require.NoError(b, err)
		return file
	}
	openPipe := func(b *testing.B) *os.File {
		reader, writer := outputPipe(b)
		go func() {
			for buf := make([]byte, MaxChunk); ; {
				if _, err := reader.Read(buf); err != nil {
					return
				}
			}
		}()
		return writer
	}
	run := func(name string, open func(*testing.B) *os.File, relay func(from, to *os.File) error) {
		b.Run(name, func(b *testing.B) {
			to := open(b)
			defer to.Close()
			ours, theirs := outputPipe(b)
			b.SetBytes(int64(len(block)))
			b.ReportAllocs()
			b.ResetTimer()
			go func() {
				defer theirs.Close()
				for range b.N {
					_, _ = theirs.Write(block)
				}
			}()
			require.NoError(b, relay(ours, to))
		})
	}
	product := func(from, to *os.File) error {
		relay := NewRelay(from, to, func([]byte) {})
		relay.Run()
		return relay.Err()
	}
	bare := func(from, to *os.File) error {
		_, err := io.Copy(to, from)
		return err
	}
	run("file/jobstep", openFile, product)
	run("file/io.Copy", openFile, bare)
	run("pipe/jobstep", openPipe, product)
	run("pipe/io.Copy", openPipe, bare)
}
