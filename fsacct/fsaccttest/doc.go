// Package fsaccttest builds fake Lustre and NFS trees for tests. They are plain
// files in a temporary directory, which fsacct reads with the same code as the
// kernel's, so they need no privilege and tests of them can run in parallel.
//
//	tree := fsaccttest.NewLustre(t, "2.15")
//	scratch := tree.Mount("scratch")
//	lustre, err := fsacct.OpenLustre(tree.Config())
//	...
//	scratch.Add(fsacct.Counters{Writes: 2, WriteBytes: 8192})
package fsaccttest
