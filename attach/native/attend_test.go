package native_test

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
	"github.com/jobstep/jobstep/attach/native"
)

// patient is a viewer that a loaded machine cannot make give up.
var patient = native.Config{Timeout: patience}

func TestAttendedStepIsServedThroughItsSupervisor(t *testing.T) {
	t.Parallel()
	k := newKeptStep(t)
	m := k.listen(native.ServerConfig{Node: "n1"}).launch()
	m.print(0, "one\n")
	v := watch(t, k.host())
	require.Equal(t, []attach.Process{{Task: attach.Task{ID: keptTask}, Host: "n1", PID: 1234, Executable: "/bin/app"}}, v.Processes())
	require.NoError(t, v.Resize(t.Context(), attach.WindowSize{Rows: 50, Columns: 132}))
	require.NoError(t, v.Signal(t.Context(), syscall.SIGUSR1))
	v.send(t, "typed")
	require.NoError(t, v.CloseInput(t.Context()))
	k.requests.Await(t, "resize 5 50x132;signal 5 10;close 5;")
	require.Equal(t, "typed", k.input.String())
	require.False(t, k.paced.Load())

	m.print(2, "e\ntwo\n")
	v.stdout.Await(t, "two")
	m.print(108, "three\n")
	m.Output(t.Context(), keptTask, jobstep.Stderr, 0, []byte("warning\n"))
	m.TaskExited(jobstep.TaskExit{Task: keptTask, Known: true, Status: syscall.WaitStatus(syscall.SIGKILL), OutOfMemory: true})
	require.NoError(t, m.End(t.Context()))
	result := v.wait(t)
	require.Equal(t, "one\ntwo\nthree\n", v.stdout.String())
	require.Equal(t, "warning\n", v.stderr.String())
	require.EqualValues(t, 100, result.Missed)
	require.Equal(t, attach.Status{Known: true, Signal: syscall.SIGKILL, OutOfMemory: true}, result.Tasks[0].Status)
	_, err := dial(t, native.Config{}, attach.Config{}, k.host())
	require.ErrorIs(t, err, attach.ErrNoStep)
}

func TestFailedLaunchEndsWithAnUnknownStatus(t *testing.T) {
	t.Parallel()
	k := newKeptStep(t)
	m := k.listen(native.ServerConfig{})
	m.attendWith(m.server, false)
	_, err := m.server.Attend(t.Context(), jobstep.AttendedStep{ID: stepID, Tasks: []int{0}, Control: k})
	require.ErrorIs(t, err, fs.ErrExist)
	v := watch(t, k.host())
	require.NoError(t, m.End(t.Context()))
	require.Equal(t, attach.Unknown, v.wait(t).Status())
	require.Empty(t, v.result.Lost)
}

func TestAttendedTasksWaitOnlyWhileALosslessViewerIsAttached(t *testing.T) {
	t.Parallel()
	k := newKeptStep(t)
	m := k.listen(native.ServerConfig{})
	m.attendWith(m.server.AttendWith(func(step jobstep.AttendedStep) native.StepConfig {
		return native.StepConfig{AllowLossless: step.User.UID == 54321, BufferSize: 8192}
	}), false).run("")
	reader := attachTo(t, native.Config{Lossless: true}, attach.Config{}, k.host()).start()
	require.True(t, k.paced.Load())
	data := string(random(1 << 20))
	m.print(0, data)
	eventually(t, func() bool { return reader.stdout.Len() == len(data) })
	same(t, data, reader.stdout.String())

	stalled := attachTo(t, native.Config{Lossless: true}, attach.Config{}, k.host())
	require.NoError(t, reader.Close())
	<-reader.done
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	m.Output(ended, keptTask, jobstep.Stdout, 1<<20, []byte(data)) // must not wait
	require.True(t, k.paced.Load())
	require.NoError(t, stalled.Close())
	eventually(t, func() bool { return !k.paced.Load() })
}

