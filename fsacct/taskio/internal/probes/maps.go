package probes

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/fsacct"
)

// The maps are plain hashes of a fixed size. An LRU map would drop totals in
// silence, where a full hash gives a gap.
const (
	maxSteps = 4096
	maxRows  = 32768
	maxNotes = 16384
)

// stepEntry registers a step, under the id of its cgroup.
type stepEntry struct {
	Gaps [TypeCount]uint64 // counted by the programs
	// Before is how things stood when the step was registered.
	Before [TypeCount]health
}

// rowKey names one running total.
type rowKey struct {
	Step   uint64 // cgroup id
	Task   uint64 // cgroup id; that of the step for a process outside its tasks
	Device uint32 // the kernel's dev_t
	Type   Type
	Writes uint16 // 1 for the row of its own that format 1 has for writes, and else 0
}

type row struct {
	Calls, Bytes uint64 // of reads, unless the key says otherwise
	// Name is that of the task's cgroup, which may be gone when the row is read.
	Name [16]byte

	// Format 1 ends here.
	Writes, WriteBytes uint64
	Wait               uint64 // nanoseconds, of the calls that have ended
	Metadata           fsacct.Metadata
	Mappings           uint64 // of files other than programs and libraries
}

// note describes a call or an asynchronous request that is under way.
type note struct {
	Row     rowKey
	Name    uint64 // address of the name of the task's cgroup, which the thread keeps alive
	File    uint64 // address of the struct file
	Request uint64 // address of the kiocb if it is asynchronous, or else 0

	// Format 1 ends here.
	Began    uint64 // on CLOCK_MONOTONIC
	Function uint32 // its index in functions
	Activity uint32
}

// valueSizes says how much of a row and of a note the format's maps hold.
func (f format) valueSizes() (rowSize, noteSize uintptr) {
	if f == trafficOnlyFormat {
		return unsafe.Offsetof(row{}.Writes), unsafe.Offsetof(note{}.Began)
	}
	return unsafe.Sizeof(row{}), unsafe.Sizeof(note{})
}

// sharedMaps are the maps of a set.
type sharedMaps struct {
	steps    table[uint64, stepEntry]
	totals   table[rowKey, row]
	calls    noteTable // by thread and [callClass]
	requests noteTable // by kiocb
	tallies  tallies
}

// open opens the maps that are pinned in dir, and makes those that are not.
func (m *sharedMaps) open(dir string, f format) error {
	rowSize, noteSize := f.valueSizes()
	return errors.Join(
		m.steps.open(dir, "steps", maxSteps, unsafe.Sizeof(stepEntry{})), m.totals.open(dir, "totals", maxRows, rowSize),
		m.calls.open(dir, "calls", noteSize), m.requests.open(dir, "requests", noteSize),
		m.tallies.open(dir),
	)
}

func (m *sharedMaps) close() error {
	return errors.Join(m.steps.close(), m.totals.close(), m.calls.close(), m.requests.close(), m.tallies.close())
}

func openPinnedMap(dir string, spec ebpf.MapSpec) (*ebpf.Map, error) {
	spec.Pinning = ebpf.PinByName
	m, err := ebpf.NewMapWithOptions(&spec, ebpf.MapOptions{PinPath: dir})
	if err != nil {
		return nil, fmt.Errorf("open map %s: %w", spec.Name, err)
	}
	return m, nil
}

// table is a hash map that is read and written through a program of its own.
// The system calls for that turn off every kprobe program on their CPU, and
// keep them off while they are preempted, so that reading would lose counts.
type table[K comparable, V any] struct {
	*ebpf.Map
	accessor *ebpf.Program
}

// operation is what an accessor is asked to do.
type operation uint64

const (
	getEntry operation = iota
	putEntry
	deleteEntry
)

// accessorContext is an accessor's argument and result.
type accessorContext[K, V any] struct {
	Operation operation
	Key       K
	Value     V
}

// open takes the size of the map's values. If a V is longer, its end reads as zero.
func (t *table[K, V]) open(dir, name string, capacity uint32, valueSize uintptr) (err error) {
	var key K
	keySize := unsafe.Sizeof(key)
	t.Map, err = openPinnedMap(dir, ebpf.MapSpec{
		Name: name, Type: ebpf.Hash, KeySize: uint32(keySize), ValueSize: uint32(valueSize), MaxEntries: capacity,
	})
	if err != nil {
		return err
	}
	t.accessor, err = ebpf.NewProgram(accessorProgram(t.Map, int16(keySize), int16(valueSize)))
	return err
}

