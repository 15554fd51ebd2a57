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
}

// dialects is newest first.
var dialects = []dialect{
	{version: 43, release: "25.05", nodeAddresses: true, uniqueID: true, certificate: true},
	{version: 42, release: "24.11", nodeAddresses: true, uniqueID: true},
	{version: 41, release: "24.05", nodeAddresses: true},
	{version: 40, release: "23.11", nodeAddresses: true},
	{version: 38, release: "22.05", placeholderCredential: true, keyLength: 8},
}

// Releases names the releases that are known to accept one of the Versions.
const Releases = "22.05 to 26.05"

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

// String returns the number and, if it is one of the Versions, its release.
func (v Version) String() string {
	if d := v.dialect(); d.version == v {
		return fmt.Sprintf("%d (Slurm %s)", v, d.release)
	}
	return fmt.Sprintf("%d", v)
}
