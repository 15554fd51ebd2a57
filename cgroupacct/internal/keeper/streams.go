package keeper

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/internal/stdio"
)

// streams are the standard streams of one task.
//
// A task that nobody observes and that has no terminal is given its files
// directly. Any other writes to a pipe or terminal of the keeper's, and a relay
// carries that to the file.
type streams struct {
	source   *os.File // what the task reads; nil for nothing
	outputs  [2]output
	terminal *stdio.Terminal
	input    stdio.Input // nil if the task reads source directly
	relays   []*stdio.Relay
	taskEnds []*os.File // to close once the task has its own copies
}

// output is where one of a task's streams goes.
type output struct {
	to   *os.File     // nil for nowhere
	done func() error // gives up to; may be repeated
	from *os.File     // the keeper's end; nil if the task writes directly
}

func (o output) writer() io.Writer {
	if o.to == nil {
		return nil
	}
	return o.to
}

// connect gives a program its streams, and hands any pipes or terminal to the user, who
// could not open /dev/stdout or /dev/tty otherwise.
func (s *streams) connect(program *spawn.Program, plan *wire.Plan) error {
	if plan.Terminal {
		return s.connectTerminal(program, plan)
	}
	var err error
	if s.source != nil {
		program.Streams[0] = s.source
		s.taskEnds = append(s.taskEnds, s.source)
	} else if plan.OpenStdin {
		pipe, theirs, err := stdio.OpenInputPipe()
		if err != nil {
			return err
		}
		s.input, program.Streams[0] = pipe, s.handOver(theirs, program)
	}
	for stream := range s.outputs {
		out := &s.outputs[stream]
		if !plan.Observed {
			program.Streams[1+stream] = out.to
			continue
		}
		var theirs *os.File
		if out.from, theirs, err = stdio.OpenOutputPipe(); err != nil {
			return err
		}
		program.Streams[1+stream] = s.handOver(theirs, program)
	}
	return nil
}

func (s *streams) handOver(end *os.File, program *spawn.Program) *os.File {
	s.taskEnds = append(s.taskEnds, end)
	giveToUser(end, program)
	return end
}

func giveToUser(file *os.File, program *spawn.Program) {
	if user := program.User; user != nil {
		_ = file.Chown(int(user.Uid), -1) // the open descriptor works all the same
	}
}

func (s *streams) connectTerminal(program *spawn.Program, plan *wire.Plan) error {
	terminal, err := stdio.OpenTerminal(plan.Rows, plan.Columns)
	if err != nil {
		return fmt.Errorf("open a terminal: %w", err)
	}
	s.terminal, s.input, s.outputs[0].from = terminal, terminal, terminal.Output()
	end := terminal.TaskEnd()
	giveToUser(end, program)
	program.Streams, program.Terminal = [3]*os.File{end, end, end}, true
	return nil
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
		err := errors.Join(s.terminal.WriteInput(ctx, buffer[:n]), readErr)
		if err == nil {
			continue
		}
		if !errors.Is(err, io.EOF) && !errors.Is(err, os.ErrClosed) {
			trouble(fmt.Errorf("input was lost: %w", err))
		}
		break
	}
	if !staysOpen {
		_ = s.terminal.CloseInput(ctx) // fails only if the task has ended
	}
}

// closeTaskEnds also gives up the files that the task writes directly.
func (s *streams) closeTaskEnds() {
	for _, end := range s.taskEnds {
		_ = end.Close()
	}
	for _, out := range s.outputs {
		if out.from == nil && out.done != nil {
			_ = out.done()
		}
	}
}

func (s *streams) close() {
	if s.input != nil {
		s.input.Release()
	}
	_ = s.source.Close()
	for _, out := range s.outputs {
		_ = out.from.Close()
		if out.done != nil && s.relays == nil {
			_ = out.done()
		}
	}
}

// checkDescriptors refuses a step that would run out of them half way.
func checkDescriptors(plan *wire.Plan, processes Processes) error {
	each := 0
	if plan.Job == nil && (plan.Terminal || plan.Observed) {
		first := plan.Tasks[0] // the others have the same files under other names
		each = 2 + count(first.Output != nil) + count(first.Error != nil) + count(plan.Terminal && first.Input != nil)
	}
	each += count(plan.OpenStdin && !plan.Terminal) + count(plan.MPI != nil && plan.MPI.PMIx == nil)
	if each == 0 {
		return nil
	}

	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		return err
	}
	open, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return err
	}
	const spare = 32 + maxUnconfirmed // for the starts under way, and for connections
	allowed := int(min(limit.Cur, math.MaxInt32))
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
