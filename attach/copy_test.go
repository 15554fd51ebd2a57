package attach_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/internal/testkit/seeded"
)

type recorder struct {
	mu     sync.Mutex
	text   strings.Builder
	writes int
}

func (r *recorder) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.writes++
	return r.text.Write(p)
}

func (r *recorder) String() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.text.String()
}

func copyTo(t require.TestingT, link *scripted, cfg attach.CopyConfig) {
	_, err := link.open(t, attach.Config{}).Copy(context.Background(), cfg)
	require.NoError(t, err)
}

func TestLines(t *testing.T) {
	long := strings.Repeat("x", 1<<20)
	block := strings.Repeat("y", 4090) + "\nstart"
	for name, c := range map[string]struct {
		tasks  int
		label  bool
		script func(p player)
		want   string
	}{
		"ten tasks have narrow labels": {10, true, func(p player) { p.out(0, "a\n\nb\n") }, "0: a\n0: \n0: b\n"},
		"eleven tasks have wide ones":  {11, true, func(p player) { p.out(0, "a\n"); p.out(10, "b\n") }, " 0: a\n10: b\n"},
		"pieces are joined": {2, false, func(p player) {
			p.out(0, "19")
			p.out(1, "other\n")
			p.out(0, "9755\n")
		}, "other\n199755\n"},
		"a pause does not repeat the label": {1, true, func(p player) {
			p.out(0, "a")
			time.Sleep(time.Hour)
			p.out(0, "b\n")
		}, "0: ab\n"},
		"others wait a little for an open line": {3, true, func(p player) {
			p.out(0, "a")
			p.out(1, "c")
			time.Sleep(time.Second)
			p.out(1, "d\n")
			p.out(2, "e\n")
			p.out(0, "b\n")
		}, "0: ab\n1: cd\n2: e\n"},
		"an old prompt is broken": {2, true, func(p player) {
			p.out(0, "name? ")
			time.Sleep(time.Minute)
			p.out(1, "news\n")
			p.out(0, "thanks\n")
		}, "0: name? \n1: news\n0: thanks\n"},
		"a line cut by stdio waits for its rest": {2, false, func(p player) {
			p.out(0, block)
			time.Sleep(time.Hour)
			p.out(1, "other\n")
			p.out(0, " and end\n")
		}, block[:4091] + "other\nstart and end\n"},
		"the longest line stays whole": {2, true, func(p player) {
			for i := 0; i < len(long); i += 1024 {
				p.out(0, long[i:i+1024])
			}
			p.out(1, "other\n")
			p.out(0, "\n")
		}, "1: other\n0: " + long + "\n"},
		"a longer one is not held":  {2, false, func(p player) { p.out(0, long+"x"); p.out(1, "o\n") }, long + "x\no\n"},
		"last lines do not mix":     {2, false, func(p player) { p.out(0, "a"); p.out(1, "b") }, "a\nb"},
		"a labelled last line ends": {1, true, func(p player) { p.out(0, "a") }, "0: a\n"},
		"streams on one writer do not mix": {2, false, func(p player) {
			p.out(0, "a")
			p.write(1, attach.Stderr, "oops\n")
			p.out(0, "b\n")
		}, "oops\nab\n"},
		"a gap does not join two lines": {1, true, func(p player) {
			p.out(0, "12")
			p(attach.Event{Kind: attach.Gap, Stream: attach.Stdout, Missed: 9})
			p.out(0, "89\n")
		}, "0: 12\n0: 89\n"},
		"output may follow the exit": {2, true, func(p player) {
			p.out(0, "a")
			p.exit(0, 0, attach.Status{Known: true})
			p.out(0, "b\n")
		}, "0: ab\n"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var out recorder
				copyTo(t, oneNode(c.tasks, c.script), attach.CopyConfig{Stdout: &out, Stderr: &out, Label: c.label})
				require.Equal(t, c.want, out.String())
			})
		})
	}
}

func TestUnfinishedLinesShowInTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out recorder
		copyTo(t, oneNode(4, func(p player) {
			for id := range 3 {
				p.out(id, "> ")
			}
			time.Sleep(300 * time.Millisecond)
			require.Equal(t, "0: > ", out.String())
			p.out(3, "line\n")
			time.Sleep(2 * time.Second)
			require.Equal(t, "0: > \n3: line\n1: > \n2: > ", out.String())
		}), attach.CopyConfig{Stdout: &out, Label: true})
	})
}

