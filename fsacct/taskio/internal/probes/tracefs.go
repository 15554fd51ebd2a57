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
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/internal/syncx"
)

// Probes are made through tracefs, because only there can a return probe be
// given room for many threads, and only there are misses told.
const (
	tracefsDir = "/sys/kernel/tracing"
	eventsPath = tracefsDir + "/kprobe_events"
	eventGroup = "jobstep_taskio"

	// maxSleepers is how many threads may be inside one function at once. It is
	// the most that the kernel allows; its default is about two for each CPU.
	maxSleepers = 4096
)

// nodeLock is kprobe_events, locked. That file is the same one in every mount
// namespace, and ordinary users cannot open it.
type nodeLock struct{ events *os.File }

func lockNode(ctx context.Context) (nodeLock, error) {
	if err := mountIfAbsent("tracefs", unix.TRACEFS_MAGIC, tracefsDir, ""); err != nil {
		return nodeLock{}, err
	}
	// O_TRUNC would delete every kprobe of the node.
	events, err := os.OpenFile(eventsPath, os.O_WRONLY|os.O_APPEND, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nodeLock{}, fmt.Errorf("the kernel lacks CONFIG_KPROBE_EVENTS: %w", errors.ErrUnsupported)
	} else if err != nil {
		return nodeLock{}, err
	}
	backoff := syncx.Backoff{Max: 50 * time.Millisecond}
	for {
		err := unix.Flock(int(events.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			return nodeLock{events}, nil
		}
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = backoff.Wait(ctx)
		}
		if err != nil {
			return nodeLock{}, errors.Join(fmt.Errorf("lock %s: %w", eventsPath, err), events.Close())
		}
	}
}

func (l nodeLock) unlock() { unlockAndClose(l.events) }

// unlockAndClose does not leave the unlocking to Close, because a child that is
// being started shares the descriptor until its exec.
func unlockAndClose(file *os.File) {
	_ = unix.Flock(int(file.Fd()), unix.LOCK_UN)
	_ = file.Close()
}

func mountIfAbsent(fsType string, magic uint32, dir, options string) error {
	if fileSystemMagic(dir) == magic {
		return nil
	}
	err := unix.Mount(fsType, dir, fsType, unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, options)
	if err != nil && fileSystemMagic(dir) != magic {
		return fmt.Errorf("mount %s on %s: %w", fsType, dir, err)
	}
	return nil
}

// errNoFunction means that the kernel, or a module that is loaded, lacks a function.
var errNoFunction = errors.New("no such function")

// defineEvent makes a kprobe, which does nothing until a program is attached.
func (l nodeLock) defineEvent(event string, p probe) error {
	kind := "p"
	if p.role == onReturn {
		kind = fmt.Sprint("r", maxSleepers)
	}
	_, err := fmt.Fprintf(l.events, "%s:%s/%s %s\n", kind, eventGroup, event, p.target())
	// Which of these a missing function gives depends on the kernel's version.
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("probe %s: %w", p.target(), errNoFunction)
	} else if err != nil {
		return fmt.Errorf("probe %s: %w", p.target(), err)
	}
	return nil
}

// deleteEvent fails with EBUSY while a program is attached.
func (l nodeLock) deleteEvent(event string) error {
	_, err := fmt.Fprintf(l.events, "-:%s/%s\n", eventGroup, event)
	return ignoreAbsent(err)
}

// deleteDetachedEvent waits for the kernel, which detaches a program some time
// after its pin has gone.
func (l nodeLock) deleteDetachedEvent(ctx context.Context, event string) error {
	backoff := syncx.Backoff{First: time.Millisecond, Max: 50 * time.Millisecond}
	for {
		err := l.deleteEvent(event)
		if !errors.Is(err, unix.EBUSY) {
			return err
		}
		if err := backoff.Wait(ctx); err != nil {
			return fmt.Errorf("kprobe event %s is still in use: %w", event, err)
		}
	}
}

// listEvents returns the events of every set.
func listEvents() ([]string, error) {
	text, err := os.ReadFile(eventsPath)
	var events []string
	for line := range strings.Lines(string(text)) { // "r4096:GROUP/EVENT nfs:nfs_file_read"
		name, _, _ := strings.Cut(line, " ")
		if _, event, ours := strings.Cut(name, ":"+eventGroup+"/"); ours {
			events = append(events, event)
		}
	}
	return events, err
}

// attachAndPin runs a program at an event for as long as the pin exists.
func attachAndPin(event string, program *ebpf.Program, pin string) error {
	text, err := os.ReadFile(filepath.Join(tracefsDir, "events", eventGroup, event, "id"))
	if err != nil {
		return err
	}
	id, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	if err != nil {
		return fmt.Errorf("id of event %s: %w", event, err)
	}
	attr := unix.PerfEventAttr{Type: unix.PERF_TYPE_TRACEPOINT, Size: uint32(unsafe.Sizeof(unix.PerfEventAttr{})), Config: id}
	const anyProcess, firstCPU, noGroup = -1, 0, -1 // the program runs on every CPU all the same
	perf, err := unix.PerfEventOpen(&attr, anyProcess, firstCPU, noGroup, unix.PERF_FLAG_FD_CLOEXEC)
	if err != nil {
		return fmt.Errorf("open event %s: %w", event, err)
	}
	defer unix.Close(perf)
	attached, err := link.AttachRawLink(link.RawLinkOptions{Target: perf, Program: program, Attach: ebpf.AttachPerfEvent})
	if err != nil {
		return fmt.Errorf("attach to event %s: %w", event, err)
	}
	return errors.Join(attached.Pin(pin), attached.Close())
}

// eventCounts is a line of kprobe_profile, "EVENT HITS MISSES", which does not
// name the event's group.
type eventCounts struct{ hits, misses uint64 }

func readProfile() (map[string]eventCounts, error) {
	text, err := os.ReadFile(tracefsDir + "/kprobe_profile")
	if err != nil {
		return nil, err
	}
	return parseProfile(string(text))
}

func parseProfile(text string) (map[string]eventCounts, error) {
	profile := map[string]eventCounts{}
	for line := range strings.Lines(text) {
		fields := strings.Fields(line)
		if len(fields) != 3 {
			return nil, fmt.Errorf("kprobe_profile: want an event and two counts, got %.100q", line)
		}
		hits, hitsErr := strconv.ParseUint(fields[1], 10, 64)
		misses, missesErr := strconv.ParseUint(fields[2], 10, 64)
		if err := errors.Join(hitsErr, missesErr); err != nil {
			return nil, fmt.Errorf("kprobe_profile: %w", err)
		}
		profile[fields[0]] = eventCounts{hits, misses}
	}
	return profile, nil
}