func (t *table[K, V]) close() error { return errors.Join(t.accessor.Close(), t.Close()) }

func (t *table[K, V]) run(op operation, key K, value V) (V, error) {
	ctx := accessorContext[K, V]{op, key, value}
	result, err := t.accessor.Run(&ebpf.RunOptions{Context: ctx, ContextOut: &ctx})
	if err == nil && result != 0 {
		err = unix.Errno(-int32(result))
	}
	return ctx.Value, err
}

// get gives an error that matches [os.ErrNotExist] for a key that is absent.
func (t *table[K, V]) get(key K) (V, error) {
	var none V
	return t.run(getEntry, key, none)
}

func (t *table[K, V]) put(key K, value V) error {
	_, err := t.run(putEntry, key, value)
	return err
}

func (t *table[K, V]) delete(key K) error {
	var none V
	_, err := t.run(deleteEntry, key, none)
	return ignoreAbsent(err)
}

// keys returns at least the keys that are present throughout the call.
func (t *table[K, V]) keys() (map[K]struct{}, error) {
	keys := map[K]struct{}{}
	var key K
	err := t.NextKey(nil, &key)
	// The kernel begins anew whenever the previous key has just been deleted.
	for budget := 64 * t.MaxEntries(); err == nil && budget > 0; budget-- {
		keys[key] = struct{}{}
		previous := key
		err = t.NextKey(&previous, &key)
	}
	switch {
	case errors.Is(err, ebpf.ErrKeyNotExist):
		return keys, nil
	case err == nil:
		return nil, fmt.Errorf("list %v: it changes too fast", t.Map)
	}
	return nil, fmt.Errorf("list %v: %w", t.Map, err)
}

func ignoreAbsent(err error) error {
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}

// tally is one of a set's counters that belong to no step.
type tally int

const (
	rowChangesTally      tally = iota
	firstOrphanTally           // for each Type: gaps whose step is unknown
	talliesForEachCPU    = 16
	tallyBytesForEachCPU = 8 * talliesForEachCPU
)

func orphanTally(t Type) tally { return firstOrphanTally + tally(t) }

// examinedTally holds, on the first CPU, the id of the module that was last found
// to have all the functions. Format 1 leaves it unused.
func examinedTally(t Type) tally { return 13 + tally(t) }

// runTallies add up to the runs of each type's entry and return programs. Format 1
// has one for each program, and format 2 uses the first for all.
var runTallies = [TypeCount][]tally{Lustre: {3, 4, 5, 6}, NFS: {7, 8, 9, 10, 11, 12}}

// tallies is an array with an element for each CPU, so that they do not contend
// for it. It is mapped into memory.
type tallies struct {
	*ebpf.Map
	memory []byte
}

func (t *tallies) open(dir string) error {
	cpus, err := ebpf.PossibleCPU()
	if err != nil {
		return err
	}
	t.Map, err = openPinnedMap(dir, ebpf.MapSpec{
		Name: "tallies", Type: ebpf.Array, KeySize: 4, ValueSize: tallyBytesForEachCPU,
		MaxEntries: uint32(cpus), Flags: unix.BPF_F_MMAPABLE,
	})
	if err != nil {
		return err
	}
	// Map.Memory would keep the map alive until the next garbage collection.
	t.memory, err = unix.Mmap(t.FD(), 0, cpus*tallyBytesForEachCPU, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return err
}

func (t *tallies) close() error {
	var err error
	if t.memory != nil {
		err = unix.Munmap(t.memory)
		t.memory = nil
	}
	return errors.Join(err, t.Close())
}

func (t *tallies) cell(cpu int, which tally) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&t.memory[cpu*tallyBytesForEachCPU+8*int(which)]))
}

func (t *tallies) sum(which tally) (total uint64) {
	for cpu := range len(t.memory) / tallyBytesForEachCPU {
		total += t.cell(cpu, which).Load()
	}
	return total
}

func (t *tallies) increment(which tally) { t.cell(0, which).Add(1) }
