package fsacct

import (
	"context"
	"errors"
	"time"

	"github.com/jobstep/jobstep/internal/errkind"
)

// Reader reads the raw counters of one type of file system. A [Gatherer] makes
// totals of them, and never calls ReadMounts twice at once. A Reader that holds
// resources also implements [io.Closer], which [Gatherer.Close] calls, perhaps
// during a ReadMounts.
type Reader interface {
	// ReadMounts appends every mount of the node to mounts. One that cannot be
	// read is listed with its Err; one that is not listed has been unmounted.
	//
	// An error means that the mounts could not be listed, and one that matches
	// [ErrNoFileSystem] that there can be none for now.
	ReadMounts(ctx context.Context, mounts []Mount) ([]Mount, error)
}

// Counters is an amount of traffic.
type Counters struct {
	Reads      uint64 `json:"reads"`
	ReadBytes  uint64 `json:"read_bytes"`
	Writes     uint64 `json:"writes"`
	WriteBytes uint64 `json:"write_bytes"`
}

// Metadata is a number of operations on files and their names.
type Metadata struct {
	Opens   uint64 `json:"opens,omitempty"` // creating a file is one
	Stats   uint64 `json:"stats,omitempty"`
	Removes uint64 `json:"removes,omitempty"` // of files and directories
	// NameChanges are renames, and new directories and links.
	NameChanges uint64 `json:"name_changes,omitempty"`
}

// Mount is one reading of one set of kernel counters.
type Mount struct {
	// ID is required, and stays the same for as long as the counters exist.
	// Mounts with one ID, such as bind mounts, count once.
	ID string
	// Name is for people, such as "scratch" or "server:/home". It need not be unique.
	Name string

	// Counters is the traffic since the mount was made or cleared. If any of
	// them falls, the mount was reset.
	Counters Counters
	// Epoch, unless zero, is a value that changes whenever the mount is reset.
	Epoch uint64
	// Age, unless zero, is how long the counters have run. If it falls, the
	// mount was reset.
	Age time.Duration

	// Err says why the mount could not be read. Only ID and Name hold with it.
	Err error

	// What only this package's readers know.
	metadata      Metadata
	network       byteCounts // what has gone to and from the servers
	hasNetwork    bool
	skippedWrites uint64 // of Counters.Writes, those whose bytes were not counted
	filtered      bool   // only some processes are being counted
	// The node's uptime just before and after Age was read, or zero if unknown.
	uptimeBefore, uptimeAfter time.Duration
}

func (m *Mount) hasClock() bool { return m.Age != 0 && m.uptimeBefore != 0 && m.uptimeAfter != 0 }

// Why a reading failed. Missing permission matches [io/fs.ErrPermission].
var (
	// ErrNoFileSystem means that the kernel has no client for the file system,
	// as on a node without Lustre. It matches [errors.ErrUnsupported].
	ErrNoFileSystem = errkind.New("file system not present", errors.ErrUnsupported)
	// ErrNoDebugfs means that Lustre is mounted but its counters are out of
	// sight. It matches [errors.ErrUnsupported].
	ErrNoDebugfs = errkind.New("debugfs is not mounted", errors.ErrUnsupported)
	// ErrNoMounts is a [Meter]'s word that no file system of the type is mounted.
	ErrNoMounts = errors.New("nothing is mounted")
	// ErrMalformed means that a statistics file is not in any known format.
	ErrMalformed = errors.New("malformed statistics")
)

// metadataReader is a Reader that sets Mount.metadata.
type metadataReader interface{ readsMetadata() }