func TestViewerOutlastsEachMomentOfATakeover(t *testing.T) {
	t.Parallel()
	for name, leave := range map[string]func(*manager){
		"kill":   (*manager).kill,
		"detach": func(m *manager) { m.Detach(); m.kill() },
		"close":  func(m *manager) { m.server.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			k := newKeptStep(t)
			first := k.listen(native.ServerConfig{}).launch()
			v := attachTo(t, patient, attach.Config{}, k.host()).start()
			first.print(0, "one\n")
			v.stdout.Await(t, "one\n")
			leave(first)

			second := k.listen(native.ServerConfig{Linger: time.Millisecond})
			eventually(t, func() bool { return second.accepted.Load() >= 2 }) // it was turned away, and came back
			second.takeOver()
			require.NoError(t, v.Signal(t.Context(), syscall.SIGUSR1))
			k.requests.Await(t, "signal") // so it has resumed ahead of the replay
			require.Len(t, v.Processes(), 1)
			second.run("one\ntwo\n").exit(3)
			require.NoError(t, v.wait(t).Err())
			require.Equal(t, "one\ntwo\n", v.stdout.String())
			require.Equal(t, 3, v.result.Status())
			require.NoError(t, second.End(t.Context()))
		})
	}
}

func TestStepThatEndedBetweenManagersWaitsForItsViewers(t *testing.T) {
	t.Parallel()
	k := newKeptStep(t)
	first := k.listen(native.ServerConfig{}).launch()
	v := attachTo(t, patient, attach.Config{}, k.host())
	first.kill()
	second := k.listen(native.ServerConfig{Linger: time.Hour}).takeOver().run("last words\n")
	second.exit(7)
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- second.End(ctx) }()
	require.NoError(t, v.start().wait(t).Err())
	require.Equal(t, "last words\n", v.stdout.String())
	require.Equal(t, 7, v.result.Status())
	require.Empty(t, ended)
	cancel()
	require.NoError(t, <-ended)
}

func TestNewViewerWaitsForTheReplay(t *testing.T) {
	t.Parallel()
	k := newKeptStep(t)
	m := k.listen(native.ServerConfig{}).takeOver()
	hurried := wire.Hello{MinVersion: 1, MaxVersion: 1, Step: "42.0"}
	require.EqualValues(t, wire.NoStep, converse(t, k.host(), hurried.Append(nil), false)[wire.TypeRefusal][0])

	go func() {
		eventually(t, func() bool { return m.accepted.Load() == 2 })
		m.print(1<<30, "old\nrecent\n")
		m.run("").exit(0)
	}()
	v := attachTo(t, patient, attach.Config{}, k.host()).start()
	require.NoError(t, v.wait(t).Err(), "what came before the viewer is no loss")
	require.Equal(t, "recent\n", v.stdout.String())
}

func TestViewerIsPutOffOnlyWhileItsRunMayBeTakenOver(t *testing.T) {
	t.Parallel()
	k := newKeptStep(t)
	k.start = time.Unix(1_700_000_000, 1)
	m := k.listen(native.ServerConfig{}).launch()
	var welcome wire.Welcome
	hello := wire.Hello{MinVersion: 1, MaxVersion: 1, Step: "42.0"}
	require.NoError(t, welcome.Decode(converse(t, k.host(), hello.Append(nil), true)[wire.TypeWelcome]))
	require.Equal(t, golden(t, "attended-instance.txt"), welcome.Instance[:])
	m.server.StopExpectingTakeovers()
	m.Detach()

	hello.Resume, hello.Instance = true, welcome.Instance
	require.EqualValues(t, wire.TakingOver, converse(t, k.host(), hello.Append(nil), false)[wire.TypeRefusal][0])
	m.server.StopExpectingTakeovers()
	require.EqualValues(t, wire.NoStep, converse(t, k.host(), hello.Append(nil), false)[wire.TypeRefusal][0])

	k.start = k.start.Add(time.Second)
	m.launch()
	require.EqualValues(t, wire.StepClosed, converse(t, k.host(), hello.Append(nil), false)[wire.TypeRefusal][0], "another run")
}

