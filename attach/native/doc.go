// Package native is jobstep's own attach protocol: the [Server] that a manager
// embeds on each node, and the [Backend] through which viewers reach it.
//
// Under a supervisor the server is a [jobstep.Attendant], and its viewers outlast a
// restart of the manager. A manager that starts its own commands adds a [Step],
// connects each command to it, and reports the start and the exit.
//
// Viewers come and go without the job noticing: the server keeps the latest output
// in a bounded buffer, and tells a viewer that falls further behind how many bytes
// it missed.
//
// Every connection is authenticated, by the kernel on a Unix socket and by
// mutual TLS on any other.
package native
