// Package jobstep holds what the parts of the library share: step ids, metrics
// and usage, the [Gatherer] and [Sink] interfaces, the [Sampler] that connects
// them, the plugin [Registry], and [Conf], which reads slurm.conf syntax.
//
// The work is done in five packages, each usable by itself: cgroupacct (limits
// and usage of tasks), fsacct (Lustre and NFS), releaseagent (cgroup
// clean-up), filemon (stall detection) and attach (a running step's streams).
//
// Package cgroupacct/supervisor runs a whole step with them, through [Attendant].
//
// No plugin registers itself on import, and there is no global logger or registry.
// A few calls do reach the whole process: entering a systemd scope moves it, and
// it takes a task's OOM score while it forks that task. docs/architecture.md
// has the list.
package jobstep
