package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/jobstep/jobstep"
)

const maxTasks = 65536

type options struct {
	command []string
	tasks   int
	id      jobstep.StepID
	conf    *jobstep.Conf
	memory  jobstep.Size

	checkHost bool

	reportPath, profilePath, sysroot string
	interval                         time.Duration

	watchPath   string
	watchEvery  time.Duration
	watchMisses int

	listen, tlsCert, tlsKey, tlsCA string
	terminal                       bool
}

func parseOptions(args []string) (*options, error) {
	o := &options{id: jobstep.MustStepID(fmt.Sprint(os.Getpid(), ".0"))}
	var confPaths, settings []string
	repeats := func(list *[]string) func(string) error {
		return func(s string) error { *list = append(*list, s); return nil }
	}
	f := flag.NewFlagSet("steprun", flag.ContinueOnError)
	f.SetOutput(io.Discard)
	f.IntVar(&o.tasks, "n", 1, "run `N` tasks")
	f.Func("id", "the step's id, `JOB.STEP` (default: steprun's pid, and 0)", func(s string) (err error) {
		o.id, err = jobstep.ParseStepID(s)
		return err
	})
	f.Func("conf", "read a `FILE` in slurm.conf syntax (repeats)", repeats(&confPaths))
	f.Func("set", "set `KEY=VALUE`, over any file (repeats)", repeats(&settings))
	f.TextVar(&o.memory, "mem", jobstep.Size(0), "limit the step's memory to a `SIZE` such as 32M or 1.5G")
	f.StringVar(&o.reportPath, "json", "", "write the final report to `FILE`; - is stdout")
	f.StringVar(&o.sysroot, "sysroot", "", "read file system counters from proc/ and sys/ in `DIR`")
	f.StringVar(&o.profilePath, "profile", "", "append samples to `FILE` as JSON Lines")
	f.DurationVar(&o.interval, "interval", 0, "time between samples (default: JobAcctGatherFrequency, or 1s)")
	f.StringVar(&o.watchPath, "watch", "", "kill the step and exit 124 when `FILE` stops changing")
	f.DurationVar(&o.watchEvery, "watch-every", 10*time.Second, "time between checks of that file")
	f.IntVar(&o.watchMisses, "watch-misses", 6, "it has stalled after `N` checks without a change")
	f.StringVar(&o.listen, "listen", "", "let stepattach connect at `ADDR`: unix:PATH, or HOST:PORT with -tls-*")
	f.StringVar(&o.tlsCert, "tls-cert", "", "this server's certificate `FILE`")
	f.StringVar(&o.tlsKey, "tls-key", "", "the `FILE` with its key")
	f.StringVar(&o.tlsCA, "tls-ca", "", "the `FILE` of the authority that signs viewers' certificates")
	f.BoolVar(&o.terminal, "pty", false, "give each task a terminal")
	f.BoolVar(&o.checkHost, "check", false, "say what this host supports, and exit 1 if steps would get no cgroups")
	if err := f.Parse(args); err != nil {
		if errors.Is(err, flag.ErrHelp) {
			f.SetOutput(os.Stdout)
			fmt.Println("usage: steprun [flags] -- COMMAND [ARGUMENT...]")
			f.PrintDefaults()
		}
		return nil, err
	}
	o.command = f.Args()
	f.Visit(func(given *flag.Flag) {
		if strings.HasPrefix(given.Name, "watch-") && o.watchPath == "" {
			log.Printf("-%s does nothing without -watch", given.Name)
		}
	})
	if err := o.check(); err != nil {
		return nil, err
	}
	return o, o.loadConf(confPaths, settings)
}

func (o *options) check() (err error) {
	switch {
	case o.checkHost && len(o.command) > 0:
		return errors.New("-check runs no command")
	case !o.checkHost && len(o.command) == 0:
		return errors.New("no command is given")
	case o.tasks < 1 || o.tasks > maxTasks:
		return fmt.Errorf("-n must be from 1 to %d", maxTasks)
	case o.interval < 0:
		return errors.New("-interval cannot be negative")
	case o.watchEvery <= 0 || o.watchEvery > 366*24*time.Hour:
		return errors.New("-watch-every must be above 0 and at most 366 days")
	case o.watchMisses < 1 || o.watchMisses > math.MaxInt32:
		return fmt.Errorf("-watch-misses must be from 1 to %d", math.MaxInt32)
	}
	if o.sysroot != "" {
		if _, err := os.Stat(o.sysroot + "/."); err != nil {
			return fmt.Errorf("-sysroot: %w", err)
		}
	}
	if o.watchPath != "" {
		o.watchPath, err = filepath.Abs(o.watchPath)
	}
	return err
}

func (o *options) loadConf(paths, settings []string) (err error) {
	if o.conf, err = jobstep.LoadConf(paths...); err != nil {
		return err
	}
	if o.conf.Get("JobAcctGatherFrequency") == "" {
		o.conf.Set("JobAcctGatherFrequency", "task=1,filesystem=1")
	}
	for _, setting := range settings {
		key, value, ok := strings.Cut(setting, "=")
		if key = strings.TrimSpace(key); !ok || key == "" {
			return fmt.Errorf("-set %q: want KEY=VALUE", setting)
		}
		o.conf.Set(key, strings.TrimSpace(value))
	}
	if o.profilePath != "" {
		o.conf.Set(jobstep.SinkPluginType.Key, "jsonl")
	}
	return nil
}
