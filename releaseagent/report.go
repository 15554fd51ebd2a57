package releaseagent

// Report says what one call did. Its JSON form is stable.
type Report struct {
	// Removed lists directories, each before its parent. In a dry run they are
	// those that would go.
	Removed []string `json:"removed,omitempty"`
	// Kept lists what stays. It does not go into a step or task that stays whole.
	Kept []Kept `json:"kept,omitempty"`
}

// Kept is a cgroup that was not removed.
type Kept struct {
	Dir    string `json:"dir"`
	Reason Reason `json:"reason"`
}

// Reason says why a cgroup was kept. Later releases may add more.
type Reason string

// The reasons.
const (
	InUse         Reason = "in use"                     // it has a process, or belongs to a task that has
	HasChildren   Reason = "has children"               // a cgroup below it stays
	Claimed       Reason = "claimed by a live manager"  // which may still read the step's usage
	ForRecovery   Reason = "kept for recovery"          // see [SweepConfig.IgnoreRecovery]
	TooYoung      Reason = "too young"                  // see [SweepConfig.MinAge]
	Vetoed        Reason = "kept by the caller"         // see [SweepConfig.Keep]
	SitePrefix    Reason = "prefix managed by the site" // see [Config.Prefix]
	UnknownPrefix Reason = "in no known job hierarchy"  // see [Config.Prefix]
	Failed        Reason = "failed"                     // the call's error says why
)
