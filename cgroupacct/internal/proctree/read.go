package proctree

import (
	"errors"
	"syscall"

	"github.com/jobstep/jobstep/internal/errkind"
)

// isShortage reports whether a read failed for want of descriptors or memory. That
// says nothing about the process. To take it for gone would lose it, or count it
// a second time when it is found again.
func isShortage(err error) bool {
	return errkind.OutOfDescriptors(err) || errors.Is(err, syscall.ENOMEM)
}

// read makes one read of /proc, with a descriptor from the reserve if need be. It
// notes a shortage in the table, so that no partial measurement is reported.
func read[T any](t *Table, from func() (T, error)) (value T, err error) {
	err = t.Budget.Borrow(func() (err error) {
		value, err = from()
		return err
	})
	if isShortage(err) {
		t.shortage = err
	}
	return value, err
}
