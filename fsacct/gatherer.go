package fsacct

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/jobstep/jobstep"
)

// Config configures a [Gatherer].
type Config struct {
	// Root is the directory that holds proc/ and sys/. The default is "/".
	Root string
	// AllowAbsent opens the gatherer even if the file system cannot be read
	// yet, for a manager that may start before it is mounted.
	AllowAbsent bool
	// Logger is told when a mount is reset or goes away. With nil, nothing is logged.
	Logger *slog.Logger
}

func (cfg Config) path(name string) string { return filepath.Join(cmp.Or(cfg.Root, "/"), name) }

// Metrics are the metrics of one type of file system. All are counters of
// [jobstep.NodeScope].
type Metrics struct {
	Reads, ReadBytes, Writes, WriteBytes jobstep.Metric
	// Gaps counts the times that traffic may have gone uncounted: a mount was
	// reset, went away or got its baseline late, or the node rebooted.
	Gaps jobstep.Metric
}

// MetricsOf returns the metrics of a type of file system: for "lustre" they are
// lustre_reads, lustre_read_bytes, lustre_writes, lustre_write_bytes and lustre_gaps.
func MetricsOf(fsType string) Metrics {
	metric := func(suffix string, unit jobstep.Unit) jobstep.Metric {
		return jobstep.Metric{Name: fsType + suffix, Unit: unit, Kind: jobstep.Counter, Scope: jobstep.NodeScope}
	}
	return Metrics{
		Reads: metric("_reads", jobstep.Count), ReadBytes: metric("_read_bytes", jobstep.Bytes),
		Writes: metric("_writes", jobstep.Count), WriteBytes: metric("_write_bytes", jobstep.Bytes),
		Gaps: metric("_gaps", jobstep.Count),
	}
}

// Gatherer is the [jobstep.Gatherer] and [jobstep.Baseliner] for one type of
// file system. It is safe for concurrent use.
type Gatherer struct {
	fsType  string
	metrics Metrics
	reader  Reader // nil for the plugin "none"
	bootID  string // "" if unknown
	logger  *slog.Logger

	turn   chan struct{} // holds a token while reader is idle
	spare  []Mount       // storage for whoever took the token
	closed chan struct{}
	close  func() error

	mu       sync.Mutex // never held during I/O
	latest   reading
	lifetime ledger
}

// reading is the outcome of one ReadMounts.
type reading struct {
	mounts []Mount
	err    error
}

var errNotRead = errors.New("not read yet")

// OpenGatherer returns a Gatherer on reader, whose metrics are those of
// [MetricsOf](fsType). It takes a first reading, and unless cfg.AllowAbsent is set
// it fails if the mounts cannot be listed or may not be read. Having no mounts
// yet is no failure. The Gatherer closes reader, also when OpenGatherer fails.
func OpenGatherer(ctx context.Context, fsType string, reader Reader, cfg Config) (*Gatherer, error) {
	if reader == nil {
		return nil, fmt.Errorf("fsacct: file system type %.80q has no Reader", fsType)
	}
	g := newGatherer(fsType, reader, cfg)
	if id, err := os.ReadFile(cfg.path("proc/sys/kernel/random/boot_id")); err == nil {
		g.bootID = string(bytes.TrimSpace(id))
	}
	if err := g.metrics.WriteBytes.Validate(); err != nil {
		return nil, errors.Join(fmt.Errorf("fsacct: file system type %.80q: %w", fsType, err), g.Close())
	}
	var unusable error
	err := g.read(ctx, func(r reading) {
		permitted := func(m Mount) bool { return !errors.Is(m.Err, fs.ErrPermission) }
		if r.err != nil || len(r.mounts) > 0 && !slices.ContainsFunc(r.mounts, permitted) {
			unusable = g.problem(r)
		}
	})
	if err == nil && !cfg.AllowAbsent {
		err = unusable
	}
	if err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

func newGatherer(fsType string, reader Reader, cfg Config) *Gatherer {
	g := &Gatherer{
		fsType: fsType, metrics: MetricsOf(fsType), reader: reader,
		logger: cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)),
		turn:   make(chan struct{}, 1), closed: make(chan struct{}),
		latest: reading{err: errNotRead}, lifetime: ledger{fromZero: true},
	}
	g.lifetime.onGap = func(mount, what string) {
		g.logger.Info("file system traffic may have gone uncounted", "type", fsType, "mount", mount, "cause", what)
	}
	g.turn <- struct{}{}
	g.close = sync.OnceValue(func() error {
		close(g.closed)
		if closer, ok := reader.(io.Closer); ok {
			return closer.Close()
		}
		return nil
	})
	return g
}

