// Package fsaccttest builds fake Lustre and NFS trees for tests. They are plain
// files in a temporary directory, which fsacct reads with the same code as the
// kernel's, so they need no privilege and tests of them can run in parallel.
package fsaccttest
