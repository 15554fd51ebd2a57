package slurm

import (
	"bufio"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/testkit/testbuf"
)

// Each of these tests shows a fault of sattach, and stepattach without it.

// hangTime is how long sattach is watched after stepattach has finished.
const hangTime = 5 * time.Second

func TestLabKilledTasks(t *testing.T) {
	inLab(t)
	s := launch(t, "-N2 -n2", `ulimit -c 0; echo ready; gate go; kill -SEGV $$`)
	ours, theirs := s.viewBoth(2)
	s.open("go")
	ours.fails("killed by signal 11")
	assert.Equal(t, 139, ours.wait())
	assert.Zero(t, theirs.wait())
}

func TestLabCancelledStepShowsSlurmsNotice(t *testing.T) {
	inLab(t)
	s := launch(t, "-N2 -n2", `echo ready; exec sleep 600`)
	ours, theirs := s.viewBoth(2)
	output(t, "scancel", strings.TrimSuffix(s.id, ".0"))
	ours.fails("killed by signal")
	assert.Contains(t, ours.stderr.String(), "CANCELLED")
	assert.Zero(t, theirs.wait())
}

func TestLabAnotherUsersStep(t *testing.T) {
	inLab(t)
	name := fmt.Sprint("bob", time.Now().UnixNano())
	output(t, "lab-ask", "bob-sleeps", name)
	s := labStep{t: t}
	await(t, "bob's step", func() bool {
		for line := range strings.Lines(output(t, "squeue", "-h", "-s", "-o", "%j %i")) {
			if id, ok := strings.CutPrefix(strings.TrimSpace(line), name+" "); ok && strings.HasSuffix(id, ".0") {
				s.id = id
			}
		}
		return s.id != ""
	})
	assert.NotContains(t, listed(t), s.id)
	s.view("stepattach").fails("access denied: only the step's owner")
	assert.Zero(t, s.view("sattach").wait())
	assert.Zero(t, s.view("stepattach", "--layout").wait())
}

func TestLabBrokenNode(t *testing.T) {
	inLab(t)
	t.Run("slurmd is down", func(t *testing.T) {
		s := launch(t, "-wn1,n4 -n2", `echo ready; gate go; echo done $ID`)
		s.srun.sees("ready", 2)
		listening := func() bool { return output(t, "ss", "-Hltn", "sport = 17004") != "" }
		output(t, "lab-ask", "stop-slurmd", "n4")
		await(t, "n4 to stop", func() bool { return !listening() })
		defer func() {
			output(t, "lab-ask", "start-slurmd", "n4")
			await(t, "n4 to start", listening)
		}()
		ours, theirs := s.viewBoth(1)
		s.open("go")
		ours.fails("(?s)n4.*connection refused.*unknown for task 1")
		assert.Equal(t, "ready\ndone 0\n", ours.stdout.String())
		assert.Zero(t, theirs.wait())
	})
	t.Run("slurmstepd dies", func(t *testing.T) {
		s := launch(t, "-wn1,n4 -n2 --no-kill", `echo $PPID >parent.$ID; echo ready; gate go; echo done $ID`)
		ours, theirs := s.viewBoth(2)
		output(t, "lab-ask", "kill-slurmstepd", s.read("parent.1"))
		ours.sees("slurmstepd hung up", 1)
		s.open("go")
		ours.fails("(?s)n4.*unknown for task 1")
		assert.False(t, theirs.endsWithin(hangTime))
	})
}

func TestLabFullStdout(t *testing.T) {
	inLab(t)
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	require.NoError(t, err)
	defer full.Close()
	s := launch(t, "-n1", `echo ready >&2; gate go; echo lost`)
	var viewers []*process
	for _, program := range []string{"stepattach", "sattach"} {
		cmd := viewer(program, s.id)
		cmd.Stdout = full
		viewers = append(viewers, start(t, cmd).sees("ready", 1))
	}
	s.open("go")
	viewers[0].fails("no space left on device")
	assert.Zero(t, viewers[1].wait())
	assert.Zero(t, s.srun.wait())
}

func TestLabTaskEndedBeforeTheAttach(t *testing.T) {
	inLab(t)
	// Task 0 leaves its neighbour on n1 running; task 2 was alone on n2.
	s := launch(t, "-wn1,n1,n2 -m arbitrary -n3", `[ $ID = 1 ] || exit 5; echo ready; gate go`)
	s.srun.sees("Exited with exit code 5", 2)
	ours, theirs := s.viewBoth(1)
	s.open("go")
	ours.fails("unknown for tasks 0,2")
	s.srun.wait()
	assert.False(t, theirs.endsWithin(hangTime))
}

