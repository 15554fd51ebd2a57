// Package fsacct accounts for a node's Lustre and NFS traffic: reads, writes
// and their bytes, for each mount and summed, as exact integers.
//
// The kernel keeps these counters for the whole node. Steps that share a node
// each see all of its traffic, which is why every metric has
// [jobstep.NodeScope]. Package taskio, beneath this one, counts for each task.
//
// A [Gatherer] plugs into a [jobstep.Sampler]. A [Meter] measures without one,
// and tells the mounts apart. Both go on counting through counter resets, mounts
// that come and go, and restarts of the manager. Another file system gets all
// of that by implementing [Reader].
//
// A reset shows as a counter that falls, a new start_time on Lustre, or an NFS
// mount whose age lags the node's uptime.
package fsacct
