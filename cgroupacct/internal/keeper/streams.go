package keeper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/internal/descriptors"
	"github.com/jobstep/jobstep/internal/stdio"
)

// streams are the standard streams of one task.
//
// A task that nobody observes and that has no terminal is given its files
// directly. Any other writes to a pipe or terminal of the keeper's, and a relay
// carries that to the file.
type streams struct {
	stdio.Wiring
	source  *os.File // what the task reads; nil for nothing
	outputs [2]output
	relays  []*stdio.Relay
	rank    *os.File // the task's end of its connection for MPI, if any
}

// output is where one of a task's streams goes.
type output struct {
	to   *os.File     // nil for nowhere
	done func() error // gives up to; may be repeated
	// writer is nil unless the stream is relayed to a file that takes up space.
	writer *spawn.Writer
}

func (o output) destination() io.Writer {
	switch {
	case o.writer != nil:
		return o.writer
	case o.to != nil:
		return o.to
	}
	return nil
}

// finish closes the file first, since NFS tells of a full disk as late as that.
func (o output) finish() error {
	if o.writer == nil {
		return o.done()
	}
	defer o.writer.Close()
	return errors.Join(o.writer.Flush(), o.done())
}

// connect gives a program its streams.
func (s *streams) connect(program *spawn.Program, plan *wire.Plan, writers *spawn.Writers) (err error) {
	s.Wiring, err = stdio.Wire(stdio.Wanted{
		Terminal: plan.Terminal, Rows: plan.Rows, Columns: plan.Columns,
		Input: plan.OpenStdin && s.source == nil, Output: plan.Observed, Owner: plan.UID,
	})
	if err != nil {
		return err
	}
	program.Terminal = plan.Terminal
	for fd, direct := range []*os.File{s.source, s.outputs[0].to, s.outputs[1].to} {
		program.Streams[fd] = cmp.Or(s.TaskEnds[fd], direct)
	}
	for stream, out := range s.outputs {
		if writers != nil && s.Outputs[stream] != nil && takesSpace(out.to) {
			s.outputs[stream].writer = writers.For(*program, out.to)
		}
	}
	return nil
}

// takesSpace is false for a pipe, a socket or a terminal.
func takesSpace(file *os.File) bool {
	info, err := file.Stat()
	return err == nil && (info.Mode().IsRegular() || info.Mode().Type() == fs.ModeDevice)
}

// typeInput types the source at the terminal, and then ends the input unless
// more may come by request.
func (s *streams) typeInput(staysOpen bool, trouble func(error)) {
	ctx := context.Background()
	if s.source != nil {
		defer s.source.Close()
	}
	for buffer := make([]byte, 4096); s.source != nil; {
		n, readErr := s.source.Read(buffer)
		err := errors.Join(s.Terminal.WriteInput(ctx, buffer[:n]), readErr)
		if err == nil {
			continue
		}
		if !errors.Is(err, io.EOF) && !errors.Is(err, os.ErrClosed) {
			trouble(fmt.Errorf("input was lost: %w", err))
		}
		break
	}
	if !staysOpen {
		_ = s.Terminal.CloseInput(ctx) // fails only if the task has ended
	}
}

// closeTaskEnds also gives up the files that the task uses directly.
func (s *streams) closeTaskEnds() {
	s.Started()
	_ = s.rank.Close()
	if s.Terminal == nil {
		_ = s.source.Close()
	}
	for stream, out := range s.outputs {
		if s.Outputs[stream] == nil && out.done != nil {
			_ = out.done()
		}
	}
}

func (s *streams) close() {
	s.Close()
	_ = s.source.Close()
	for _, out := range s.outputs {
		if out.done != nil && s.relays == nil {
			_ = out.done()
		}
	}
}

// checkDescriptors refuses a step that would run out of them half way.
func checkDescriptors(plan *wire.Plan, processes Processes) error {
	each := 0
	if plan.Relays() {
		first := plan.Tasks[0] // the others have the same files under other names
		const pipesAndWriters = 4
		each = pipesAndWriters + count(first.Output != nil) + count(first.Error != nil) + count(plan.Terminal && first.Input != nil)
	}
	each += count(plan.OpenStdin && !plan.Terminal) + count(plan.MPI != nil && plan.MPI.PMIx == nil)
	if each == 0 {
		return nil
	}

	open, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return err
	}
	const spare = 32 + maxUnconfirmed // for the starts under way, and for connections
	allowed := descriptors.Limit()
	needed := len(open) + spare + each*len(plan.Tasks) + processes.Descriptors(len(plan.Tasks), allowed)
	if needed > allowed {
		return fmt.Errorf("%d tasks need %d descriptors, and the limit is %d; raise it with ulimit -n or LimitNOFILE=: %w",
			len(plan.Tasks), needed, allowed, syscall.EMFILE)
	}
	return nil
}

func count(b bool) int {
	if b {
		return 1
	}
	return 0
}
