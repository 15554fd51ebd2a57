package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"gonum.org/v1/plot/plotter"
)

const (
	mib        = 1 << 20
	maxSamples = 5_000_000
	// wholeNode stands in place of a task number for traffic that is the node's.
	wholeNode = -1
)

// lines has the points of each task.
type lines map[int]plotter.XYs

func nameOf(task int) string {
	if task == wholeNode {
		return "whole node"
	}
	return fmt.Sprint("task ", task)
}

// profile is one step's part of a profile.
type profile struct {
	step                        jobstep.StepID
	start                       time.Time
	seconds                     float64
	memory, cpu, traffic, block lines
	wait, metadata              lines
	usesBlock                   bool
	torn                        int // lines, such as a crash leaves
}

// readProfile reads the given step, or for the zero id the only one.
func readProfile(r io.Reader, step jobstep.StepID) (*profile, error) {
	p := &profile{step: step, memory: lines{}, cpu: lines{}, traffic: lines{}, block: lines{}, wait: lines{}, metadata: lines{}}
	scanner, count := bufio.NewScanner(r), 0
	for scanner.Scan() {
		var sample jobstep.Sample
		err := json.Unmarshal(scanner.Bytes(), &sample)
		switch {
		case strings.TrimSpace(scanner.Text()) == "":
		case err != nil || sample.Step.IsZero() || sample.Task < jobstep.WholeStep:
			p.torn++
		case p.step.IsZero() || sample.Step == p.step:
			p.add(sample)
			count++
		case step.IsZero():
			return nil, fmt.Errorf("the profile has steps %s and %s; choose one with -step", p.step, sample.Step)
		}
		if count > maxSamples {
			return nil, fmt.Errorf("the step has over %d samples", maxSamples)
		}
	}
	if err := scanner.Err(); err != nil {
		return nil, fmt.Errorf("read the profile: %w", err)
	}
	if count == 0 {
		return nil, errors.New("the input has no samples of the step")
	}
	return p, nil
}

func (p *profile) add(sample jobstep.Sample) {
	if p.start.IsZero() {
		p.step, p.start = sample.Step, sample.Time.Add(-sample.Elapsed)
	}
	task, x := sample.Task, sample.Time.Sub(p.start).Seconds()
	p.seconds = max(p.seconds, x)
	if task == jobstep.WholeStep && sample.Scope != jobstep.NodeScope {
		return
	}
	if memory, ok := sample.Usage.Get(cgroupacct.MemoryCurrent); ok {
		p.memory[task] = append(p.memory[task], plotter.XY{X: x, Y: float64(memory) / mib})
	}
	// The last reading comes at any moment, and a rate over a very short time is noise.
	if sample.Final || sample.Elapsed <= 0 {
		return
	}
	if nanoseconds, ok := growth(sample, cgroupacct.CPUUser.Name, cgroupacct.CPUSystem.Name); ok {
		p.cpu[task] = append(p.cpu[task], plotter.XY{X: x, Y: nanoseconds / float64(sample.Elapsed)})
	}
	if nanoseconds, ok := growth(sample, "_task_wait_nanoseconds"); ok {
		p.wait[task] = append(p.wait[task], plotter.XY{X: x, Y: nanoseconds / float64(sample.Elapsed)})
	}
	if calls, ok := growth(sample, "_opens", "_stats", "_removes", "_name_changes"); ok {
		p.metadata[task] = append(p.metadata[task], plotter.XY{X: x, Y: calls / sample.Elapsed.Seconds()})
	}
	bytes, ok := growth(sample, "_read_bytes", "_write_bytes")
	rate := plotter.XY{X: x, Y: bytes / mib / sample.Elapsed.Seconds()}
	switch {
	case !ok:
	case sample.Source == jobstep.TaskSource: // the cgroups, which see only local disks
		p.block[task], p.usesBlock = append(p.block[task], rate), p.usesBlock || bytes > 0
	default:
		p.traffic[task] = append(p.traffic[task], rate)
	}
}

// growth adds up the counters whose names end in one of the suffixes.
func growth(sample jobstep.Sample, suffixes ...string) (sum float64, found bool) {
	for m, delta := range sample.Delta.All() {
		for _, suffix := range suffixes {
			if strings.HasSuffix(m.Name, suffix) {
				sum, found = sum+float64(delta), true
			}
		}
	}
	return sum, found
}
