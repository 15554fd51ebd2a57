// Package attach connects to a running step on many nodes: it shows the tasks'
// output, sends them input, and reports how each one ended, without ever
// harming the job.
//
// A [Backend] speaks one workload manager's protocol. Package native has our
// own, with a server that a manager embeds, and package slurm has Slurm's.
package attach
