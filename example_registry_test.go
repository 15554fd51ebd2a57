package jobstep_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/jobstep/jobstep"
)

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
