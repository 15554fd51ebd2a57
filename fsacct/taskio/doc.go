// Package taskio counts each task's own use of Lustre and NFS: reads, writes and
// their bytes, metadata calls and the time spent waiting, on a node that it shares
// with other jobs. It needs root, cgroups and Linux 5.15, and works through eBPF.
//
// A [Gatherer] is a [jobstep.Attendant], which tells it of steps and puts its
// figures in their records, and a [jobstep.Gatherer], which puts them in
// profiles. Counting goes on while the manager is down. A figure that may be too
// low says so, as after a use of mmap. A copy that the server makes is not counted.
//
// A [Fake] stands in for the kernel in a manager's tests.
package taskio
