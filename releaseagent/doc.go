// Package releaseagent removes the cgroups that finished jobs leave behind. An
// [Agent] does so in three ways: when a v1 kernel calls its hook
// ([Agent.Install], [Agent.Release]), by watching a v2 hierarchy ([Agent.Watch]),
// and in one pass over either ([Agent.Sweep]).
//
// It removes only empty cgroups in a job hierarchy, under the lock that cgroupacct
// and Slurm take to make them. It leaves alone a step whose manager is alive, and
// one that was marked with cgroupacct's Config.KeepForRecovery. It sends no signals.
package releaseagent
