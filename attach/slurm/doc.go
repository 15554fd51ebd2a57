// Package slurm is the [attach.Backend] for real Slurm clusters, from release
// 22.05 on. It speaks to the daemons itself, and needs none of Slurm's libraries
// or programs. The backend is also an [attach.Lister].
//
// The caller must be the step's owner, root or SlurmUser, on a host that runs
// munged with the cluster's key or, under auth/slurm, sackd or slurmd. The nodes
// connect back to that host, on ports within SrunPortRange if the site sets one.
//
// Calls wait for a daemon that is restarting or busy as long as Slurm's own
// clients do. Under a rate limit only their context ends that.
//
// Slurm stops a task's writes while any viewer is not reading. A link therefore
// always reads, from the moment it is attached, and keeps what its viewer has
// not taken: 8 MiB in memory and then [Config.BufferSize] in a private file.
// Output past that is dropped and reported as an [attach.Gap]. A stopped
// process cannot read, so a program on a terminal should catch SIGTSTP and
// ignore SIGTTOU while it is attached.
//
// Slurm 23.11.0 to 23.11.4, and clusters that use TLS from 25.05 on, are refused
// with an error that matches [errors.ErrUnsupported].
package slurm
