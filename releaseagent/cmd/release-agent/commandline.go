package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/releaseagent"
)

// kernelCall is the verb of the form that has none.
const kernelCall = ""

type commandLine struct {
	verb     string
	operands []string

	conf    string
	agent   releaseagent.Config
	sweep   releaseagent.SweepConfig
	watch   releaseagent.WatchConfig
	json    bool
	replace bool
}

func parseCommandLine(args []string) (*commandLine, error) {
	line := new(commandLine)
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&line.agent.Prefix, "prefix", "", "")
	flags.StringVar(&line.conf, "conf", "", "")
	flags.Func("lock-timeout", "", setDuration(&line.agent.LockTimeout))
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	args = flags.Args()
	if len(args) == 0 {
		return nil, errors.New("no cgroup or command is given")
	}
	if !strings.HasPrefix(args[0], "/") {
		line.verb, args = args[0], args[1:]
		if err := line.addFlags(flags); err != nil {
			return nil, err
		}
	}
	// Flags count after an operand too: "sweep DIR -n" must remove nothing.
	for {
		if err := flags.Parse(args); err != nil {
			return nil, err
		}
		if flags.NArg() == 0 {
			break
		}
		line.operands, args = append(line.operands, flags.Arg(0)), flags.Args()[1:]
	}
	takesList := line.verb == "install" || line.verb == "uninstall"
	if !takesList && len(line.operands) != 1 {
		return nil, fmt.Errorf("want one path, found %d", len(line.operands))
	}
	if slices.Contains(line.operands, "") {
		return nil, errors.New("an argument is empty")
	}
	if line.verb == "install" && (line.agent.Prefix != "" || line.conf != "") {
		// The hook would go in, and then refuse every cgroup of that prefix.
		return nil, errors.New("the kernel passes no -prefix or -conf to its hook: set CgroupPrefix in " + kernelConf)
	}
	return line, nil
}

func (line *commandLine) addFlags(flags *flag.FlagSet) error {
	switch line.verb {
	case "sweep":
		flags.BoolVar(&line.sweep.DryRun, "n", false, "")
		flags.Func("min-age", "", setDuration(&line.sweep.MinAge))
		flags.BoolVar(&line.sweep.IgnoreRecovery, "ignore-recovery", false, "")
		flags.BoolVar(&line.json, "json", false, "")
	case "watch":
		flags.Func("grace", "", setDuration(&line.watch.Grace))
	case "install":
		flags.BoolVar(&line.replace, "replace", false, "")
	case "sync", "uninstall":
	case "help":
		return flag.ErrHelp
	default:
		return fmt.Errorf("%.80q is no command, and a cgroup starts with /", line.verb)
	}
	return nil
}

func setDuration(d *time.Duration) func(string) error {
	return func(text string) (err error) {
		*d, err = jobstep.ParseDuration(text)
		// Seconds, Slurm's minutes and find's days are all likely.
		lacksUnit := *d > 0 && strings.Trim(text, "0123456789. ") == ""
		if err != nil || lacksUnit {
			return errors.New("want a duration with a unit, such as 90s, 15m, 2d or 1:30:00")
		}
		return nil
	}
}
