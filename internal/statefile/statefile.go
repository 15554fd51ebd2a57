// Package statefile frames the state that a manager saves across restarts, so
// that a torn, foreign or newer state is told apart from a good one.
//
// A state is one line of JSON, and may be embedded in the manager's own JSON:
//
//	{"kind":"cgroupacct.step","version":1,"crc32":123,"state":{...}}
//
// crc32 is the IEEE checksum of the "state" value with white space removed.
package statefile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
)

// The root package exports these as ErrStateCorrupt and ErrStateTooNew.
var (
	ErrCorrupt = errors.New("saved state is torn or corrupt")
	ErrTooNew  = errors.New("saved state is from a newer release")
)

const (
	maxSize    = 64 << 20
	maxFraming = 128 // the envelope's field names and numbers
)

type envelope struct {
	Kind    string          `json:"kind"`
	Version int             `json:"version"`
	CRC32   uint32          `json:"crc32"`
	State   json.RawMessage `json:"state"`
}

// Encode frames state as the given kind and format version, which starts at 1.
// It refuses a state that Decode would refuse for its size.
//
// JSON replaces the bytes of a string that are not UTF-8, so a state must hold
// text that a user chose, such as a path, as a []byte.
func Encode[T any](kind string, version int, state T) ([]byte, error) {
	if version < 1 {
		return nil, fmt.Errorf("saved state has format %d; formats start at 1", version)
	}
	body, err := json.Marshal(state)
	if err != nil {
		return nil, err
	}
	if len(body)+len(kind)+maxFraming > maxSize {
		return nil, fmt.Errorf("saved state would be larger than %d MiB", maxSize>>20)
	}
	return json.Marshal(envelope{kind, version, crc32.ChecksumIEEE(body), body})
}

// Decode reads what Encode wrote with the same kind and a version up to newest.
// Its errors match ErrCorrupt or ErrTooNew.
func Decode[T any](data []byte, kind string, newest int) (T, error) {
	var state, none T
	if len(data) > maxSize {
		return none, fmt.Errorf("%w: larger than %d MiB", ErrCorrupt, maxSize>>20)
	}
	var e envelope
	if err := json.Unmarshal(data, &e); err != nil {
		return none, fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	switch {
	case e.Kind != kind:
		return none, fmt.Errorf("%w: it is of kind %.40q, not %q", ErrCorrupt, e.Kind, kind)
	case e.Version > newest:
		return none, fmt.Errorf("%w: it has format %d and this release reads up to %d; upgrade jobstep", ErrTooNew, e.Version, newest)
	case e.Version < 1:
		return none, fmt.Errorf("%w: it has no format version", ErrCorrupt)
	}
	var body bytes.Buffer
	if json.Compact(&body, e.State) != nil || crc32.ChecksumIEEE(body.Bytes()) != e.CRC32 {
		return none, fmt.Errorf("%w: the checksum does not match", ErrCorrupt)
	}
	if err := json.Unmarshal(e.State, &state); err != nil {
		return none, fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	return state, nil
}
