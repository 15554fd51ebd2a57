package jobstep

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/jobstep/jobstep/internal/slurmconf"
)

// The [Source] names of the library's own gatherers.
const (
	TaskSource       = "task"
	FilesystemSource = "filesystem"
)

// Source is a gatherer that a [Sampler] runs.
type Source struct {
	// Name stands for the source in JobAcctGatherFrequency and in profiles, such as
	// [TaskSource] or "energy": up to 64 letters, digits, '_' and '-'. Sources
	// may share a name, but not a metric.
	Name string
	// Gatherer is not closed by the Sampler. One that is nil or has no metrics
	// is never run.
	Gatherer Gatherer
	// Interval, unless zero, wins over the SamplerConfig's.
	Interval time.Duration
}

// SamplerConfig configures a [Sampler].
type SamplerConfig struct {
	Sources []Source
	// Sink is given every sample. With nil, only summaries are kept.
	Sink Sink

	// Conf gives each source its interval, in seconds or with a unit:
	// "JobAcctGatherFrequency=task=30,filesystem=1m". A bare number is for
	// task, and 0 leaves only the baseline and the last reading. A source that is
	// not named is read every 30 seconds.
	Conf *Conf
	// Interval, unless zero, is the interval of every source and wins over Conf.
	// A negative one leaves only the baseline and the last reading.
	Interval time.Duration

	// Timeout is how long one Gather may take before it counts as hung, and how
	// long Close waits for the sink. The default is 5 seconds.
	Timeout time.Duration
	// QueueSize is how many samples may wait for the sink before the oldest are
	// dropped. The default is 32,768.
	QueueSize int

	// Logger is told once when an outage of a gatherer or of the sink begins,
	// and once when it ends. With nil, the Sampler is silent.
	Logger *slog.Logger
}

const (
	defaultSampleInterval = 30 * time.Second
	minSampleInterval     = time.Millisecond
	defaultGatherTimeout  = 5 * time.Second
	maxStepDelay          = 25 * time.Millisecond
	defaultQueueSize      = 32 << 10
	maxStepTasks          = 1 << 20
)

// intervals returns the interval of each source. One that is not positive
// means no periodic readings.
func (cfg SamplerConfig) intervals() ([]time.Duration, error) {
	names := []string{TaskSource, FilesystemSource, "energy", "network"} // Slurm's
	for _, src := range cfg.Sources {
		if !isPluginWord(src.Name) {
			return nil, fmt.Errorf("source name %.80q: want 1 to 64 letters, digits, _ or -, such as %q", src.Name, TaskSource)
		}
		if name := strings.ToLower(src.Name); !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	setting, _ := cfg.Conf.Lookup("JobAcctGatherFrequency")
	configured, err := parseFrequency(setting.Value, names)
	if err != nil {
		return nil, setting.Wrap(err)
	}
	intervals := make([]time.Duration, len(cfg.Sources))
	for i, src := range cfg.Sources {
		interval, ok := configured[strings.ToLower(src.Name)]
		if !ok {
			interval = defaultSampleInterval
		}
		interval = cmp.Or(src.Interval, cfg.Interval, interval)
		if 0 < interval && interval < minSampleInterval {
			return nil, fmt.Errorf("source %s: interval %v is below %v", src.Name, interval, minSampleInterval)
		}
		intervals[i] = interval
	}
	return intervals, nil
}

// parseFrequency reads "task=30,filesystem=60" into intervals by lower-case name.
func parseFrequency(text string, names []string) (map[string]time.Duration, error) {
	intervals := map[string]time.Duration{}
	for item := range strings.SplitSeq(text, ",") {
		if strings.TrimSpace(item) == "" {
			continue
		}
		name, value, named := strings.Cut(item, "=")
		if !named {
			name, value = TaskSource, item
		}
		name, value = strings.ToLower(strings.TrimSpace(name)), strings.TrimSpace(value)
		if name == "lustre" && !slices.Contains(names, name) {
			name = FilesystemSource // its name in old Slurm releases
		}
		if !slices.Contains(names, name) {
			return nil, fmt.Errorf("unknown source %.40q; the choices are: %s", name, strings.Join(names, ", "))
		}
		if _, twice := intervals[name]; twice {
			return nil, fmt.Errorf("%s is given twice", name)
		}
		interval, err := slurmconf.ParseSeconds(value)
		if err != nil {
			return nil, fmt.Errorf("%s=%w", name, err)
		}
		intervals[name] = interval
	}
	return intervals, nil
}

// checkMetrics returns an error unless the metrics are valid, distinct and of one scope.
func checkMetrics(metrics []Metric) error {
	var errs []error
	seen := map[string]bool{}
	for _, m := range metrics {
		switch err := m.Validate(); {
		case err != nil:
			errs = append(errs, err)
		case seen[m.Name]:
			errs = append(errs, fmt.Errorf("metric %s is listed twice", m.Name))
		case m.Scope != metrics[0].Scope:
			errs = append(errs, fmt.Errorf("metrics %s and %s differ in scope: use one gatherer for each scope", metrics[0].Name, m.Name))
		}
		seen[m.Name] = true
	}
	return errors.Join(errs...)
}
