package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"golang.org/x/sys/unix"
)

// This file has the ways in which a keeper ends without being dismissed. In each,
// stateDir is nil for a step that has none.

// endOnRequest gives the job its grace when the keeper is asked to end, as by the
// node's shutdown or by a stop of the service that it is in.
func (k *Keeper) endOnRequest(stateDir *os.File) {
	signal.Ignore(syscall.SIGHUP)
	asked := make(chan os.Signal, 1)
	signal.Notify(asked, syscall.SIGTERM, syscall.SIGINT)
	go func() { k.cancelAndLeave(fmt.Sprint("its keeper got a signal: ", <-asked), stateDir) }()
}

// leaveWhenUnreachable ends an idle keeper whose socket has been deleted, alone or
// with its directory.
func (k *Keeper) leaveWhenUnreachable(stateDir *os.File) {
	<-k.drained
	for {
		var socket unix.Stat_t
		if err := unix.Fstatat(int(stateDir.Fd()), wire.SocketName, &socket, 0); errors.Is(err, unix.ENOENT) {
			k.leave(stateDir)
			return
		}
		time.Sleep(time.Minute)
	}
}

func (k *Keeper) cancelAndLeave(cause string, stateDir *os.File) {
	k.mu.Lock()
	k.stop(wire.Stop{State: "cancelled", Cause: cause}, syscall.SIGTERM, k.plan.Grace)
	k.mu.Unlock()
	k.leave(stateDir)
}

// leave lets any manager that is connected take the record, and otherwise writes
// down what the next one needs for it.
func (k *Keeper) leave(stateDir *os.File) {
	defer k.Close()
	k.mu.Lock()
	for !k.isClosed && (!k.step.Drained || len(k.followers) > 0) {
		k.changed.Wait()
	}
	ending, isDismissed := wire.Ending{Version: wire.Version, Step: k.step}, k.isClosed
	for _, t := range k.started {
		ending.Tasks = append(ending.Tasks, t.state)
	}
	k.mu.Unlock()
	if stateDir == nil || isDismissed {
		return
	}
	if err := writeEnding(stateDir, ending); err != nil {
		_, _ = os.Stderr.WriteString("it had to exit, and could not save how the step ended: " + err.Error() + "\n")
	}
}

// writeEnding waits for the disk, since the node may be shutting down.
func writeEnding(stateDir *os.File, ending wire.Ending) error {
	fd, err := unix.Openat(int(stateDir.Fd()), wire.EndingName, unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), wire.EndingName)
	return errors.Join(json.NewEncoder(file).Encode(ending), file.Sync(), file.Close(), stateDir.Sync())
}
