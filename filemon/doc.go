// Package filemon tells a hung job from a working one, by whether it still
// touches a file, sends heartbeats, or makes a counter such as its CPU time grow.
//
// Under a supervisor, use [FileSensor.Attendant]. For one job without one, call
// [WaitForStall]. For many, [Open] a [FileSensor] and start a watch for each.
// A [Monitor] puts several sensors behind one set of calls, and [OpenMonitor]
// makes one from a registry. A sign of life of your own is a [Counter].
//
// Storage that hangs or fails is reported apart from a job that stalls. It
// delays no watch on another mount, pins a bounded number of threads, and blocks
// neither Stop nor Close.
//
// A manager that runs as root sets [Request.User] on each path that a job chose.
//
// Package filemontest has a fake file system, on which a sensor runs in the
// virtual time of [testing/synctest].
package filemon
