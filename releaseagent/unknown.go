package releaseagent

import (
	"fmt"
	"slices"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// noteUnknownPrefix looks at a cgroup that the pass has come to. A user's directory
// outside the job hierarchies, or a step without one, shows where another starts.
func (p *pass) noteUnknownPrefix(c place) {
	p.sawKnownPrefix = p.sawKnownPrefix || c.role == prefixRole
	if c.inJobs || c.task != noTask {
		return
	}
	var prefix string
	switch {
	case c.role == userRole:
		prefix = c.Parent().Dir
	case c.role == stepRole && !c.claimable():
		prefix = c.Parent().Parent().Dir
	}
	if prefix != "" && !slices.Contains(p.unknownPrefixes, prefix) {
		p.unknownPrefixes = append(p.unknownPrefixes, prefix)
	}
}

// reportUnknownPrefixes keeps a sweep that could do nothing from passing for one that
// had nothing to do.
func (p *pass) reportUnknownPrefixes(swept place) {
	if swept.inJobs {
		return
	}
	foundNone := !p.sawKnownPrefix && swept.Dir != swept.Mount
	if foundNone && len(p.unknownPrefixes) == 0 {
		p.keep(swept, UnknownPrefix)
	}
	for _, prefix := range p.unknownPrefixes {
		p.report.Kept = append(p.report.Kept, Kept{prefix, UnknownPrefix})
		if foundNone && cgroupfs.IsWithin(prefix, swept.Dir) {
			p.errs = append(p.errs, fmt.Errorf("%w: a job hierarchy starts at %s; to sweep this one, give the prefix %.300q",
				ErrRefused, p.prefix, prefix[len(swept.Mount):]))
		}
	}
}