// Metrics lists the metrics that [MetricsOf] gives for the file system's type,
// or nothing for the plugin "none".
func (g *Gatherer) Metrics() []jobstep.Metric {
	if g.reader == nil {
		return nil
	}
	m := g.metrics
	return []jobstep.Metric{m.Reads, m.ReadBytes, m.Writes, m.WriteBytes, m.Gaps}
}

// Gather sets the node's traffic since its mounts were made, summed over them,
// whatever the target. The totals never fall. A mount that cannot be read gives
// an error and spoils no other; if nothing was ever measured, nothing is set.
// Having no mounts is no error here, as no traffic is missed: [Meter.Read] tells.
func (g *Gatherer) Gather(ctx context.Context, _ jobstep.Target, usage *jobstep.Usage) error {
	var problem error
	err := g.read(ctx, func(r reading) {
		problem = g.problem(r)
		g.setTotals(&g.lifetime, usage)
	})
	return cmp.Or(err, problem)
}

// Close releases the descriptors that the gatherer holds. Later readings fail
// with [fs.ErrClosed].
func (g *Gatherer) Close() error { return g.close() }

// read takes a reading and shows it to use, with g.mu held. Its error is for a
// reading that did not take place.
func (g *Gatherer) read(ctx context.Context, use func(reading)) error {
	if err := g.takeTurn(ctx); err != nil {
		if errors.Is(err, fs.ErrClosed) {
			g.mu.Lock()
			defer g.mu.Unlock()
			g.latest = reading{err: err} // or an old reading could become a step's baseline
		}
		return fmt.Errorf("fsacct: %s: %w", g.fsType, err)
	}
	defer func() { g.turn <- struct{}{} }()
	var next reading
	if g.reader != nil {
		next.mounts, next.err = g.reader.ReadMounts(ctx, g.spare[:0])
	}
	if i := slices.IndexFunc(next.mounts, func(m Mount) bool { return m.ID == "" }); i >= 0 && next.err == nil {
		// All such mounts would pass for bind mounts of the first.
		next.err = fmt.Errorf("the Reader gave mount %.80q no ID", next.mounts[i].Name)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.spare, g.latest = g.latest.mounts, next
	g.lifetime.advance(next)
	use(next)
	return nil
}

func (g *Gatherer) takeTurn(ctx context.Context) error {
	select {
	case <-g.closed:
		return fs.ErrClosed
	default:
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case <-g.turn:
		return nil
	case <-g.closed:
		return fs.ErrClosed
	case <-ctx.Done():
		return ctx.Err()
	}
}

// problem returns everything that was wrong with a reading.
func (g *Gatherer) problem(r reading) error {
	err := r.err
	if err == nil {
		var errs []error
		for i := range r.mounts {
			if r.mounts[i].Err != nil {
				errs = append(errs, r.mounts[i].Err)
			}
		}
		err = errors.Join(errs...)
	}
	if err != nil {
		return fmt.Errorf("fsacct: %s: %w", g.fsType, err)
	}
	return nil
}

func (g *Gatherer) setTotals(l *ledger, usage *jobstep.Usage) {
	if l.known {
		usage.Set(g.metrics.Reads, l.Total.Reads)
		usage.Set(g.metrics.ReadBytes, l.Total.ReadBytes)
		usage.Set(g.metrics.Writes, l.Total.Writes)
		usage.Set(g.metrics.WriteBytes, l.Total.WriteBytes)
	}
	if l.known || l.Gaps > 0 { // a gap may be why nothing is known
		usage.Set(g.metrics.Gaps, l.Gaps)
	}
}
