package jobstep_test

import (
	"context"
	"fmt"
	"log"

	"github.com/jobstep/jobstep"
)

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
