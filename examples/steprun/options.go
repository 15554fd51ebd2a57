package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/fsacct/taskio"
)

type options struct {
	flags *flag.FlagSet
	spec  supervisor.Spec
	job   cgroupacct.Limits
	conf  *jobstep.Conf

	confPaths, settings                []string
	stateDir, report, profile, sysroot string
	listen, tlsCert, tlsKey, tlsCA     string
	check, resume, taskIO, privateTmp  bool
	interval                           time.Duration
	watch                              watchOptions
	tasks                              taskOptions
}

func newOptions() *options {
	o := &options{flags: flag.NewFlagSet("steprun", flag.ContinueOnError), interval: time.Second}
	o.spec = supervisor.Spec{
		ID: jobstep.MustStepID(fmt.Sprint(os.Getpid(), ".0")), User: supervisor.CurrentUser(),
		Tasks: 1, Grace: 3 * time.Second,
		Env: os.Environ(), Dir: ".", Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
	}
	f, spec, limits := o.flags, &o.spec, &o.spec.Limits
	f.SetOutput(io.Discard)
	f.Var(parsed(&spec.Tasks, parseCount), "n", "run `N` tasks")
	f.Var(parsed(&spec.FirstTask, parseCount), "first-task", "number the tasks from `N`, for a step on several nodes")
	f.Func("id", "the step's id, `JOB.STEP` (default: steprun's pid, and 0)", parsed(&spec.ID, jobstep.ParseStepID).Set)
	f.Var(parsed(&spec.TotalTasks, parseCount), "total-tasks", "the step has `N` tasks on all its nodes")
	o.tasks.addFlags(f, spec)
	f.Func("mpi", "make the tasks one MPI job by `PROTOCOL`: pmi for MPICH, pmix for Open MPI, or none (default: MpiDefault)",
		parsed(&spec.MPI.Protocol, supervisor.ParseMPIProtocol).Set)
	f.Var(parsed(&spec.Output, parsePattern), "output", "write each task's output to `PATTERN`; %j is the job, %s the step, %t the task, %N the node")
	f.Var(parsed(&spec.Error, parsePattern), "error", "write each task's stderr to `PATTERN` instead")
	f.BoolVar(&spec.Append, "append", false, "keep what the output files hold")
	f.BoolVar(&spec.Terminal, "pty", false, "give each task a terminal")
	f.Var(parsed(&spec.Time, parseWallTime), "time", "end the step and exit 124 after `TIME`: 90m, 1:30:00, 2-00:00, or bare minutes")
	f.Var(parsed(&spec.Grace, jobstep.ParseDuration), "grace", "`TIME` between the signal that ends a step and SIGKILL")
	f.Func("warn", "send each task's first process a signal when some of -time is left: `SIGNAL@TIME`, such as USR1@5m", o.setWarning)
	f.BoolVar(&spec.KillOnBadExit, "kill-on-bad-exit", false, "end the step when a task fails, with that task's status")
	f.Var(parsed(&o.stateDir, parsePath), "state", "let the step outlive steprun, with its state in `DIR`")
	f.BoolVar(&o.privateTmp, "private-tmp", false, "give the job a /tmp, a /dev/shm and System V objects that go with it")
	f.BoolVar(&o.resume, "resume", false, "take over the step that is left in the -state directory")

	f.Var(parsed(&limits.Memory, parseSize), "mem", "limit the step's memory to a `SIZE` such as 32M or 1.5G")
	f.Var(parsed(&limits.Swap, parseSize), "swap", "allow `SIZE` of swap beyond -mem")
	f.Var(parsed(&o.job.Memory, parseSize), "job-mem", "limit the memory of all the job's steps together to `SIZE`")
	f.Func("cpus", "confine the step to a `LIST` of CPUs such as 0-3,8", cpuList("cpus", &limits.CPUs))
	f.Var(parsed(&limits.CPUQuota, parseCores), "cpu-quota", "limit the step's CPU time to that of `N` cores, such as 0.5")
	f.Var(parsed(&limits.Pids, parseCount), "pids", "limit the step to `N` processes and threads")
	f.Func("deny-device", "keep the tasks from opening the device at `PATH` (repeats)", appended(&limits.DenyDevices))
	f.Var(parsed(&limits.Allocation.Memory, parseSize), "alloc-mem", "the memory `SIZE` that was granted, for cgroup.conf to enforce")
	f.Func("alloc-cpus", "the `LIST` of CPUs that was granted, likewise", cpuList("alloc-cpus", &limits.Allocation.CPUs))
	f.BoolVar(&spec.OOMKillsStep, "oom-kills-step", false, "end every task when one is killed for memory")

	f.Func("conf", "read a `FILE` in slurm.conf syntax (repeats)", appended(&o.confPaths))
	f.Func("set", "set `KEY=VALUE`, over any file (repeats)", appended(&o.settings))
	f.Var(parsed(&o.report, parsePathOrStdout), "json", "write the step's record to `FILE`; - is stdout")
	f.Var(parsed(&o.profile, parsePath), "profile", "append samples to `FILE` as JSON Lines")
	f.Var(parsed(&o.interval, jobstep.ParseDuration), "interval", "`TIME` between samples, or 0 for none; it wins over JobAcctGatherFrequency")
	f.StringVar(&o.sysroot, "sysroot", "", "read file system counters from proc/ and sys/ in `DIR`")
	f.BoolVar(&o.taskIO, "task-io", false, "count each task's Lustre and NFS traffic")

	o.watch.addFlags(f)
	f.StringVar(&o.listen, "listen", "", "let stepattach connect at `ADDR`: unix:PATH, or HOST:PORT with -tls-*")
	f.StringVar(&o.tlsCert, "tls-cert", "", "this server's certificate `FILE`")
	f.StringVar(&o.tlsKey, "tls-key", "", "the `FILE` with its key")
	f.StringVar(&o.tlsCA, "tls-ca", "", "the `FILE` of the authority that signs viewers' certificates")
	f.BoolVar(&o.check, "check", false, "say what this host supports, and exit 1 if a step would be refused or get no cgroups")
	return o
}

