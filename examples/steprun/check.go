package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
)

// checkHost returns 1 if a step would be refused here, or would get no cgroups.
func checkHost(ctx context.Context, o *options) int {
	findings, err := cgroupacct.Check(ctx, o.accounting(), o.conf)
	if err != nil {
		log.Print(err)
		return exitFailed
	}
	fmt.Println(findings)
	if err := tryStep(ctx, o); err != nil {
		log.Printf("a step would be refused: %v", err)
		return 1
	}
	if !findings.Supports(cgroupacct.FeatureDelegation) || !findings.Supports(cgroupacct.FeatureSiteLimits) {
		return 1
	}
	return 0
}

// tryStep makes a step without tasks as the flags and the site would have it, and
// writes no results.
func tryStep(ctx context.Context, o *options) error {
	o.spec.ID = jobstep.MustStepID(fmt.Sprint("check", os.Getpid(), ".0")) // -job-mem must not reach a real job
	o.conf.Set(jobstep.SinkPluginType.Key, "none")
	p := newParts(o)
	defer p.close()
	if err := p.openNode(ctx); err != nil {
		return err
	}
	if err := p.sample(ctx); err != nil {
		return err
	}
	if err := p.tryJob(ctx); err != nil {
		return err
	}
	// Closing the node removes it.
	_, err := p.Node.Create(ctx, o.spec.ID, cgroupacct.StepConfig{UID: o.spec.User.UID, Limits: o.spec.Limits, OOMKillsStep: o.spec.OOMKillsStep})
	return err
}
