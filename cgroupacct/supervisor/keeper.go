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
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/cgroupacct/internal/statedir"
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
	reaped    chan struct{} // nil unless this manager started the process; closed when status is set
	status    string        // "" if the manager ignores SIGCHLD
	// Without a state directory, connections go through door, and last words to log.
	door, log *os.File
}

// follow makes the keeper's frames events of the step, unless that is nil. planned is closed once the
// keeper has told all that went before, and has its plan.
func (k *keeperLink) follow(step *Step) (planned <-chan struct{}, err error) {
	send := func(life.Event) {}
	if step != nil {
		send = step.send
	}
	heard := make(chan struct{})
	hasHeard := sync.OnceFunc(func() { close(heard) })
	client, err := wire.Dial(k.dial, wire.Follower{
		Task: func(task wire.TaskState) { send(life.TaskNews(task)) },
		Step: func(state wire.StepState) {
			if send(life.StepNews(state)); state.Planned {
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
		send(life.KeeperGone{})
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

// birth is what a keeper's process is started with. Only id is required.
type birth struct {
	id    jobstep.StepID
	files keeper.Files
	dir   *statedir.Dir
	enter func() error // as in spawn.Keeper
	place func(ctx context.Context, pid int) error
}

// spawn starts a keeper process. After an error, dismiss ends any that there is.
func (k *keeperLink) spawn(ctx context.Context, from *program, b birth, step *Step) error {
	pid, err := k.startProcess(ctx, from, b, step)
	if err != nil {
		return fmt.Errorf("start the keeper: %w", err)
	}
	k.process, _ = proc.Identify(pid)
	k.reaped = make(chan struct{})
	go func() {
		defer close(k.reaped)
		proc.AwaitExit(pid)
		child, _ := os.FindProcess(pid) // which never fails on Linux
		if state, err := child.Wait(); err == nil {
			k.status = state.String()
		}
	}()
	if b.place != nil {
		if err := b.place(ctx, pid); err != nil {
			return err
		}
	}

	// A manager's program that does not know its role may run on and never answer.
	ctx, cancel := context.WithTimeout(ctx, 6*keeperPatience)
	defer cancel()
	if _, err := k.client.Follow(ctx, 0); err != nil {
		return fmt.Errorf("%s did not answer as a keeper; it must be step-keeper, or call supervisor.KeepIfAsked first in main: %w", from.path, err)
	}
	return nil
}

// startProcess makes the first connection before the keeper, so one whose manager dies just
// then finds that closed, and exits. It keeps none of the keeper's ends, or our connection
// would outlast a keeper that dies at once.
func (k *keeperLink) startProcess(ctx context.Context, from *program, b birth, step *Step) (pid int, err error) {
	door, keepersDoor, err := socketPair()
	if err != nil {
		return 0, err
	}
	defer keepersDoor.Close()
	given := keeper.Handover{Files: b.files}
	var log *os.File
	if b.dir == nil {
		k.door, k.dial = door, k.dialThroughDoor
		k.log, err = logInMemory()
		log = k.log
	} else {
		var errs [3]error
		given.Listener, errs[0] = b.dir.Listen()
		given.StateDir, errs[1] = b.dir.Reopen()
		log, errs[2] = b.dir.CreateLog()
		k.dial, err = b.dir.Dial, errors.Join(errs[:]...)
		for _, file := range []*os.File{door, given.Listener, given.StateDir, log} {
			defer file.Close()
		}
	}
	if err != nil {
		return 0, err
	}
	args, err := given.Send(b.id.String(), door)
	if err != nil {
		return 0, err
	}
	if _, err := k.follow(step); err != nil {
		return 0, err
	}
	return from.start(ctx, args, log, keepersDoor, b.enter)
}

func logInMemory() (*os.File, error) {
	fd, err := unix.MemfdCreate("keeper.log", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	return os.NewFile(uintptr(fd), "keeper.log"), nil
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
	if err := spawn.SendFiles(k.door, theirs); err != nil {
		return nil, errors.Join(err, ours.Close())
	}
	return ours, nil
}

// startInProcess runs the keeper's code inside the manager.
func (k *keeperLink) startInProcess(children *ownChildren, files keeper.Files, step *Step) error {
	var errs []error
	for _, file := range []**os.File{&files.Stdin, &files.Stdout, &files.Stderr} {
		if *file != nil {
			fd, err := unix.FcntlInt((*file).Fd(), unix.F_DUPFD_CLOEXEC, 3)
			*file, errs = os.NewFile(uintptr(fd), (*file).Name()), append(errs, err)
		}
	}
	k.inProcess = keeper.New(children, files)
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
	_, err := k.client.Follow(context.Background(), 0)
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
	pid, err := k.client.Follow(ctx, 0)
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
		death.Status = k.status
	default:
	}
	death.LastWords = k.lastWords(dir)
	return death
}

func (k *keeperLink) awaitDeath(ctx context.Context) (isDead bool) {
	if k.reaped != nil {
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