func parseOptions(args []string) (*options, error) {
	o := newOptions()
	f, spec := o.flags, &o.spec
	err := f.Parse(args)
	if errors.Is(err, flag.ErrHelp) {
		f.SetOutput(os.Stdout)
		fmt.Println("usage: steprun [flags] -- COMMAND [ARGUMENT...]\n       steprun -state DIR -resume [flags]")
		f.PrintDefaults()
		os.Exit(0)
	}
	if err != nil && strings.HasPrefix(err.Error(), "invalid boolean value") { // package flag has no type for it
		err = fmt.Errorf("%w; type the flag alone, or with =false", err)
	}
	spec.Command = f.Args()
	spec.Grace = cmp.Or(spec.Grace, -1) // a Spec's 0 is its default
	if o.listen != "" {
		spec.Stdin, spec.OpenStdin = nil, true // the tasks read what viewers type
	}
	if err := cmp.Or(err, o.validate()); err != nil {
		return nil, err
	}
	f.Visit(o.warnIfIdle)
	o.setIdentity()
	if o.conf, err = jobstep.LoadConf(o.confPaths...); err != nil {
		return nil, err
	}
	return o, o.applySettings()
}

func (o *options) isGiven(name string) (given bool) {
	o.flags.Visit(func(f *flag.Flag) { given = given || f.Name == name })
	return given
}

func (o *options) warnIfIdle(given *flag.Flag) {
	switch name := given.Name; {
	case o.resume && !slices.Contains(strings.Fields(resumeFlags), name):
		log.Printf("-%s does nothing with -resume: the step goes on as it was started", name)
	case strings.HasPrefix(name, "watch-") && !o.watch.isWanted():
		log.Printf("-%s does nothing without -watch or -watch-cpu", name)
	case strings.HasPrefix(name, "tls-") && o.listen == "":
		log.Printf("-%s does nothing without -listen", name)
	}
}

func (o *options) validate() (err error) {
	_, sysrootErr := os.Stat(o.sysroot + "/.")
	switch hasCommand := len(o.spec.Command) > 0; {
	case hasCommand && (o.check || o.resume):
		return errors.New("-check and -resume run no command")
	case !hasCommand && !o.check && !o.resume:
		return errors.New("no command is given")
	case o.resume && o.stateDir == "":
		return errors.New("-resume needs -state")
	case o.spec.Tasks < 1 || o.spec.Tasks > 65536:
		return errors.New("-n must be from 1 to 65536")
	case o.spec.Warning != 0 && o.spec.Time == 0:
		return errors.New("-warn needs -time")
	case sysrootErr != nil:
		return fmt.Errorf("-sysroot: %w", sysrootErr)
	}
	if o.sysroot != "" {
		o.sysroot, err = filepath.Abs(o.sysroot) // -resume may run elsewhere
	}
	return cmp.Or(err, o.checkRecordPath(), o.watch.validate(o.spec))
}

func (o *options) applySettings() error {
	for _, setting := range o.settings {
		key, value, ok := strings.Cut(setting, "=")
		if !ok || strings.TrimSpace(key) == "" {
			return fmt.Errorf("-set %q: want KEY=VALUE", setting)
		}
		o.conf.Set(key, strings.TrimSpace(value))
	}
	if o.isGiven("interval") || o.conf.Get("JobAcctGatherFrequency") == "" {
		o.conf.Set("JobAcctGatherFrequency", fmt.Sprintf("task=%v,filesystem=%[1]v,taskio=%[1]v", o.interval))
	}
	if o.profile != "" {
		o.conf.Set(jobstep.SinkPluginType.Key, "jsonl")
		o.conf.Set(profileKey, o.profile)
	}
	if o.taskIO && !o.resume {
		o.conf.Set(taskio.PluginType.Key, "ebpf")
	}
	return nil
}
