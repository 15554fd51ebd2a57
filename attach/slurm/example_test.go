package slurm_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/slurm"
)

// This does what "sattach --label 42.0" does, without touching the tasks' stdin.
func Example() {
	ctx := context.Background()
	backend, err := slurm.Open(slurm.Config{})
	if err != nil {
		log.Fatal(err)
	}
	session, err := attach.Open(ctx, backend, jobstep.MustStepID("42.0"), attach.Config{ReadOnly: true})
	if err != nil {
		log.Fatal(err)
	}
	defer session.Close()
	result, err := session.Copy(ctx, attach.CopyConfig{Stdout: os.Stdout, Stderr: os.Stderr, Label: true})
	fmt.Println(result.ExitCode(), result.Err(), err)
}

func ExampleOpen_unsupportedCluster() {
	conf, err := jobstep.ParseConf("slurm.conf", strings.NewReader("SlurmctldHost=ctl\nAuthType=auth/none\n"))
	if err != nil {
		log.Fatal(err)
	}
	_, err = slurm.Open(slurm.Config{Conf: conf})
	fmt.Println(err)
	// Output:
	// slurm: slurm.conf:2: AuthType: only auth/munge and auth/slurm are implemented, not "auth/none"; use sattach on this cluster
}
