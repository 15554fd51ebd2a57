package spawn

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// OnSpareThread runs work on a thread that ends with it, so work may change whatever a
// thread can have of its own: its namespaces, directory, umask or descriptors.
func OnSpareThread(work func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			done <- work()
			return
		}
		// The main thread never ends, and /proc/self shows its state as the process's.
		// While this goroutine holds it, the next cannot land there.
		moved := make(chan struct{})
		go func() { done <- OnSpareThread(func() error { close(moved); return work() }) }()
		<-moved
		runtime.UnlockOSThread()
	}()
	return <-done
}
