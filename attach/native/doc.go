// Package native is jobstep's own attach protocol: the [Server] that a manager
// embeds on each node, and the [Backend] through which viewers reach it.
//
// A manager adds a [Step], connects each task's command to it before starting
// the command, and reports the start and the exit. Viewers come and go without
// the job noticing: the server keeps the latest output in a bounded buffer, and
// tells a viewer that falls further behind how many bytes it missed.
//
// Every connection is authenticated, by the kernel on a Unix socket and by
// mutual TLS on any other.
package native
