package spool

import (
	"errors"
	"fmt"
	"os"
)

// A blockFile is a nameless file of slots, each of which holds one block.
type blockFile struct {
	dir   string
	limit int64 // slots

	file  *os.File
	slots int64   // that the file has grown to
	free  []int64 // among those
}

// An extent is the place of a block in the file.
type extent struct {
	slot   int64
	length int
}

func (f *blockFile) store(data []byte) (extent, error) {
	if len(f.free) == 0 {
		if f.limit <= 0 {
			return extent{}, errors.New("its memory is used up, and it may not use a file")
		}
		if f.slots >= f.limit {
			return extent{}, fmt.Errorf("its file has reached the limit of %g MiB", float64(f.limit*BlockSize)/(1<<20))
		}
		if err := f.open(); err != nil {
			return extent{}, err
		}
		f.free = append(f.free, f.slots)
		f.slots++
	}
	slot := f.free[len(f.free)-1]
	if _, err := f.file.WriteAt(data, slot*BlockSize); err != nil {
		return extent{}, err
	}
	f.free = f.free[:len(f.free)-1]
	return extent{slot, len(data)}, nil
}

// load reads a block into buffer and frees its slot.
func (f *blockFile) load(e extent, buffer []byte) ([]byte, error) {
	buffer = buffer[:e.length]
	if _, err := f.file.ReadAt(buffer, e.slot*BlockSize); err != nil {
		return nil, err
	}
	// Give the space back once the reader has caught up. If that fails, the slots stay usable.
	f.free = append(f.free, e.slot)
	if int64(len(f.free)) == f.slots {
		if err := f.file.Truncate(0); err == nil {
			f.slots, f.free = 0, nil
		}
	}
	return buffer, nil
}

// open removes the name before any data is written, so that no other user can
// read the file and nothing outlives the process.
func (f *blockFile) open() error {
	if f.file != nil {
		return nil
	}
	file, err := os.CreateTemp(f.dir, "jobstep-spool-")
	if err != nil {
		return err
	}
	if err := os.Remove(file.Name()); err != nil {
		return errors.Join(err, file.Close())
	}
	f.file = file
	return nil
}

func (f *blockFile) close() error {
	file := f.file
	if file == nil {
		return nil
	}
	f.file = nil
	return file.Close()
}
