package filemon

import (
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"time"

	"github.com/jobstep/jobstep"
)

// Sensor keeps watches of some kind. It must be safe for concurrent use, and
// from its own alert handlers. A new sign of life needs only a [Counter].
type Sensor interface {
	// Start begins a watch without blocking, or says why it will not.
	Start(Request) error
	// Watching reports whether a watch is running, paused, or has yet to
	// deliver its last alert.
	Watching(requester, id string) bool
	// Stop ends a watch and reports whether there was one. It raises no more
	// alerts, though a handler that was already handed one may still be running.
	Stop(requester, id string) bool
	// StopAll is Stop for each of a requester's watches, and counts them.
	StopAll(requester string) int
	// Close stops every watch. It may be called more than once.
	Close() error
}

// Pauser is a [Sensor] that can set watches aside while a job is suspended.
// The results say whether the watch exists, or how many the requester has.
type Pauser interface {
	Pause(requester, id string) bool
	Resume(requester, id string) bool
	PauseAll(requester string) int
	ResumeAll(requester string) int
}

// Beater is a [Sensor] that takes heartbeats.
type Beater interface {
	// Beat is a sign of life for all of the requester's heartbeat watches,
	// and reports whether it has any.
	Beat(requester string) bool
}

// Config configures a sensor. The zero Config works.
type Config struct {
	// FS is where the file sensor looks; nil means the host's file systems.
	FS FS
	// KernelFiles is the tree, holding proc/ and sys/, in which a sensor reads the states
	// of Lustre's targets and of a step's threads. nil means the host's, unless FS is set.
	KernelFiles fs.FS
	// BlameWhenStorageUnseen lets a job be blamed although Lustre's targets cannot
	// be read, as without root. An outage can then end a healthy job.
	BlameWhenStorageUnseen bool
	// Now is the clock that the schedule reads; nil means [time.Now], which is
	// monotonic. Sleeping is left to package time, so a test runs in the
	// virtual time of [testing/synctest], and sets Now to make that time jump.
	Now func() time.Time
	// ThreadsPerMount is how many checks may be under way on one mount, and so
	// how many threads it pins when it hangs. 0 means 8.
	ThreadsPerMount int
	// MaxPerRequester is how many watches a requester may have. 0 means 1,048,576.
	MaxPerRequester int
	// Logger gets warnings about watches that may mislead; nil is silent.
	Logger *slog.Logger
}

func (c Config) validate() error {
	if c.ThreadsPerMount < 0 || c.MaxPerRequester < 0 {
		return fmt.Errorf("filemon: ThreadsPerMount is %d and MaxPerRequester is %d: neither may be negative",
			c.ThreadsPerMount, c.MaxPerRequester)
	}
	return nil
}

// PluginType is the family of sensors. No configuration key selects one:
// [OpenMonitor] opens them all, and each request finds its own.
var PluginType = jobstep.PluginType[Sensor]{Name: "psensor"}

// FilePlugin is psensor/file, which opens a [FileSensor].
func FilePlugin(cfg Config) jobstep.Plugin {
	return plugin("file", "alerts when a file's size or times stop changing", 20, cfg, Open)
}

// HeartbeatPlugin is psensor/heartbeat, which makes a [HeartbeatSensor].
func HeartbeatPlugin(cfg Config) jobstep.Plugin {
	return plugin("heartbeat", "alerts when a requester's heartbeats stop", 10, cfg, NewHeartbeatSensor)
}

// CounterPlugin is psensor/counter, for requests whose only signs of life are Counters.
func CounterPlugin(cfg Config) jobstep.Plugin {
	return plugin("counter", "alerts when counters, such as CPU time, stop growing", 30, cfg, newCounterSensor)
}

func plugin[S Sensor](name, description string, priority int, cfg Config, open func(Config) (S, error)) jobstep.Plugin {
	info := jobstep.PluginInfo{Name: name, Description: description, APILevel: jobstep.APILevel, Priority: priority}
	return PluginType.Plugin(info, func(context.Context, *jobstep.Conf) (Sensor, error) {
		sensor, err := open(cfg)
		if err != nil {
			return nil, err
		}
		return sensor, nil
	})
}
