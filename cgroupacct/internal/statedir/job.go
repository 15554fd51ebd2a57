package statedir

import (
	"errors"
	"io/fs"
	"os"
	"slices"

	"github.com/jobstep/jobstep"
)

// A job's directory also has a line for each of its steps that has ended. Those are
// appended, so that they need neither the job's lock nor a manager that has the job.
const endedName = "steps.jsonl"

// AppendEnded adds a line, unless the job has no directory.
func (r *Root) AppendEnded(job jobstep.StepID, line []byte) error {
	file, err := r.root.OpenFile(stepDirPrefix+job.String()+"/"+endedName, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	// The newline comes first, so that a write that was cut short spoils no later one.
	_, err = file.Write(slices.Concat([]byte("\n"), line))
	return errors.Join(err, file.Close())
}

// ReadEnded returns all those lines.
func (d *Dir) ReadEnded() ([]byte, error) {
	lines, err := d.root.ReadFile(d.name + "/" + endedName)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return lines, err
}
