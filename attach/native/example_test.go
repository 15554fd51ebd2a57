package native_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/native"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	ctx, id := context.Background(), jobstep.MustStepID("42.0")
	dir, err := os.MkdirTemp("", "attach")
	check(err)
	defer os.RemoveAll(dir)
	addr := "unix:" + dir + "/socket"

	// The manager runs a task.
	server, err := native.NewServer(native.ServerConfig{})
	check(err)
	defer server.Close()
	step, err := server.AddStep(id, native.StepConfig{TaskIDs: []int{0}, UID: uint32(os.Getuid())})
	check(err)
	_, err = server.Listen(addr)
	check(err)
	cmd := exec.Command("sh", "-c", `read name; echo "hello, $name"; exit 3`)
	task, err := step.Connect(0, cmd, native.TaskConfig{})
	check(err)
	check(cmd.Start())
	task.Started(cmd.Process)
	go func() {
		_ = cmd.Wait()
		check(task.Exited(ctx, attach.StatusOf(cmd.ProcessState.Sys().(syscall.WaitStatus))))
	}()

	// A viewer, usually in another process, attaches to it.
	backend, err := native.NewBackend(native.Config{Addresses: []string{addr}})
	check(err)
	session, err := attach.Open(ctx, backend, id, attach.Config{})
	check(err)
	defer session.Close()
	check(session.WriteInput(ctx, []byte("world\n")))
	result, err := session.Copy(ctx, attach.CopyConfig{Stdout: os.Stdout, Label: true})
	check(err)
	fmt.Println("status", result.ExitCode())
	// Output:
	// 0: hello, world
	// status 3
}
