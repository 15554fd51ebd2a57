// Stepattach attaches to a running job step: it shows the tasks' output, passes
// input to them, and exits with their status. It takes sattach's flags, and
// speaks to Slurm or, with --connect, to a manager that embeds package native.
//
// Usage:
//
//	stepattach [options] JOB[.STEP]
//	stepattach --list [JOB]
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/attach/slurm"
)

func main() { os.Exit(run(os.Args[1:])) }

func run(args []string) int {
	// A write to a closed pipe and a read from the background then return
	// errors, where they would kill or stop us with the terminal still raw.
	signal.Ignore(syscall.SIGPIPE, syscall.SIGTTIN)

	console := newConsole(os.Stdout, os.Stderr)
	failure := failureStatus(os.Getenv("SLURM_EXIT_ERROR"), console)
	opts, err := parseOptions(args)
	if err != nil {
		console.fail(fmt.Errorf("%w (see --help)", err))
		return failure
	}
	console.quiet = opts.quiet

	ctx, stop := withSignals(context.Background())
	defer stop()
	status, err := execute(ctx, opts, console)
	var caught caughtSignal
	switch {
	case errors.As(context.Cause(ctx), &caught):
		return 128 + int(caught)
	case err == nil:
		return status
	}
	console.fail(err)
	if errors.As(err, new(brokenPipe)) {
		return 128 + int(syscall.SIGPIPE)
	}
	return max(status, failure)
}

// failureStatus returns the exit status for stepattach's own errors.
func failureStatus(setting string, console *console) int {
	setting = strings.TrimSpace(setting)
	if setting == "" {
		return 1
	}
	status, err := strconv.ParseUint(setting, 10, 8)
	if err != nil || status == 0 {
		console.fail(fmt.Errorf("SLURM_EXIT_ERROR is %.40q; want 1 to 255, so using 1", setting))
		return 1
	}
	return int(status)
}

// execute returns the highest task status, and whatever makes it doubtful.
func execute(ctx context.Context, opts *options, console *console) (int, error) {
	switch {
	case opts.help:
		return 0, console.print(help)
	case opts.usage:
		return 0, console.print(usage)
	case opts.version:
		return 0, console.print("stepattach " + version() + "\n")
	}
	messages := startMessages(console, opts.verbose)
	defer messages.finish()
	backend, err := openBackend(ctx, opts, messages)
	if err != nil {
		return 0, err
	}
	finder := finder{backend: backend, opts: opts, messages: messages}
	switch {
	case opts.list:
		return 0, printSteps(ctx, backend.(attach.Lister), opts, console)
	case opts.layout:
		return 0, printLayout(ctx, finder, opts, console)
	}
	return watch(ctx, finder, opts, console, messages.logger)
}

// longestLaunchWait is for --wait, which finds a step so early that some nodes
// may not have started it.
const longestLaunchWait = 10 * time.Second

func openBackend(ctx context.Context, opts *options, messages *messageQueue) (attach.Backend, error) {
	if len(opts.connect) == 0 {
		return slurm.OpenContext(ctx, slurm.Config{
			Protocol: opts.slurmProtocol, BufferSize: opts.bufferLimit, Waiting: messages.waiting, Logger: messages.logger,
			LaunchWait: min(opts.wait/2, longestLaunchWait),
		})
	}
	cfg := native.Config{Addresses: opts.connect, Lossless: opts.lossless, Timeout: opts.timeout, Logger: messages.logger}
	if opts.tls != (tlsOptions{}) {
		var err error
		if cfg.TLS, err = native.LoadTLS(opts.tls.cert, opts.tls.key, opts.tls.ca); err != nil {
			return nil, fmt.Errorf("%w (see --tls-cert, --tls-key and --tls-ca)", err)
		}
		cfg.TLS.ServerName = opts.tls.serverName
	}
	return native.NewBackend(cfg)
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

// exitWait is how long a signal leaves for detaching.
const exitWait = 2 * time.Second

// A caughtSignal is the cause of a context that a signal ended.
type caughtSignal syscall.Signal

func (s caughtSignal) Error() string { return syscall.Signal(s).String() }

// withSignals catches each signal that would end the program, so that it
// detaches and restores the terminal first. One that nohup ignores stays ignored.
func withSignals(parent context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(parent)
	signals := make(chan os.Signal, 1)
	for _, sig := range []os.Signal{
		syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGABRT,
		syscall.SIGILL, syscall.SIGTRAP, syscall.SIGBUS, syscall.SIGFPE, syscall.SIGSEGV, syscall.SIGSYS,
	} {
		if !signal.Ignored(sig) {
			signal.Notify(signals, sig)
		}
	}
	go func() {
		select {
		case sig := <-signals:
			cancel(caughtSignal(sig.(syscall.Signal)))
			// Whatever is blocked, a signal must end the program.
			time.Sleep(exitWait)
			os.Exit(128 + int(sig.(syscall.Signal)))
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}
