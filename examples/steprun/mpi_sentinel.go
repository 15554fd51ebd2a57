package main

import (
	"fmt"
	"io"
	"os"
	"os/exec"
)

// startSentinel starts a shell that sends the requests to the launcher if steprun dies before it
// has called dismiss. Without -K, srun lets the other tasks wait for ever for one that is killed.
func startSentinel(launcher *os.File, requests ...string) (dismiss func(), err error) {
	// Slurm's signals reach every process of a task.
	const script = `trap '' HUP INT QUIT TERM USR1 USR2; read -r dismissed || for request; do echo "$request" >&3; read -r reply <&3; done`
	cmd := exec.Command("/bin/sh", append([]string{"-c", script, "steprun-sentinel"}, requests...)...)
	cmd.ExtraFiles = []*os.File{launcher}
	alive, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return func() {}, fmt.Errorf("the other nodes will not hear if this steprun is killed: %w", err)
	}
	return func() {
		_, _ = io.WriteString(alive, "\n") // it may have been killed
		_ = cmd.Wait()
	}, nil
}
