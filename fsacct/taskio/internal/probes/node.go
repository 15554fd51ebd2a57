package probes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// Node is one manager's use of the probes. It is safe for concurrent use, but
// for Close, which must not run beside a method of the Node or of its steps.
// mu guards sets, and is taken after the node lock.
type Node struct {
	kernel *kernelLayout

	mu   sync.Mutex
	sets map[place]*set
}

// Open checks that probes can work here, and sweeps. It attaches nothing.
func Open(ctx context.Context) (*Node, error) {
	trial, err := ebpf.NewProgram(trialProgram())
	if errors.Is(err, unix.EPERM) {
		return nil, fmt.Errorf("loading eBPF needs root in the host's user namespace: %w", fs.ErrPermission)
	}
	_ = trial.Close()
	kernel, layoutErr := loadKernelLayout()
	if layoutErr != nil {
		return nil, layoutErr
	}
	if err != nil {
		return nil, explainRefusal(err)
	}
	lock, err := lockNode(ctx)
	if err != nil {
		return nil, err
	}
	defer lock.unlock()
	if err := makePinDir(lock); err != nil {
		return nil, err
	}
	if err := sweep(ctx, lock); err != nil {
		return nil, err
	}
	return &Node{kernel: kernel, sets: map[place]*set{}}, nil
}

// explainRefusal says why a kernel that is new enough refused trialProgram.
func explainRefusal(err error) error {
	mode, readErr := os.ReadFile("/sys/kernel/security/lockdown")
	switch {
	case strings.Contains(string(mode), "[confidentiality]"):
		return fmt.Errorf("kernel lockdown in confidentiality mode forbids kprobes: %w", errors.ErrUnsupported)
	case readErr != nil:
		return fmt.Errorf("the kernel refuses to be traced, as it does under lockdown (%w): %w", err, errors.ErrUnsupported)
	}
	return fmt.Errorf("the kernel refuses to be traced (%w): %w", err, errors.ErrUnsupported)
}

// Count begins to count the step with the given cgroup. With resume it carries on
// with a count that is under way, if there is one, and found is then true.
func (n *Node) Count(ctx context.Context, cgroupDir string, resume bool) (step *Step, found bool, err error) {
	cgroupDir, err = filepath.EvalSymlinks(cgroupDir)
	if err != nil {
		return nil, false, err
	}
	at, id, err := locate(cgroupDir)
	if err != nil {
		return nil, false, err
	}
	lock, err := lockNode(ctx)
	if err != nil {
		return nil, false, err
	}
	defer lock.unlock()
	if resume {
		step, err := n.resumeInOldSet(lock, at, id)
		if step != nil || err != nil {
			return step, step != nil, err
		}
	}
	s, err := n.setAt(lock, at)
	if err != nil {
		return nil, false, err
	}
	if err := s.attachProbes(ctx, lock, n.kernel); err != nil {
		return nil, false, err
	}

	entry, err := s.maps.steps.get(id)
	switch {
	case err == nil && resume:
		return n.newStep(s, id, entry.Before), true, nil
	case err == nil:
		// The cgroup is left over from an earlier step, whose totals are not this one's.
		err = s.unregister(lock, id)
	}
	if err := ignoreAbsent(err); err != nil {
		return nil, false, err
	}
	before, err := s.baseline()
	if err != nil {
		return nil, false, err
	}
	if err := s.register(lock, id, cgroupDir, stepEntry{Before: before}); err != nil {
		return nil, false, err
	}
	return n.newStep(s, id, before), false, nil
}

// resumeInOldSet returns nil unless an earlier release began to count the step.
func (n *Node) resumeInOldSet(lock nodeLock, at place, id uint64) (*Step, error) {
	at.format = trafficOnlyFormat
	if _, err := os.Lstat(filepath.Join(pinDir, at.setName(), stepLinkName(id))); err != nil {
		return nil, ignoreAbsent(err)
	}
	s, err := n.setAt(lock, at)
	if err != nil {
		return nil, err
	}
	entry, err := s.maps.steps.get(id)
	if err != nil {
		return nil, ignoreAbsent(err)
	}
	return n.newStep(s, id, entry.Before), nil
}

func (n *Node) setAt(lock nodeLock, at place) (*set, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.sets[at] == nil {
		s, err := openSet(lock, at)
		if err != nil {
			return nil, err
		}
		n.sets[at] = s
	}
	return n.sets[at], nil
}

// Close lets go of the sets, and sweeps. Steps that were not released go on
// being counted.
func (n *Node) Close(ctx context.Context) error {
	var err error
	for _, s := range n.sets {
		err = errors.Join(err, s.close())
	}
	clear(n.sets)
	return errors.Join(err, Sweep(ctx))
}

// Sweep removes whatever no step and no running manager needs.
func Sweep(ctx context.Context) error {
	if !ownsPinDir() {
		return nil
	}
	lock, err := lockNode(ctx)
	if err != nil {
		return err
	}
	defer lock.unlock()
	return sweep(ctx, lock)
}

func sweep(ctx context.Context, lock nodeLock) error {
	entries, err := os.ReadDir(pinDir)
	if err != nil {
		return ignoreAbsent(err)
	}
	for _, entry := range entries {
		at, known := parseSetName(entry.Name())
		if !known {
			continue // a later release's
		}
		s, setErr := openSet(lock, at)
		if setErr == nil {
			setErr = s.sweep(ctx, lock)
		}
		err = errors.Join(err, setErr)
	}

	// Events outlive their pins if a manager dies between the two. The kernel
	// refuses to delete those that are in use.
	events, listErr := listEvents()
	for _, event := range events {
		if deleteErr := lock.deleteEvent(event); !errors.Is(deleteErr, unix.EBUSY) {
			err = errors.Join(err, deleteErr)
		}
	}
	if err := errors.Join(err, listErr); err != nil {
		return err // the directory stays, so that the next sweep tries again
	}
	if err := os.Remove(pinDir); !errors.Is(err, unix.ENOTEMPTY) {
		return err
	}
	return nil
}
