package cgroupacct_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// The calls are the same on cgroups: use cgroupacct.Open there.
func Example() {
	ctx := context.Background()
	node, err := cgroupacct.OpenLinux(cgroupacct.Config{})
	check(err)
	defer node.Close()
	step, err := node.Create(ctx, jobstep.MustStepID("42.0"), cgroupacct.StepConfig{})
	check(err)

	cmd := exec.Command("sh", "-c", "exit 3")
	check(step.Start(ctx, 0, cmd))
	_, err = step.Wait(0, cmd)
	check(err)

	report, err := step.Finish(ctx)
	check(err)
	_, hasCPUTime := report.Usage.Get(cgroupacct.CPUUser)
	_, hasOOMKills := report.Usage.Get(cgroupacct.OOMKills)
	fmt.Println(report.Accounting, report.Status(), hasCPUTime, hasOOMKills)
	check(step.Remove(ctx))
	// Output: jobacct_gather/linux 3 true false
}

func ExampleOpenReader() {
	dir, err := os.MkdirTemp("", "job_42")
	check(err)
	defer os.RemoveAll(dir)
	check(os.WriteFile(filepath.Join(dir, "memory.stat"), []byte("anon 67108864\nfile 4096\n"), 0o644))

	reader, err := cgroupacct.OpenReader(dir)
	check(err)
	defer reader.Close()
	var usage jobstep.Usage
	check(reader.Sample(&usage))
	fmt.Println(usage)
	// Output: memory_rss_bytes=67108864 memory_cache_bytes=4096
}
