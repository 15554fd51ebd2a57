package attach_test

import (
	"errors"
	"io/fs"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/internal/testkit/seeded"
)

// Ids start again on n2, as in a heterogeneous step.
var heterogeneous = attach.Layout{Nodes: []attach.Node{
	{Name: "n1", TaskIDs: []int{0}}, {Name: "n2", TaskIDs: []int{0, 1}}, {Name: "n3", TaskIDs: []int{2, 3}},
}}

func TestResult(t *testing.T) {
	link := &scripted{layout: heterogeneous, script: func(p player) {
		p.exit(0, 0, attach.Status{Known: true, Code: 3})
		p.exit(0, 0, attach.Status{Known: true, Code: 200}) // a repeat
		p.exit(1, 0, attach.Status{Known: true, Signal: syscall.SIGSEGV})
		p.exit(1, 1, attach.Status{Known: true})
		p.exit(7, 7, attach.Status{Known: true, Code: 255}) // no such task
		p(attach.Event{Kind: attach.Gap, Stream: attach.Stdout, Missed: 1000, BeforeAttach: true})
		p(attach.Event{Kind: attach.Gap, Stream: attach.Stderr, Missed: 500}) // filtered out
		p(attach.Event{Kind: attach.Gap, Stream: attach.Stdout, Missed: 7})
		p(attach.Event{Kind: attach.Gap, Task: attach.Task{ID: attach.Unknown}, Missed: attach.Unknown})
		for range 2 {
			p(attach.Event{Kind: attach.NodeLost, Task: attach.Task{Node: 2, ID: attach.Unknown}, Err: attach.ErrUnreachable})
		}
	}}
	events := 0
	result, err := link.open(t, attach.Config{Stderr: attach.TaskIDs()}).Events(t.Context(), func(attach.Event) { events++ })
	require.NoError(t, err)
	require.Equal(t, 7, events)
	require.Equal(t, 139, result.ExitCode())
	require.Equal(t, attach.TaskResult{Status: attach.Status{Known: true, Code: 3}}, result.Tasks[0])
	require.EqualError(t, result.Err(), "attach: lost node n3: unreachable\n"+
		"attach: output was missed: more than 7 bytes in all\n"+
		"attach: exit status unknown for tasks 2-3")
	for _, cause := range []error{attach.ErrUnreachable, attach.ErrMissedOutput, attach.ErrUnknownStatus} {
		require.ErrorIs(t, result.Err(), cause)
	}
}

func TestLayoutAndProcesses(t *testing.T) {
	order := []attach.Task{{Node: 0, ID: 0}, {Node: 1, ID: 0}, {Node: 1, ID: 1}, {Node: 2, ID: 2}, {Node: 2, ID: 3}}
	require.Equal(t, order, heterogeneous.Tasks())

	link := &scripted{layout: heterogeneous, processes: []attach.Process{{Task: order[4]}, {Task: order[1]}, {Task: order[0]}}}
	require.Equal(t, []attach.Process{{Task: order[0]}, {Task: order[1]}, {Task: order[4]}}, link.open(t, attach.Config{}).Processes())
}

func TestInput(t *testing.T) {
	ctx := t.Context()
	link := &scripted{layout: heterogeneous}
	session := link.open(t, attach.Config{Stdin: attach.TaskIDs(0, 3)})
	require.NoError(t, session.WriteInput(ctx, []byte("hi")))
	require.Equal(t, []attach.Task{{Node: 0, ID: 0}, {Node: 1, ID: 0}, {Node: 2, ID: 3}}, link.inputTo)
	require.ErrorIs(t, session.Resize(ctx, attach.WindowSize{}), errors.ErrUnsupported)
	require.ErrorIs(t, session.Signal(ctx, syscall.SIGINT), errors.ErrUnsupported)
	require.NoError(t, session.Close())
	require.ErrorIs(t, session.CloseInput(ctx), fs.ErrClosed)
	_, err := session.Events(ctx, nil)
	require.ErrorIs(t, err, fs.ErrClosed)

	watcher := link.open(t, attach.Config{ReadOnly: true})
	require.ErrorIs(t, watcher.WriteInput(ctx, []byte("no")), attach.ErrReadOnly)
	require.ErrorIs(t, watcher.CloseInput(ctx), attach.ErrReadOnly)
	require.Equal(t, "hi", string(link.input))
	require.False(t, link.ended)
}

func TestStatus(t *testing.T) {
	require.Equal(t, 7, attach.StatusOf(0x700).ExitCode())
	require.Equal(t, "was killed by signal 11 (SIGSEGV)", attach.StatusOf(0x8b).String())
	require.Equal(t, attach.Unknown, attach.StatusOf(0x137f).ExitCode(), "stopped, not ended")
}

func TestParseTaskSet(t *testing.T) {
	for text, want := range map[string]string{
		"3": "3", "4-7,0": "0,4-7", "[1, 2 ,3 - 5,]\r": "1-5", "007": "7", "0-2147483647,5": "0-2147483647", "ALL": "all", "none": "none",
	} {
		set, err := attach.ParseTaskSet(text)
		require.NoError(t, err, text)
		require.Equal(t, want, set.String())
	}
	for _, text := range []string{"", "[]", "-1", "5-3", "1,,2", "1 2", "x", "1-", "2147483648"} {
		_, err := attach.ParseTaskSet(text)
		require.ErrorContains(t, err, "want a list such as", text)
	}
}

func TestTaskSetHoldsItsIDs(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		ids := rapid.SliceOf(rapid.IntRange(0, 20)).Draw(t, "ids")
		set := attach.TaskIDs(ids...)
		for id := range 22 {
			require.Equal(t, slices.Contains(ids, id), set.Contains(id))
		}
	})
}

func FuzzParseTaskSet(f *testing.F) {
	f.Add("[0,4-7]")
	f.Fuzz(func(t *testing.T, text string) {
		if set, err := attach.ParseTaskSet(text); err == nil {
			var again attach.TaskSet
			require.NoError(t, again.UnmarshalText([]byte(set.String())))
			require.Equal(t, set, again)
		}
	})
}
