package probes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

const (
	bpffsDir = "/sys/fs/bpf"
	pinDir   = bpffsDir + "/jobstep_taskio"

	stepLinkPrefix = "step_"
	programSuffix  = "_program"
)

// set is one process's hold on a set. Methods that take a nodeLock change what
// the managers share. mu guards the indexes of rows and calls, and only a noteTable's
// lock is taken under it.
type set struct {
	place       place
	dir         *os.File // under a shared flock
	eventPrefix string
	maps        sharedMaps

	mu          sync.Mutex
	rowKeys     map[uint64][]rowKey // by step
	rowChanges  uint64              // when rowKeys was listed
	callKeys    map[rowKey][]uint64 // of the calls that were under way at callsListed
	callsListed time.Time
}

// makePinDir refuses another user's directory: anybody may write to a bpffs
// that was mounted without options.
func makePinDir(nodeLock) error {
	if err := mountIfAbsent("bpf", unix.BPF_FS_MAGIC, bpffsDir, "mode=700"); err != nil {
		return err
	}
	if err := os.Mkdir(pinDir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if !ownsPinDir() {
		return fmt.Errorf("%s is not a directory of this user's; remove it", pinDir)
	}
	return nil
}

func ownsPinDir() bool {
	var stat unix.Stat_t
	err := unix.Lstat(pinDir, &stat)
	return err == nil && stat.Mode&unix.S_IFMT == unix.S_IFDIR && int(stat.Uid) == os.Geteuid()
}

// openSet makes the set's directory and maps if need be, but no probes.
func openSet(lock nodeLock, at place) (*set, error) {
	if err := makePinDir(lock); err != nil {
		return nil, err
	}
	path := filepath.Join(pinDir, at.setName())
	if err := os.Mkdir(path, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	s := &set{place: at, dir: dir}
	var stat unix.Stat_t
	err = errors.Join(unix.Fstat(int(dir.Fd()), &stat), unix.Flock(int(dir.Fd()), unix.LOCK_SH|unix.LOCK_NB), s.maps.open(path, at.format))
	if err != nil {
		return nil, errors.Join(err, s.close())
	}
	// Events are the node's, but a container may have a bpffs of its own.
	s.eventPrefix = fmt.Sprintf("set%d_%d_", stat.Dev, stat.Ino)
	return s, nil
}

func (s *set) close() error {
	unlockAndClose(s.dir)
	return s.maps.close()
}

func (s *set) path(name string) string { return filepath.Join(s.dir.Name(), name) }

func (s *set) event(p probe) string { return s.eventPrefix + p.name() }

func (s *set) isPinned(p probe) bool {
	_, err := os.Lstat(s.path(p.name()))
	return err == nil
}

// attachProbes adds the probes that the set lacks. A file system without the
// functions that we know is left out, and its steps get a gap.
func (s *set) attachProbes(ctx context.Context, lock nodeLock, kernel *kernelLayout) error {
	for _, p := range s.place.format.allProbes() {
		if s.isPinned(p) || !kernel.canFollow(p.subject) {
			continue
		}
		err := s.attach(ctx, lock, p, kernel)
		if errors.Is(err, errNoFunction) {
			continue
		} else if err != nil {
			return err
		}
		if p.role != onCompletion {
			s.maps.tallies.increment(orphanTally(p.fsType)) // steps that run already have lacked it
		}
	}
	return nil
}

func (s *set) attach(ctx context.Context, lock nodeLock, p probe, kernel *kernelLayout) error {
	// A manager may have died part of the way through this.
	programPin := s.path(p.name() + programSuffix)
	if err := errors.Join(ignoreAbsent(os.Remove(programPin)), lock.deleteDetachedEvent(ctx, s.event(p))); err != nil {
		return err
	}
	if err := lock.defineEvent(s.event(p), p); err != nil {
		return err
	}
	program, err := ebpf.NewProgram(probeProgram(p, s.place, kernel, &s.maps))
	if err != nil {
		return fmt.Errorf("load the program for %s: %w", p.name(), err)
	}
	defer program.Close()
	if err := program.Pin(programPin); err != nil {
		return err
	}
	return attachAndPin(s.event(p), program, s.path(p.name()))
}

func stepLinkName(id uint64) string { return stepLinkPrefix + strconv.FormatUint(id, 10) }

func (s *set) stepLink(id uint64) string { return s.path(stepLinkName(id)) }

// register makes the programs count a step. The link comes first and goes last,
// so that a sweep finds whatever a dying manager leaves.
func (s *set) register(_ nodeLock, id uint64, cgroupDir string, entry stepEntry) error {
	if err := os.Symlink(cgroupDir, s.stepLink(id)); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	err := s.maps.steps.put(id, entry)
	if errors.Is(err, unix.E2BIG) {
		err = fmt.Errorf("the node counts %d steps already", maxSteps)
	}
	if err != nil {
		return errors.Join(err, os.Remove(s.stepLink(id)))
	}
	return nil
}

func (s *set) unregister(_ nodeLock, id uint64) error {
	if err := s.maps.steps.delete(id); err != nil {
		return err
	}
	keys, err := s.rowsOf(id)
	for _, key := range keys {
		err = errors.Join(err, s.maps.totals.delete(key))
	}
	s.maps.tallies.increment(rowChangesTally)
	for _, table := range s.noteTables() {
		notes, listErr := table.of(id)
		err = errors.Join(err, listErr)
		for key := range notes {
			err = errors.Join(err, table.delete(key))
		}
	}
	if err != nil {
		return err
	}
	return ignoreAbsent(os.Remove(s.stepLink(id)))
}

func (s *set) noteTables() []*noteTable {
	return []*noteTable{&s.maps.calls, &s.maps.requests}
}

// rowsOf lists the node's rows anew only if some have come or gone meanwhile.
func (s *set) rowsOf(step uint64) ([]rowKey, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	changes := s.maps.tallies.sum(rowChangesTally)
	if changes != s.rowChanges {
		keys, err := s.maps.totals.keys()
		if err != nil {
			return nil, err
		}
		s.rowKeys, s.rowChanges = map[uint64][]rowKey{}, changes
		for key := range keys {
			s.rowKeys[key.Step] = append(s.rowKeys[key.Step], key)
		}
	}
	return s.rowKeys[step], nil
}

// sweep unregisters the steps whose cgroups have gone, and then removes the set
// if nobody else needs it. It closes s.
func (s *set) sweep(ctx context.Context, lock nodeLock) error {
	steps, err := s.dropGoneSteps(lock)
	unused := err == nil && steps == 0 && unix.Flock(int(s.dir.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil
	if err := errors.Join(err, s.close()); err != nil || !unused {
		return err
	}
	if err := os.RemoveAll(s.dir.Name()); err != nil {
		return err
	}
	for _, p := range s.place.format.allProbes() {
		err = errors.Join(err, lock.deleteDetachedEvent(ctx, s.event(p)))
	}
	return err
}

func (s *set) dropGoneSteps(lock nodeLock) (remaining int, err error) {
	entries, err := os.ReadDir(s.dir.Name())
	if err != nil {
		return 0, err
	}
	for _, entry := range entries {
		digits, isStep := strings.CutPrefix(entry.Name(), stepLinkPrefix)
		id, err := strconv.ParseUint(digits, 10, 64)
		if !isStep || err != nil {
			continue
		}
		cgroupDir, err := os.Readlink(s.stepLink(id))
		if err != nil {
			return 0, err
		}
		if !cgroupIsGone(cgroupDir, s.place, id) {
			remaining++
		} else if err := s.unregister(lock, id); err != nil {
			return 0, err
		}
	}
	return remaining, nil
}
