package main

import (
	"context"
	"errors"
	"io/fs"
	"log"
	"os"
	"slices"
	"strconv"
	"sync"
	"unicode/utf8"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/prometheus/client_golang/prometheus"
)

// collector reads the node afresh for each scrape, one scrape at a time.
type collector struct {
	opts   options
	lustre *fsacct.Gatherer
	logger *log.Logger

	mu      sync.Mutex
	readers map[string]heldReader // by directory
	logged  map[string]string     // each source's latest problem
}

// heldReader lasts as long as its cgroup. On v1 only a Reader's memory of its
// last sample keeps counters from falling, which Prometheus takes for a reset.
type heldReader struct {
	*cgroupacct.Reader
	dir fs.FileInfo
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, f := range slices.Concat(jobFamilies, lustreFamilies) {
		out <- f.desc
	}
	out <- errorsDesc
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	c.mu.Lock()
	defer c.mu.Unlock()
	jobs, problems := findJobs(c.opts)
	c.report(out, "cgroup", append(problems, c.collectJobs(out, jobs)...))
	c.report(out, "lustre", c.collectLustre(out))
}

func (c *collector) collectJobs(out chan<- prometheus.Metric, jobs []job) (problems []error) {
	unseen := c.readers
	c.readers = map[string]heldReader{}
	defer closeReaders(unseen)

	// A hybrid host can count a job's CPU time in two hierarchies. The first wins.
	type measurement struct{ id, uid, metric string }
	takenFrom := map[measurement]string{}
	for _, j := range jobs {
		usage, err := c.sample(j.dir, unseen)
		// A cgroup that is half removed has no files, and so is "unsupported".
		if err != nil && !isGone(err) && !errors.Is(err, errors.ErrUnsupported) {
			problems = append(problems, err)
		}
		// The highest of some scrapes is not the job's peak.
		sampled, _ := usage.Get(cgroupacct.MemoryPeakIsSampled)
		for _, f := range jobFamilies {
			value, ok := usage.Get(f.metric)
			isSampledPeak := f.metric == cgroupacct.MemoryPeak && sampled == 1
			if !ok || isSampledPeak {
				continue
			}
			key := measurement{j.id, j.uid, f.metric.Name}
			if mount, taken := takenFrom[key]; !taken || mount == j.mount {
				takenFrom[key] = j.mount
				out <- f.sample(value, j.id, j.uid, pathLabel(j.tree))
			}
		}
	}
	return problems
}

// sample moves dir's reader from unseen to c.readers, or opens one. With an
// error, usage still holds what could be read.
func (c *collector) sample(dir string, unseen map[string]heldReader) (usage jobstep.Usage, err error) {
	info, err := os.Stat(dir)
	if err != nil {
		return usage, err
	}
	reader, held := unseen[dir]
	if held && os.SameFile(reader.dir, info) { // not a later job of the same name
		delete(unseen, dir)
	} else {
		opened, err := cgroupacct.OpenReader(dir)
		if err != nil {
			return usage, err
		}
		reader = heldReader{opened, info}
	}
	if err = reader.SampleDetails(&usage); isGone(err) {
		return jobstep.Usage{}, reader.Close()
	}
	c.readers[dir] = reader
	return usage, err
}

// pathLabel returns valid UTF-8, and never the same for two absolute paths.
func pathLabel(path string) string {
	if utf8.ValidString(path) {
		return path
	}
	return strconv.Quote(path)
}

func (c *collector) collectLustre(out chan<- prometheus.Metric) (problems []error) {
	var usage jobstep.Usage
	err := c.lustre.Gather(context.Background(), jobstep.Target{}, &usage)
	for _, f := range lustreFamilies {
		if value, ok := usage.Get(f.metric); ok {
			out <- f.sample(value)
		}
	}
	if err == nil || errors.Is(err, fsacct.ErrNoFileSystem) {
		return nil
	}
	return []error{err}
}

// report counts a source's problems, and logs the first unless it is old news.
func (c *collector) report(out chan<- prometheus.Metric, source string, problems []error) {
	out <- prometheus.MustNewConstMetric(errorsDesc, prometheus.GaugeValue, float64(len(problems)), source)
	if len(problems) == 0 {
		delete(c.logged, source)
	} else if text := problems[0].Error(); text != c.logged[source] {
		c.logged[source] = text
		c.logger.Printf("%s: %q", source, text)
	}
}

func (c *collector) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	closeReaders(c.readers)
	_ = c.lustre.Close()
}

func closeReaders(readers map[string]heldReader) {
	for _, reader := range readers {
		_ = reader.Close()
	}
}
