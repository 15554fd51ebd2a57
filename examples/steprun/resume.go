package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/jobstep/jobstep/cgroupacct/supervisor"
)

const (
	// resumeFlags are those that -resume heeds.
	resumeFlags = "state resume json profile interval conf set listen tls-cert tls-key tls-ca"
	// It finds these flags and keys in the step's note. The sink's keys may hold a password.
	notedFlags = "sysroot watch watch-cpu watch-every watch-misses"
	notedKeys  = "JobAcctGatherFrequency JobAcctGatherParams CgroupPrefix UnkillableStepTimeout AcctGatherFilesystemType AcctGatherTaskIOType"
	noteStart  = "-set=JobAcctGatherType="
)

func (o *options) startOrResume(ctx context.Context, sup *supervisor.Supervisor) (*supervisor.Step, error) {
	if !o.resume {
		return sup.Start(ctx, o.spec)
	}
	steps, err := sup.Recover(context.WithoutCancel(ctx))
	if len(steps) == 0 {
		return nil, errors.Join(fmt.Errorf("no step in %s can be taken over; does another steprun have it?", o.stateDir), err)
	}
	return steps[0], nil
}

// writeNote makes a list of arguments, with NULs between them.
func (o *options) writeNote(gatherer string, prefixes []string) {
	// The next steprun will be outside any scope that systemd made for this one.
	if len(prefixes) == 1 && strings.Contains(prefixes[0], ".scope/") {
		o.conf.Set("CgroupPrefix", strings.TrimPrefix(prefixes[0], "/sys/fs/cgroup"))
	}
	o.spec.Note = []byte(noteStart + gatherer)
	for key := range strings.FieldsSeq(notedKeys) {
		o.spec.Note = fmt.Appendf(o.spec.Note, "\x00-set=%s=%s", key, o.conf.Get(key))
	}
	for name := range strings.FieldsSeq(notedFlags) {
		o.spec.Note = fmt.Appendf(o.spec.Note, "\x00-%s=%s", name, o.flags.Lookup(name).Value)
	}
}

// readNote also sees to it that a state directory holds one step at a time.
func (o *options) readNote() error {
	if o.stateDir == "" {
		return nil
	}
	left, err := supervisor.Saved(o.stateDir)
	switch {
	case err != nil || (!o.resume && len(left) == 0):
		return err
	case !o.resume:
		return fmt.Errorf("%s has step %s already; take that over with -resume, or name another directory", o.stateDir, left[0].ID)
	case len(left) != 1:
		return fmt.Errorf("-resume takes over one step, and %s has %d", o.stateDir, len(left))
	case left[0].Note != nil && !strings.HasPrefix(string(left[0].Note), noteStart): // a torn state has none
		return fmt.Errorf("step %s in %s was not started by steprun", left[0].ID, o.stateDir)
	}
	o.spec.ID = left[0].ID
	return errors.Join(o.flags.Parse(strings.Split(string(left[0].Note), "\x00")), o.applySettings())
}
