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
	"github.com/jobstep/jobstep/internal/syncx"
)

// Config configures a [Gatherer].
type Config struct {
	// Root is the directory that holds proc/ and sys/. The default is "/". In one
	// without proc/self/mountinfo, an NFS bind mount counts as a mount of its own.
	Root string
	// AllowAbsent opens the gatherer even if the file system cannot be read
	// yet, for a manager that may start before it is mounted.
	AllowAbsent bool
	// Logger is told the cause of each gap. One that a setting would mend is a
	// warning, given once, as is a file system that a plugin finds and cannot read.
	// With nil, nothing is logged.
	Logger *slog.Logger
}

func (cfg Config) path(name string) string { return filepath.Join(cmp.Or(cfg.Root, "/"), name) }

// Metrics are the metrics of one type of file system. All are counters of
// [jobstep.NodeScope].
type Metrics struct {
	Reads, ReadBytes, Writes, WriteBytes jobstep.Metric
	// These are the fields of [Metadata].
	Opens, Stats, Removes, NameChanges jobstep.Metric
	// Gaps counts the times that traffic may have gone uncounted: a mount was
	// reset, went away or got its baseline late, the node rebooted, or the
	// kernel left out what could be a real share of the bytes so far.
	Gaps jobstep.Metric
}

// MetricsOf returns the metrics of a type of file system: for "lustre" they are
// lustre_reads, lustre_read_bytes, lustre_writes, lustre_write_bytes, lustre_opens,
// lustre_stats, lustre_removes, lustre_name_changes and lustre_gaps.
func MetricsOf(fsType string) Metrics {
	metric := func(suffix string, unit jobstep.Unit) jobstep.Metric {
		return jobstep.Metric{Name: fsType + suffix, Unit: unit, Kind: jobstep.Counter, Scope: jobstep.NodeScope}
	}
	return Metrics{
		Reads: metric("_reads", jobstep.Count), ReadBytes: metric("_read_bytes", jobstep.Bytes),
		Writes: metric("_writes", jobstep.Count), WriteBytes: metric("_write_bytes", jobstep.Bytes),
		Opens: metric("_opens", jobstep.Count), Stats: metric("_stats", jobstep.Count),
		Removes: metric("_removes", jobstep.Count), NameChanges: metric("_name_changes", jobstep.Count),
		Gaps: metric("_gaps", jobstep.Count),
	}
}

// Gatherer is the [jobstep.Gatherer] and [jobstep.Baseliner] for one type of
// file system. It is safe for concurrent use.
type Gatherer struct {
	// readerMu is held for a whole reading, and guards reader and spare. mu guards
	// the fields below it and every Meter's ledger. It is taken second, and is
	// never held during I/O.
	fsType      string
	metrics     Metrics
	hasMetadata bool
	bootID      string // "" if unknown
	logger      *slog.Logger

	readerMu syncx.Mutex
	reader   Reader  // nil for the plugin "none"
	spare    []Mount // storage for the next reading

	lifespan context.Context // ends at Close
	close    func() error

	mu       sync.Mutex
	latest   reading
	lifetime ledger
	warned   map[gapCause]bool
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
		allRefused := len(r.mounts) > 0 && !slices.ContainsFunc(r.mounts, permitted)
		if r.err != nil || allRefused {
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
		latest: reading{err: errNotRead}, lifetime: ledger{fromZero: true}, warned: map[gapCause]bool{},
	}
	_, g.hasMetadata = reader.(metadataReader)
	g.lifetime.HasMetadata, g.lifetime.onGap = g.hasMetadata, g.logGap
	lifespan, end := context.WithCancel(context.Background())
	g.lifespan = lifespan
	g.close = sync.OnceValue(func() error {
		end()
		if closer, ok := reader.(io.Closer); ok {
			return closer.Close()
		}
		return nil
	})
	return g
}

// logGap runs with g.mu held. A gap that a setting causes comes back at every
// reading, so it is logged once.
func (g *Gatherer) logGap(mount string, cause gapCause, opening bool) {
	level := slog.LevelInfo
	// Small writes from before the gatherer was opened are no step's loss.
	if cause == wasFiltered || (cause == smallWrites && !opening) {
		if g.warned[cause] {
			return
		}
		g.warned[cause], level = true, slog.LevelWarn
	}
	g.logger.Log(context.Background(), level, "file system traffic may have gone uncounted", "type", g.fsType, "mount", mount, "cause", cause)
}

// Metrics lists the metrics that [MetricsOf] gives for the file system's type,
// or nothing for the plugin "none". Only Lustre and NFS have those of [Metadata].
func (g *Gatherer) Metrics() []jobstep.Metric {
	if g.reader == nil {
		return nil
	}
	m := g.metrics
	all := []jobstep.Metric{m.Reads, m.ReadBytes, m.Writes, m.WriteBytes, m.Gaps}
	if g.hasMetadata {
		all = append(all, m.Opens, m.Stats, m.Removes, m.NameChanges)
	}
	return all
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
	if err := g.lockReader(ctx); err != nil {
		if errors.Is(err, fs.ErrClosed) {
			g.mu.Lock()
			defer g.mu.Unlock()
			g.latest = reading{err: err} // or an old reading could become a step's baseline
		}
		return fmt.Errorf("fsacct: %s: %w", g.fsType, err)
	}
	defer g.readerMu.Unlock()
	var next reading
	if g.reader != nil {
		next.mounts, next.err = g.reader.ReadMounts(ctx, g.spare[:0])
	}
	if next.err == nil {
		next.err = checkIDs(next.mounts)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.spare, g.latest = g.latest.mounts, next
	g.lifetime.advance(next)
	use(next)
	return nil
}

// checkIDs refuses mounts without an ID, which would all pass for bind mounts of the first.
func checkIDs(mounts []Mount) error {
	for i := range mounts {
		if mounts[i].ID == "" {
			return fmt.Errorf("the Reader gave mount %.80q no ID", mounts[i].Name)
		}
	}
	return nil
}

// lockReader waits for a reading that is under way, until ctx ends or Close.
func (g *Gatherer) lockReader(ctx context.Context) error {
	if g.lifespan.Err() != nil {
		return fs.ErrClosed
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	if locked := g.readerMu.TryLock(); locked {
		return nil
	}
	waiting, stopWaiting := context.WithCancel(ctx)
	defer stopWaiting()
	defer context.AfterFunc(g.lifespan, stopWaiting)()
	if err := g.readerMu.Lock(waiting); err != nil {
		return cmp.Or(ctx.Err(), fs.ErrClosed)
	}
	return nil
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
	if l.known && l.HasMetadata {
		usage.Set(g.metrics.Opens, l.Total.Opens)
		usage.Set(g.metrics.Stats, l.Total.Stats)
		usage.Set(g.metrics.Removes, l.Total.Removes)
		usage.Set(g.metrics.NameChanges, l.Total.NameChanges)
	}
}
