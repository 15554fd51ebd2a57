package main

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
)

// launcher is a [supervisor.Exchange] through the PMI-1 server of whatever started the
// stepruns, such as srun --mpi=pmi2. Each steprun is one of its ranks.
//
// A round is a barrier, with each part in keys. Keys show only after a barrier, so
// what cannot wait for one is a published name, which the others look up from time to time.
type launcher struct {
	*pmiClient
	rank, size int
	store      string // the launcher's name for its keys

	// entered is the last round whose barrier we have joined, which must not happen twice.
	// With -state it is also in the file at enteredPath.
	entered     int
	enteredPath string
	// isUnheard means that our failure could not be published, as by a launcher without names.
	isUnheard bool
}

const (
	// Slurm offers values of 1,024 bytes, but takes no longer a line.
	valueSize = 720
	// meeting is the round in which the stepruns learn of each other.
	meeting = -1

	failedName = "steprun-failed"
	// leavingPatience is how long a step that has failed waits for the other nodes' records.
	leavingPatience = 10 * time.Second
)

func enteredPath(stateDir string) string { return filepath.Join(stateDir, "mpi-round") }

func hasJoined(stateDir string) bool {
	_, err := os.Lstat(enteredPath(stateDir))
	return !errors.Is(err, fs.ErrNotExist)
}

func openLauncher(ctx context.Context, stateDir string, resumes bool) (*launcher, error) {
	l := new(launcher)
	var fd int
	_, err := fmt.Sscan(os.Getenv("PMI_FD")+" "+os.Getenv("PMI_RANK")+" "+os.Getenv("PMI_SIZE"), &fd, &l.rank, &l.size)
	if err != nil || l.rank < 0 || l.rank >= l.size || l.size > 65536 {
		return nil, errors.New("PMI_FD, PMI_RANK and PMI_SIZE must be a descriptor and a rank among at most 65,536")
	}
	if _, err := syscall.Getpeername(fd); err != nil {
		return nil, fmt.Errorf("descriptor %d is no connected socket: %w", fd, err)
	}
	syscall.CloseOnExec(fd)
	l.pmiClient = newPMIClient(os.NewFile(uintptr(fd), "PMI_FD"))
	if stateDir != "" {
		l.enteredPath = enteredPath(stateDir)
	}
	if resumes {
		err = l.readEntered()
	} else {
		err = l.require(ctx, "cmd=init pmi_version=1 pmi_subversion=1", "response_to_init")
	}
	if err != nil {
		return nil, err
	}
	reply, err := l.ask(ctx, "cmd=get_my_kvsname", "my_kvsname")
	l.store = reply["kvsname"]
	return l, err
}

// readEntered reads a link, since that is replaced whole or not at all.
func (l *launcher) readEntered() error {
	number, err := os.Readlink(l.enteredPath)
	if err == nil {
		l.entered, err = strconv.Atoi(number)
	}
	return err
}

func (l *launcher) writeEntered() error {
	if l.enteredPath == "" {
		return nil
	}
	next := l.enteredPath + ".new"
	_ = os.Remove(next) // that of a steprun which was killed just here
	return errors.Join(os.MkdirAll(filepath.Dir(next), 0o700), os.Symlink(strconv.Itoa(l.entered), next), os.Rename(next, l.enteredPath))
}

func (l *launcher) require(ctx context.Context, request, replyKind string) error {
	reply, err := l.ask(ctx, request, replyKind)
	if err == nil && !reply.isSuccess() {
		return fmt.Errorf("the launcher refuses %.40q: %w", request, supervisor.ErrNodeLost)
	}
	return err
}

func (l *launcher) exchange(ctx context.Context, round supervisor.Round) (parts [][]byte, err error) {
	switch {
	case round.Need == l.size:
		return l.barrier(ctx, round.Number, round.Part)
	case round.Need == 0 && round.Number == 0:
		return nil, l.publishFailure(ctx, round.Part)
	case round.Need == 0:
		return nil, l.publish(ctx, leftName(round.Number), round.Part)
	}
	// The supervisor does not ask which node's the part is.
	parts = make([][]byte, l.size)
	parts[0], err = l.awaitName(ctx, failedName, l.pollInterval())
	return parts, err
}

func doneName(rank int) string  { return fmt.Sprint("steprun-done-", rank) }
func leftName(round int) string { return fmt.Sprint("steprun-left-", round) }

// pollInterval keeps all nodes together at about 200 lookups of a name in a second.
func (l *launcher) pollInterval() time.Duration {
	return max(250*time.Millisecond, time.Duration(l.size)*5*time.Millisecond)
}

// meet returns each steprun's part, before there is a step.
func (l *launcher) meet(ctx context.Context, part []byte) ([][]byte, error) {
	return l.barrier(ctx, meeting, part)
}

