package filemon

import (
	"context"
	"errors"
	"fmt"
	"strconv"
)

// ErrStopped means that the watch of a Wait was ended by Stop or StopAll.
var ErrStopped = errors.New("watch stopped")

// Wait watches one of the host's files: it is [FileSensor.Wait] on a sensor of
// its own. Each call can leave a thread on a hung mount, so a program that
// waits again and again shares one sensor instead.
func Wait(ctx context.Context, req Request) (Alert, error) {
	sensor, err := Open(Config{})
	if err != nil {
		return Alert{}, err
	}
	defer sensor.Close()
	return sensor.Wait(ctx, req)
}

// Wait starts a watch and blocks until it alerts. It fails if the request is
// refused, if ctx ends (with its error), or if the watch is stopped
// ([ErrStopped]) or the sensor closed. The watch ends with the call.
//
// With req.Repeat it sits out storage that does not answer, and returns only
// for [Stalled], [Missing] or [Unreadable]. req.Handler may be nil; if not,
// it gets each alert first. An empty req.ID is replaced by one that is unused.
func (s *FileSensor) Wait(ctx context.Context, req Request) (Alert, error) {
	alerts, stopped := make(chan Alert, 1), make(chan error, 1)
	handler, repeat := req.Handler, req.Repeat
	answered := false // a requester's alerts come one at a time
	req.Handler = func(alert Alert) {
		if answered {
			return
		}
		if handler != nil {
			handler(alert)
		}
		if !repeat || alert.Reason != NotAnswering && alert.Reason != Recovered {
			answered = true
			alerts <- alert
		}
	}
	w, err := s.startWait(&req, stopped)
	if err != nil {
		return Alert{}, err
	}
	defer s.endWait(w)

	select {
	case alert := <-alerts:
		return alert, nil
	case <-ctx.Done():
		err = ctx.Err()
	case err = <-stopped:
	}
	return Alert{}, fmt.Errorf("filemon: wait for %q: %w", req.Path, err)
}

func (s *FileSensor) startWait(req *Request, stopped chan error) (*watch, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for req.ID == "" {
		s.waits++
		id := "wait-" + strconv.FormatUint(s.waits, 10)
		if s.watches[watchKey{s.requesters[req.Requester], id}] == nil {
			req.ID = id
		}
	}
	w, err := s.start(req)
	if err == nil {
		s.waiters[w] = stopped
	}
	return w, err
}

// endWait goes by the watch, not its id, which may be another's by now.
func (s *FileSensor) endWait(w *watch) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.waiters, w)
	if !w.stopped {
		s.drop(w)
	}
}
