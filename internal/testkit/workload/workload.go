// Package workload turns a test binary into the tasks that its tests need, since
// the kernel lab has no other programs to speak of.
package workload

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const marker = "-jobstep-workload"

// Command returns a command that does the actions in order:
//
//	touch=MIB        keep that much anonymous memory
//	share=MIB:PATH   map a file of that size, and touch it all
//	huge=MIB         keep that much in explicit huge pages
//	write=MIB:PATH   write a file
//	spin=DURATION    use that much CPU time, in user mode
//	daemon=A+B       do actions in a grandchild of another session, whose parent exits
//	run=A+B          do actions in a child, and wait for it
//	noreap           ignore SIGCHLD, so that children's usage reaches no parent
//	print=TEXT       print a line; "ready" by custom
//	trap             print the number of each SIGUSR1 or SIGTERM instead of dying
//	until-usr1       print the pid, and wait for SIGUSR1
//	flock=N          take a flock of kind N on descriptor 3
//	input            read stdin to its end
//	sleep[=DURATION] by default for an hour
//	exit=STATUS
//
// The binary's TestMain must call [Main] first.
func Command(actions ...string) *exec.Cmd {
	self, err := os.Executable()
	cmd := exec.Command(self, append([]string{marker}, actions...)...)
	cmd.Err = err
	return cmd
}

// Main returns at once unless the process was started by [Command].
func Main() {
	if len(os.Args) < 2 || os.Args[1] != marker {
		return
	}
	for _, action := range os.Args[2:] {
		name, argument, _ := strings.Cut(action, "=")
		if err := do(name, argument); err != nil {
			fmt.Fprintf(os.Stderr, "workload: %s: %v\n", action, err)
			os.Exit(99)
		}
	}
	syscall.Exit(0) // os.Exit(0) lingers for a second under the race detector
}

func do(name, argument string) error {
	number, _ := strconv.Atoi(strings.Split(argument, ":")[0])
	duration, _ := time.ParseDuration(argument)
	switch name {
	case "touch":
		memory, err := unix.Mmap(-1, 0, number<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_POPULATE)
		// Under pressure the kernel may leave pages out, and since Linux 6.12 drop those that hold only zeros.
		for i := 0; i < len(memory); i += os.Getpagesize() {
			memory[i] = 1
		}
		return err
	case "huge":
		_, err := unix.Mmap(-1, 0, number<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_POPULATE|unix.MAP_HUGETLB)
		return err
	case "share":
		_, path, _ := strings.Cut(argument, ":")
		return mapFile(path, number)
	case "write":
		_, path, _ := strings.Cut(argument, ":")
		return writeFile(path, number)
	case "spin":
		spin(duration)
	case "daemon":
		return child("orphan=" + argument).Run()
	case "orphan":
		cmd := child(strings.Split(argument, "+")...)
		cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
		return cmd.Start()
	case "run":
		if err := child(strings.Split(argument, "+")...).Run(); !errors.Is(err, syscall.ECHILD) {
			return err
		}
	case "noreap":
		signal.Ignore(syscall.SIGCHLD)
	case "print":
		fmt.Println(argument)
	case "trap":
		trap()
	case "until-usr1":
		signals := make(chan os.Signal, 1)
		signal.Notify(signals, syscall.SIGUSR1)
		fmt.Println(os.Getpid())
		<-signals
	case "flock":
		return unix.Flock(3, number)
	case "input":
		_, err := io.Copy(io.Discard, os.Stdin)
		return err
	case "sleep":
		if argument == "" {
			duration = time.Hour
		}
		time.Sleep(duration)
	case "exit":
		syscall.Exit(number)
	default:
		return fmt.Errorf("unknown action %q", name)
	}
	return nil
}

func child(actions ...string) *exec.Cmd {
	cmd := Command(actions...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd
}

func writeFile(path string, mebibytes int) error {
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	defer f.Close()
	block := make([]byte, 1<<20)
	for ; mebibytes > 0 && err == nil; mebibytes-- {
		_, err = f.Write(block)
	}
	return err
}

func mapFile(path string, mebibytes int) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = unix.Mmap(int(f.Fd()), 0, mebibytes<<20, unix.PROT_READ, unix.MAP_SHARED|unix.MAP_POPULATE)
	return err
}

var sink uint64

func spin(duration time.Duration) {
	used := func() time.Duration {
		var now unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now)
		return time.Duration(now.Nano())
	}
	for end := used() + duration; used() < end; {
		x := sink
		for range 1 << 24 { // reading the clock is system time
			x = x*3 + 1
		}
		sink = x
	}
}

func trap() {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGUSR1, syscall.SIGTERM)
	go func() {
		for s := range signals {
			fmt.Printf("%d\n", s)
		}
	}()
}