func (l *launcher) barrier(ctx context.Context, round int, part []byte) ([][]byte, error) {
	// The end of a barrier that is repeated may have gone to a steprun that was killed.
	mayBeOver := l.entered == round
	if !mayBeOver {
		if err := l.enter(ctx, round, part); err != nil {
			return nil, err
		}
	}
	for ticks := time.Tick(l.pollInterval()); ; {
		select {
		case <-l.released:
			mayBeOver = true
		case <-ticks:
			if left, err := l.lookUp(ctx, leftName(round)); err != nil || left != nil {
				return slices.Repeat([][]byte{left}, l.size), err
			}
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		if !mayBeOver {
			continue
		}
		if parts, err := l.getParts(ctx, round); err != nil || parts != nil {
			return parts, err
		}
	}
}

var encoding = base64.RawURLEncoding // which has no byte that means something to PMI

func (l *launcher) key(round, rank, piece int) string {
	return fmt.Sprintf("kvsname=%s key=steprun.%d.%d.%d", l.store, round, rank, piece)
}

// enter puts the part in pieces, of which the last ends with a dot.
func (l *launcher) enter(ctx context.Context, round int, part []byte) error {
	text := append(encoding.AppendEncode(nil, part), '.')
	for piece, value := range slices.Collect(slices.Chunk(text, valueSize)) {
		if err := l.require(ctx, fmt.Sprintf("cmd=put %s value=%s", l.key(round, l.rank, piece), value), "put_result"); err != nil {
			return err
		}
	}
	l.entered = round
	warn(l.writeEntered()) // only -resume needs it
	_, err := l.ask(ctx, "cmd=barrier_in", noReply)
	return err
}

// getParts returns nil if some part is not there yet.
func (l *launcher) getParts(ctx context.Context, round int) ([][]byte, error) {
	parts := make([][]byte, l.size)
	for rank := range parts {
		var text []byte
		for piece := 0; len(text) == 0 || text[len(text)-1] != '.'; piece++ {
			reply, err := l.ask(ctx, "cmd=get "+l.key(round, rank, piece), "get_result")
			if err != nil || !reply.isSuccess() {
				return nil, err
			}
			text = append(text, reply["value"]...)
		}
		var err error
		if parts[rank], err = encoding.AppendDecode(nil, text[:len(text)-1]); err != nil {
			return nil, fmt.Errorf("the launcher has damaged the part of its task %d: %w", rank, supervisor.ErrNodeLost)
		}
	}
	return parts, nil
}

func (l *launcher) publishFailure(ctx context.Context, cause []byte) error {
	err := l.publish(ctx, failedName, cause)
	l.isUnheard = err != nil
	return err
}

// publish leaves a name that is there already as it is, since the first cause counts.
func (l *launcher) publish(ctx context.Context, name string, value []byte) error {
	if earlier, err := l.lookUp(ctx, name); err != nil || earlier != nil {
		return err
	}
	return l.require(ctx, publishRequest(name, value), "publish_result")
}

func publishRequest(name string, value []byte) string {
	const most = 180 // whose encoding fits in the 256 bytes of a port's name
	return "cmd=publish_name service=" + name + " port=" + encoding.EncodeToString(value[:min(len(value), most)])
}

// lookUp returns nil for a name that nobody has published.
func (l *launcher) lookUp(ctx context.Context, name string) ([]byte, error) {
	reply, err := l.ask(ctx, "cmd=lookup_name service="+name, "lookup_result")
	if err != nil || !reply.isSuccess() {
		return nil, err
	}
	return encoding.AppendDecode(nil, []byte(reply["port"]))
}

func (l *launcher) awaitName(ctx context.Context, name string, interval time.Duration) ([]byte, error) {
	for {
		if value, err := l.lookUp(ctx, name); err != nil || value != nil {
			return value, err
		}
		select {
		case <-time.After(interval):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// leave is steprun's last use of the launcher. What fails in it harms no record.
func (l *launcher) leave(host string, record supervisor.Record, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), leavingPatience)
	defer cancel()
	if left, _ := supervisor.Saved(filepath.Dir(l.enteredPath)); l.enteredPath != "" && len(left) > 0 {
		return // -resume goes on with it
	}
	_ = os.Remove(l.enteredPath)
	if record.Step.IsZero() {
		// No supervisor has told the others, who would wait for this node for ever.
		_ = l.publishFailure(ctx, fmt.Appendf(nil, "%s: %v", host, err))
	}
	if l.isUnheard {
		_, _ = l.ask(ctx, fmt.Sprint("cmd=abort exitcode=", exitStatus(record, err)), noReply)
		return
	}
	// Under srun -K, the first steprun to exit with a failure has the others killed.
	_ = l.publish(ctx, doneName(l.rank), []byte(host))
	if failure, _ := l.lookUp(ctx, failedName); failure != nil && record.State != jobstep.StepCompleted {
		for rank := 0; rank < l.size && ctx.Err() == nil; rank++ {
			_, _ = l.awaitName(ctx, doneName(rank), l.pollInterval()/5)
		}
	}
	_, _ = l.ask(ctx, "cmd=finalize", "finalize_ack")
}
