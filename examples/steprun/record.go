package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
)

const stdoutPath = "-"

var errRecordNotWritten = errors.New("the record could not be written")

// recordFile is where -json goes. It is opened before the step runs, while a wrong
// path loses nothing, and keeps what it holds until there is the record of a step that ran.
type recordFile struct {
	*os.File
	replaces bool // it is a regular file, and not one that the tasks print to
	isNew    bool // we made it, and it has no record yet
}

// checkRecordPath refuses a -json file in which the record would replace other results.
func (o *options) checkRecordPath() error {
	record := lastingPath(o.report)
	if info, err := os.Stat(record); record == "" || (err == nil && !info.Mode().IsRegular()) {
		return nil
	}
	ofTask := func(pattern string) string { return expandPattern(pattern, o.spec.ID, o.spec.FirstTask) }
	for _, other := range []string{o.profile, ofTask(o.spec.Output), ofTask(o.spec.Error)} {
		if lastingPath(other) == record {
			return fmt.Errorf("-json would replace the output or the profile in %s; give it a file of its own", other)
		}
	}
	return nil
}

func openRecordFile(path string) (*recordFile, error) {
	if path == stdoutPath {
		return &recordFile{File: os.Stdout}, nil
	}
	existing, _ := os.Stat(path) // opening it tells of any trouble
	for _, stream := range []*os.File{os.Stdout, os.Stderr} {
		if info, err := stream.Stat(); err == nil && os.SameFile(existing, info) {
			return &recordFile{File: stream}, nil
		}
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
	if err != nil {
		return nil, fmt.Errorf("-json: %w", err)
	}
	isNew := existing == nil
	return &recordFile{File: file, replaces: isNew || existing.Mode().IsRegular(), isNew: isNew}, nil
}

// store may be called again after an error.
func (f *recordFile) store(record supervisor.Record) error {
	if err := f.write(record); err != nil {
		return fmt.Errorf("%w: %w", errRecordNotWritten, err)
	}
	f.isNew = false
	return nil
}

func (f *recordFile) write(record supervisor.Record) error {
	if !f.replaces {
		return json.NewEncoder(f).Encode(record)
	}
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if info.Sys().(*syscall.Stat_t).Nlink == 0 {
		return fmt.Errorf("%s was removed while the step ran", f.Name())
	}
	launchFailed := len(record.Tasks) == 0 && record.State != jobstep.StepLost
	if launchFailed && info.Size() > 0 {
		return nil // a mistyped command must not cost the results of an earlier run
	}
	if err := f.Truncate(0); err != nil {
		return err
	}
	if err := json.NewEncoder(f).Encode(record); err != nil {
		return err
	}
	return f.Sync() // a network file system tells of a full quota no sooner
}

// Close leaves no empty file of ours behind.
func (f *recordFile) Close() error {
	if f.File == os.Stdout || f.File == os.Stderr {
		return nil
	}
	opened, err := f.Stat()
	atPath, _ := os.Lstat(f.Name())
	if err == nil && f.isNew && opened.Size() == 0 && os.SameFile(opened, atPath) {
		err = os.Remove(f.Name())
	}
	return errors.Join(err, f.File.Close())
}
