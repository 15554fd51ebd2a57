package jobstep

import (
	"fmt"
	"regexp"
)

// Metric describes one thing that can be measured. Anyone can define one: it is
// plain data, and its Name is its identity in a [Usage], a report or a profile.
type Metric struct {
	// Name is lower-case letters, digits and '_', at most 64 of them, starting
	// with a letter. By custom it ends in the unit: "memory_peak_bytes".
	Name  string
	Unit  Unit
	Kind  Kind
	Scope Scope
}

// Unit is what a metric's integers count. Gatherers may bring their own.
type Unit string

// The units that the library's own metrics use.
const (
	Bytes       Unit = "bytes"
	Nanoseconds Unit = "nanoseconds"
	Count       Unit = "count"
)

// Kind says how a metric's readings relate to each other.
type Kind string

// The kinds of metric.
const (
	Counter Kind = "counter" // a running total, which never falls
	Gauge   Kind = "gauge"   // the level at the time of reading
	Peak    Kind = "peak"    // the highest level so far
)

// Scope is the smallest thing for which a metric can be told apart.
type Scope string

// The scopes of a metric.
const (
	TaskScope Scope = "task" // each task, and the step as a whole
	StepScope Scope = "step" // only the step as a whole
	NodeScope Scope = "node" // the node: steps that share it all see all of it
)

// maxNameLength is not in the patterns, which would then take a millisecond of
// every program's start to compile.
const maxNameLength = 64

var metricName = regexp.MustCompile(`^[a-z][a-z0-9_]*$`)

// Validate returns an error if a field is missing or malformed.
func (m Metric) Validate() error {
	switch {
	case len(m.Name) > maxNameLength || !metricName.MatchString(m.Name):
		return fmt.Errorf("jobstep: metric name %.80q: want 1 to 64 of a-z, 0-9 and _, starting with a letter", m.Name)
	case m.Unit == "":
		return fmt.Errorf("jobstep: metric %s has no unit", m.Name)
	case m.Kind != Counter && m.Kind != Gauge && m.Kind != Peak:
		return fmt.Errorf("jobstep: metric %s has kind %q: want Counter, Gauge or Peak", m.Name, m.Kind)
	case m.Scope != TaskScope && m.Scope != StepScope && m.Scope != NodeScope:
		return fmt.Errorf("jobstep: metric %s has scope %q: want TaskScope, StepScope or NodeScope", m.Name, m.Scope)
	}
	return nil
}
