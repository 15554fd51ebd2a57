// Package probes counts the Lustre and NFS calls of cgroups in the kernel.
//
// A set is the maps and kprobes that serve every step at one depth of one
// cgroup hierarchy. All managers of a node share it, so that a call costs the
// same however many there are. It is pinned, and so counts while none runs:
//
//	/sys/fs/bpf/jobstep_taskio/format2_v2_depth4/
//		steps, totals, calls, requests, tallies   the maps
//		enter_nfs_file_read, ...                  the link of each probe
//		step_ID -> DIR                            each step's cgroup
//
// The names and the layouts of the maps are a stored format. A release that
// changes them must use another number, and go on reading the earlier ones. A
// step stays in the set that it began in. Format 1 counted only reads and writes:
// it has fewer probes, and its rows and notes are the first bytes of today's.
//
// Two locks order the managers. An exclusive flock on tracefs's kprobe_events,
// the node lock, is held for every change to pins, events and registered steps.
// A shared flock on a set's directory says that a manager has the set open. A
// set goes when it has neither such a manager nor a step.
package probes
