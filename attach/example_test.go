package attach_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
)

// exampleBackend stands in for native.NewBackend or slurm.Open.
func exampleBackend() attach.Backend {
	return scriptedBackend{oneNode(2, func(p player) {
		p.out(0, "conver")
		p.out(1, "diverged\n")
		p.out(0, "ged\n")
		p.exit(0, 0, attach.Status{Known: true})
		p.exit(0, 1, attach.Status{Known: true, Code: 3})
	})}
}

func ExampleSession_Copy() {
	ctx := context.Background()
	session, err := attach.Open(ctx, exampleBackend(), jobstep.MustStepID("42.0"), attach.Config{ReadOnly: true})
	if err != nil {
		log.Fatal(err)
	}
	defer session.Close()
	result, err := session.Copy(ctx, attach.CopyConfig{Stdout: os.Stdout, Stderr: os.Stderr, Label: true})
	fmt.Println(result.ExitCode(), result.Err(), err)
	// Output:
	// 1: diverged
	// 0: converged
	// 3 <nil> <nil>
}

func ExampleSession_Events() {
	ctx := context.Background()
	session, err := attach.Open(ctx, exampleBackend(), jobstep.MustStepID("42.0"), attach.Config{ReadOnly: true})
	if err != nil {
		log.Fatal(err)
	}
	defer session.Close()
	if _, err := session.Events(ctx, func(e attach.Event) {
		if e.Kind == attach.TaskExit {
			fmt.Println("task", e.Task.ID, e.Status)
		}
	}); err != nil {
		fmt.Println(err)
	}
	// Output:
	// task 0 exited with exit code 0
	// task 1 exited with exit code 3
}
