// Command steprun runs copies of a command as one job step on this node, and
// reports what each used. It shows how a workload manager puts jobstep together.
//
//	steprun -n 4 -mem 1G -- ./simulate input.dat
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/influxdb"
	"github.com/jobstep/jobstep/releaseagent"
)

// Exit statuses of our own, as timeout(1) has them.
const (
	exitUsage     = 2
	exitStalled   = 124
	exitFailed    = 125
	exitCannotRun = 126
	exitNotFound  = 127
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("steprun: ")
	opts, err := parseOptions(os.Args[1:])
	if errors.Is(err, flag.ErrHelp) {
		return
	} else if err != nil {
		log.Printf("%v (steprun -h lists the flags)", err)
		os.Exit(exitUsage)
	}
	if opts.checkHost {
		os.Exit(checkHost(context.Background(), opts.conf))
	}
	// From here on no signal may end steprun before it has cleaned up.
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT)
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	status, err := run(context.Background(), opts, signals)
	if err != nil {
		log.Print(err)
		if status <= 0 {
			status = exitFailed
		}
	}
	os.Exit(status)
}

func run(ctx context.Context, opts *options, signals <-chan os.Signal) (status int, err error) {
	cleanUp := func(undo func() error) { err = errors.Join(err, undo()) }

	registry, err := newRegistry(opts)
	if err != nil {
		return 0, err
	}
	node, choice, err := cgroupacct.PluginType.Choose(ctx, registry, opts.conf)
	if err != nil {
		return 0, err
	}
	defer cleanUp(node.Close)
	log.Printf("accounting with %s", choice)
	if err := sweepLeftovers(ctx, node); err != nil {
		log.Print(err)
	}

	files, _, err := fsacct.PluginType.Choose(ctx, registry, opts.conf)
	if err != nil {
		return 0, err
	}
	defer cleanUp(files.Close)
	sink, _, err := jobstep.SinkPluginType.Choose(ctx, registry, opts.conf)
	if err != nil {
		return 0, err
	}
	defer cleanUp(sink.Close)
	sampler, err := jobstep.NewSampler(jobstep.SamplerConfig{
		Sources: []jobstep.Source{{Name: jobstep.TaskSource, Gatherer: node}, {Name: jobstep.FilesystemSource, Gatherer: files}},
		Sink:    sink, Conf: opts.conf, Interval: opts.interval, Logger: warnings(),
	})
	if err != nil {
		return 0, err
	}
	defer cleanUp(sampler.Close)

	step, err := node.Create(ctx, opts.id, cgroupacct.StepConfig{UID: uint32(os.Geteuid()), MemoryLimit: opts.memory})
	if err != nil {
		return 0, err
	}
	defer cleanUp(func() error { return step.Remove(ctx) })
	viewers, err := openViewers(opts)
	if err != nil {
		return 0, err
	}
	defer cleanUp(viewers.close)
	saveReport, err := openReport(opts.reportPath)
	if err != nil {
		return 0, err
	}
	if err := sampler.AddStep(ctx, opts.id, opts.tasks); err != nil {
		return 0, err
	}

	status, runErr := runTasks(ctx, opts, step, viewers, signals)

	report, finishErr := step.Finish(ctx)
	summary, sampleErr := sampler.Finish(ctx, opts.id)
	if sampleErr != nil {
		log.Print(sampleErr) // the job's own status matters more
	}
	summary.Usage.Merge(report.Usage) // the file system totals, and the step's
	report.Usage = summary.Usage
	printReport(os.Stderr, report, summary.Incomplete)
	if status == 0 {
		status = report.Status()
	}
	return status, errors.Join(runErr, finishErr, saveReport(report))
}

func accounting() cgroupacct.Config {
	return cgroupacct.Config{SystemdScope: true, Logger: warnings()}
}

// checkHost returns 1 if steps would not get cgroups here.
func checkHost(ctx context.Context, conf *jobstep.Conf) int {
	findings, err := cgroupacct.Check(ctx, accounting(), conf)
	if err != nil {
		log.Print(err)
		return exitFailed
	}
	fmt.Println(findings)
	if !findings.Supports(cgroupacct.FeatureDelegation) {
		return 1
	}
	return 0
}

func newRegistry(opts *options) (*jobstep.Registry, error) {
	tasks := accounting()
	files := fsacct.Config{Root: opts.sysroot, Logger: warnings()}
	return jobstep.NewRegistry(
		cgroupacct.CgroupPlugin(tasks), cgroupacct.LinuxPlugin(tasks), cgroupacct.NonePlugin(tasks),
		fsacct.LustrePlugin(files), fsacct.NFSPlugin(files), fsacct.NonePlugin(),
		jobstep.JSONLPlugin(jobstep.JSONLConfig{Path: opts.profilePath}), influxdb.Plugin(influxdb.Config{Logger: warnings()}), jobstep.NoSinkPlugin(),
	)
}

// sweepLeftovers removes the empty cgroups of runs that were killed outright. It
// keeps out of a prefix that the site chose, which may be Slurm's own.
func sweepLeftovers(ctx context.Context, node *cgroupacct.Node) error {
	dirs := node.Dirs()
	if len(dirs) == 0 || filepath.Base(dirs[0]) != "jobstep" {
		return nil
	}
	agent, err := releaseagent.Open(releaseagent.Config{})
	for i := 0; i < len(dirs) && err == nil; i++ {
		_, err = agent.Sweep(ctx, dirs[i], releaseagent.SweepConfig{MinAge: time.Hour})
	}
	return err
}

func warnings() *slog.Logger {
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
}
