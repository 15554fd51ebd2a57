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
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/fsacct/taskio"
)

type options struct {
	spec supervisor.Spec
	kept
	conf                           *jobstep.Conf
	confPaths, settings            []string
	checkHost, resume, taskIO      bool
	stateDir, report, profile      string
	listen, tlsCert, tlsKey, tlsCA string
}

func parseOptions(args []string) (*options, error) {
	o := &options{spec: supervisor.Spec{ID: jobstep.MustStepID(fmt.Sprint(os.Getpid(), ".0")), User: supervisor.CurrentUser()}}
	spec, limits := &o.spec, &o.spec.Limits
	f := flag.NewFlagSet("steprun", flag.ContinueOnError)
	f.SetOutput(io.Discard)
	f.IntVar(&spec.Tasks, "n", 1, "run `N` tasks")
	f.IntVar(&spec.FirstTask, "first-task", 0, "number the tasks from `N`, for a step on several nodes")
	f.Func("id", "the step's id, `JOB.STEP` (default: steprun's pid, and 0)", parsed(&spec.ID, jobstep.ParseStepID))
	f.Func("user", "run the tasks as `USER`: a name, or UID[:GID]", parsed(&spec.User, supervisor.LookupUser))
	f.StringVar(&spec.Output, "output", "", "write each task's output to `PATTERN`; %j is the job, %s the step, %t the task")
	f.StringVar(&spec.Error, "error", "", "write each task's stderr to `PATTERN` instead")
	f.BoolVar(&spec.Terminal, "pty", false, "give each task a terminal")
	f.DurationVar(&spec.Time, "time", 0, "end the step after this wall time, and exit 124")
	f.DurationVar(&spec.Grace, "grace", 3*time.Second, "time between the signal that ends a step and SIGKILL")
	f.StringVar(&o.stateDir, "state", "", "run under a keeper, with the step's state in `DIR`")
	f.BoolVar(&o.resume, "resume", false, "take over the step that is left in the -state directory")

	f.TextVar(&limits.Memory, "mem", jobstep.Size(0), "limit the step's memory to a `SIZE` such as 32M or 1.5G")
	f.TextVar(&limits.Swap, "swap", jobstep.Size(0), "allow `SIZE` of swap beyond -mem")
	f.TextVar(&o.JobMemory, "job-mem", jobstep.Size(0), "limit the memory of all the job's steps together to `SIZE`")
	f.Func("cpus", "confine the step to a `LIST` of CPUs such as 0-3,8", parsed(&limits.CPUs, parseCPUs))
	f.Float64Var(&limits.CPUQuota, "cpu-quota", 0, "limit the step's CPU time to that of `N` cores, such as 0.5")
	f.IntVar(&limits.Pids, "pids", 0, "limit the step to `N` processes and threads")
	f.Func("deny-device", "keep the tasks from opening the device at `PATH` (repeats)", appended(&limits.DenyDevices))
	f.TextVar(&limits.Allocation.Memory, "alloc-mem", jobstep.Size(0), "the memory `SIZE` that was granted, for cgroup.conf to enforce")
	f.Func("alloc-cpus", "the `LIST` of CPUs that was granted, likewise", parsed(&limits.Allocation.CPUs, parseCPUs))
	f.BoolVar(&spec.OOMKillsStep, "oom-kills-step", false, "end every task when one is killed for memory")

	f.Func("conf", "read a `FILE` in slurm.conf syntax (repeats)", appended(&o.confPaths))
	f.Func("set", "set `KEY=VALUE`, over any file (repeats)", appended(&o.settings))
	f.StringVar(&o.report, "json", "", "write the step's record to `FILE`; - is stdout")
	f.StringVar(&o.profile, "profile", "", "append samples to `FILE` as JSON Lines")
	f.DurationVar(&o.Interval, "interval", 0, "time between samples (default: JobAcctGatherFrequency, or 1s)")
	f.StringVar(&o.Sysroot, "sysroot", "", "read file system counters from proc/ and sys/ in `DIR`")
	f.BoolVar(&o.taskIO, "task-io", false, "count each task's Lustre and NFS traffic")

	f.StringVar(&o.WatchPath, "watch", "", "end the step and exit 124 when `FILE` stops changing")
	f.BoolVar(&o.WatchCPU, "watch-cpu", false, "take CPU time as a sign of life, alone or beside -watch")
	f.DurationVar(&o.WatchEvery, "watch-every", 10*time.Second, "time between checks for a sign of life")
	f.IntVar(&o.WatchMisses, "watch-misses", 6, "the step has stalled after `N` checks without one")
	f.StringVar(&o.listen, "listen", "", "let stepattach connect at `ADDR`: unix:PATH, or HOST:PORT with -tls-*")
	f.StringVar(&o.tlsCert, "tls-cert", "", "this server's certificate `FILE`")
	f.StringVar(&o.tlsKey, "tls-key", "", "the `FILE` with its key")
	f.StringVar(&o.tlsCA, "tls-ca", "", "the `FILE` of the authority that signs viewers' certificates")
	f.BoolVar(&o.checkHost, "check", false, "say what this host supports, and exit 1 if steps would get no cgroups")

	err := f.Parse(args)
	if errors.Is(err, flag.ErrHelp) {
		f.SetOutput(os.Stdout)
		fmt.Println("usage: steprun [flags] -- COMMAND [ARGUMENT...]\n       steprun -state DIR -resume [flags]")
		f.PrintDefaults()
	}
	if err != nil {
		return nil, err
	}
	spec.Command = f.Args()
	if err := o.check(); err != nil {
		return nil, err
	}
	f.Visit(func(given *flag.Flag) { o.warnIfIdle(given.Name) })
	if o.resume {
		o.kept = kept{Interval: o.Interval} // the step's note has the rest
	}
	return o, nil
}

