package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/internal/kerneltext"
	"golang.org/x/sys/unix"
)

// Rlimit is a resource limit of each task, as setrlimit(2) has it.
type Rlimit struct {
	// Name is the kernel's in lower case, without RLIMIT_: "memlock" or "nofile".
	Name       string
	Soft, Hard uint64
}

// Unlimited is the value of an [Rlimit] that sets no bound.
const Unlimited = math.MaxUint64

type resource struct {
	number  int
	isBytes bool
}

var resources = map[string]resource{
	"as": {unix.RLIMIT_AS, true}, "core": {unix.RLIMIT_CORE, true}, "data": {unix.RLIMIT_DATA, true},
	"fsize": {unix.RLIMIT_FSIZE, true}, "memlock": {unix.RLIMIT_MEMLOCK, true}, "msgqueue": {unix.RLIMIT_MSGQUEUE, true},
	"rss": {unix.RLIMIT_RSS, true}, "stack": {unix.RLIMIT_STACK, true},
	"cpu": {number: unix.RLIMIT_CPU}, "locks": {number: unix.RLIMIT_LOCKS}, "nice": {number: unix.RLIMIT_NICE},
	"nofile": {number: unix.RLIMIT_NOFILE}, "nproc": {number: unix.RLIMIT_NPROC}, "rtprio": {number: unix.RLIMIT_RTPRIO},
	"rttime": {number: unix.RLIMIT_RTTIME}, "sigpending": {number: unix.RLIMIT_SIGPENDING},
}

// ParseRlimit reads NAME=SOFT[:HARD], such as "nofile=4096", "memlock=unlimited" or
// "stack=8M:unlimited". One value sets both. A bare size is in bytes.
func ParseRlimit(text string) (Rlimit, error) {
	name, values, _ := strings.Cut(text, "=")
	limit := Rlimit{Name: strings.TrimPrefix(strings.ToLower(strings.TrimSpace(name)), "rlimit_")}
	soft, hard, hasHard := strings.Cut(values, ":")
	if !hasHard {
		hard = soft
	}
	var softErr, hardErr error
	limit.Soft, softErr = parseBound(soft, resources[limit.Name])
	limit.Hard, hardErr = parseBound(hard, resources[limit.Name])
	if err := cmp.Or((Rlimit{Name: limit.Name}).check(), softErr, hardErr, limit.check()); err != nil {
		return Rlimit{}, fmt.Errorf("supervisor: resource limit %.60q: %w", text, err)
	}
	return limit, nil
}

func parseBound(text string, of resource) (uint64, error) {
	text = strings.TrimSpace(text)
	number, err := strconv.ParseUint(text, 10, 64)
	switch {
	case strings.EqualFold(text, "unlimited") || strings.EqualFold(text, "infinity"):
		return Unlimited, nil
	case of.isBytes && err != nil:
		size, err := jobstep.ParseSize(text)
		return uint64(size), err
	case of.isBytes && 0 < number && number < 65536: // ulimit counts these in KiB or in blocks
		return 0, fmt.Errorf("want a unit: %dK if that is KiB, as for ulimit, or %[1]dB", number)
	case err != nil:
		return 0, errors.New("want a whole number or unlimited, as in nofile=4096 or nofile=1024:4096")
	}
	return number, nil
}

func (l Rlimit) check() error {
	if _, known := resources[l.Name]; !known {
		return fmt.Errorf("%.20q is none of %s", l.Name, strings.Join(slices.Sorted(maps.Keys(resources)), ", "))
	}
	if l.Soft > l.Hard {
		return fmt.Errorf("the soft limit on %s is above the hard one", l.Name)
	}
	return nil
}

const defaultUmask fs.FileMode = 0o022

func (s Spec) settings() (spawn.Settings, error) {
	umask := defaultUmask
	if s.Umask != nil {
		umask = *s.Umask
	}
	settings := spawn.Settings{Umask: uint32(umask), Nice: s.Nice, OOMScore: s.OOMScoreAdjust}
	switch {
	case umask > fs.ModePerm:
		return settings, fmt.Errorf("the umask is %#o, not from 0 to 0777", uint32(umask))
	case s.Nice < -20 || s.Nice > 19:
		return settings, fmt.Errorf("the nice value is %d, not from -20 to 19", s.Nice)
	}
	for i, limit := range s.Rlimits {
		if err := limit.check(); err != nil {
			return settings, fmt.Errorf("Spec.Rlimits: %w", err)
		}
		// Only the last of a name is set, since a hard limit that was lowered stays so.
		if !slices.ContainsFunc(s.Rlimits[i+1:], func(later Rlimit) bool { return later.Name == limit.Name }) {
			settings.Rlimits = append(settings.Rlimits, spawn.Rlimit{Name: limit.Name, Resource: resources[limit.Name].number, Soft: limit.Soft, Hard: limit.Hard})
		}
	}
	return settings, nil
}

// MemoryPolicy says from which memory nodes a task gets its pages, as
// set_mempolicy(2) has it. The zero value takes them from the node that it runs on.
type MemoryPolicy struct {
	Mode  MemoryMode
	Nodes []int
}

// MemoryMode is the kind of a [MemoryPolicy].
type MemoryMode string

// The modes that take nodes.
const (
	MemoryBind       MemoryMode = "bind"       // from these alone
	MemoryPreferred  MemoryMode = "preferred"  // from the first while it has any
	MemoryInterleave MemoryMode = "interleave" // from each in turn
)

var memoryModes = map[MemoryMode]int{
	"": unix.MPOL_DEFAULT, MemoryBind: unix.MPOL_BIND, MemoryPreferred: unix.MPOL_PREFERRED, MemoryInterleave: unix.MPOL_INTERLEAVE,
}

// orOnline puts what the node has in the place of limits that allow anything.
func orOnline(limits cgroupacct.Limits) cgroupacct.Limits {
	for kind, allowed := range map[string]*[]int{"cpu": &limits.CPUs, "node": &limits.MemoryNodes} {
		if len(*allowed) == 0 {
			list, _ := os.ReadFile("/sys/devices/system/" + kind + "/online") // a container may lack it
			*allowed, _ = kerneltext.ParseList(string(list))
		}
	}
	return limits
}

// binding refuses what lies outside the step's limits, which the kernel would drop in silence.
func (t Task) binding(limits cgroupacct.Limits) (spawn.Binding, error) {
	mode, isMode := memoryModes[t.Memory.Mode]
	if !isMode || (t.Memory.Mode == "") != (len(t.Memory.Nodes) == 0) {
		return spawn.Binding{}, errors.New("a memory policy takes bind, preferred or interleave, and nodes")
	}
	err := errors.Join(checkWithin("CPU", t.CPUs, limits.CPUs), checkWithin("memory node", t.Memory.Nodes, limits.MemoryNodes))
	return spawn.Binding{CPUs: slices.Clone(t.CPUs), MemoryMode: mode, MemoryNodes: slices.Clone(t.Memory.Nodes)}, err
}

func checkWithin(kind string, wanted, allowed []int) error {
	for _, number := range wanted {
		if number < 0 || number >= spawn.MaxCPUs-1 || (len(allowed) > 0 && !slices.Contains(allowed, number)) {
			return fmt.Errorf("%s %d is not one of the step's", kind, number)
		}
	}
	return nil
}
