// Package hostfs examines files in such a way that each system call can block
// only on a mount that is known beforehand.
//
// A plain stat cannot promise that: any component of its path may be a link
// into a mount that hangs. So [Mounts] names the mount from the text of a path,
// and a [Prober] follows neither links nor "..". It returns the path that they
// lead to, which the caller takes to that path's own mount.
package hostfs
