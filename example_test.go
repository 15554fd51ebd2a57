package jobstep_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"strings"
	"time"

	"github.com/jobstep/jobstep"
)

func ExampleParseStepID() {
	id, err := jobstep.ParseStepID("17.pbs01.batch")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(id.Job(), id.Step())

	_, err = jobstep.ParseStepID("../etc.0")
	fmt.Println(err)
	// Output:
	// 17.pbs01 batch
	// jobstep: job id "../etc": must start with an ASCII letter or digit
}

func ExampleUsage() {
	energy := jobstep.Metric{Name: "energy_joules", Unit: "joules", Kind: jobstep.Counter, Scope: jobstep.NodeScope}
	power := jobstep.Metric{Name: "power_watts", Unit: "watts", Kind: jobstep.Gauge, Scope: jobstep.NodeScope}

	var usage jobstep.Usage
	usage.Set(energy, 1200)
	fmt.Println(usage.Get(energy))
	fmt.Println(usage.Get(power)) // not measured

	report, err := json.Marshal(usage)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(report))
	// Output:
	// 1200 true
	// 0 false
	// {"energy_joules":1200}
}

func ExampleLoadConf() {
	conf, err := jobstep.LoadConf("internal/testdata/site/slurm.conf", "internal/testdata/site/cgroup.conf")
	if err != nil {
		log.Fatal(err)
	}
	conf.Set("CgroupMountpoint", "/cgroup") // such as from a command line

	fmt.Println(conf.Get("jobacctgathertype"))
	fmt.Println(conf.Get("CgroupMountpoint"))
	for _, host := range conf.All("SlurmctldHost") {
		fmt.Println(host.Value)
	}
	// Output:
	// jobacct_gather/cgroup
	// /cgroup
	// ctl1(10.0.0.1)
	// ctl2
}

func ExampleConf_Records() {
	conf, err := jobstep.ParseConf("slurm.conf", strings.NewReader(`
NodeName=n[1-4] Port=7000
NodeName=gpu1   Port=7001  # in the test rack
`))
	if err != nil {
		log.Fatal(err)
	}
	for _, node := range conf.Records("NodeName") {
		if port, ok := node.Lookup("Port"); ok {
			fmt.Println(node[0].Value, port.Value)
		}
	}
	// Output:
	// n[1-4] 7000
	// gpu1 7001
}

func ExampleSetting_Wrap() {
	conf, err := jobstep.ParseConf("site.conf", strings.NewReader("ScratchSize=lots"))
	if err != nil {
		log.Fatal(err)
	}
	if setting, ok := conf.Lookup("ScratchSize"); ok {
		if _, err := jobstep.ParseSize(setting.Value); err != nil {
			fmt.Println(setting.Wrap(err))
		}
	}
	// Output:
	// site.conf:1: ScratchSize: jobstep: size "lots": want whole bytes, or a number with K, M, G or T, such as 32M or 1.5G
}

func ExampleParseSize() {
	size, err := jobstep.ParseSize("1.5G")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(uint64(size), size)
	// Output: 1610612736 1.5 GiB
}

func ExamplePluginType_Choose() {
	type Clock func() time.Time
	clockType := jobstep.PluginType[Clock]{Name: "clock", Key: "ClockType"}

	registry, err := jobstep.NewRegistry(
		clockType.Plugin(jobstep.PluginInfo{Name: "ptp", APILevel: 1, Priority: 10},
			func(context.Context, *jobstep.Conf) (Clock, error) {
				return nil, jobstep.Decline(errors.New("no PTP device"))
			}),
		clockType.Plugin(jobstep.PluginInfo{Name: "system", APILevel: 1},
			func(context.Context, *jobstep.Conf) (Clock, error) { return time.Now, nil }),
	)
	if err != nil {
		log.Fatal(err)
	}

	var conf jobstep.Conf
	_, choice, err := clockType.Choose(context.Background(), registry, &conf)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(choice)

	// A plugin that is asked for by name never falls back.
	conf.Set("ClockType", "clock/ptp")
	_, _, err = clockType.Choose(context.Background(), registry, &conf)
	fmt.Println(err)
	// Output:
	// clock/system (chosen automatically; not clock/ptp: no PTP device)
	// jobstep: ClockType: clock/ptp: no PTP device
}

var gpuMemory = jobstep.Metric{Name: "gpu_memory_bytes", Unit: jobstep.Bytes, Kind: jobstep.Gauge, Scope: jobstep.TaskScope}

// gpuTable stands in for a driver that knows each task's memory.
type gpuTable map[int]uint64

func (gpuTable) Metrics() []jobstep.Metric { return []jobstep.Metric{gpuMemory} }

func (g gpuTable) Gather(_ context.Context, target jobstep.Target, usage *jobstep.Usage) error {
	if bytes, ok := g[target.Task]; ok {
		usage.Set(gpuMemory, bytes)
	}
	return nil
}

func ExampleSampler() {
	sampler, err := jobstep.NewSampler(jobstep.SamplerConfig{
		Sources: []jobstep.Source{{Name: "gpu", Gatherer: gpuTable{0: 100, 1: 700, 2: 400}}},
	})
	if err != nil {
		log.Fatal(err)
	}
	ctx, id := context.Background(), jobstep.MustStepID("42.0")
	if err := sampler.AddStep(ctx, id, 3); err != nil {
		log.Fatal(err)
	}

	// The step runs here.

	summary, err := sampler.Finish(ctx, id)
	if err != nil {
		log.Print(err) // the summary still holds all that is known
	}
	stat := summary.Stats[gpuMemory.Name]
	fmt.Printf("max %d in task %d, average %d, total %d\n", stat.Max, stat.MaxTask, stat.Average, stat.Total)
	if err := sampler.Close(); err != nil {
		log.Print(err)
	}
	// Output: max 700 in task 1, average 400, total 1200
}
