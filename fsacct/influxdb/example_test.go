package influxdb_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct/influxdb"
)

func ExampleOpen() {
	// This server prints what InfluxDB would store.
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(os.Stdout, r.Body)
	}))
	defer server.Close()

	sink, err := influxdb.Open(influxdb.Config{Host: server.URL, Database: "jobs", Hostname: "n1"})
	if err != nil {
		log.Panic(err)
	}
	// As SamplerConfig.Sink it would be given samples like this one.
	sample := jobstep.Sample{Time: time.Unix(1, 0), Step: jobstep.MustStepID("7.0"), Task: 2}
	sample.Usage.Set(jobstep.Metric{Name: "memory_bytes"}, 4096)
	if err := sink.Write(context.Background(), []jobstep.Sample{sample}); err != nil {
		log.Panic(err)
	}
	if err := sink.Close(); err != nil {
		fmt.Println(err)
	}
	// Output: memory_bytes,host=n1,job=7,step=0,task=2 value=4096i 1000000000
}
