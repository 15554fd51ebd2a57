package main

import (
	"context"
	"fmt"
	"log"
	"path/filepath"
	"slices"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
)

// start runs the step by itself, unless it needs a job to own its private /tmp.
func (p *parts) start(ctx context.Context, sup *supervisor.Supervisor) (*supervisor.Step, error) {
	if !p.needsJob() {
		return sup.Start(ctx, p.spec)
	}
	if err := p.checkPrivatePaths(); err != nil {
		return nil, err
	}
	job, err := sup.StartJob(ctx, p.jobSpec())
	if err != nil {
		return nil, err
	}
	return job.Start(ctx, p.spec)
}

func (p *parts) needsJob() bool { return p.privateTmp || p.Node.PrivateTmp() }

func (p *parts) jobSpec() supervisor.JobSpec {
	return supervisor.JobSpec{
		ID: p.spec.ID.Job(), MainStep: p.spec.ID.Step(), User: p.spec.User, Limits: p.job, Grace: p.spec.Grace, Note: p.spec.Note,
		PrivateTmp: true,
	}
}

// checkPrivatePaths is for files that the job would write where nobody else can see them.
func (p *parts) checkPrivatePaths() error {
	isPrivate := func(path string) bool {
		return strings.HasPrefix(filepath.Clean(path), "/tmp/") || strings.HasPrefix(filepath.Clean(path), "/dev/shm/")
	}
	if isPrivate(p.spec.Output) || isPrivate(p.spec.Error) {
		log.Print("-output or -error lies in the job's private /tmp or /dev/shm, and goes with the job")
	}
	if isPrivate(p.watch.path) {
		return fmt.Errorf("-watch cannot see %s in a job that has its own /tmp and /dev/shm", p.watch.path)
	}
	return nil
}

// tryJob is for -check.
func (p *parts) tryJob(ctx context.Context) error {
	if !p.needsJob() {
		return nil
	}
	sup, err := supervisor.Open(ctx, supervisor.Config{Node: p.Node})
	if err != nil {
		return err
	}
	defer sup.Close() // which ends the job
	_, err = sup.StartJob(ctx, p.jobSpec())
	return err
}

// awaitJob lets a job follow its step, unless that is left for -resume.
func awaitJob(ctx context.Context, sup *supervisor.Supervisor) {
	for _, job := range sup.Jobs() {
		if len(job.Steps()) == 0 {
			_, err := job.Wait(ctx)
			warn(err)
		}
	}
}

// withoutJob leaves in a job that is all there is, since -resume must still remove it.
func withoutJob(left []supervisor.SavedStep) []supervisor.SavedStep {
	if len(left) == 1 {
		return left
	}
	return slices.DeleteFunc(left, func(saved supervisor.SavedStep) bool { return saved.ID.Step() == jobstep.WholeJob })
}
