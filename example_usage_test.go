package jobstep_test

import (
	"encoding/json"
	"fmt"
	"log"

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
