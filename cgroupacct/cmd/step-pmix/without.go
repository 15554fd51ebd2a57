//go:build !pmix || !cgo

package main

import (
	"errors"

	"github.com/jobstep/jobstep/cgroupacct/internal/pmi"
)

// serve is that of a plain "go install ./...", which must neither fail nor need libpmix.
func (*keeper) serve(pmi.Layout, string) error {
	return errors.New("it was built without libpmix; " + pmi.HowToBuildPMIx)
}
