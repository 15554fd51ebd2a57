package filemon_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/filemon"
)

func ExampleWaitForStall() {
	output, err := os.CreateTemp("", "job-*.log")
	if err != nil {
		log.Fatal(err)
	}
	defer os.Remove(output.Name())
	defer output.Close()
	fmt.Fprintln(output, "step 1")

	alert, err := filemon.WaitForStall(context.Background(), filemon.Request{
		Path:     output.Name(),
		Signs:    filemon.Size | filemon.ModTime,
		Interval: 20 * time.Millisecond,
		Misses:   3,
	})
	fmt.Println(alert.Reason, alert.Misses, alert.Last.Size, err)
	// Output: stalled 3 7 <nil>
}

func ExampleOpenMonitor() {
	registry, err := jobstep.NewRegistry(filemon.FilePlugin(filemon.Config{}), filemon.HeartbeatPlugin(filemon.Config{}))
	if err != nil {
		log.Fatal(err)
	}
	monitor, err := filemon.OpenMonitor(context.Background(), registry, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer monitor.Close()

	alerts := make(chan filemon.Alert, 1)
	err = monitor.Start(filemon.Request{
		Requester: "42.0", ID: "rank0", Heartbeat: true, Interval: 20 * time.Millisecond,
		Handler: func(alert filemon.Alert) { alerts <- alert },
	})
	if err != nil {
		fmt.Println(err)
		return
	}
	monitor.Beat("42.0")
	alert := <-alerts
	fmt.Println(alert.Requester, alert.ID, alert.Reason)
	// Output: 42.0 rank0 stalled
}
