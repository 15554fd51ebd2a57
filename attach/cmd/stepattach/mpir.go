package main

import (
	"sync/atomic"
	"unsafe"

	"github.com/jobstep/jobstep/attach"
)

// This file is the MPIR process acquisition interface: symbols, under their C
// names, from which a parallel debugger learns where the tasks are.

// MPIR_PROCDESC is laid out, and its fields are named, as the C struct is.
//
//nolint:revive // Debuggers look these names up.
type MPIR_PROCDESC struct {
	host_name       *byte
	executable_name *byte
	pid             int32
}

const mpirDebugSpawned = 1

//go:linkname mpirProctable MPIR_proctable
var mpirProctable *MPIR_PROCDESC

//go:linkname mpirProctableSize MPIR_proctable_size
var mpirProctableSize int32

//go:linkname mpirDebugState MPIR_debug_state
var mpirDebugState int32

// The debugger sets this one.
//
//go:linkname mpirBeingDebugged MPIR_being_debugged
var mpirBeingDebugged int32

// That this exists says that we are not one of the tasks.
//
//go:linkname mpirIAmStarter MPIR_i_am_starter
var mpirIAmStarter int32

// That this exists says that tasks run on if the debugger leaves them alone.
//
//go:linkname mpirPartialAttachOK MPIR_partial_attach_ok
var mpirPartialAttachOK int32

//go:linkname mpirBreakpoint MPIR_Breakpoint
//go:noinline
func mpirBreakpoint() {}

func publishMPIR(processes []attach.Process) {
	table := make([]MPIR_PROCDESC, len(processes))
	for i, p := range processes {
		table[i] = MPIR_PROCDESC{cString(p.Host), cString(p.Executable), int32(p.PID)}
	}
	mpirProctable, mpirProctableSize = unsafe.SliceData(table), int32(len(table))
	mpirIAmStarter, mpirPartialAttachOK = 1, 1
	mpirDebugState = mpirDebugSpawned
	mpirBreakpoint()
	atomic.LoadInt32(&mpirBeingDebugged) // unread, the linker would drop it
}

func cString(s string) *byte { return &append([]byte(s), 0)[0] }
