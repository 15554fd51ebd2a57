// Package taskio counts each task's own Lustre and NFS traffic: reads, writes and
// their bytes, exactly, on a node that it shares with other jobs. It needs root,
// cgroups and Linux 5.15, and works through eBPF.
//
// A [Gatherer] is a [jobstep.Attendant], which tells it of steps and puts its
// figures in their records, and a [jobstep.Gatherer], which puts them in
// profiles. Counting goes on while the manager is down. A figure that may be too
// low says so. I/O through mmap is not counted, nor a copy that the server makes.
//
// A [Fake] stands in for the kernel in a manager's tests.
package taskio
