package stdio

import (
	"fmt"
	"os"
)

// Wanted says which of a task's streams pass through us.
type Wanted struct {
	// Terminal gives it all three on one terminal of that size, whatever the rest says.
	Terminal      bool
	Rows, Columns uint16
	Input, Output bool
	// Owner is the task's user, who could not open /dev/stdout or /dev/tty otherwise.
	Owner uint32
}

// Wiring is the pipes or the terminal of one task. The zero value has none.
type Wiring struct {
	Input    Input     // nil unless the task's stdin is ours
	Terminal *Terminal // nil with pipes
	// Outputs are for a [Relay] each. A terminal has only the first.
	Outputs [2]*os.File
	// TaskEnds are the task's descriptors 0 to 2, or nil for one that is not ours.
	TaskEnds [3]*os.File
}

// Wire opens what is wanted.
func Wire(wanted Wanted) (w Wiring, err error) {
	if wanted.Terminal {
		err = w.openTerminal(wanted)
	} else {
		err = w.openPipes(wanted)
	}
	if err != nil {
		w.Close()
		return Wiring{}, err
	}
	for _, end := range w.TaskEnds {
		_ = end.Chown(int(wanted.Owner), -1) // only root can, and the open descriptor works all the same
	}
	return w, nil
}

func (w *Wiring) openTerminal(wanted Wanted) error {
	terminal, err := openTerminal(wanted.Rows, wanted.Columns)
	if err != nil {
		return fmt.Errorf("open a terminal: %w", err)
	}
	w.Input, w.Terminal, w.Outputs[0] = terminal, terminal, terminal.master
	w.TaskEnds = [3]*os.File{terminal.slave, terminal.slave, terminal.slave}
	return nil
}

func (w *Wiring) openPipes(wanted Wanted) (err error) {
	if wanted.Input {
		ours, theirs, err := openPipe(writingEnd)
		if err != nil {
			return err
		}
		w.Input, w.TaskEnds[0] = &inputPipe{file: ours}, theirs
	}
	for i := 0; wanted.Output && i < len(w.Outputs) && err == nil; i++ {
		w.Outputs[i], w.TaskEnds[1+i], err = openPipe(readingEnd)
	}
	return err
}

// Started closes our copies of the task's pipes. A terminal is held until Exited.
func (w *Wiring) Started() {
	if w.Terminal != nil {
		return
	}
	for _, end := range w.TaskEnds {
		_ = end.Close()
	}
}

// Exited closes all but the Outputs. It may be repeated.
func (w *Wiring) Exited() {
	w.Started()
	if w.Input != nil {
		w.Input.Release()
	}
}

// Close closes everything, and hangs a terminal up.
func (w *Wiring) Close() {
	w.Exited()
	for _, output := range w.Outputs {
		_ = output.Close()
	}
}
