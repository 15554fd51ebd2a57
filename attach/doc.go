// Package attach connects to a running step on many nodes: it shows the tasks'
// output, sends them input, and reports how each one ended, without ever
// harming the job.
//
// A [Backend] speaks one workload manager's protocol. Package native has our
// own, with a server that a manager embeds, and package slurm has Slurm's.
// [Open] attaches through either. [Session.Copy] then writes the output as
// whole lines, or [Session.Events] hands it over as typed events, and both end
// with a [Result].
package attach
