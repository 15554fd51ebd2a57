package probes

import (
	"time"

	"golang.org/x/sys/unix"
)

// A call's time joins its row when it returns, which on slow storage can be
// minutes later. So that a profile shows the wait while it lasts, a reading adds
// the time of the calls that are under way. Asynchronous requests are left out
// until they complete, because the note of one that we cannot follow stays for ever.

// maxCallListAge lets one listing of the node's calls serve all the tasks that are
// read together. A call that it lacks has waited for less than that.
const maxCallListAge = 100 * time.Millisecond

// waitUnderWay returns how long the calls of a row have waited so far. Read the
// row first: a call that ends between the two is then left out, not counted twice.
func (s *set) waitUnderWay(of rowKey) (time.Duration, error) {
	keys, err := s.callsOf(of)
	if err != nil || len(keys) == 0 {
		return 0, err
	}
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &now); err != nil {
		return 0, err
	}
	var total time.Duration
	for _, key := range keys {
		call, err := s.maps.calls.get(key)
		if err == nil && call.Row == of {
			total += time.Duration(max(now.Nano()-int64(call.Began), 0))
		}
		if err := ignoreAbsent(err); err != nil {
			return 0, err
		}
	}
	return total, nil
}

func (s *set) callsOf(of rowKey) ([]uint64, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.callsListed) > maxCallListAge {
		calls, err := s.maps.calls.list()
		if err != nil {
			return nil, err
		}
		s.callKeys, s.callsListed = map[rowKey][]uint64{}, time.Now()
		for _, call := range calls {
			s.callKeys[call.Row] = append(s.callKeys[call.Row], call.Key)
		}
	}
	return s.callKeys[of], nil
}
