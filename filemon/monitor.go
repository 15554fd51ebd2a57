package filemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"

	"github.com/jobstep/jobstep"
)

// Monitor puts several sensors behind one set of calls. It is itself a
// [Sensor], a [Pauser] and a [Beater].
type Monitor struct {
	sensors []Sensor
	names   []string

	starting sync.Mutex // makes the search for a duplicate and the start one step
	closed   bool
}

// OpenMonitor opens the registry's psensor plugins, by falling priority. It
// leaves out those that decline and those of negative priority.
func OpenMonitor(ctx context.Context, registry *jobstep.Registry, conf *jobstep.Conf) (*Monitor, error) {
	m := &Monitor{}
	var declined []error
	for _, info := range registry.Plugins() {
		if info.Type != PluginType.Name || info.Priority < 0 {
			continue
		}
		sensor, err := PluginType.Open(ctx, registry, info.Name, conf)
		switch {
		case errors.Is(err, jobstep.ErrDeclined):
			declined = append(declined, err)
		case err != nil:
			return nil, errors.Join(fmt.Errorf("filemon: %w", err), m.Close())
		default:
			m.sensors, m.names = append(m.sensors, sensor), append(m.names, info.String())
		}
	}
	if len(m.sensors) == 0 {
		none := fmt.Errorf("filemon: no usable sensor in the registry; add FilePlugin or HeartbeatPlugin: %w", jobstep.ErrUnknownPlugin)
		return nil, errors.Join(none, errors.Join(declined...))
	}
	return m, nil
}

// Start gives the request to the first sensor that accepts it. If none does,
// the error has each one's reason, and wraps them all. A requester's ids are
// unique across the sensors.
func (m *Monitor) Start(req Request) error {
	m.starting.Lock()
	defer m.starting.Unlock()
	if m.closed {
		return req.refuse(fs.ErrClosed)
	}
	if m.Watching(req.Requester, req.ID) {
		return req.refuse(ErrDuplicate)
	}
	var reasons []error
	for i, sensor := range m.sensors {
		err := sensor.Start(req)
		if err == nil {
			return nil
		}
		own, isOwn := err.(*refusal) //nolint:errorlint // only a bare refusal repeats the prefix below
		if isOwn {
			err = own.cause
		}
		reasons = append(reasons, fmt.Errorf("%s: %w", m.names[i], err))
	}
	return errors.Join(req.refuse(errors.New("no sensor accepts it")), errors.Join(reasons...))
}

// Watching reports whether any sensor has the watch.
func (m *Monitor) Watching(requester, id string) bool {
	return slices.ContainsFunc(m.sensors, func(s Sensor) bool { return s.Watching(requester, id) })
}

// Stop ends a watch, and reports whether there was one.
func (m *Monitor) Stop(requester, id string) bool {
	return anyOf(m, func(s Sensor) bool { return s.Stop(requester, id) })
}

// StopAll ends a requester's watches on every sensor, and counts them.
func (m *Monitor) StopAll(requester string) int {
	return sumOf(m, func(s Sensor) int { return s.StopAll(requester) })
}

// Pause sets a watch aside, and reports whether a [Pauser] has it.
func (m *Monitor) Pause(requester, id string) bool {
	return anyOf(m, func(p Pauser) bool { return p.Pause(requester, id) })
}

// Resume undoes Pause, and reports whether a [Pauser] has the watch.
func (m *Monitor) Resume(requester, id string) bool {
	return anyOf(m, func(p Pauser) bool { return p.Resume(requester, id) })
}

// PauseAll pauses a requester's watches on every [Pauser], and counts them.
func (m *Monitor) PauseAll(requester string) int {
	return sumOf(m, func(p Pauser) int { return p.PauseAll(requester) })
}

// ResumeAll resumes a requester's watches on every [Pauser], and counts them.
func (m *Monitor) ResumeAll(requester string) int {
	return sumOf(m, func(p Pauser) int { return p.ResumeAll(requester) })
}

// Beat passes a heartbeat to every [Beater], and reports whether any wanted it.
func (m *Monitor) Beat(requester string) bool {
	return anyOf(m, func(b Beater) bool { return b.Beat(requester) })
}

// Close closes every sensor.
func (m *Monitor) Close() error {
	m.starting.Lock()
	m.closed = true
	m.starting.Unlock()
	var errs []error
	for _, sensor := range m.sensors {
		errs = append(errs, sensor.Close())
	}
	return errors.Join(errs...)
}

// sumOf adds up count over the sensors that are an Ability.
func sumOf[Ability any](m *Monitor, count func(Ability) int) int {
	sum := 0
	for _, sensor := range m.sensors {
		able, ok := sensor.(Ability)
		if ok {
			sum += count(able)
		}
	}
	return sum
}

// anyOf calls do on all the sensors that are an Ability, and reports whether
// it returned true for any.
func anyOf[Ability any](m *Monitor, do func(Ability) bool) bool {
	found := false
	for _, sensor := range m.sensors {
		able, ok := sensor.(Ability)
		if ok {
			done := do(able)
			found = found || done
		}
	}
	return found
}
