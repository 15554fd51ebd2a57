package main

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"strings"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
)

// kept is what -resume need not be told again. It is stored as the step's note, so
// its fields keep their names.
type kept struct {
	Settings             []string // KEY=VALUE, for keptKeys
	Sysroot, WatchPath   string
	Interval, WatchEvery time.Duration
	WatchMisses          int
	WatchCPU             bool
	JobMemory            jobstep.Size
}

// keptKeys say how the step is measured, and what limit -job-mem comes to. The sink's
// are left out: they may hold a password.
var keptKeys = []string{
	"JobAcctGatherType", "JobAcctGatherFrequency", "JobAcctGatherParams", "CgroupPrefix", "UnkillableStepTimeout",
	"AcctGatherFilesystemType", "AcctGatherTaskIOType",
	"ConstrainRAMSpace", "AllowedRAMSpace", "ConstrainSwapSpace", "AllowedSwapSpace", "MemorySwappiness",
}

func (o *options) writeNote(node *cgroupacct.Node) error {
	// The next steprun will be outside the scope that systemd made for this one.
	if dirs := node.Dirs(); len(dirs) == 1 && strings.Contains(dirs[0], ".scope/") {
		o.conf.Set("CgroupPrefix", strings.TrimPrefix(dirs[0], "/sys/fs/cgroup"))
	}
	for _, key := range keptKeys {
		o.Settings = append(o.Settings, key+"="+o.conf.Get(key))
	}
	var note bytes.Buffer
	err := gob.NewEncoder(&note).Encode(o.kept)
	o.spec.Note = note.Bytes()
	return err
}

// readNote also sees to it that a state directory holds one step at a time.
func (o *options) readNote() error {
	if o.stateDir == "" {
		return nil
	}
	left, err := supervisor.Saved(o.stateDir)
	switch {
	case err != nil:
		return err
	case !o.resume && len(left) > 0:
		return fmt.Errorf("%s has step %s already; take that over with -resume, or name another directory", o.stateDir, left[0].ID)
	case !o.resume:
		return nil
	case len(left) != 1:
		return fmt.Errorf("-resume takes over one step, and %s has %d", o.stateDir, len(left))
	}
	o.spec.ID, o.spec.User = left[0].ID, &left[0].User
	if left[0].Note == nil {
		return nil // its state is torn, and it will be reported as lost
	}
	if err := gob.NewDecoder(bytes.NewReader(left[0].Note)).Decode(&o.kept); err != nil {
		return fmt.Errorf("step %s in %s was not started by steprun: %w", left[0].ID, o.stateDir, err)
	}
	return o.set(o.Settings)
}
