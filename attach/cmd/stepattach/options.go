package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
)

type options struct {
	step                  jobstep.StepID // zero if only a job is named
	job                   string
	stdin, stdout, stderr attach.TaskSet
	label, readOnly       bool
	layout, json          bool
	list, debuggerTest    bool
	wait                  time.Duration // 0 if not at all

	pty       bool
	ptyTask   int
	detachKey key

	slurmProtocol int
	bufferLimit   jobstep.Size

	connect  []string
	tls      tlsOptions
	lossless bool
	timeout  time.Duration

	quiet                bool
	verbose              int
	help, usage, version bool
}

type tlsOptions struct{ cert, key, ca, serverName string }

// sattachFlags win where a shortened name is ambiguous, so that it means what
// it means to sattach.
var sattachFlags = []string{
	"debugger-test", "error-filter", "help", "input-filter", "label", "layout",
	"output-filter", "pty", "quiet", "usage", "verbose", "version",
}

func (o *options) flagSet() *pflag.FlagSet {
	f := pflag.NewFlagSet("stepattach", pflag.ContinueOnError)
	f.SetOutput(io.Discard)
	f.BoolVarP(&o.label, "label", "l", false, "")
	f.TextVar(&o.stdin, "input-filter", attach.TaskSet{}, "")
	f.TextVar(&o.stdout, "output-filter", attach.TaskSet{}, "")
	f.TextVar(&o.stderr, "error-filter", attach.TaskSet{}, "")
	f.BoolVar(&o.readOnly, "read-only", false, "")
	f.BoolVar(&o.layout, "layout", false, "")
	f.BoolVar(&o.list, "list", false, "")
	f.Func("wait", "", o.parseWait)
	f.Lookup("wait").NoOptDefVal = waitForever
	f.BoolVar(&o.json, "json", false, "")
	f.BoolVar(&o.debuggerTest, "debugger-test", false, "")
	f.BoolVar(&o.pty, "pty", false, "")
	f.Func("pty-task", "", setNumber(&o.ptyTask, "a task's id, such as 3"))
	o.detachKey = ']' & controlMask
	f.Func("detach-key", "", o.detachKey.parse)
	f.Func("slurm-protocol", "", setNumber(&o.slurmProtocol, "a protocol version, such as 42 for Slurm 24.11"))
	f.Func("buffer-limit", "", o.parseBufferLimit)
	f.StringArrayVar(&o.connect, "connect", nil, "")
	f.StringVar(&o.tls.cert, "tls-cert", "", "")
	f.StringVar(&o.tls.key, "tls-key", "", "")
	f.StringVar(&o.tls.ca, "tls-ca", "", "")
	f.StringVar(&o.tls.serverName, "tls-server-name", "", "")
	f.BoolVar(&o.lossless, "lossless", false, "")
	f.Func("timeout", "", setTime(&o.timeout))
	f.BoolVarP(&o.quiet, "quiet", "Q", false, "")
	f.CountVarP(&o.verbose, "verbose", "v", "")
	f.BoolVarP(&o.version, "version", "V", false, "")
	f.BoolVarP(&o.help, "help", "h", false, "")
	f.BoolVarP(&o.usage, "usage", "u", false, "")
	return f
}

// holdsTasks reports whether the tasks wait while this process is stopped.
func (o *options) holdsTasks() bool { return len(o.connect) == 0 || o.lossless }

func (o *options) parseBufferLimit(text string) error {
	size, err := jobstep.ParseSize(text)
	isBare := strings.Trim(text, "0123456789 ") == ""
	if isBare && 0 < size && size < 1<<20 {
		return fmt.Errorf("want a unit: %dM if that is MiB, as in Slurm, or %[1]dB", uint64(size))
	}
	o.bufferLimit = max(size, 1) // 0 would be the default, and 1 is too little for a file
	return err
}

const waitForever = "forever"

func (o *options) parseWait(text string) error {
	if strings.TrimSpace(text) == waitForever {
		o.wait = math.MaxInt64
		return nil
	}
	return setTime(&o.wait)(text)
}

func setTime(field *time.Duration) func(string) error {
	return func(text string) (err error) {
		*field, err = jobstep.ParseDuration(text)
		if err != nil || *field == 0 {
			return errors.New("want a positive duration such as 90s, 2h or 1:30:00")
		}
		return nil
	}
}

// setNumber is decimal, where pflag would read 010 as octal.
func setNumber(field *int, want string) func(string) error {
	return func(text string) error {
		n, err := strconv.ParseUint(strings.TrimSpace(text), 10, 31)
		if err != nil {
			return errors.New("want " + want)
		}
		*field = int(n)
		return nil
	}
}

