package probes

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// noteTable is a table of notes, which a program of its own lists in one pass.
// The system call for that starts over whenever a call ends under it, so on a busy
// node it would never get through.
type noteTable struct {
	table[uint64, note]
	lister *ebpf.Program

	mu      sync.Mutex // guards what is in listing
	listing []byte     // a noteListing that is mapped into memory
}

// noteListing is what a lister fills in.
type noteListing struct {
	Count uint64
	Notes [maxNotes]listedNote
}

type listedNote struct {
	Key uint64
	Row rowKey
}

func (t *noteTable) open(dir, name string, noteSize uintptr) error {
	if err := t.table.open(dir, name, maxNotes, noteSize); err != nil {
		return err
	}
	const size = unsafe.Sizeof(noteListing{})
	listing, err := ebpf.NewMap(&ebpf.MapSpec{
		Name: "listing", Type: ebpf.Array, KeySize: 4, ValueSize: uint32(size), MaxEntries: 1, Flags: unix.BPF_F_MMAPABLE,
	})
	if err != nil {
		return err
	}
	defer listing.Close() // the program and the mapping keep it
	if t.lister, err = ebpf.NewProgram(listerProgram(t.Map, listing)); err != nil {
		return err
	}
	t.listing, err = unix.Mmap(listing.FD(), 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return err
}

func (t *noteTable) close() error {
	var err error
	if t.listing != nil {
		err = unix.Munmap(t.listing)
		t.listing = nil
	}
	return errors.Join(err, t.lister.Close(), t.table.close())
}

// list returns the notes that are present throughout the call, and perhaps others.
func (t *noteTable) list() ([]listedNote, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	listing := (*noteListing)(unsafe.Pointer(&t.listing[0]))
	listing.Count = 0
	if _, err := t.lister.Run(&ebpf.RunOptions{}); err != nil {
		return nil, fmt.Errorf("list %v: %w", t.Map, err)
	}
	return slices.Clone(listing.Notes[:listing.Count]), nil
}

// of returns the notes of one step. It looks at each again, because the kernel may
// reuse a note's memory while it is being listed.
func (t *noteTable) of(step uint64) (map[uint64]note, error) {
	listed, err := t.list()
	if err != nil {
		return nil, err
	}
	notes := map[uint64]note{}
	for _, entry := range listed {
		if entry.Row.Step != step {
			continue
		}
		n, err := t.get(entry.Key)
		if err == nil && n.Row.Step == step {
			notes[entry.Key] = n
		}
		if err := ignoreAbsent(err); err != nil {
			return nil, err
		}
	}
	return notes, nil
}
