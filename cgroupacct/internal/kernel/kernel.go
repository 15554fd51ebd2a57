// Package kernel is what cgroupacct asks of a kernel beyond its cgroup files:
// limits, freezing, and starting and signalling processes.
package kernel

import "github.com/jobstep/jobstep/internal/cgroupfs"

// Kernel is implemented for the host here, and by each fake tree. A caller keeps
// only the part that it needs.
type Kernel interface {
	Limiter
	Freezer
	Starter
	Signaller
}

// Of returns the kernel that has those files. Any but the host's must be a Kernel
// themselves, so that a fake tree can never reach the real one.
func Of(files cgroupfs.Files) Kernel {
	if hostFiles, isHost := files.(cgroupfs.Host); isHost {
		return host{hostFiles}
	}
	return files.(Kernel)
}

type host struct{ cgroupfs.Host }
