// Command oldmanager is a manager that uses only the API of the first release, so
// that check-upgrade can build it against that release and against this one.
//
//	oldmanager leave DIR     start a step, save its states, a profile and another's report, and die
//	oldmanager recover DIR   take that step over, check it, and remove it
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"log"
	"os"
	"os/exec"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
)

var id = jobstep.MustStepID("7.0")

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func main() {
	check(os.Chdir(os.Args[2]))
	node := must(cgroupacct.Open(cgroupacct.Config{KeepForRecovery: true}))
	sink := must(jobstep.OpenJSONL(jobstep.JSONLConfig{Path: "profile"}))
	sampler := must(jobstep.NewSampler(jobstep.SamplerConfig{Sources: []jobstep.Source{{Name: jobstep.TaskSource, Gatherer: node}}, Sink: sink}))
	if os.Args[1] == "leave" {
		leave(context.Background(), node, sampler)
	}
	checkReport()
	checkProfile()
	takeOver(context.Background(), node, sampler)
	check(node.Close())
}

func leave(ctx context.Context, node *cgroupacct.Node, sampler *jobstep.Sampler) {
	leaveReport(ctx, node)
	cfg := cgroupacct.StepConfig{UID: 1000, MemoryLimit: 64 << 20}
	// No field for the CPUs is in every release, and JSON passes over the one that is missing.
	check(json.Unmarshal([]byte(`{"CPUs": [1], "Limits": {"cpus": [1]}}`), &cfg))
	step := must(node.Create(ctx, id, cfg))
	check(sampler.AddStep(ctx, id, 2))
	brief := exec.Command("sh", "-c", "dd if=/dev/zero of=/dev/null bs=16M count=1; exit 3")
	check(step.Start(ctx, 0, brief))
	must(step.Wait(0, brief))
	check(step.Start(ctx, 1, exec.Command("sleep", "600")))
	check(os.WriteFile("step", must(step.State()), 0o600))
	check(os.WriteFile("sampler", must(sampler.State(id)), 0o600))
	must(sampler.Finish(ctx, id))
	check(sampler.Close())
	check(syscall.Kill(os.Getpid(), syscall.SIGKILL))
}

func leaveReport(ctx context.Context, node *cgroupacct.Node) {
	step := must(node.Create(ctx, jobstep.MustStepID("6.0"), cgroupacct.StepConfig{}))
	cmd := exec.Command("sh", "-c", "dd if=/dev/zero of=/dev/null bs=16M count=1; exit 5")
	check(step.Start(ctx, 0, cmd))
	must(step.Wait(0, cmd))
	check(os.WriteFile("report", must(json.Marshal(must(step.Finish(ctx)))), 0o600))
	check(step.Remove(ctx))
}

func checkReport() {
	var report cgroupacct.Report
	check(json.Unmarshal(must(os.ReadFile("report")), &report))
	peak, _ := report.Usage.Get(cgroupacct.MemoryPeak)
	if len(report.Tasks) != 1 || report.Tasks[0].Status != 5 || peak < 16<<20 {
		log.Panicf("the old report reads as %+v", report)
	}
}

// checkProfile runs before this release has added samples of its own.
func checkProfile() {
	var highest uint64
	for line := range bytes.Lines(must(os.ReadFile("profile"))) {
		var sample jobstep.Sample
		check(json.Unmarshal(line, &sample))
		peak, _ := sample.Usage.Get(cgroupacct.MemoryPeak)
		highest = max(highest, peak)
	}
	if highest < 16<<20 {
		log.Panicf("the old profile's highest peak reads as %d bytes", highest)
	}
}

func takeOver(ctx context.Context, node *cgroupacct.Node, sampler *jobstep.Sampler) {
	steps := must(node.Recover(ctx))
	if len(steps) != 1 || steps[0].ID() != id {
		log.Panicf("%d steps were recovered", len(steps))
	}
	step := steps[0]
	check(step.Restore(must(os.ReadFile("step"))))
	must(sampler.Restore(ctx, must(os.ReadFile("sampler"))))
	greedy := exec.Command("dd", "if=/dev/zero", "of=/dev/null", "bs=128M", "count=1")
	check(step.Start(ctx, 2, greedy))
	must(step.Wait(2, greedy))

	report := must(step.Finish(ctx))
	summary := must(sampler.Finish(ctx, id))
	check(sampler.Close())
	check(step.Remove(ctx))
	peak, _ := report.Tasks[0].Usage.Get(cgroupacct.MemoryPeak)
	isLimited := report.Tasks[2].Status == 137
	if report.Tasks[0].Status != 3 || peak < 16<<20 || !isLimited || len(summary.Incomplete) > 0 {
		log.Panicf("the report is %+v, and %v are incomplete", report, summary.Incomplete)
	}
}
