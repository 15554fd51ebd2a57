package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/filemon"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/influxdb"
	"github.com/jobstep/jobstep/fsacct/taskio"
	"github.com/jobstep/jobstep/releaseagent"
)

var warnings = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))

// parts are what the supervisor is given.
type parts struct {
	node       *cgroupacct.Node
	attendants []jobstep.Attendant
	optional   []io.Closer // trouble with these is not the job's
}

func (p *parts) open(ctx context.Context, o *options) error {
	tasks, files := accounting(o), fsacct.Config{Root: o.Sysroot, Logger: warnings}
	registry, err := jobstep.NewRegistry(
		cgroupacct.CgroupPlugin(tasks), cgroupacct.LinuxPlugin(tasks), cgroupacct.NonePlugin(tasks),
		fsacct.LustrePlugin(files), fsacct.NFSPlugin(files), fsacct.NonePlugin(),
		taskio.EBPFPlugin(taskio.Config{Logger: warnings}), taskio.NonePlugin(),
		jobstep.JSONLPlugin(jobstep.JSONLConfig{Path: o.profile}), influxdb.Plugin(influxdb.Config{Logger: warnings}), jobstep.NoSinkPlugin(),
	)
	if err != nil {
		return err
	}
	var choice jobstep.Choice
	if p.node, choice, err = cgroupacct.PluginType.Choose(ctx, registry, o.conf); err != nil {
		return err
	}
	log.Printf("accounting with %s", choice)
	// A counter that cannot be read excuses every stall, that of the file too.
	if o.WatchCPU && choice.Plugin.Name == "none" {
		return errors.New("-watch-cpu needs CPU time, which jobacct_gather/none does not measure")
	}
	if err := errors.Join(sweepLeftovers(ctx, p.node), taskio.Sweep(ctx)); err != nil {
		log.Print(err)
	}
	if o.JobMemory > 0 {
		limits := cgroupacct.JobConfig{UID: o.spec.User.UID, Limits: cgroupacct.Limits{Memory: o.JobMemory}}
		if _, err := p.node.OpenJob(ctx, o.spec.ID.Job(), limits); err != nil {
			return err
		}
		// Closing the node releases that hold, and these of any steprun that was killed.
		if _, err := p.node.RecoverJobs(ctx); err != nil {
			log.Print(err)
		}
	}
	if err := p.serve(o); err != nil {
		return err
	}

	nodeIO, taskIO := optional(ctx, p, fsacct.PluginType, registry, o.conf), optional(ctx, p, taskio.PluginType, registry, o.conf)
	sampler, err := jobstep.NewSampler(jobstep.SamplerConfig{
		Sources: []jobstep.Source{
			{Name: jobstep.TaskSource, Gatherer: p.node}, {Name: jobstep.FilesystemSource, Gatherer: nodeIO}, {Name: taskIO.Name(), Gatherer: taskIO},
		},
		Sink: optional(ctx, p, jobstep.SinkPluginType, registry, o.conf), Conf: o.conf, Interval: o.Interval, Logger: warnings,
	})
	if err != nil {
		return err
	}
	p.optional, p.attendants = append(p.optional, sampler), append(p.attendants, taskIO, sampler)
	if err := p.watch(o); err != nil {
		return err
	}
	o.warnOfUnreadKeys()
	o.conf.Set(cgroupacct.PluginType.Key, choice.Plugin.Name) // -resume must not choose anew
	return o.writeNote(p.node)
}

// optional opens a plugin that no job needs, or else says why not and opens "none".
func optional[T io.Closer](ctx context.Context, p *parts, kind jobstep.PluginType[T], registry *jobstep.Registry, conf *jobstep.Conf) T {
	plugin, choice, err := kind.Choose(ctx, registry, conf)
	if err != nil {
		log.Printf("going on without: %v", err)
		plugin, _ = kind.Open(ctx, registry, "none", conf) // which cannot fail
	}
	for _, why := range choice.Declined {
		isAbsent := errors.Is(why, fsacct.ErrNoFileSystem) || errors.Is(why, fsacct.ErrNoMounts)
		if kind.Name == fsacct.PluginType.Name && !isAbsent {
			log.Printf("no totals from %v", why)
		}
	}
	p.optional = append(p.optional, plugin)
	return plugin
}

func (p *parts) serve(o *options) (err error) {
	if o.listen == "" {
		return nil
	}
	cfg := native.ServerConfig{Logger: warnings}
	if o.tlsCert+o.tlsKey+o.tlsCA != "" {
		if cfg.TLS, err = native.LoadTLS(o.tlsCert, o.tlsKey, o.tlsCA); err != nil {
			return err
		}
	}
	server, err := native.NewServer(cfg)
	if err != nil {
		return err
	}
	lossless := func(jobstep.AttendedStep) native.StepConfig { return native.StepConfig{AllowLossless: true} }
	p.optional, p.attendants = append(p.optional, server), append(p.attendants, server.AttendWith(lossless))
	addr, err := server.Listen(o.listen)
	if err != nil {
		return err
	}
	if addr.Network() != "unix" {
		o.listen = addr.String() // with the port that was chosen
	}
	log.Printf("attach with: stepattach --connect %s %s", o.listen, o.spec.ID)
	return nil
}

func (p *parts) watch(o *options) error {
	if o.WatchPath == "" && !o.WatchCPU {
		return nil
	}
	sensor, err := filemon.Open(filemon.Config{})
	if err != nil {
		return err
	}
	request := filemon.Request{Interval: o.WatchEvery, Misses: o.WatchMisses, Handler: func(alert filemon.Alert) {
		if alert.Reason.BlamesJob() {
			log.Printf("killing the step: %s", alert)
		} else {
			log.Print(alert)
		}
	}}
	if o.WatchPath != "" {
		request.Path, request.Signs, request.Refresh = o.WatchPath, filemon.Size|filemon.ModTime, true
	}
	var counters []jobstep.Metric
	if o.WatchCPU {
		counters = []jobstep.Metric{cgroupacct.CPUUser, cgroupacct.CPUSystem}
	}
	p.optional, p.attendants = append(p.optional, sensor), append(p.attendants, sensor.Attendant(request, counters...))
	return nil
}

func (p *parts) close() error {
	for _, part := range slices.Backward(p.optional) {
		if err := part.Close(); err != nil {
			log.Print(err)
		}
	}
	if p.node == nil {
		return nil
	}
	return p.node.Close()
}

// accounting asks systemd for a scope, unless -resume could not find that again:
// on cgroup v1 no one prefix names it in every hierarchy.
func accounting(o *options) cgroupacct.Config {
	_, notV2 := os.Stat("/sys/fs/cgroup/cgroup.controllers")
	return cgroupacct.Config{SystemdScope: o.stateDir == "" || notV2 == nil, Details: true, Logger: warnings}
}

// checkHost returns 1 if steps would not get cgroups here.
func checkHost(ctx context.Context, o *options) int {
	findings, err := cgroupacct.Check(ctx, accounting(o), o.conf)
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
