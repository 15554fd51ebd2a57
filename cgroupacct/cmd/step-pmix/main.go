package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/pmi"
)

// keeper is the connection to the step's keeper. Package pmi has the protocol.
type keeper struct {
	*pmi.PMIxConn
	noted  chan struct{}
	fenced chan []byte
}

func main() {
	if len(os.Args) != 2 || os.Args[1] != pmi.PMIxFlag {
		fmt.Fprintln(os.Stderr, "step-pmix: this program is started by a step's keeper; see supervisor.Config.PMIx")
		os.Exit(2)
	}
	// Signals to the step reach us too, and the ranks need us throughout their grace.
	signal.Notify(make(chan os.Signal, 1))
	syscall.CloseOnExec(pmi.Descriptor)
	k := &keeper{pmi.NewPMIxConn(os.NewFile(pmi.Descriptor, "keeper")), make(chan struct{}, 1), make(chan []byte, 1)}
	if err := k.run(); err != nil {
		_ = k.Send(pmi.PMIxMessage{Kind: pmi.PMIxError, Text: err.Error()}) // there is nobody else to tell
		os.Exit(1)
	}
}

// run returns when the keeper has no more use for us.
func (k *keeper) run() error {
	setup, err := k.Receive()
	if err != nil {
		return err
	}
	var layout pmi.Layout
	if err := json.Unmarshal(setup.Data, &layout); err != nil {
		return err
	}
	dir := setup.Text
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := k.serve(layout, dir); err != nil {
		return err
	}
	for {
		message, err := k.Receive()
		switch {
		case err != nil:
			return nil // the end of the connection is the order to exit
		case message.Kind == pmi.PMIxNoted:
			k.noted <- struct{}{}
		case message.Kind == pmi.PMIxFence:
			k.fenced <- message.Data
		}
	}
}
