package cgroupfs

import "io/fs"

// A manager leaves a note for the next one as the sticky bit of a control file.
const (
	UnmarkedMode fs.FileMode = 0o644
	MarkedMode               = UnmarkedMode | fs.ModeSticky
)

// IsMarked reports whether a control file carries the sticky bit.
func IsMarked(sys Files, path string) (bool, error) {
	info, err := sys.Stat(path)
	return info.Mode&fs.ModeSticky != 0, IgnoreGone(err)
}
