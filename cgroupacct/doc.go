// Package cgroupacct starts a job step's tasks inside accounting, measures their
// memory and CPU time, and cleans up after them.
//
// [Open] returns a [Node], on cgroup v1, v2 or a hybrid of them. Each [Step]
// that it creates has one cgroup, with one more for each task:
//
//	<prefix>/uid_U/job_J/step_S/task_T
//
// A step's life is [Node.Create], then [Step.Start], [Step.Sample] and
// [Step.Wait] for each task, then [Step.Finish] for the last reading, and
// [Step.Remove] once that is saved. After a restart, [Node.Recover] finds the
// steps that are still there.
//
// Where cgroups cannot be written, [OpenLinux] offers the same calls on /proc.
// A [Reader] measures a cgroup that someone else made. Package cgrouptest has
// fake trees for tests.
package cgroupacct
