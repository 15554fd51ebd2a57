package native_test

import (
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/internal/testkit/testbuf"
)

// A keptStep stands for the part of a supervised step that outlives its managers.
// It has one task, number 5, and notes what it is asked to do.
type keptStep struct {
	t        *testing.T
	addr     string
	start    time.Time
	input    testbuf.Buffer
	requests testbuf.Buffer
	// onInput, unless nil, runs before input is taken and may refuse it.
	onInput atomic.Pointer[func(context.Context) error]
	paced   atomic.Bool
}

const keptTask = 5

func newKeptStep(t *testing.T) *keptStep {
	return &keptStep{t: t, addr: "unix:" + socketDir(t) + "/s", start: time.Now()}
}

func (k *keptStep) host() *host { return &host{addr: k.addr} }

func (k *keptStep) Stop(jobstep.StepState, string) { k.t.Error("the step was stopped") }

func (k *keptStep) PaceOutput(wait bool) { k.paced.Store(wait) }

func (k *keptStep) note(format string, args ...any) error {
	_, err := fmt.Fprintf(&k.requests, format, args...)
	return err
}

func (k *keptStep) Signal(_ context.Context, task int, signal syscall.Signal) error {
	return k.note("signal %d %d;", task, signal)
}

func (k *keptStep) Resize(_ context.Context, task int, rows, columns uint16) error {
	return k.note("resize %d %dx%d;", task, rows, columns)
}

func (k *keptStep) CloseInput(_ context.Context, task int) error { return k.note("close %d;", task) }

func (k *keptStep) WriteInput(ctx context.Context, _ int, data []byte) error {
	hook := k.onInput.Load()
	if hook != nil {
		if err := (*hook)(ctx); err != nil {
			return err
		}
	}
	_, err := k.input.Write(data)
	return err
}

// blockInput makes the task read nothing more, and tells when input is waiting for it.
func (k *keptStep) blockInput() (waiting chan struct{}) {
	waiting = make(chan struct{})
	k.onInput.Store(new(func(ctx context.Context) error {
		k.onInput.Store(nil)
		close(waiting)
		<-ctx.Done()
		return ctx.Err()
	}))
	return waiting
}

type fullAttendance interface {
	jobstep.Attendance
	jobstep.TaskObserver
	jobstep.OutputObserver
	jobstep.RunObserver
	jobstep.Detacher
}

// A manager is one life of the process that serves a keptStep.
type manager struct {
	fullAttendance
	net.Listener
	kept     *keptStep
	server   *native.Server
	accepted atomic.Int64

	mu    sync.Mutex
	conns []net.Conn
}

func (k *keptStep) listen(cfg native.ServerConfig) *manager {
	m := &manager{kept: k}
	var err error
	m.server, err = native.NewServer(cfg)
	require.NoError(k.t, err)
	m.Listener, err = net.Listen("unix", k.addr[len("unix:"):])
	require.NoError(k.t, err)
	go func() { _ = m.server.Serve(m) }()
	k.t.Cleanup(m.kill)
	return m
}

func (m *manager) Accept() (net.Conn, error) {
	conn, err := m.Listener.Accept()
	if err == nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.conns = append(m.conns, conn)
		m.accepted.Add(1)
	}
	return conn, err
}

// kill closes the sockets before the server can say a word, as the kernel would.
func (m *manager) kill() {
	m.Close()
	m.mu.Lock()
	for _, conn := range m.conns {
		conn.Close()
	}
	m.mu.Unlock()
	m.server.Close()
}

func (m *manager) attendWith(attendant jobstep.Attendant, recovered bool) *manager {
	attendance, err := attendant.Attend(m.kept.t.Context(), jobstep.AttendedStep{
		ID: stepID, User: jobstep.User{UID: 54321}, Host: "n1", Tasks: []int{keptTask}, Terminal: true,
		Start: m.kept.start, Control: m.kept, Recovered: recovered,
	})
	require.NoError(m.kept.t, err)
	m.fullAttendance = attendance.(fullAttendance)
	return m
}

func (m *manager) launch() *manager { return m.attendWith(m.server, false).run("") }

func (m *manager) takeOver() *manager { return m.attendWith(m.server, true) }

// run reports the task's start and its output so far.
func (m *manager) run(output string) *manager {
	m.TaskStarted(jobstep.TaskStart{Task: keptTask, PID: 1234, Program: "/bin/app"})
	m.print(0, output)
	m.Running()
	return m
}

func (m *manager) print(offset uint64, text string) {
	m.Output(m.kept.t.Context(), keptTask, jobstep.Stdout, offset, []byte(text))
}

func (m *manager) exit(code int) {
	m.TaskExited(jobstep.TaskExit{Task: keptTask, Known: true, Status: syscall.WaitStatus(code << 8)})
}
