package filemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
)

// ErrStopped means that the watch of a Wait was ended by Stop or StopAll.
var ErrStopped = errors.New("watch stopped")

// WaitForStall watches one of the host's files, or counters, and returns an alert
// only for the job's own fault. It is [FileSensor.WaitForStall] on a sensor of
// its own. Each call can leave a thread on a hung mount, so a program that
// waits again and again shares one sensor instead.
func WaitForStall(ctx context.Context, req Request) (Alert, error) {
	sensor, err := Open(Config{})
	if err != nil {
		return Alert{}, err
	}
	defer sensor.Close()
	return sensor.WaitForStall(ctx, req)
}

// WaitForStall starts a watch and blocks until an alert blames the job. It sits
// out storage that does not answer, whatever req.Repeat says. It fails if the
// request is refused, if ctx ends (with its error), or if the watch is stopped
// ([ErrStopped]) or the sensor closed. The watch ends with the call.
//
// req.Handler may be nil; if not, it gets each alert first. An empty req.ID is
// replaced by one that is unused.
func (e *engine) WaitForStall(ctx context.Context, req Request) (Alert, error) {
	req.Repeat = true
	return e.wait(ctx, req)
}

// Wait is WaitForStall if req.Repeat is set. If not, it returns the first alert,
// which may be [NotAnswering]. That is no cause to end a job.
func (s *FileSensor) Wait(ctx context.Context, req Request) (Alert, error) { return s.wait(ctx, req) }

func (e *engine) wait(ctx context.Context, req Request) (Alert, error) {
	alerts, ended := make(chan Alert, 1), make(chan error, 1)
	handler, repeat := req.Handler, req.Repeat
	answered := false // a requester's alerts come one at a time
	req.Handler = func(alert Alert) {
		if answered {
			return
		}
		if handler != nil {
			handler(alert)
		}
		if !repeat || alert.Reason.BlamesJob() {
			answered = true
			alerts <- alert
		}
	}
	w, err := e.startWait(&req, ended)
	if err != nil {
		return Alert{}, err
	}
	defer e.endWatch(w)

	select {
	case alert := <-alerts:
		return alert, nil
	case <-ctx.Done():
		err = ctx.Err()
	case err = <-ended:
	}
	return Alert{}, fmt.Errorf("filemon: wait for %q: %w", cmp.Or(req.Path, req.ID), err)
}

func (e *engine) startWait(req *Request, ended chan error) (*watch, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for req.ID == "" {
		e.waitIDs++
		id := "wait-" + strconv.FormatUint(e.waitIDs, 10)
		if e.watches[watchKey{e.requesters[req.Requester], id}] == nil {
			req.ID = id
		}
	}
	w, err := e.checker.accept(*req)
	if err == nil {
		e.waiters[w] = ended
	}
	return w, err
}
