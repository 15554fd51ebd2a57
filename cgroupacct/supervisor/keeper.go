package supervisor

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/kept"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/statedir"
	"github.com/jobstep/jobstep/internal/stdio"
	"github.com/jobstep/jobstep/internal/syncx"
	"golang.org/x/sys/unix"
)

// keeperPatience is how long a keeper may take over what it does at once.
const keeperPatience = 10 * time.Second

// keeperLink is the effects' hold on a step's keeper, wherever that runs. The zero
// value is that of a step without one.
type keeperLink struct {
	dial    func() (io.ReadWriteCloser, error)
	client  *wire.Client
	process proc.Process // zero if it runs in the manager, or is not known

	inProcess *keeper.Keeper
	child     *exec.Cmd     // nil unless this manager started the process
	reaped    chan struct{} // closed when child has its state
	// Without a state directory, connections go through door, and last words to log.
	door, log *os.File
}

// follow makes the keeper's frames events of the step. planned is closed once the
// keeper has told all that went before, and has its plan.
func (k *keeperLink) follow(step *Step) (planned <-chan struct{}, err error) {
	heard := make(chan struct{})
	hasHeard := sync.OnceFunc(func() { close(heard) })
	client, err := wire.Dial(k.dial, wire.Follower{
		Task: func(task wire.TaskState) { step.send(life.TaskNews(task)) },
		Step: func(state wire.StepState) {
			if step.send(life.StepNews(state)); state.Planned {
				hasHeard()
			}
		},
	})
	if err != nil {
		return nil, err
	}
	k.client = client
	go func() {
		<-client.Done()
		step.send(life.KeeperGone{})
	}()
	return heard, nil
}

func (k *keeperLink) isGone() bool {
	if k.client == nil {
		return true
	}
	select {
	case <-k.client.Done():
		return true
	default:
		return false
	}
}

// spawn starts a keeper process. Its first connection is made before it is, so a
// keeper whose manager dies just then finds that closed, and exits.
func (k *keeperLink) spawn(ctx context.Context, from *program, in kept.Step, dir *statedir.Dir, files keeper.Files, step *Step) error {
	door, state, log, err := k.openKeepersEnds(dir)
	closeKeepersEnds := func() {
		_, _ = door.Close(), state.Close()
		if dir != nil {
			_ = log.Close()
		}
	}
	defer closeKeepersEnds()
	if err == nil {
		_, err = k.follow(step)
	}
	if err != nil {
		return fmt.Errorf("start the keeper: %w", err)
	}
	cmd := from.command(keeper.Arguments(step.id.String(), door, state, files))
	cmd.Stderr = log
	if err := in.StartKeeper(ctx, cmd); err != nil {
		return err
	}
	closeKeepersEnds() // or our connection would outlast a keeper that dies at once
	k.process, _ = proc.Identify(cmd.Process.Pid)
	k.child, k.reaped = cmd, make(chan struct{})
	go func() {
		defer close(k.reaped)
		proc.AwaitExit(cmd.Process.Pid)
		_ = cmd.Wait()
	}()

	// A manager's program that does not know its role may run on and never answer.
	ctx, cancel := context.WithTimeout(ctx, 6*keeperPatience)
	defer cancel()
	if _, err := k.client.Follow(ctx, false); err != nil {
		return fmt.Errorf("%s did not answer as a keeper; it must be step-keeper, or call supervisor.KeepIfAsked first in main: %w", from.path, err)
	}
	return nil
}

// openKeepersEnds returns what it has opened even beside an error.
func (k *keeperLink) openKeepersEnds(dir *statedir.Dir) (door, state, log *os.File, err error) {
	if dir != nil {
		k.dial = dir.Dial
		door, doorErr := dir.Listen()
		state, stateErr := dir.Reopen()
		log, logErr := dir.CreateLog()
		return door, state, log, errors.Join(doorErr, stateErr, logErr)
	}
	k.dial = k.dialThroughDoor
	fd, err := unix.MemfdCreate("keeper.log", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, nil, nil, os.NewSyscallError("memfd_create", err)
	}
	k.log = os.NewFile(uintptr(fd), "keeper.log")
	k.door, door, err = socketPair()
	return door, nil, k.log, err
}

func socketPair() (ours, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "keeper"), os.NewFile(uintptr(fds[1]), "manager"), nil
}

// dialThroughDoor hands the keeper one end of a new connection.
func (k *keeperLink) dialThroughDoor() (io.ReadWriteCloser, error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	err = stdio.WithDescriptor(k.door, func(door int) error {
		return stdio.WithDescriptor(theirs, func(fd int) error {
			return os.NewSyscallError("sendmsg", unix.Sendmsg(door, []byte{0}, unix.UnixRights(fd), nil, unix.MSG_NOSIGNAL))
		})
	})
	if err != nil {
		return nil, errors.Join(err, ours.Close())
	}
	return ours, nil
}

