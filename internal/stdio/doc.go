// Package stdio holds a task's standard streams on behalf of whoever started it:
// its pipes or its terminal, the relay that carries its output on, and the ring
// that keeps the latest of that output.
//
// Our end of a pipe or terminal goes through the runtime's poller, so a silent
// task costs no thread. The task's end blocks, as programs expect.
package stdio
