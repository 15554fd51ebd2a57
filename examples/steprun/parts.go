package main

import (
	"context"
	"errors"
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
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/influxdb"
	"github.com/jobstep/jobstep/fsacct/taskio"
	"github.com/jobstep/jobstep/releaseagent"
)

var warnings = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))

// parts are what the supervisor is given.
type parts struct {
	*options
	supervisor.Config
	plugins  *jobstep.Registry
	gatherer string // the name of the one that Node is
	opened   []io.Closer
}

func newParts(o *options) *parts {
	return &parts{options: o, Config: supervisor.Config{StateDir: o.stateDir, Logger: warnings}}
}

// accounting asks systemd for a scope, unless -resume could not find that again:
// on cgroup v1 no one prefix names it in every hierarchy.
func (o *options) accounting() cgroupacct.Config {
	_, notV2 := os.Stat("/sys/fs/cgroup/cgroup.controllers")
	return cgroupacct.Config{SystemdScope: o.stateDir == "" || notV2 == nil, Details: true, Logger: warnings}
}

func (p *parts) open(ctx context.Context) error {
	if err := p.openNode(ctx); err != nil {
		return err
	}
	p.sweep(ctx)
	serveErr := p.serve()
	if serveErr != nil && !p.isGiven("listen") { // -resume has it from the note, and the results matter more
		log.Printf("going on without -listen: %v", serveErr)
		serveErr = nil
	}
	return errors.Join(serveErr, p.sample(ctx), p.openSensor())
}

func (p *parts) close() {
	for _, part := range slices.Backward(p.opened) {
		warn(part.Close())
	}
}

func (p *parts) openNode(ctx context.Context) error {
	tasks, files := p.accounting(), fsacct.Config{Root: p.sysroot, Logger: warnings}
	p.plugins, _ = jobstep.NewRegistry( // which refuses only a malformed plugin
		cgroupacct.CgroupPlugin(tasks), cgroupacct.LinuxPlugin(tasks), cgroupacct.NonePlugin(tasks),
		fsacct.LustrePlugin(files), fsacct.NFSPlugin(files), fsacct.NonePlugin(),
		taskio.EBPFPlugin(taskio.Config{Logger: warnings}), taskio.NonePlugin(),
		jobstep.JSONLPlugin(jobstep.JSONLConfig{}), influxdb.Plugin(influxdb.Config{Logger: warnings}), jobstep.NoSinkPlugin(),
	)
	node, choice, err := cgroupacct.PluginType.Choose(ctx, p.plugins, p.conf)
	if err != nil {
		return err
	}
	p.gatherer = choice.Plugin.Name
	if p.gatherer != "cgroup" && len(node.Dirs()) > 0 {
		p.gatherer = "cgroup"
		log.Printf("accounting with jobacct_gather/cgroup in place of %s, since cgroup.conf sets limits", choice.Plugin)
	} else {
		log.Printf("accounting with %s", choice)
	}
	p.Node, p.opened = node, append(p.opened, node)
	if err := p.watch.checkAccounting(p.gatherer); err != nil {
		return err
	}
	if p.job.Memory > 0 && !p.resume {
		_, err = node.OpenJob(ctx, p.spec.ID.Job(), cgroupacct.JobConfig{UID: p.spec.User.UID, Limits: p.job})
	}
	return err
}

// sweep removes what runs that were killed outright have left. It keeps out of a
// prefix that the site chose, which may be Slurm's own.
func (p *parts) sweep(ctx context.Context) {
	dirs := p.Node.Dirs()
	if len(dirs) > 0 && (p.resume || p.job.Memory > 0) {
		_, err := p.Node.RecoverJobs(ctx) // closing the node releases them
		warn(err)
	}
	if len(dirs) > 0 && filepath.Base(dirs[0]) == "jobstep" {
		agent, err := releaseagent.Open(releaseagent.Config{})
		for i := 0; i < len(dirs) && err == nil; i++ {
			_, err = agent.Sweep(ctx, dirs[i], releaseagent.SweepConfig{MinAge: time.Hour})
		}
		warn(err)
	}
	warn(taskio.Sweep(ctx))
}

func (p *parts) sample(ctx context.Context) error {
	nodeIO, taskIO := optional(ctx, p, fsacct.PluginType), optional(ctx, p, taskio.PluginType)
	patience, cancel := context.WithTimeout(ctx, 5*time.Second) // for a profile that does not open
	defer cancel()
	sampler, err := jobstep.NewSampler(jobstep.SamplerConfig{
		Sources: []jobstep.Source{
			{Name: jobstep.TaskSource, Gatherer: p.Node}, {Name: jobstep.FilesystemSource, Gatherer: nodeIO}, {Name: taskIO.Name(), Gatherer: taskIO},
		},
		Sink: optional(patience, p, jobstep.SinkPluginType), Conf: p.conf, Logger: warnings,
	})
	if err == nil {
		p.opened, p.With = append(p.opened, sampler), append(p.With, taskIO, sampler)
	}
	return err
}

// optional opens a plugin that no job needs, or else says why not and opens "none".
func optional[T io.Closer](ctx context.Context, p *parts, kind jobstep.PluginType[T]) T {
	plugin, _, err := kind.Choose(ctx, p.plugins, p.conf)
	if err != nil {
		log.Printf("going on without: %v", err)
		plugin, _ = kind.Open(ctx, p.plugins, "none", p.conf) // which cannot fail
	}
	p.opened = append(p.opened, plugin)
	return plugin
}

func (p *parts) serve() (err error) {
	if p.listen == "" {
		return nil
	}
	cfg := native.ServerConfig{Logger: warnings}
	if p.tlsCert+p.tlsKey+p.tlsCA != "" {
		if cfg.TLS, err = native.LoadTLS(p.tlsCert, p.tlsKey, p.tlsCA); err != nil {
			return err
		}
	}
	server, err := native.NewServer(cfg)
	if err != nil {
		return err
	}
	lossless := func(jobstep.AttendedStep) native.StepConfig { return native.StepConfig{AllowLossless: true} }
	p.opened, p.With = append(p.opened, server), append(p.With, server.AttendWith(lossless))
	addr, err := server.Listen(p.listen)
	if err != nil {
		return err
	}
	if addr.Network() != "unix" {
		p.listen = addr.String() // with the port that was chosen
	}
	log.Printf("attach with: stepattach --connect %s %s", p.listen, p.spec.ID)
	return nil
}
