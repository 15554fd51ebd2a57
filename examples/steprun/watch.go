package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"path/filepath"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/filemon"
)

// Together these allow the three minutes that filemon advises for network file systems.
const (
	defaultWatchEvery  = 30 * time.Second
	defaultWatchMisses = 6
)

// watchOptions say which signs of life a step must show, and how often.
type watchOptions struct {
	path        string
	cpu         bool
	every       time.Duration
	misses      int
	blameUnseen bool
}

func (w *watchOptions) addFlags(f *flag.FlagSet) {
	f.Var(parsed(&w.path, parsePath), "watch", "end the step and exit 124 when `FILE` stops changing; it may be a pattern, as for -output")
	f.BoolVar(&w.cpu, "watch-cpu", false, "take CPU time as a sign of life, alone or beside -watch")
	w.every, w.misses = defaultWatchEvery, defaultWatchMisses
	f.Var(parsed(&w.every, jobstep.ParseDuration), "watch-every", "`TIME` between checks for a sign of life")
	f.Var(parsed(&w.misses, parseCount), "watch-misses", "the step has stalled after `N` checks without one")
	f.BoolVar(&w.blameUnseen, "watch-blame-unseen", false, "end a stalled step even if Lustre's targets cannot be read, as without root")
}

func (w *watchOptions) isWanted() bool { return w.path != "" || w.cpu }

func (w *watchOptions) validate(spec supervisor.Spec) (err error) {
	switch {
	case w.every <= 0 || w.every > 366*24*time.Hour:
		return errors.New("-watch-every must be above 0 and at most 366 days")
	case w.misses < 1 || w.misses > math.MaxInt32:
		return fmt.Errorf("-watch-misses must be from 1 to %d", math.MaxInt32)
	case spec.Tasks > 1 && expandPattern(w.path, spec.ID, 0) != expandPattern(w.path, spec.ID, 1):
		return fmt.Errorf("-watch takes one file; in place of %%t, type a task's number, such as %d", spec.FirstTask)
	case w.path != "":
		w.path, err = filepath.Abs(expandPattern(w.path, spec.ID, spec.FirstTask)) // -resume may run elsewhere
	}
	return err
}

// expandPattern lets -watch be given what -output was. Taken literally, that would
// name a file that never appears, and a healthy step would be killed for it.
func expandPattern(pattern string, id jobstep.StepID, task int) string {
	host, _ := os.Hostname() // the supervisor reports a failure
	path, err := supervisor.ExpandPattern(pattern, id, host, task)
	if err != nil {
		return pattern // a plain name with a percent sign in it
	}
	return path
}

func (w *watchOptions) checkAccounting(plugin string) error {
	if w.cpu && plugin == "none" {
		return errors.New("-watch-cpu needs CPU time, which jobacct_gather/none does not measure")
	}
	return nil
}

func (p *parts) openSensor() error {
	if !p.watch.isWanted() {
		return nil
	}
	request := filemon.Request{Interval: p.watch.every, Misses: p.watch.misses, Handler: func(alert filemon.Alert) {
		if alert.Reason.BlamesJob() {
			log.Printf("killing the step: %s", alert)
		} else {
			log.Print(alert)
		}
	}}
	if p.watch.path != "" {
		request.Path, request.Signs, request.Refresh = p.watch.path, filemon.Size|filemon.ModTime, true
	}
	var counters []jobstep.Metric
	if p.watch.cpu {
		counters = []jobstep.Metric{cgroupacct.CPUUser, cgroupacct.CPUSystem}
	}
	sensor, err := filemon.Open(filemon.Config{BlameWhenStorageUnseen: p.watch.blameUnseen})
	if err == nil {
		p.opened, p.With = append(p.opened, sensor), append(p.With, sensor.Attendant(request, counters...))
	}
	return err
}
