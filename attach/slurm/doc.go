// Package slurm is the [attach.Backend] for real Slurm clusters, releases 22.05
// to 26.05. It speaks to munged, slurmctld and slurmd itself, and needs none of
// Slurm's libraries or programs.
//
// The caller must be the step's owner, root or SlurmUser, on a host that runs
// munged with the cluster's key. The nodes connect back to that host, on ports
// within SrunPortRange if the site sets one.
//
// Slurm stops a task's writes while any viewer is not reading. A link therefore
// always reads, from the moment it is attached, and keeps what its viewer has
// not taken: 8 MiB in memory and then [Config.BufferSize] in a private file.
// Output past that is dropped and reported as an [attach.Gap]. A stopped
// process cannot read, so a program on a terminal should catch SIGTSTP and
// ignore SIGTTOU while it is attached.
//
// Clusters with AuthType=auth/slurm or with TLS are refused with an error that
// matches [errors.ErrUnsupported].
package slurm