func TestLabReaderPauses(t *testing.T) {
	inLab(t)
	const pause, lines = 75 * time.Second, 300_000 // for each task: 48 MB in all
	type paused struct {
		*labStep
		viewer *process
		pipe   *bufio.Reader
	}
	begin := func(program string) paused {
		cmd := srunCommand("-N2 -n2")
		cmd.Stdout = io.Discard
		s := prepare(t, fmt.Sprintf(`echo ready >&2; gate go; seq -f "$ID %%077.0f" %d`, lines)).run(cmd)
		r, w, err := os.Pipe()
		require.NoError(t, err)
		defer w.Close()
		t.Cleanup(func() { r.Close() })
		require.NoError(t, r.SetReadDeadline(time.Now().Add(pause+2*labPatience)))
		cmd = viewer(program, s.id)
		cmd.Stdout = w
		p := start(t, cmd).sees("ready", 2)
		s.open("go")
		return paused{s, p, bufio.NewReader(r)}
	}
	ours, theirs := begin("stepattach"), begin("sattach")
	resume := time.After(pause)
	assert.Zero(t, ours.srun.wait(), "the job must end while nobody reads")
	<-resume

	frozen := !theirs.srun.endsWithin(time.Millisecond)
	delivered, err := io.Copy(io.Discard, theirs.pipe)
	require.NoError(t, err)
	assert.True(t, frozen || delivered < 2*lines*80, "sattach did no harm")

	var counts [2]int
	for scanner := bufio.NewScanner(ours.pipe); scanner.Scan(); {
		task, err := strconv.Atoi(scanner.Text()[:1])
		require.NoError(t, err)
		counts[task]++
		require.Equal(t, fmt.Sprintf("%d %077d", task, counts[task]), scanner.Text())
	}
	assert.Equal(t, [2]int{lines, lines}, counts)
	assert.Zero(t, ours.viewer.wait())
}

func TestLabCtrlZ(t *testing.T) {
	inLab(t)
	const size = 50_000_000
	suspend := func(program string) (*labStep, *process) {
		cmd := srunCommand("-n1")
		cmd.Stdout = io.Discard
		s := prepare(t, fmt.Sprint(`echo ready >&2; gate go; yes $(printf %0999d 0) | head -c `, size)).run(cmd)
		cmd = viewer(program, s.id)
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // as in a shell; an orphaned group is never suspended
		p := start(t, cmd).sees("ready", 1)
		require.NoError(t, cmd.Process.Signal(syscall.SIGTSTP))
		s.open("go")
		return s, p
	}
	frozen, _ := suspend("sattach")
	running, ours := suspend("stepattach")
	assert.Zero(t, running.srun.wait())
	assert.Zero(t, ours.wait())
	assert.Equal(t, size, ours.stdout.Len())
	assert.Contains(t, ours.stderr.String(), "not suspending")
	assert.False(t, frozen.srun.endsWithin(hangTime))
}

func TestLabTasksExitAtDifferentTimes(t *testing.T) {
	inLab(t)
	const script, complaint = `echo ready; gate go.$ID`, "MESSAGE_TASK_EXIT"
	quiet, disturbed := launch(t, "-N1 -n2", script), launch(t, "-N1 -n2", script)
	var log testbuf.Buffer
	session := quiet.attach(Config{Logger: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))})
	ours := quiet.view("stepattach").sees("ready", 2)
	disturbed.view("sattach").sees("ready", 2)

	// Exits meant for other tests' departed viewers reach whoever has their port
	// now: this session, or srun, which calls them spurious.
	ourExit := `"task exit" step="{Job:` + jobstep.MustStepID(quiet.id).Job() + " "

	quiet.open("go.0")
	await(t, "the first exit", func() bool { return strings.Contains(log.String(), ourExit) })
	disturbed.open("go.0")
	disturbed.srun.sees(complaint, 1)
	quiet.open("go.1")

	assert.Zero(t, ours.wait())
	assert.Zero(t, quiet.srun.wait())
	for line := range strings.Lines(quiet.srun.stderr.String()) {
		if !strings.HasPrefix(line, "srun: error:") {
			assert.NotContains(t, line, "error")
		}
		assert.NotContains(t, line, complaint)
	}
	result, _ := copyAll(t, session)
	assert.NoError(t, result.Err())
	assert.Equal(t, 2, strings.Count(log.String(), ourExit), "it is the repeats that delay a step")
}

func TestLabStdinFromDevNull(t *testing.T) {
	inLab(t)
	for program, want := range map[string]string{"stepattach": "got later\n", "sattach": "stdin closed\n"} {
		s := launch(t, "-N2 -n2", `echo ready; if read -r line; then echo got $line; else echo stdin closed; fi`)
		s.srun.sees("ready", 2)
		null, err := os.Open(os.DevNull)
		require.NoError(t, err)
		cmd := viewer(program, s.id)
		cmd.Stdin = null
		p := start(t, cmd).sees("ready", 2)
		null.Close()
		if !s.srun.endsWithin(hangTime) && program == "stepattach" {
			s.srun.types("later\n")
		}
		assert.Zero(t, s.srun.wait())
		assert.Equal(t, 2, strings.Count(s.srun.stdout.String(), want), program)
		p.sees(want, 1)
	}
}

func TestLabLongLabelledLine(t *testing.T) {
	inLab(t)
	s := launch(t, "-n1", `echo ready >&2; gate go; printf '%03000d\n' 0`)
	ours, theirs := s.viewBoth(1, "-l")
	s.open("go")
	assert.Zero(t, ours.wait())
	assert.Zero(t, theirs.wait())
	assert.Equal(t, fmt.Sprintf("0: %03000d\n", 0), ours.stdout.String())
	assert.Equal(t, 3, strings.Count(theirs.stdout.String(), "0: "))
}