func TestDetachLosesAndRepeatsNoInput(t *testing.T) {
	t.Parallel()
	k := newKeptStep(t)
	m := k.listen(native.ServerConfig{}).launch()
	v := attachTo(t, patient, attach.Config{}, k.host()).start()
	// The task takes one frame just as the manager leaves, and others wait behind it.
	detached := make(chan struct{})
	k.onInput.Store(new(func(context.Context) error {
		k.onInput.Store(nil)
		go func() { m.Detach(); close(detached) }()
		backend, _ := native.NewBackend(native.Config{Addresses: []string{k.addr}})
		eventually(t, func() bool {
			_, err := backend.Layout(t.Context(), stepID)
			return errors.Is(err, attach.ErrNoStep)
		})
		return nil
	}))
	data := string(random(200_000))
	v.send(t, data)
	<-detached
	require.Less(t, k.input.Len(), len(data))
	m.takeOver().run("")
	require.NoError(t, v.CloseInput(t.Context()))
	k.requests.Await(t, "close")
	same(t, data, k.input.String())
	m.exit(0)
	require.NoError(t, v.wait(t).Err())
}

func TestInputInDoubtIsReportedAndNotRepeated(t *testing.T) {
	t.Parallel()
	for name, leave := range map[string]func(*manager){
		"kill":   (*manager).kill,
		"detach": func(m *manager) { m.Detach(); m.kill() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			k := newKeptStep(t)
			first := k.listen(native.ServerConfig{}).launch()
			v := attachTo(t, patient, attach.Config{}, k.host())
			waiting := k.blockInput()
			v.send(t, "in doubt")
			<-waiting
			leave(first)
			second := k.listen(native.ServerConfig{}).takeOver().run("output goes on\n")
			v.start().stdout.Await(t, "output goes on\n")
			v.send(t, "later")
			k.input.Await(t, "later")
			second.exit(0)
			require.ErrorIs(t, v.wait(t).Err(), attach.ErrInputLost)
			require.Empty(t, v.result.Lost)
			require.ErrorContains(t, v.notices[0].Err, "whether 8 bytes reached")
			require.Equal(t, "later", k.input.String())
		})
	}
}

func TestInputThatTheSupervisorRefusesIsReported(t *testing.T) {
	t.Parallel()
	k := newKeptStep(t)
	m := k.listen(native.ServerConfig{}).launch()
	k.onInput.Store(new(func(context.Context) error { return errors.New("no keeper") }))
	v := attachTo(t, patient, attach.Config{}, k.host()).start()
	v.send(t, strings.Repeat("x", 10))
	require.NoError(t, v.CloseInput(t.Context()))
	k.requests.Await(t, "close")
	m.exit(0)
	require.ErrorIs(t, v.wait(t).Err(), attach.ErrInputLost)
}

func TestStepWithAllTheTasksThatASpecAllowsIsServed(t *testing.T) {
	t.Parallel()
	k := newKeptStep(t)
	tasks := make([]int, 65536)
	for i := range tasks {
		tasks[i] = i
	}
	m := k.listen(native.ServerConfig{Timeout: 4 * patience})
	attendance, err := m.server.Attend(t.Context(), jobstep.AttendedStep{ID: stepID, User: jobstep.User{UID: uint32(os.Geteuid())}, Tasks: tasks, Control: k})
	require.NoError(t, err)
	m.fullAttendance = attendance.(fullAttendance)
	for _, task := range tasks {
		m.TaskStarted(jobstep.TaskStart{Task: task, PID: 100 + task})
	}
	m.Output(t.Context(), 65535, jobstep.Stdout, 0, []byte("the last\n"))
	v := attachTo(t, native.Config{Timeout: 4 * patience}, attach.Config{}, k.host()).start()
	v.stdout.Await(t, "the last\n")
	v.send(t, "x")
	eventually(t, func() bool { return k.input.Len() == len(tasks) })
	for _, task := range tasks {
		m.TaskExited(jobstep.TaskExit{Task: task, Known: true})
	}
	require.Zero(t, v.wait(t).ExitCode())
	require.NoError(t, m.End(t.Context()))
}
