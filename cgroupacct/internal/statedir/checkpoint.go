package statedir

import (
	"crypto/sha256"
	"fmt"

	"github.com/jobstep/jobstep/internal/stdio"
	"golang.org/x/sys/unix"
)

// A checkpoint is one attendant's state in a file of its own, which it can replace
// far more often than the step's. It outlasts the manager, but not a power cut.

// checkpointName is safe whatever the attendant is called.
func checkpointName(attendant string) string {
	return fmt.Sprintf("attendant_%.8x", sha256.Sum256([]byte(attendant)))
}

// WriteCheckpoint takes one call at a time for each attendant.
func (d *Dir) WriteCheckpoint(attendant string, state []byte) error {
	name := checkpointName(attendant)
	path, newPath := d.name+"/"+name, d.name+"/"+name+".new"
	if err := d.root.WriteFile(newPath, state, 0o600); err != nil {
		// An older one would hide the state that is saved with the step.
		_ = d.root.Remove(path)
		return err
	}
	// ext4 answers a rename over a file by writing to the disk, and an exchange not.
	err := stdio.WithDescriptor(d.file, func(dir int) error {
		return unix.Renameat2(dir, name+".new", dir, name, unix.RENAME_EXCHANGE)
	})
	if err != nil {
		return d.root.Rename(newPath, path)
	}
	return d.root.Remove(newPath)
}

// ReadCheckpoint returns nil if there is none.
func (d *Dir) ReadCheckpoint(attendant string) []byte {
	state, _ := d.root.ReadFile(d.name + "/" + checkpointName(attendant)) // the step's state has an older one
	if len(state) == 0 {
		return nil
	}
	return state
}
