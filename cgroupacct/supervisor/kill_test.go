package supervisor_test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/internal/testkit/testbuf"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These tests kill a real manager, which is the test's own program. Each manager
// takes over what is left and then runs short steps, one after the other, beside
// one long step that prints all the time. So the kills land in every part of a
// step's life, and of a takeover.

const asManager = "-as-manager"

var longID = jobstep.MustStepID("long.0")

const longScript = `i=0; until [ -e go ]; do echo "$JOBSTEP_TASK $i"; i=$((i+1)); sleep 0.2; done; exit $((JOBSTEP_TASK+5))`

func runManagerIfAsked() {
	if len(os.Args) < 2 || os.Args[1] != asManager {
		return
	}
	if err := manage(context.Background(), os.Args[2], os.Args[3], os.Args[4]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	syscall.Exit(0)
}

// manage prints a line as it begins, and one after each short step. In the round
// "last" it starts nothing, and returns when all is done.
func manage(ctx context.Context, dir, stateDir, round string) error {
	fmt.Println("begun")
	open := cgroupacct.OpenLinux
	if inKernelLab() {
		open = cgroupacct.Open
	}
	node, err := open(cgroupacct.Config{})
	if err != nil {
		return err
	}
	linger := time.Millisecond // each recovered step waits that long for viewers
	if round == "last" {
		linger = 5 * time.Second
	}
	sampler, samplerErr := jobstep.NewSampler(jobstep.SamplerConfig{Sources: []jobstep.Source{{Name: jobstep.TaskSource, Gatherer: node}}})
	server, serverErr := native.NewServer(native.ServerConfig{Linger: linger})
	if err := errors.Join(samplerErr, serverErr); err != nil {
		return err
	}
	if _, err := server.Listen("unix:" + dir + "/attach"); err != nil {
		return err
	}
	sup, err := supervisor.Open(ctx, supervisor.Config{
		Node: node, StateDir: stateDir, With: []jobstep.Attendant{server, sampler},
		Store: func(_ context.Context, record supervisor.Record) error { return storeOnce(dir, record) },
	})
	if err != nil {
		return err
	}
	recovered, err := sup.Recover(ctx)
	if err != nil {
		return err
	}

	for _, step := range recovered {
		if err := carryOn(ctx, step, dir); err != nil {
			return err
		}
	}

	spec := supervisor.Spec{User: supervisor.CurrentUser(), Tasks: 2, Dir: dir, Output: "%j.%s.%t.out"}
	if round == "first" {
		spec.ID, spec.Command = longID, []string{"sh", "-c", longScript}
		if _, err := sup.Start(ctx, spec); err != nil {
			return err
		}
	}
	for i := 0; round != "last"; i++ {
		number, _ := strconv.Atoi(round)
		kind := kinds[(number+i)%len(kinds)]
		if kind == suspended && !inKernelLab() {
			kind = plain
		}
		spec.ID = jobstep.MustStepID(fmt.Sprint(round, ".", i))
		if err := runShortStep(ctx, sup, spec, kind); err != nil {
			return err
		}
		fmt.Println("stored")
	}
	for _, step := range recovered {
		if _, err := step.Wait(ctx); err != nil {
			return err
		}
	}
	return errors.Join(sup.Close(), server.Close(), sampler.Close(), node.Close())
}

// The kinds of short step, which each has as its note.
const (
	plain     = "plain"
	timed     = "timed"
	cancelled = "cancelled"
	suspended = "suspended"

	shortWallTime = 200 * time.Millisecond
)

var kinds = []string{plain, timed, cancelled, suspended}

func runShortStep(ctx context.Context, sup *supervisor.Supervisor, spec supervisor.Spec, kind string) error {
	script := "exec sleep 600"
	switch kind {
	case plain:
		script, spec.Time = "echo $JOBSTEP_TASK; exit 3", time.Hour
	case suspended:
		script, spec.Time = "echo $JOBSTEP_TASK; sleep 0.2; exit 3", time.Hour
	case timed:
		spec.Time = shortWallTime
	}
	spec.Command, spec.Note = []string{"sh", "-c", script}, []byte(kind)
	step, err := sup.Start(ctx, spec)
	if err != nil {
		return err
	}
	if kind == suspended {
		err = step.Suspend(ctx)
	}
	if err := errors.Join(err, carryOn(ctx, step, spec.Dir)); err != nil {
		return err
	}
	_, err = step.Wait(ctx)
	return err
}

// carryOn makes a step's last wish. Once that has been granted, it notes the time, and
// no later manager makes it again.
func carryOn(ctx context.Context, step *supervisor.Step, dir string) error {
	granted := filepath.Join(dir, step.ID().String()+".granted")
	if _, err := os.Stat(granted); err == nil {
		return nil
	}
	switch string(step.Note()) {
	case cancelled:
		for step.Status().Phase == supervisor.Launching {
			time.Sleep(time.Millisecond)
		}
		step.Cancel(syscall.SIGTERM, "by the test")
	case suspended:
		if err := step.Resume(ctx); err != nil {
			return err
		}
	default:
		return nil
	}
	return os.WriteFile(granted, nil, 0o644)
}

// storeOnce fails if a step is stored again with another record.
func storeOnce(dir string, record supervisor.Record) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	path := filepath.Join(dir, record.Step.String()+".record")
	if earlier, err := os.ReadFile(path); err == nil && string(earlier) != string(data) {
		return fmt.Errorf("two records:\n%s\n%s", earlier, data)
	}
	if err := os.WriteFile(path+".new", data, 0o644); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

type manager struct {
	*exec.Cmd
	w      *world
	lines  *bufio.Scanner
	stderr *strings.Builder
}

func (w *world) startManager(round string) *manager {
	self, err := os.Executable()
	require.NoError(w, err)
	m := &manager{Cmd: exec.Command(self, asManager, w.dir, w.cfg.StateDir, round), w: w, stderr: new(strings.Builder)}
	stdout, err := m.StdoutPipe()
	require.NoError(w, err)
	m.lines, m.Stderr = bufio.NewScanner(stdout), m.stderr
	require.NoError(w, m.Start())
	stop := time.AfterFunc(patience, func() { _ = m.Process.Signal(syscall.SIGQUIT) })
	w.Cleanup(func() {
		stop.Stop()
		_ = m.Process.Kill()
	})
	m.awaitLine()
	return m
}

func (m *manager) awaitLine() {
	if !m.lines.Scan() {
		require.FailNow(m.w, "the manager ended", "%v: %s", m.Wait(), m.stderr)
	}
}

func (m *manager) kill() {
	_ = m.Process.Kill()
	require.EqualError(m.w, m.Wait(), "signal: killed", m.stderr.String())
}

func killManagerAtRandom(w *world, kills int) {
	m := w.startManager("first")
	m.awaitLine()
	backend, err := native.NewBackend(native.Config{Addresses: []string{"unix:" + w.dir + "/attach"}, Timeout: patience / 2})
	require.NoError(w, err)
	session, err := attach.Open(w.Context(), backend, longID, attach.Config{})
	require.NoError(w, err)
	defer session.Close()
	var seen testbuf.Buffer
	viewed := make(chan attach.Result, 1)
	go func() {
		result, err := session.Copy(w.Context(), attach.CopyConfig{Stdout: &seen})
		assert.NoError(w, err)
		viewed <- result
	}()
	awaitViewer := func() {
		before := len(seen.String())
		w.eventually("news for the viewer", func() bool { return len(seen.String()) > before })
	}

	random := rand.New(rand.NewPCG(1, 2))
	var cycle time.Duration // from a manager's start until it has run two steps
	for round := range kills {
		m.kill()
		m = w.startManager(fmt.Sprint(round))
		if round%25 == 0 {
			began := time.Now()
			m.awaitLine()
			m.awaitLine()
			cycle = time.Since(began)
			awaitViewer()
		}
		time.Sleep(time.Duration(random.Int64N(int64(cycle))))
	}
	m.kill()
	m = w.startManager("last")
	awaitViewer()
	w.proceed()
	require.NoError(w, m.Wait(), m.stderr.String())
	assert.Equal(w, 6, (<-viewed).Status())

	for task := range 2 {
		var want, shown strings.Builder
		file := w.file(fmt.Sprintf("long.0.%d.out", task))
		for i := range strings.Count(file, "\n") {
			fmt.Fprintln(&want, task, i)
		}
		for line := range strings.Lines(seen.String()) {
			if strings.HasPrefix(line, fmt.Sprint(task, " ")) {
				shown.WriteString(line)
			}
		}
		assert.Equal(w, want.String(), file)
		assert.Equal(w, want.String(), shown.String())
	}
	w.checkRecords()
}

// checkRecords checks that each step that ran has a whole record.
func (w *world) checkRecords() {
	outputs, _ := filepath.Glob(w.dir + "/*.0.out")
	for _, path := range outputs {
		assert.FileExists(w, strings.TrimSuffix(path, ".0.out")+".record")
	}
	paths, _ := filepath.Glob(w.dir + "/*.record")
	neverRan := 0
	for _, path := range paths {
		var record supervisor.Record
		text := w.file(filepath.Base(path))
		require.NoError(w, json.Unmarshal([]byte(text), &record))
		if record.Cause == "the manager died before any task started" {
			assert.NoFileExists(w, fmt.Sprintf("%s/%s.0.out", w.dir, record.Step))
			neverRan++
			continue
		}
		w.checkOutcome(record, text)
		assert.Empty(w, record.Incomplete, text)
		for _, task := range record.Tasks {
			if cpu := cpuOf(w.T, task.Usage); task.Signal == 0 {
				assert.NotZero(w, cpu, text)
			}
			if w.accounting == onKernel {
				value(w.T, task.Usage, cgroupacct.MemoryPeak)
			}
		}
	}
	w.Logf("%d steps ran, and %d lost their manager before any task had started", len(paths)-neverRan, neverRan)
}

// checkOutcome compares a record with what it would be had no manager died.
func (w *world) checkOutcome(record supervisor.Record, text string) {
	state, want := jobstep.StepFailed, []int{3, 3}
	switch string(record.Note) {
	case "":
		want = []int{5, 6}
	case timed:
		// On a slow machine the time can run out before every task has started.
		state, want = jobstep.StepTimeout, []int{143, 143}[:len(record.Tasks)]
		assert.GreaterOrEqual(w, record.Elapsed(), shortWallTime, text)
	case cancelled:
		state, want = jobstep.StepCancelled, []int{143, 143}
	default:
		assert.Equal(w, "0\n1\n", w.file(record.Step.String()+".0.out")+w.file(record.Step.String()+".1.out"), text)
	}
	assert.Equal(w, state, record.State, text)
	assert.True(w, slices.Equal(want, statuses(record)), text)

	// The step ends with its last task, and not when some manager learns of that. A step
	// that ends by itself has exactly that time. A stopped one waits for its last process.
	var last time.Time
	for _, task := range record.Tasks {
		if task.End.After(last) {
			last = task.End
		}
	}
	if state == jobstep.StepFailed {
		assert.Equal(w, last, record.End, text)
	} else if len(record.Tasks) > 0 {
		assert.WithinRange(w, record.End, last, last.Add(5*time.Second), text)
	}
}

// killKeeperAtRandom does so from before the first task to after the last, and in
// every other round while no manager is there.
func killKeeperAtRandom(w *world, kills int) {
	w.cfg.With = []jobstep.Attendant{new(witness)}
	w.open()
	spec := w.script("echo $$; sleep 0.1; echo done")
	spec.Tasks = 2
	began := time.Now()
	w.run(spec)
	life := time.Since(began)

	random, lost := rand.New(rand.NewPCG(3, 4)), 0
	for round := 0; round < kills; {
		w.records = nil
		spec.Output = fmt.Sprint(round, ".%t.out")
		ended := make(chan struct{}, 1)
		go func() {
			_, _ = w.sup.Run(w.Context(), spec) // a start fails if its keeper dies in it
			ended <- struct{}{}
		}()
		var keepers []int
		for len(keepers) == 0 && len(ended) == 0 {
			time.Sleep(time.Millisecond)
			keepers = w.keepers()
		}
		time.Sleep(time.Duration(random.Int64N(int64(life))))
		withoutManager := round%2 == 1
		if withoutManager {
			w.crash()
		}
		if len(keepers) > 0 && isRunning(keepers[0]) && syscall.Kill(keepers[0], syscall.SIGKILL) == nil {
			round++
		}
		<-ended
		if withoutManager {
			steps, err := w.open().Recover(w.Context())
			require.NoError(w, err)
			for _, step := range steps {
				w.wait(step)
			}
		}

		for _, record := range w.stored() {
			require.Contains(w, []jobstep.StepState{jobstep.StepLost, jobstep.StepCompleted}, record.State, record.Cause)
			for _, task := range record.Tasks {
				value(w.T, task.Usage, cgroupacct.CPUUser)
			}
			if record.State == jobstep.StepLost {
				lost++
			}
		}
		left, err := os.ReadDir(w.cfg.StateDir)
		require.NoError(w, err)
		require.Empty(w, left)
		require.Empty(w, w.node.Steps())
	}
	assert.NotZero(w, lost)
	w.Logf("%d of %d steps were lost", lost, kills)
}

func TestManagerKilledAtRandom(t *testing.T) { killManagerAtRandom(newWorld(t, onProc, withState), 25) }

func TestKeeperKilledAtRandom(t *testing.T) { killKeeperAtRandom(newWorld(t, onFake, withState), 10) }
