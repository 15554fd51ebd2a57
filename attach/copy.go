package attach

import (
	"context"
	"fmt"
	"io"
	"reflect"
	"strconv"
	"sync"
	"time"
)

// CopyConfig says where [Session.Copy] writes, and how.
type CopyConfig struct {
	// Stdout and Stderr get the tasks' streams; nil discards. If they are the
	// same writer, lines of the two streams do not mix either.
	Stdout, Stderr io.Writer
	// Label starts each line with its task's id, as in " 7: ".
	Label bool
	// Notify, unless nil, gets every event other than Output. It never runs at
	// the same time as a write, so it may use the same writers.
	Notify func(Event)
}

// Copy writes the tasks' output until the step ends, and returns as
// [Session.Events] does. A failed write ends it with that error. Like
// [io.Copy], it cannot interrupt a write that blocks.
//
// A writer that shows one task without labels gets its bytes exactly. Otherwise
// it gets whole lines of up to 1 MiB. An unfinished line shows after
// a quarter of a second and has two more seconds to end; after that, output of
// another task breaks it with a newline.
func (s *Session) Copy(ctx context.Context, cfg CopyConfig) (Result, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	p := newPrinter(s.layout.Tasks(), s.cfg, cfg, cancel)
	result, err := s.Events(ctx, p.handle)
	if writeErr := p.finish(); writeErr != nil {
		err = writeErr
	}
	return result, err
}

const (
	// batchSize is how much output is written without waiting for more.
	batchSize = 32 << 10
	// batchWait is the least time between writes of less than that.
	batchWait = 2 * time.Millisecond
	// reviewEvery is how often unfinished lines are looked at, if there are any.
	reviewEvery = 50 * time.Millisecond
)

// A printer sorts events into screens and decides when those are written. Events
// and its two timers come on different goroutines; each holds mu for all that it
// does, writes and notices included.
type printer struct {
	notify func(Event)
	abort  func()

	mu      sync.Mutex
	sources map[Task]*[2]source
	screens []*screen
	flush   alarm
	review  alarm
	done    bool
	err     error
}

// An alarm is a timer that knows whether it is running.
type alarm struct {
	timer *time.Timer
	set   bool
}

func (a *alarm) start(after time.Duration) {
	if !a.set {
		a.set = true
		a.timer.Reset(after)
	}
}

func newPrinter(tasks []Task, filters Config, cfg CopyConfig, abort func()) *printer {
	p := &printer{notify: cfg.Notify, abort: abort, sources: make(map[Task]*[2]source, len(tasks))}
	stdout := p.addScreen("stdout", cfg.Stdout, cfg.Label)
	stderr := stdout
	if !sameWriter(cfg.Stdout, cfg.Stderr) {
		stderr = p.addScreen("stderr", cfg.Stderr, cfg.Label)
	}
	for _, task := range tasks {
		label := ""
		if cfg.Label {
			label = fmt.Sprintf("%*d: ", len(strconv.Itoa(tasks[len(tasks)-1].ID)), task.ID)
		}
		p.sources[task] = &[2]source{{screen: stdout, label: label}, {screen: stderr, label: label}}
		showsOut, showsErr := filters.shows(task.ID, Stdout), filters.shows(task.ID, Stderr)
		if showsOut {
			stdout.tasks++
		}
		alreadyCounted := showsOut && stderr == stdout
		if showsErr && !alreadyCounted {
			stderr.tasks++
		}
	}
	p.initAlarm(&p.flush, p.flushSoon)
	p.initAlarm(&p.review, p.reviewLines)
	return p
}

func sameWriter(a, b io.Writer) bool {
	return a != nil && reflect.ValueOf(a).Comparable() && a == b
}

func (p *printer) addScreen(name string, w io.Writer, labelled bool) *screen {
	if w == nil {
		w = io.Discard
	}
	s := &screen{name: name, w: w, labelled: labelled}
	p.screens = append(p.screens, s)
	return s
}

func (p *printer) initAlarm(a *alarm, expired func()) {
	a.timer = time.AfterFunc(time.Hour, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		a.set = false
		if !p.done {
			expired()
		}
	})
	a.timer.Stop()
}

func (p *printer) handle(e Event) {
	p.mu.Lock()
	defer p.mu.Unlock()
	streams := p.sources[e.Task]
	if e.Kind == Output {
		if streams != nil && (e.Stream == Stdout || e.Stream == Stderr) {
			p.print(&streams[e.Stream-Stdout], e.Data)
		}
		return
	}
	if streams != nil {
		for i := range streams {
			src := &streams[i]
			concernsSource := e.Stream == 0 || e.Stream == Stdout+Stream(i)
			switch {
			case e.Kind == TaskExit:
				src.exited = true
			case e.Kind == Gap && concernsSource:
				src.screen.skip(src, e.Missed)
			}
		}
	}
	p.writeAll()
	if p.notify != nil {
		p.notify(e)
	}
}

func (p *printer) print(src *source, data []byte) {
	s := src.screen
	s.add(src, data)
	if len(s.ready) >= batchSize {
		p.write(s)
	} else if !p.flush.set {
		p.flushSoon()
	}
	if s.needsReview() {
		p.review.start(reviewEvery)
	}
}

// flushSoon writes at once after a pause, so that a keystroke's echo is not
// delayed, and then lets output gather, so that a stream takes few writes.
func (p *printer) flushSoon() {
	wrote := p.writeAll()
	if wrote {
		p.flush.start(batchWait)
	}
}

func (p *printer) reviewLines() {
	for _, s := range p.screens {
		s.review()
		if s.needsReview() {
			p.review.start(reviewEvery)
		}
	}
	p.writeAll()
}

func (p *printer) writeAll() (wrote bool) {
	for _, s := range p.screens {
		if len(s.ready) > 0 {
			p.write(s)
			wrote = true
		}
	}
	return wrote
}

func (p *printer) write(s *screen) {
	n, err := s.w.Write(s.ready)
	if err == nil && n < len(s.ready) {
		err = io.ErrShortWrite
	}
	s.ready = s.ready[:0]
	if err != nil && p.err == nil {
		p.err = fmt.Errorf("attach: copying the tasks' %s: %w", s.name, err)
		p.abort()
	}
	if err != nil {
		s.w = io.Discard
	}
}

// finish writes all that is still held back, and returns the first write error.
func (p *printer) finish() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.done = true
	p.flush.timer.Stop()
	p.review.timer.Stop()
	for _, s := range p.screens {
		s.finish()
	}
	p.writeAll()
	return p.err
}
