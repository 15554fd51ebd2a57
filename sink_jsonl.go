package jobstep

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"
)

// JSONLConfig configures a [JSONLSink].
type JSONLConfig struct {
	// Path is the file to append to. It is created with mode 0640.
	Path string
}

// JSONLSink appends each [Sample] to a file as one line of JSON.
type JSONLSink struct {
	path string
	file atomic.Pointer[os.File] // nil after Close, which must not wait for mu

	mu      sync.Mutex // held for the length of a Write
	lines   bytes.Buffer
	midLine bool // a crash or a full disk cut the last line short
}

var errNoJSONLFile = errors.New("no file is named: set ProfileJSONLFile")

// JSONLPlugin returns acct_gather_profile/jsonl. Where cfg has no Path it takes
// the ProfileJSONLFile key, and it declines if there is neither.
func JSONLPlugin(cfg JSONLConfig) Plugin {
	info := PluginInfo{Name: "jsonl", Description: "appends samples to a JSON Lines file", APILevel: 1, Priority: 10}
	return SinkPluginType.Plugin(info, func(ctx context.Context, conf *Conf) (Sink, error) {
		path := cmp.Or(cfg.Path, conf.Get("ProfileJSONLFile"))
		if path == "" {
			return nil, Decline(errNoJSONLFile)
		}
		return openJSONLUntil(ctx, path)
	})
}

// openJSONLUntil is for a FIFO without a reader, and for storage that hangs.
func openJSONLUntil(ctx context.Context, path string) (Sink, error) {
	var sink *JSONLSink
	opened := make(chan error)
	go func() {
		var err error
		sink, err = OpenJSONL(JSONLConfig{Path: path})
		select {
		case opened <- err:
		case <-ctx.Done():
			if err == nil {
				_ = sink.Close() // nothing was written
			}
		}
	}()
	select {
	case err := <-opened:
		if err != nil {
			return nil, err
		}
		return sink, nil
	case <-ctx.Done():
		return nil, jsonlError(fmt.Errorf("open %s: %w", path, ctx.Err()))
	}
}

// OpenJSONL opens the profile for appending, so that a manager that restarts
// continues it.
func OpenJSONL(cfg JSONLConfig) (*JSONLSink, error) {
	file, err := openForAppending(cfg.Path)
	if err != nil {
		return nil, jsonlError(err)
	}
	s := &JSONLSink{path: cfg.Path, midLine: endsMidLine(file)}
	s.file.Store(file)
	return s, nil
}

// Reopen opens the profile's path again, after the file has been renamed to
// rotate it. Each line goes whole into the old file or the new one. If the path
// cannot be opened, the sink keeps the old file.
func (s *JSONLSink) Reopen() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.file.Load()
	if old == nil {
		return jsonlError(fs.ErrClosed)
	}
	file, err := openForAppending(s.path)
	if err != nil {
		return jsonlError(err)
	}
	stillOpen := s.file.CompareAndSwap(old, file)
	if !stillOpen {
		return jsonlError(errors.Join(fs.ErrClosed, file.Close()))
	}
	s.midLine = endsMidLine(file)
	if err := old.Close(); err != nil {
		return jsonlError(err)
	}
	return nil
}

func openForAppending(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o640)
}

func jsonlError(err error) error { return fmt.Errorf("jobstep: JSON Lines profile: %w", err) }

func endsMidLine(file *os.File) bool {
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
		return false
	}
	reader, err := os.Open(file.Name())
	if err != nil {
		return false
	}
	defer reader.Close()
	var last [1]byte
	_, err = reader.ReadAt(last[:], info.Size()-1)
	return err == nil && last[0] != '\n'
}

// Write appends the samples in one write, so that on a local file system the
// lines of several processes do not mix.
func (s *JSONLSink) Write(_ context.Context, samples []Sample) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	file := s.file.Load()
	if file == nil {
		return jsonlError(fs.ErrClosed)
	}
	s.lines.Reset()
	if s.midLine {
		s.lines.WriteByte('\n')
	}
	encoder := json.NewEncoder(&s.lines)
	for i := range samples {
		if err := encoder.Encode(&samples[i]); err != nil {
			return jsonlError(err)
		}
	}
	n, err := file.Write(s.lines.Bytes())
	if n > 0 {
		s.midLine = s.lines.Bytes()[n-1] != '\n'
	}
	if err != nil {
		return jsonlError(err)
	}
	return nil
}

// Close closes the file. It does not wait for a Write that is stuck.
func (s *JSONLSink) Close() error {
	file := s.file.Swap(nil)
	if file == nil {
		return nil
	}
	if err := file.Close(); err != nil {
		return jsonlError(err)
	}
	return nil
}
