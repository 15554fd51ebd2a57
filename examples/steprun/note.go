package main

import (
	"errors"
	"flag"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
)

// A step's note tells -resume how the step was started. It is a list of steprun's
// arguments with NULs between them, in two parts:
//
//	how the step is measured and watched, which wins over what -resume is given
//	--
//	where the results go, unless -resume is told otherwise; older notes lack this
const (
	noteStart = "-set=JobAcctGatherType="

	notedFlags = "sysroot watch watch-cpu watch-every watch-misses watch-blame-unseen"
	notedKeys  = "JobAcctGatherFrequency JobAcctGatherParams CgroupPrefix UnkillableStepTimeout AcctGatherFilesystemType AcctGatherTaskIOType"

	resultFiles = "json tls-cert tls-key tls-ca"
	resultKeys  = "AcctGatherProfileType ProfileInfluxDBHost ProfileInfluxDBDatabase ProfileInfluxDBRTPolicy ProfileInfluxDBUser ProfileInfluxDBDefault " +
		"ProfileInfluxDBTimeout ProfileInfluxDBFrequency ProfileInfluxDBFlags ProfileInfluxDBExtraTags ClusterName"
	profileKey  = "ProfileJSONLFile"
	passwordKey = "ProfileInfluxDBPass"
)

// writeNote is called once the parts are open.
func (p *parts) writeNote() {
	// The next steprun will be outside any scope that systemd made for this one.
	if dirs := p.Node.Dirs(); len(dirs) == 1 && strings.Contains(dirs[0], ".scope/") {
		p.conf.Set("CgroupPrefix", strings.TrimPrefix(dirs[0], "/sys/fs/cgroup"))
	}
	args := []string{noteStart + p.gatherer}
	for key := range strings.FieldsSeq(notedKeys) {
		args = append(args, "-set="+key+"="+p.conf.Get(key))
	}
	for name := range strings.FieldsSeq(notedFlags) {
		args = append(args, "-"+name+"="+p.flags.Lookup(name).Value.String())
	}
	args = append(append(args, "--"), p.resultArguments()...)
	p.spec.Note = []byte(strings.Join(args, "\x00"))
}

func (o *options) resultArguments() (args []string) {
	for name := range strings.FieldsSeq(resultFiles) {
		args = append(args, "-"+name+"="+lastingPath(o.flags.Lookup(name).Value.String()))
	}
	if o.report != "" && lastingPath(o.report) == "" {
		args = append(args, "-json="+stdoutPath)
	}
	listen := o.listen
	if socket, isUnix := strings.CutPrefix(listen, "unix:"); isUnix && !strings.HasPrefix(socket, "@") {
		listen = "unix:" + lastingPath(socket)
	}
	args = append(args, "-listen="+listen, "-set="+profileKey+"="+lastingPath(o.conf.Get(profileKey)))
	for key := range strings.FieldsSeq(resultKeys) {
		args = append(args, "-set="+key+"="+o.conf.Get(key))
	}
	// A password that the site keeps in a file is not copied out of it.
	password, _ := o.conf.Lookup(passwordKey)
	if file := lastingPath(password.File); file != "" {
		return append(args, "-conf="+file)
	}
	return append(args, "-set="+passwordKey+"="+password.Value)
}

var descriptorPath = regexp.MustCompile(`^/(dev/(fd/|std)|proc/)`)

// lastingPath spells a path for a steprun that runs elsewhere. It is empty for one
// of this process's descriptors.
func lastingPath(path string) string {
	absolute, err := filepath.Abs(path)
	if err != nil || path == "" || path == stdoutPath || descriptorPath.MatchString(absolute) {
		return ""
	}
	return absolute
}

// readNote also sees to it that a state directory holds one step at a time.
func (o *options) readNote() error {
	if o.stateDir == "" {
		return nil
	}
	left, err := supervisor.Saved(o.stateDir)
	left = withoutJob(left)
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
	return o.applyNote(string(left[0].Note))
}

func (o *options) applyNote(note string) error {
	first := newOptions()
	if err := errors.Join(o.flags.Parse(strings.Split(note, "\x00")), o.applySettings(), first.flags.Parse(o.flags.Args())); err != nil {
		return err
	}
	var errs []error
	first.flags.Visit(func(noted *flag.Flag) {
		isResult := noted.Name != "set" && noted.Name != "conf"
		if isResult && !o.isGiven(noted.Name) {
			errs = append(errs, o.flags.Lookup(noted.Name).Value.Set(noted.Value.String()))
		}
	})
	for _, setting := range first.settings {
		key, value, _ := strings.Cut(setting, "=")
		now, _ := o.conf.Lookup(key)
		isGiven := now.Value != "" && now.File == "" // by a flag, since the first steprun may have overruled a file
		if value != "" && !isGiven {
			o.conf.Set(key, value)
			o.conf.Get(key) // so that no warning blames the user for a key that this run does not need
		}
	}
	if len(first.confPaths) > 0 && o.conf.Get(passwordKey) == "" {
		file, err := jobstep.LoadConf(first.confPaths...)
		if err != nil {
			return fmt.Errorf("%w; give %s again, with -conf or -set", err, passwordKey)
		}
		o.conf.Set(passwordKey, file.Get(passwordKey))
	}
	return errors.Join(errs...)
}
