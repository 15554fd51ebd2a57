package releaseagent

import (
	"context"
	"errors"
	"fmt"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

const maxErrors = 10

// pass is one run over part of one hierarchy. The hook, the sweep and the watcher
// all remove through it, so they keep the same rules.
type pass struct {
	*Agent
	ctx     context.Context
	cfg     SweepConfig
	report  *Report
	watcher *watcher // nil unless it is the watcher's

	turn     turn
	lockless bool // the caller has the lock, or the pass only looks

	unknownPrefixes []string // that hold jobs
	sawKnownPrefix  bool

	errs    []error
	aborted error
}

func (a *Agent) newPass(ctx context.Context, cfg SweepConfig, report *Report) *pass {
	return &pass{Agent: a, ctx: ctx, cfg: cfg, report: report}
}

// finish ends the pass and returns all that went wrong in it.
func (p *pass) finish() error {
	p.endTurn()
	if len(p.errs) > maxErrors {
		more := fmt.Errorf("and %d more", len(p.errs)-maxErrors)
		p.errs = append(p.errs[:maxErrors], more)
	}
	return errors.Join(append(p.errs, p.aborted)...)
}

func (p *pass) stopped() bool {
	if p.aborted == nil {
		p.aborted = p.ctx.Err()
	}
	return p.aborted != nil
}

// keep returns false, as the functions that report whether a cgroup is gone do.
func (p *pass) keep(c place, reason Reason) (gone bool) {
	p.report.Kept = append(p.report.Kept, Kept{c.Dir, reason})
	return false
}

// fail records an error, unless it only says that c is gone.
func (p *pass) fail(c place, err error) (gone bool) {
	if cgroupfs.IsGone(err) {
		return true
	}
	p.errs = append(p.errs, err)
	return p.keep(c, Failed)
}

// reach goes from the mount point down to target, and returns the places on the
// way, as far as they exist and nothing protects them.
func (p *pass) reach(target cgroupfs.Cgroup) (route []place, arrived bool) {
	names, _ := cgroupfs.Below(target.Mount, target.Dir)
	route = []place{{Cgroup: target.Top()}}
	p.observe(route[0])
	for i, name := range names {
		c := p.prefix.child(route[i], name)
		info, err := p.sys.Stat(c.Dir)
		if err == nil && !info.Mode.IsDir() {
			err = fmt.Errorf("%w: %.300q is a file or a symbolic link", ErrRefused, c.Dir)
		}
		if err != nil {
			p.fail(c, err)
			return route, false
		}
		entered, _ := p.enter(&c)
		if !entered {
			return route, false
		}
		if c.Dir != target.Dir {
			if err := p.noteRunning(&c); err != nil {
				p.fail(c, err)
				return route, false
			}
		}
		route = append(route, c)
	}
	return route, true
}

// observe has the watcher, if there is one, watch c before anything is read of it.
func (p *pass) observe(c place) {
	if p.watcher == nil {
		return
	}
	if err := p.watcher.watch(c); err != nil {
		p.fail(c, err)
	}
}