// resumeFlags are those that -resume heeds.
var resumeFlags = []string{"state", "resume", "json", "profile", "interval", "conf", "set", "listen", "tls-cert", "tls-key", "tls-ca"}

func (o *options) warnIfIdle(name string) {
	switch {
	case o.resume && !slices.Contains(resumeFlags, name):
		log.Printf("-%s does nothing with -resume: the step goes on as it was started", name)
	case strings.HasPrefix(name, "watch-") && o.WatchPath == "" && !o.WatchCPU:
		log.Printf("-%s does nothing without -watch or -watch-cpu", name)
	case strings.HasPrefix(name, "tls-") && o.listen == "":
		log.Printf("-%s does nothing without -listen", name)
	}
}

func parsed[T any](field *T, parse func(string) (T, error)) func(string) error {
	return func(text string) (err error) {
		*field, err = parse(text)
		return err
	}
}

func appended(list *[]string) func(string) error {
	return func(text string) error {
		*list = append(*list, text)
		return nil
	}
}

func parseCPUs(list string) (cpus []int, err error) {
	for item := range strings.SplitSeq(list, ",") {
		low, high, isRange := strings.Cut(item, "-")
		if !isRange {
			high = low
		}
		first, lowErr := strconv.ParseUint(strings.TrimSpace(low), 10, 16)
		last, highErr := strconv.ParseUint(strings.TrimSpace(high), 10, 16)
		if lowErr != nil || highErr != nil || first > last || len(cpus) > math.MaxUint16 {
			return nil, errors.New("want numbers and ranges up to 65535, such as 0-3,8")
		}
		for cpu := first; cpu <= last; cpu++ {
			cpus = append(cpus, int(cpu))
		}
	}
	return cpus, nil
}

func (o *options) check() (err error) {
	hasCommand := len(o.spec.Command) > 0
	switch {
	case hasCommand && (o.checkHost || o.resume):
		return errors.New("-check and -resume run no command")
	case !hasCommand && !o.checkHost && !o.resume:
		return errors.New("no command is given")
	case o.resume && o.stateDir == "":
		return errors.New("-resume needs -state")
	case o.spec.Tasks < 1 || o.spec.Tasks > 65536:
		return errors.New("-n must be from 1 to 65536")
	case o.Interval < 0 || o.spec.Time < 0 || o.spec.FirstTask < 0:
		return errors.New("-interval, -time and -first-task cannot be negative")
	case o.WatchEvery <= 0 || o.WatchEvery > 366*24*time.Hour:
		return errors.New("-watch-every must be above 0 and at most 366 days")
	case o.WatchMisses < 1 || o.WatchMisses > math.MaxInt32:
		return fmt.Errorf("-watch-misses must be from 1 to %d", math.MaxInt32)
	}
	if o.spec.Grace == 0 {
		o.spec.Grace = -1 // a Spec's 0 is its default
	}
	if _, err := os.Stat(o.Sysroot + "/."); err != nil {
		return fmt.Errorf("-sysroot: %w", err)
	}
	for _, path := range []*string{&o.WatchPath, &o.Sysroot} {
		if *path != "" && err == nil {
			*path, err = filepath.Abs(*path)
		}
	}
	return err
}

func (o *options) loadConf() (err error) {
	if o.conf, err = jobstep.LoadConf(o.confPaths...); err != nil {
		return err
	}
	if o.conf.Get("JobAcctGatherFrequency") == "" {
		o.conf.Set("JobAcctGatherFrequency", "task=1,filesystem=1,taskio=1")
	}
	if err := o.set(o.settings); err != nil {
		return err
	}
	if o.profile != "" {
		o.conf.Set(jobstep.SinkPluginType.Key, "jsonl")
	}
	if o.taskIO {
		o.conf.Set(taskio.PluginType.Key, "ebpf")
	}
	return nil
}

func (o *options) set(settings []string) error {
	for _, setting := range settings {
		key, value, ok := strings.Cut(setting, "=")
		if !ok || strings.TrimSpace(key) == "" {
			return fmt.Errorf("-set %q: want KEY=VALUE", setting)
		}
		o.conf.Set(strings.TrimSpace(key), strings.TrimSpace(value))
	}
	return nil
}

// warnOfUnreadKeys passes over a site's files, most of whose keys are for Slurm.
func (o *options) warnOfUnreadKeys() {
	for _, unread := range o.conf.Unread() {
		isGiven := func(setting string) bool { return strings.HasPrefix(strings.TrimSpace(setting), unread.Key) }
		if unread.File == "" && slices.ContainsFunc(o.settings, isGiven) {
			log.Printf("-set %s has no effect: nothing in this run reads that key", unread.Key)
		}
	}
}
