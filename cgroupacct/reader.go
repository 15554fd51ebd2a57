package cgroupacct

import (
	"fmt"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/stat"
)

// Reader measures one cgroup and changes nothing. It is safe for concurrent use.
type Reader struct{ files stat.Reader }

// OpenReader opens any existing cgroup, such as one of Slurm's, or a directory
// of plain files that stands in for one. It tells v1 from v2 by the files there,
// and what has no file goes unmeasured.
//
// On v1 a cgroup has a directory in each hierarchy: give those of memory and of
// cpuacct, in any order. The error for a directory that is missing matches
// [fs.ErrNotExist], and for those with nothing to read [errors.ErrUnsupported].
func OpenReader(dirs ...string) (*Reader, error) {
	r := new(Reader)
	if err := r.files.Open(dirs...); err != nil {
		return nil, fmt.Errorf("cgroupacct: open reader: %w", err)
	}
	return r, nil
}

// Sample replaces usage with a reading, and allocates nothing in the same cases
// as [Step.Sample]. Once the cgroup is removed, the error matches
// [fs.ErrNotExist].
func (r *Reader) Sample(usage *jobstep.Usage) error {
	usage.Reset()
	if err := r.files.Sample(usage); err != nil {
		return fmt.Errorf("cgroupacct: sample: %w", err)
	}
	return nil
}

// Close releases the reader's descriptors, at most seven. It may be called again.
func (r *Reader) Close() error { return r.files.Close() }
