package cgrouptest_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"syscall"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
)

// t stands in for the *testing.T of a test, which an example lacks.
var t exampleT

type exampleT struct{ testing.TB }

func (exampleT) Helper()                           {}
func (exampleT) Cleanup(func())                    {}
func (exampleT) Errorf(format string, args ...any) { log.Fatalf(format, args...) }

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// A task runs out of memory, without root and without using any.
func Example() {
	ctx, id := context.Background(), jobstep.MustStepID("42.0")
	tree := cgrouptest.NewV2(t)
	node, err := cgroupacct.Open(tree.Config())
	check(err)
	step, err := node.Create(ctx, id, cgroupacct.StepConfig{MemoryLimit: 64 << 20})
	check(err)
	check(step.Attach(ctx, 0, tree.Spawn()))

	tree.SetMemory(id, 0, 64<<20)
	tree.OOMKill(id, 0)

	report, err := step.Finish(ctx)
	check(err)
	peak, _ := report.Usage.Get(cgroupacct.MemoryPeak)
	kills, _ := report.Usage.Get(cgroupacct.OOMKills)
	fmt.Println("peak:", jobstep.Size(peak), "OOM kills:", kills)
	check(node.Close())
	fmt.Println("left behind:", tree.Cgroups())
	// Output:
	// peak: 64.0 MiB OOM kills: 1
	// left behind: []
}

func ExampleTree_Fail() {
	ctx := context.Background()
	tree := cgrouptest.NewV1(t)
	node, err := cgroupacct.Open(tree.Config())
	check(err)
	defer node.Close()
	step, err := node.Create(ctx, jobstep.MustStepID("42.0"), cgroupacct.StepConfig{})
	check(err)

	restore := tree.Fail(cgrouptest.OpRmdir, "job_42/step_*", syscall.EIO)
	fmt.Println(errors.Is(step.Remove(ctx), syscall.EIO))
	restore()
	fmt.Println(step.Remove(ctx))
	// Output:
	// true
	// <nil>
}