// startInProcess runs the keeper's code inside the manager.
func (k *keeperLink) startInProcess(in *cgroupacct.Step, hasCgroups bool, files keeper.Files, step *Step) error {
	var errs []error
	for _, file := range []**os.File{&files.Stdin, &files.Stdout, &files.Stderr} {
		if *file != nil {
			fd, err := unix.FcntlInt((*file).Fd(), unix.F_DUPFD_CLOEXEC, 3)
			*file, errs = os.NewFile(uintptr(fd), (*file).Name()), append(errs, err)
		}
	}
	k.inProcess = keeper.New(&ownChildren{step: in, hasCgroups: hasCgroups}, files)
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("copy the standard streams: %w", err)
	}
	k.dial = func() (io.ReadWriteCloser, error) {
		ours, theirs := net.Pipe()
		go k.inProcess.Serve(theirs)
		return ours, nil
	}
	if _, err := k.follow(step); err != nil {
		return err
	}
	_, err := k.client.Follow(context.Background(), false)
	return err
}

// provesKeeperGone tells that apart from a failure of the manager's own, such as a
// lack of descriptors, for which no job may be killed.
func provesKeeperGone(dialErr error) bool {
	return errors.Is(dialErr, syscall.ECONNREFUSED) || errors.Is(dialErr, fs.ErrNotExist) || errors.Is(dialErr, syscall.EPIPE)
}

// reconnect returns once the keeper has told all that it knows, or has proved dead.
func (k *keeperLink) reconnect(ctx context.Context, dir *statedir.Dir, state life.Saved, step *Step) (deposit []byte, err error) {
	ctx, cancel := context.WithTimeout(ctx, keeperPatience)
	defer cancel()
	k.dial = dir.Dial
	if state.Boot == step.effects.sup.boot {
		k.process = state.Keeper
	}
	planned, err := k.follow(step)
	if err != nil {
		// A keeper that is exiting gets the time to.
		if provesKeeperGone(err) && k.awaitDeath(ctx) {
			return nil, nil
		}
		return nil, fmt.Errorf("its keeper cannot be reached: %w", err)
	}
	pid, err := k.client.Follow(ctx, false)
	if err == nil {
		k.process, _ = proc.Identify(pid) // its connection tells whether it has ended
		select {
		case <-planned:
		case <-k.client.Done(): // as a keeper does that never got its plan
		case <-ctx.Done():
		}
		deposit, err = k.client.Deposited(ctx)
	}
	if errors.Is(err, wire.ErrGone) {
		<-k.client.Done()
		return nil, nil
	}
	if err = errors.Join(err, ctx.Err()); err != nil {
		return nil, fmt.Errorf("its keeper does not answer: %w", err)
	}
	return deposit, nil
}

// freezeBriefly is a [kept.Freezer]. The keeper thaws the step if the manager dies.
func (k *keeperLink) freezeBriefly() (thaw func(), ok bool) {
	hold := func(on bool) error {
		ctx, cancel := context.WithTimeout(context.Background(), keeperPatience)
		defer cancel()
		return k.client.Do(ctx, wire.Request{Op: wire.OpHold, On: on})
	}
	if k.isGone() {
		return nil, false
	}
	return func() { _ = hold(false) }, hold(true) == nil // a hold also ends by itself
}

// dismiss returns once the keeper has gone, as it must before its cgroup can.
// One that is taken for dead, and yet has its connection, is killed at once.
func (k *keeperLink) dismiss(isTakenForDead bool, dir *statedir.Dir) (death life.Death) {
	isSilent := isTakenForDead && !k.isGone()
	ctx, cancel := context.WithTimeout(context.Background(), keeperPatience)
	defer cancel()
	if !k.isGone() && !isSilent {
		_ = k.client.Do(ctx, wire.Request{Op: wire.OpExit}) // it is killed otherwise
	}
	if k.inProcess != nil {
		k.close()
		return death
	}
	if isSilent || !k.awaitDeath(ctx) {
		ctx, cancel := context.WithTimeout(context.Background(), keeperPatience)
		defer cancel()
		_ = k.process.Signal(syscall.SIGKILL)
		k.awaitDeath(ctx)
	}
	select {
	case <-k.reaped:
		if k.child.ProcessState != nil { // unless the manager ignores SIGCHLD
			death.Status = k.child.ProcessState.String()
		}
	default:
	}
	death.LastWords = k.lastWords(dir)
	return death
}

func (k *keeperLink) awaitDeath(ctx context.Context) (isDead bool) {
	if k.child != nil {
		select {
		case <-k.reaped:
			return true
		case <-ctx.Done():
			return false
		}
	}
	pause := syncx.Backoff{Max: 20 * time.Millisecond}
	for k.process.Pid != 0 && !errors.Is(k.process.Check(), syscall.ESRCH) {
		if err := pause.Wait(ctx); err != nil {
			return false
		}
	}
	return true
}

// lastWords returns the first line of the keeper's stderr, which names a crash's cause.
func (k *keeperLink) lastWords(dir *statedir.Dir) string {
	log := k.log
	if dir != nil {
		log = dir.OpenLog()
		defer log.Close()
	}
	if log == nil {
		return ""
	}
	line, _ := bufio.NewReader(io.NewSectionReader(log, 0, 300)).ReadString('\n')
	return strings.ToValidUTF8(strings.TrimSpace(line), "?")
}

// close leaves a keeper process to run on, unless it has no state directory.
func (k *keeperLink) close() {
	if k.client != nil {
		k.client.Close()
	}
	if k.inProcess != nil {
		k.inProcess.Close()
	}
	_ = k.door.Close()
	_ = k.log.Close()
}
