package attach_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A scripted is a backend and its link, whose events come from a function.
type scripted struct {
	layout    attach.Layout
	processes []attach.Process
	script    func(p player)

	inputTo []attach.Task
	input   []byte
	ended   bool
}

type scriptedBackend struct{ link *scripted }

func (b scriptedBackend) Layout(context.Context, jobstep.StepID) (attach.Layout, error) {
	return b.link.layout, nil
}

func (b scriptedBackend) Attach(context.Context, attach.Request) (attach.Link, error) {
	return b.link, nil
}

func (s *scripted) Layout() attach.Layout       { return s.layout }
func (s *scripted) Processes() []attach.Process { return s.processes }
func (s *scripted) Close() error                { return nil }

func (s *scripted) Stream(ctx context.Context, emit func(attach.Event)) error {
	s.script(emit)
	return ctx.Err()
}

func (s *scripted) WriteInput(_ context.Context, tasks []attach.Task, data []byte) error {
	s.inputTo, s.input = tasks, append(s.input, data...)
	return nil
}

func (s *scripted) CloseInput(context.Context, []attach.Task) error {
	s.ended = true
	return nil
}

func (s *scripted) open(t require.TestingT, cfg attach.Config) *attach.Session {
	session, err := attach.Open(context.Background(), scriptedBackend{s}, jobstep.MustStepID("1.0"), cfg)
	require.NoError(t, err)
	return session
}

// oneNode has tasks 0 to n-1.
func oneNode(n int, script func(p player)) *scripted {
	node := attach.Node{Name: "n1"}
	for id := range n {
		node.TaskIDs = append(node.TaskIDs, id)
	}
	return &scripted{layout: attach.Layout{Nodes: []attach.Node{node}}, script: script}
}

type player func(attach.Event)

func (p player) write(id int, stream attach.Stream, text string) {
	p(attach.Event{Kind: attach.Output, Task: attach.Task{ID: id}, Stream: stream, Data: []byte(text)})
}

func (p player) out(id int, text string) { p.write(id, attach.Stdout, text) }

func (p player) exit(node, id int, status attach.Status) {
	p(attach.Event{Kind: attach.TaskExit, Task: attach.Task{Node: node, ID: id}, Status: status})
}
