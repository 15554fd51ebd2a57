package releaseagent_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/releaseagent"
)

func ExampleAgent_Sweep() {
	agent, err := releaseagent.Open(releaseagent.Config{})
	if err != nil {
		log.Fatal(err)
	}
	report, err := agent.Sweep(context.Background(), "/sys/fs/cgroup", releaseagent.SweepConfig{
		DryRun: true,
		MinAge: time.Minute,
		Keep:   func(_ string, step jobstep.StepID) bool { return step.Step() == jobstep.ExternStep },
	})
	if err != nil {
		log.Print(err)
	}
	fmt.Println(len(report.Removed), "cgroups are stale")
}

func ExampleAgent_Release() {
	agent, err := releaseagent.Open(releaseagent.Config{})
	if err != nil {
		log.Fatal(err)
	}
	_, err = agent.Release(context.Background(), "/home/slurm")
	fmt.Println(errors.Is(err, releaseagent.ErrRefused))
	// Output: true
}
