package slurmwire

import (
	"fmt"
	"slices"
)

// A Version is a protocol version: 42 for Slurm 24.11.
type Version uint8

// A dialect is how the messages look from one version until the next entry.
type dialect struct {
	version Version
	release string // the first with this version

	// The reattach request has a blank job credential, with the key at its end.
	placeholderCredential bool
	// The node keeps only this many bytes of the key; 0 is all of them.
	keyLength int
	// The controller tells the addresses of nodes.
	nodeAddresses bool
	// A step id starts with a 64-bit unique id.
	uniqueID bool
	// The reattach request starts with a TLS certificate.
	certificate bool
	// The controller answers [JobStateRequest].
	jobStates bool
	// A list of steps ends with the jobs that have step managers.
	stepManagers bool
	// That list names each job by a step id, in place of its number.
	managedByStepID bool
	// The controller finds a job by its unique id.
	sluids bool
	// A request for the configuration ends with a port.
	configPort bool
	// Each file of the configuration says whether it is a program.
	configScripts bool
	// A step's record has this many strings before its bitmap, and after it.
	stepTexts, stepLateTexts int
	// A step's record has four more bytes after its bitmap.
	stepSelectData bool
}

// dialects is newest first.
var dialects = func() []dialect {
	v38 := dialect{version: 38, release: "22.05", placeholderCredential: true, keyLength: 8, stepTexts: 8, stepLateTexts: 9, stepSelectData: true}

	v40 := dialect{version: 40, release: "23.11", nodeAddresses: true, jobStates: true, configScripts: true, stepTexts: 9, stepLateTexts: 9}

	v41 := v40.next("24.05")
	v41.stepManagers = true

	v42 := v41.next("24.11")
	v42.uniqueID = true

	v43 := v42.next("25.05")
	v43.certificate, v43.configPort, v43.stepLateTexts = true, true, 14

	v44 := v43.next("25.11")
	v44.managedByStepID = true

	v45 := v44.next("26.05")
	v45.sluids, v45.stepTexts = true, 10

	return []dialect{v45, v44, v43, v42, v41, v40, v38}
}()

// next returns the following version, as yet without changes.
func (d dialect) next(release string) dialect {
	d.version++
	d.release = release
	return d
}

// Releases names the releases that accept one of the Versions. For those after
// 26.05 that follows from Slurm's rule of accepting three earlier versions.
const Releases = "22.05 to 27.11 (23.11 from 23.11.5 on)"

// Versions lists the versions that this package writes, newest first. Always
// use the newest that a peer accepts: some releases take an old version's
// reattach request and then hang or deny that the job exists.
func Versions() []Version {
	versions := make([]Version, len(dialects))
	for i, d := range dialects {
		versions[i] = d.version
	}
	return versions
}

// dialect returns the newest entry that is not newer than v, or else the oldest.
func (v Version) dialect() dialect {
	i := slices.IndexFunc(dialects, func(d dialect) bool { return d.version <= v })
	if i < 0 {
		i = len(dialects) - 1
	}
	return dialects[i]
}

// Accepts reports whether a daemon whose own version is v may accept other.
func (v Version) Accepts(other Version) bool { return other <= v && v-other <= 3 }

// HasNodeAddresses reports whether [AddressRequest] exists in v.
func (v Version) HasNodeAddresses() bool { return v.dialect().nodeAddresses }

// HasJobStates reports whether [JobStateRequest] exists in v.
func (v Version) HasJobStates() bool { return v.dialect().jobStates }

// HasStepManagers reports whether a client of version v is told of step managers.
func (v Version) HasStepManagers() bool { return v.dialect().stepManagers }

// HasSLUIDs reports whether the release of v finds a job by its unique id.
func (v Version) HasSLUIDs() bool { return v.dialect().sluids }

// HasTLS reports whether TLSType covers attaching in the release of v. Before,
// it covers only the accounting database.
func (v Version) HasTLS() bool { return v.dialect().certificate }

// String returns the number and, if it is one of the Versions, its release.
func (v Version) String() string {
	if d := v.dialect(); d.version == v {
		return fmt.Sprintf("%d (Slurm %s)", v, d.release)
	}
	return fmt.Sprintf("%d", v)
}