func (o *options) parseTarget(args []string) (err error) {
	if o.list && len(args) == 0 {
		return nil
	}
	if len(args) == 2 && o.wait == math.MaxInt64 {
		return errors.New("want exactly one JOB or JOB.STEP, and got 2; write a limit as --wait=DURATION")
	}
	if len(args) != 1 {
		return fmt.Errorf("want exactly one JOB or JOB.STEP, such as 42.0, and got %d", len(args))
	}
	target := strings.TrimSpace(args[0])
	// A native server cannot list steps, so there the step has to be named.
	namesJob := target != "" && !strings.Contains(target, ".") && len(o.connect) == 0
	switch {
	case namesJob:
		o.job = target
	case o.list:
		err = fmt.Errorf("--list takes a job, such as 42, and not %.140q", target)
	default:
		o.step, err = jobstep.ParseStepID(target)
	}
	return err
}

func parseOptions(args []string) (*options, error) {
	o := new(options)
	flags := o.flagSet()
	var names []string
	flags.VisitAll(func(f *pflag.Flag) { names = append(names, f.Name) })
	var ambiguous error
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		full, err := completeFlag(name, names)
		ambiguous = cmp.Or(ambiguous, err)
		return pflag.NormalizedName(full)
	})
	if err := flags.Parse(args); err != nil {
		return nil, cmp.Or(ambiguous, err)
	}
	if o.help || o.usage || o.version {
		return o, nil
	}
	o.pty = o.pty || flags.Changed("pty-task")
	if err := o.checkConflicts(flags); err != nil {
		return nil, err
	}
	if err := o.parseTarget(flags.Args()); err != nil {
		return nil, err
	}
	if o.pty {
		o.stdin, o.stdout = attach.TaskIDs(o.ptyTask), attach.TaskIDs(o.ptyTask)
	}
	if !flags.Changed("error-filter") {
		o.stderr = o.stdout
	}
	o.tls.key = cmp.Or(o.tls.key, o.tls.cert)
	return o, nil
}

func completeFlag(prefix string, names []string) (string, error) {
	if slices.Contains(names, prefix) {
		return prefix, nil
	}
	for _, candidates := range [][]string{sattachFlags, names} {
		matches := slices.DeleteFunc(slices.Clone(candidates), func(name string) bool { return !strings.HasPrefix(name, prefix) })
		switch {
		case len(matches) == 1:
			return matches[0], nil
		case len(matches) > 1:
			return prefix, fmt.Errorf("option --%s is ambiguous: --%s", prefix, strings.Join(matches, ", --"))
		}
	}
	return prefix, nil
}

func (o *options) checkConflicts(flags *pflag.FlagSet) error {
	switch {
	case o.quiet && o.verbose > 0:
		return errors.New("--verbose and --quiet exclude each other")
	case o.json && !o.layout && !o.list:
		return errors.New("--json needs --layout or --list")
	}
	for _, rule := range []struct {
		applies bool
		flags   []string
		reason  string
	}{
		{o.pty, []string{"input-filter", "output-filter", "error-filter"}, "cannot be used with --pty; see --pty-task"},
		{!o.pty, []string{"detach-key"}, "needs --pty"},
		{len(o.connect) == 0, []string{"tls-cert", "tls-key", "tls-ca", "tls-server-name", "lossless", "timeout"}, "needs --connect"},
		{len(o.connect) > 0, []string{"slurm-protocol", "buffer-limit", "list"}, "is for Slurm, and cannot be used with --connect"},
		{o.list, []string{"layout", "wait", "pty", "pty-task"}, "cannot be used with --list"},
	} {
		i := slices.IndexFunc(rule.flags, flags.Changed)
		if rule.applies && i >= 0 {
			return fmt.Errorf("--%s %s", rule.flags[i], rule.reason)
		}
	}
	return nil
}

// A key is a control character, or noKey.
type key int

const noKey key = -1

// controlMask turns a letter into its control character.
const controlMask = 0x1f

func (k *key) parse(text string) error {
	name := strings.ToUpper(strings.TrimSpace(text))
	if name == "NONE" {
		*k = noKey
		return nil
	}
	for _, prefix := range []string{"CTRL-", "CTRL+", "C-", "^"} {
		letter, ok := strings.CutPrefix(name, prefix)
		hasControlForm := len(letter) == 1 && '@' <= letter[0] && letter[0] <= '_'
		if ok && hasControlForm {
			*k = key(letter[0] & controlMask)
			return nil
		}
	}
	return errors.New("want a control key such as ctrl-q or ^], or none")
}

func (k key) String() string { return "Ctrl-" + string(rune('@'+k)) }
