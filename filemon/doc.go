// Package filemon tells a hung job from a working one, by whether it still
// touches a file or still sends heartbeats.
//
// For one file, call [Wait]. For many, [Open] a [FileSensor] and start a watch
// for each. A [Monitor] puts several sensors behind one set of calls, and
// [OpenMonitor] makes one from a registry.
//
// Storage that hangs is reported apart from a job that stalls. It delays no
// watch on another mount, pins a bounded number of threads, and blocks neither
// Stop nor Close.
//
// A manager that runs as root sets [Request.User] on each path that a job chose.
//
// Package filemontest has a fake file system, on which a sensor runs in the
// virtual time of [testing/synctest].
package filemon
