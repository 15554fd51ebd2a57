package jobstep

import (
	"context"
	"time"
)

// Sample is one reading of one [Source] for one task or step. Its JSON form is
// a line of a JSON Lines profile.
type Sample struct {
	Time   time.Time `json:"time"` // by the sampler's clock, in UTC
	Step   StepID    `json:"step"`
	Task   int       `json:"task"`   // or WholeStep
	Source string    `json:"source"` // the Source's Name
	Scope  Scope     `json:"scope"`  // with NodeScope, the values cover the whole node

	// Usage holds what was measured. Counters count from the start of the step.
	Usage Usage `json:"usage"`
	// Delta holds, for each counter in Usage, its growth since the last sample
	// of this source and task that had it.
	Delta Usage `json:"delta"`
	// Elapsed is the time since the previous sample of this source and task,
	// or since the start of the step.
	Elapsed time.Duration `json:"elapsed_nanoseconds"`

	// Final marks the reading that [Sampler.Finish] took.
	Final bool `json:"final,omitempty"`

	// UID and Host say whose step it is and where it ran. They are known for the
	// steps that a supervisor gives to [Sampler.Attend], and otherwise nil and "".
	UID  *uint32 `json:"uid,omitempty"`
	Host string  `json:"host,omitempty"`
}

// Sink stores a profile: the time series of what a [Sampler] gathers. It must
// be safe for concurrent use.
type Sink interface {
	// Write stores samples, or accepts them for storing later. It may keep
	// them but must not change them. After an error the Sampler counts the
	// batch as dropped and does not offer it again.
	Write(ctx context.Context, samples []Sample) error

	// Close stores what is pending and releases the sink. Whoever opened the
	// sink calls it, after [Sampler.Close].
	Close() error
}

// SinkPluginType is the family of plugins that open a [Sink].
var SinkPluginType = PluginType[Sink]{Name: "acct_gather_profile", Key: "AcctGatherProfileType"}

// NoSinkPlugin returns acct_gather_profile/none, which keeps no profile. It is
// the last resort of automatic choice.
func NoSinkPlugin() Plugin {
	return SinkPluginType.Plugin(
		PluginInfo{Name: "none", Description: "keeps no profile", APILevel: 1},
		func(context.Context, *Conf) (Sink, error) { return noSink{}, nil })
}

type noSink struct{}

func (noSink) Write(context.Context, []Sample) error { return nil }
func (noSink) Close() error                          { return nil }