func TestSmallWritesAreGatheredButEchoIsNotDelayed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out recorder
		copyTo(t, oneNode(1, func(p player) {
			p.out(0, "k")
			require.Equal(t, "k", out.String())
			for range 1000 {
				p.out(0, "line\n")
			}
			time.Sleep(3 * time.Millisecond)
			require.Len(t, out.String(), 5001)
		}), attach.CopyConfig{Stdout: &out})
		require.Equal(t, 2, out.writes)
	})
}

func TestOneTaskIsByteExact(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		chunks := rapid.SliceOf(rapid.SliceOf(rapid.Byte())).Draw(t, "chunks")
		var want, got [2]bytes.Buffer
		link := oneNode(3, func(p player) {
			for i, chunk := range chunks {
				p.write(1, attach.Stdout+attach.Stream(i%2), string(chunk))
				p.out(2, "filtered out")
				want[i%2].Write(chunk)
			}
		})
		_, err := link.open(t, attach.Config{Stdout: attach.TaskIDs(1), Stderr: attach.TaskIDs(1)}).
			Copy(context.Background(), attach.CopyConfig{Stdout: &got[0], Stderr: &got[1]})
		require.NoError(t, err)
		require.Equal(t, want[0].String(), got[0].String())
		require.Equal(t, want[1].String(), got[1].String())
	})
}

// Task 0 prints only a's, task 1 only b's, and so on.
func TestTasksNeverMixWhateverTheTiming(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		pauses := rapid.SampledFrom([][]time.Duration{{0}, {0, 0, 100 * time.Millisecond, time.Second, time.Minute}}).Draw(t, "pauses")
		rapid.SyncTest(t, func(t *rapid.T) {
			var out recorder
			var sent, got [3]string
			copyTo(t, oneNode(3, func(p player) {
				for range rapid.IntRange(0, 40).Draw(t, "writes") {
					id := rapid.IntRange(0, 2).Draw(t, "task")
					text := rapid.StringOf(rapid.SampledFrom([]rune{rune('a' + id), '\n'})).Draw(t, "text")
					p.out(id, text)
					sent[id] += text
					time.Sleep(rapid.SampledFrom(pauses).Draw(t, "pause"))
				}
				for id := range sent {
					p.out(id, "\n")
					sent[id] += "\n"
				}
			}), attach.CopyConfig{Stdout: &out, Label: true})
			for line := range strings.Lines(out.String()) {
				require.Regexp(t, `^(0: a*|1: b*|2: c*)\n$`, line)
				got[line[0]-'0'] += line[3:]
			}
			for id := range sent {
				if len(pauses) > 1 { // an old unfinished line may gain a newline
					sent[id], got[id] = strings.ReplaceAll(sent[id], "\n", ""), strings.ReplaceAll(got[id], "\n", "")
				}
				require.Equal(t, sent[id], got[id])
			}
		})
	})
}

func TestNoAllocationPerLine(t *testing.T) {
	data := bytes.Repeat([]byte(strings.Repeat("x", 79)+"\n"), 13)
	copyTo(t, oneNode(4, func(p player) {
		require.Zero(t, testing.AllocsPerRun(1000, func() {
			for id := range 4 {
				p(attach.Event{Kind: attach.Output, Task: attach.Task{ID: id}, Stream: attach.Stdout, Data: data[:1000]})
				p(attach.Event{Kind: attach.Output, Task: attach.Task{ID: id}, Stream: attach.Stdout, Data: data[1000:]})
			}
		}))
	}), attach.CopyConfig{Stdout: io.Discard, Label: true})
}

func TestNotifyFollowsTheOutput(t *testing.T) {
	var out recorder
	copyTo(t, oneNode(2, func(p player) {
		p.out(0, "a\n")
		p.out(0, "b\n")
		p.exit(0, 0, attach.Status{Known: true, Code: 3})
	}), attach.CopyConfig{Stdout: &out, Notify: func(e attach.Event) { fmt.Fprintln(&out, e.Status) }})
	require.Equal(t, "a\nb\nexited with exit code 3\n", out.String())
}

func TestFailedWriteIsReported(t *testing.T) {
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	require.NoError(t, err)
	defer full.Close()
	for _, text := range []string{"whole\n", "unfinished"} {
		_, err = oneNode(2, func(p player) { p.out(0, text) }).open(t, attach.Config{}).Copy(t.Context(), attach.CopyConfig{Stdout: full})
		require.ErrorIs(t, err, syscall.ENOSPC)
		require.ErrorContains(t, err, "stdout")
	}
}
