package filemon_test

import (
	"fmt"
	"strconv"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/jobstep/jobstep/filemon"
	"github.com/jobstep/jobstep/internal/testkit/seeded"
)

// A modelWatch predicts a watch's alerts from what was done to its file. It
// never looks at attributes, and steps through time a second at a time.
type modelWatch struct {
	req  filemon.Request
	want []string

	exists, broken bool
	size           int64
	touched        filemon.Sign // since the last successful check
	sizeThen       int64
	replaced       bool

	due, age, misses                    int
	ended, paused, fresh, found, failed bool
}

func (m *modelWatch) act(w *world, action string) {
	path := m.req.Path
	switch {
	case action == "append" || action == "rewrite":
		grow := map[string]int64{"append": 2}[action]
		w.fs.Append(path, grow)
		m.replaced = m.replaced || !m.exists
		m.exists, m.size, m.touched = true, m.size+grow, m.touched|filemon.ModTime
	case action == "read" && m.exists:
		w.fs.Read(path)
		m.touched |= filemon.AccessTime
	case action == "truncate" && m.exists:
		w.fs.Truncate(path, m.size/2)
		m.size, m.touched = m.size/2, m.touched|filemon.ModTime
	case action == "remove":
		w.fs.Remove(path)
		m.exists, m.size = false, 0
	case action == "break":
		w.fs.Fail(path, syscall.EACCES)
		m.broken = true
	case action == "mend":
		w.fs.Fail(path, nil)
		m.broken = false
	case action == "step clock":
		w.fs.StepClock(-time.Hour)
	}
}

func (m *modelWatch) control(w *world, action string, now int) {
	switch action {
	case "pause":
		w.Pause("job", m.req.ID)
		m.paused = true
	case "resume":
		w.Resume("job", m.req.ID)
		if m.paused {
			m.paused, m.fresh, m.due, m.misses = false, true, now, 0
			m.tick(now)
		}
	case "stop":
		w.Stop("job", m.req.ID)
		m.ended = true
	}
	synctest.Wait()
}

func (m *modelWatch) tick(now int) {
	if m.ended || m.paused || now != m.due {
		return
	}
	m.due += int(m.req.Interval / time.Second)
	alert := func(reason filemon.Reason) {
		m.want = append(m.want, fmt.Sprint(time.Duration(now)*time.Second, " ", reason))
		m.failed, m.ended = reason != filemon.Recovered, !m.req.Repeat
	}
	fresh, wasFound := m.fresh, m.found
	m.fresh, m.found = false, m.exists && !m.broken

	reason := filemon.Stalled
	if m.found {
		if m.size != m.sizeThen {
			m.touched |= filemon.Size
		}
		alive := m.replaced || m.size < m.sizeThen || m.touched&m.req.Signs != 0
		m.replaced, m.touched, m.sizeThen = false, 0, m.size
		if alive {
			m.misses = 0
			if m.failed {
				alert(filemon.Recovered)
			}
			return
		}
	} else {
		reason = filemon.Missing
		if m.broken {
			reason = filemon.Unreadable
		}
	}
	switch {
	case fresh, m.failed, !m.found && time.Duration(m.age)*time.Second < m.req.Grace:
	case m.misses+1 < m.req.Misses:
		m.misses++
	case reason == filemon.Missing && wasFound:
		m.due = now + 1
	default:
		alert(reason)
	}
}

func TestRandomHistoriesMatchTheModel(t *testing.T) {
	actions := rapid.SampledFrom([]string{
		"", "", "", "", "", "", "append", "append", "rewrite", "read", "truncate", "remove",
		"break", "mend", "mend", "step clock", "pause", "resume", "resume", "resume",
	})
	reasons := make(map[filemon.Reason]int)
	seeded.Check(t, func(rt *rapid.T) {
		const seconds = 60
		models := make([]*modelWatch, rapid.IntRange(1, 4).Draw(rt, "watches"))
		scripts := make([][]string, len(models))
		for i := range models {
			models[i] = &modelWatch{fresh: true, req: filemon.Request{
				ID: strconv.Itoa(i), Path: "/" + strconv.Itoa(i),
				Signs:    filemon.Sign(rapid.IntRange(1, 7).Draw(rt, "signs")),
				Interval: time.Duration(rapid.IntRange(2, 4).Draw(rt, "interval")) * time.Second,
				Misses:   rapid.IntRange(0, 4).Draw(rt, "misses"),
				Grace:    time.Duration(rapid.IntRange(0, 10).Draw(rt, "grace")) * time.Second,
				Repeat:   rapid.Bool().Draw(rt, "repeat"),
			}}
			scripts[i] = rapid.SliceOfN(actions, seconds+1, seconds+1).Draw(rt, "script")
			scripts[i][rapid.IntRange(seconds/2, seconds).Draw(rt, "stop")] = "stop"
		}

		got := make(map[string][]string)
		inWorld(t, func(_ *testing.T, w *world) {
			w.fs.AddMount("/hung") // which must make no difference
			w.fs.Hang("/hung")
			w.watch(filemon.Request{Requester: "neighbour", Path: "/hung/f", Handler: func(filemon.Alert) {}})
			for i, m := range models {
				m.act(w, scripts[i][0])
				w.watch(m.req)
				m.tick(0)
			}
			for now := 1; now <= seconds; now++ {
				w.until(float64(now) - 0.5)
				for i, m := range models {
					m.act(w, scripts[i][now])
				}
				w.until(float64(now))
				for i, m := range models {
					if !m.paused {
						m.age++
					}
					m.tick(now)
					m.control(w, scripts[i][now], now)
				}
			}
			history := w.history()
			for i, alert := range w.all() {
				got[alert.ID] = append(got[alert.ID], history[i])
				reasons[alert.Reason]++
			}
		})
		for _, m := range models {
			require.Equal(rt, m.want, got[m.req.ID], "watch %s", m.req.ID)
		}
	})
	require.Len(t, reasons, 4, "the histories must reach every reason of the job's: %v", reasons)
}
