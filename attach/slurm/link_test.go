package slurm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/pack"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
	"github.com/jobstep/jobstep/attach/internal/spool"
)

// attachOne attaches to a step on one node.
func attachOne(t testing.TB, tasks ...uint32) (attach.Link, *stepd) {
	c := newCluster(t, tasks)
	return c.attach(c.backend(Config{})), <-c.stepds[0]
}

func TestOlderNodesAreSteppedDownToAndNeverPinged(t *testing.T) {
	c := newCluster(t, []uint32{0}, []uint32{1}, []uint32{2})
	c.slurmds[1].speak(42, slurmwire.CodeReply(42, slurmwire.CodeBadCredential).Marshal())
	c.slurmds[2].speak(38, nil)
	l := c.attach(c.backend(Config{}))
	for i, want := range []string{"6007@45", "6007@45 6007@42", "6007@45 6007@44 6007@43 6007@42 6007@41 6007@40 6007@38"} {
		assert.Equal(t, want, c.slurmds[i].seen())
		(<-c.stepds[i]).finish()
	}
	assert.ElementsMatch(t, []string{"n0/0 exited with exit code 0", "n1/1 exited with exit code 0", "n2/2 exited with exit code 0"}, events(t, l))
	assert.Equal(t, attach.Process{Task: attach.Task{Node: 2, ID: 2}, Host: "n2", PID: 102, Executable: "a.out"}, l.Processes()[2])
}

func TestExitIsAnsweredInTheStartVersion(t *testing.T) {
	for start, want := range map[slurmwire.Version]slurmwire.Version{0: 45, 42: 42, 45: 45, 46: 45} {
		c := newCluster(t, []uint32{0})
		c.startVersion = start
		c.attach(c.backend(Config{}))
		s := <-c.stepds[0]
		exit := signed(0, s.exitMessage(7, 1, 0, 0))
		s.version = want
		assert.True(t, s.tell(exit), "start version %d", start)
	}
}

func TestSignalIsForTheWholeStepAndIsNeverRepeated(t *testing.T) {
	c := newCluster(t, []uint32{0, 1})
	l := c.attach(c.backend(Config{}))
	signaler, tasks := l.(attach.Signaler), l.Layout().Tasks()
	assert.ErrorIs(t, signaler.Signal(t.Context(), tasks[:1], syscall.SIGUSR1), errors.ErrUnsupported)
	assert.ErrorContains(t, signaler.Signal(t.Context(), tasks, 65536+9), "not a signal")
	assert.NoError(t, signaler.Signal(t.Context(), nil, syscall.SIGUSR1))
	c.controller.speak(0, nil)
	assert.ErrorContains(t, signaler.Signal(t.Context(), tasks, syscall.SIGUSR1), "may or may not have been sent")
	assert.Equal(t, "5021@45 5005@45", c.controller.seen())
}

func TestCallbacksMayPrecedeTheReply(t *testing.T) {
	c := newCluster(t, []uint32{0})
	c.connect = func(s *stepd) {
		s.exit(7<<8, 0)
		s.greet(s.key, 1, 1)
		s.print(0, "last words")
		s.Close()
	}
	assert.Equal(t, []string{"n0/0 1 last words", "n0/0 exited with exit code 7"}, events(t, c.attach(c.backend(Config{}))))
}

func TestExitWaitsForOutputThatItOvertook(t *testing.T) {
	l, s := attachOne(t, 0, 1)
	seen := watch(t, l)
	s.exit(uint32(syscall.SIGKILL), 0)
	s.exit(0, 0) // a repeat
	s.print(0, "")
	s.send(s.frame(slurmwire.FrameStderr, 0, "late"))
	s.send(s.frame(slurmwire.FrameStderr, 0, ""))
	assert.Equal(t, "n0/0 2 late", <-seen)
	assert.Equal(t, "n0/0 was killed by signal 9 (SIGKILL)", <-seen)
	s.exit(slurmwire.StatusOutOfMemory, 1)
	s.Close()
	assert.Equal(t, "n0/1 was killed by signal 9 (SIGKILL), out of memory", <-seen)
	assert.Empty(t, <-seen)
}

func TestOnlyAuthenticExitsOfThisStepCount(t *testing.T) {
	l, s := attachOne(t, 0, 1, 2, 3)
	exit := s.exitMessage(7, 1, 66<<8, 0, 1, 2, 3)
	garbled, tampered := exit, signed(0, exit)
	garbled.Plugin, garbled.Credential = slurmwire.PluginMUNGE, "garbled"
	tampered[len(tampered)-1]++
	for name, message := range map[string][]byte{
		"no credential":  exit.Marshal(),
		"bad credential": garbled.Marshal(),
		"wrong digest":   tampered,
		"another user":   signed(strangerUID, exit),
		"too long":       pack.Buffer(nil).U32(slurmwire.MaxCallback + 1),
		"unknown type":   signed(0, slurmwire.Message{Version: 43, Type: 7004, Body: exit.Body}),
	} {
		assert.False(t, s.tell(message), name)
	}
	s.tell(signed(0, s.exitMessage(8, 1, 66<<8, 0)))
	s.tell(signed(0, s.exitMessage(7, 0, 66<<8, 0)))
	s.exit(66<<8, 99)
	for task, uid := range []signer{0, slurmUID, ownUID} {
		assert.True(t, s.tell(signed(uid, s.exitMessage(7, 1, 0, uint32(task)))))
	}
	s.Close()
	// Task 3 stands for one that ended before the attach.
	assert.Equal(t, []string{"n0/0 exited with exit code 0", "n0/1 exited with exit code 0", "n0/2 exited with exit code 0"}, events(t, l))
}

func TestIOKeyIsChecked(t *testing.T) {
	c := newCluster(t, []uint32{0})
	c.connect = func(s *stepd) {
		for _, key := range []string{"", s.key[:8], s.key + "x", strings.ToLower(s.key), strings.Repeat("k", 1000)} {
			s.greet(key, 1, 1)
			_, err := s.Read(make([]byte, 1))
			assert.True(t, errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET), "key %q: %v", key, err)
		}
		s.greet(s.key, 1, 1)
	}
	l := c.attach(c.backend(Config{}))
	s := <-c.stepds[0]
	s.print(0, "real")
	s.finish()
	assert.Equal(t, []string{"n0/0 1 real", "n0/0 exited with exit code 0"}, events(t, l))
}

func TestKeyAdmitsOneConnection(t *testing.T) {
	var d keyTable
	n := &node{arrival: make(chan arrival, 1)}
	admit := func(key string) error { return d.admit(arrival{greeting: slurmwire.Greeting{Key: key}}, func() {}) }
	d.expect(n, "old")
	d.expect(n, "new")
	assert.Error(t, admit("old"))
	assert.NoError(t, admit("new"))
	assert.Error(t, admit("new"))
}

func TestIdleConnectionsDoNotKeepExitsOut(t *testing.T) {
	l, s := attachOne(t, 0)
	oldest := s.dial(s.messagePort)
	for range spareCallers + 1 {
		s.dial(s.messagePort)
	}
	_, err := oldest.Read(make([]byte, 1))
	assert.ErrorIs(t, err, io.EOF)
	s.finish()
	assert.Equal(t, []string{"n0/0 exited with exit code 0"}, events(t, l))
}

func TestHeterogeneousTasksAreKeptApart(t *testing.T) {
	c := newCluster(t, []uint32{0}, []uint32{0, 1}, []uint32{2})
	l := c.attach(c.backend(Config{}))
	for i, stepds := range c.stepds {
		s := <-stepds
		s.print(0, fmt.Sprint("from n", i))
		s.exit(uint32(i)<<8, s.tasks...)
		s.Close()
	}
	assert.ElementsMatch(t, []string{
		"n0/0 1 from n0", "n0/0 exited with exit code 0",
		"n1/0 1 from n1", "n1/0 exited with exit code 1", "n1/1 exited with exit code 1",
		"n2/2 1 from n2", "n2/2 exited with exit code 2",
	}, events(t, l))
}

func TestTaskIDsBeyond16Bits(t *testing.T) {
	l, s := attachOne(t, 5, 65536+5)
	err := l.WriteInput(t.Context(), []attach.Task{{ID: 65541}}, []byte("not for task 5"))
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	s.print(1, "high")
	s.finish()
	assert.Equal(t, "n0/65541 1 high", events(t, l)[0])
}

func TestLostNodesAreNamedAndTheOthersStream(t *testing.T) {
	var tasks [][]uint32
	for id := range uint32(8) {
		tasks = append(tasks, []uint32{id})
	}
	c := newCluster(t, tasks...)
	c.slurmds[1].speak(0, signed(0, reattachReply(43, "", slurmwire.CodeNoSuchJob, nil)))
	c.slurmds[2].speak(0, reattachReply(43, "", slurmwire.CodeOK, nil).Marshal())
	dead := fmt.Sprint("127.0.0.1:", deadPort(t))
	l := c.attach(c.backend(Config{NodeAddress: func(_ context.Context, node string) (string, error) {
		return map[string]string{"n3": dead, "n0": "127.0.0.1"}[node], nil
	}}))
	(<-c.stepds[4]).Close()
	for node, data := range map[int][]byte{
		5: pack.Buffer(nil).U16(1).U16(5).U16(0).U32(9).U8('x'),
		6: pack.Buffer(nil).U16(1).U16(6).U16(0).U32(1 << 30),
		7: pack.Buffer(nil).U16(1).U16(99).U16(0).U32(0),
	} {
		s := <-c.stepds[node]
		s.send(data)
		s.Close()
	}
	s := <-c.stepds[0]
	s.print(0, "fine")
	s.finish()

	all := strings.Join(events(t, l), "\n")
	for _, want := range []string{
		"n0/0 1 fine", "n1 lost: .*ended before the attach", "n2 lost: .*has no credential", "n3 lost: cannot connect to [0-9.:]+: connection refused\n",
		"n4 lost: .*without reporting an exit", "n5 lost: .*middle of its output", "n6 lost: .*1073741824 bytes", "n7 lost: .*task 99",
	} {
		assert.Regexp(t, want, all)
	}
}

func TestAttachFails(t *testing.T) {
	for _, test := range []struct {
		prepare func(*cluster)
		is      error
		text    string
	}{
		{func(c *cluster) { c.slurmds[0].speak(0, signed(0, reattachReply(43, "", slurmwire.CodeNotOwner, nil))) }, attach.ErrDenied, "only the step's owner"},
		{func(c *cluster) { c.slurmds[0].refuse(slurmwire.CodeStepNotRunning) }, attach.ErrNotRunning, "no tasks on n0"},
		{func(c *cluster) { c.slurmds[0].refuse(slurmwire.CodeJobCredential) }, errors.ErrUnsupported, "23.11.5 is the first"},
		{func(c *cluster) { c.connect = func(*stepd) {} }, attach.ErrUnreachable, "firewall or NAT"},
		{func(c *cluster) { c.controller.speak(0, c.layoutReply(43, "fe")) }, errors.ErrUnsupported, `front end "fe"`},
	} {
		t.Run(test.text, func(t *testing.T) {
			t.Parallel()
			c := newCluster(t, []uint32{0})
			test.prepare(c)
			_, err := c.backend(Config{}, "MessageTimeout=4").Attach(t.Context(), attach.Request{Step: testStep})
			assert.ErrorIs(t, err, test.is)
			assert.ErrorContains(t, err, test.text)
		})
	}
}

func TestStepThatIsStillLaunching(t *testing.T) {
	c := newCluster(t, []uint32{0})
	var calls atomic.Int32
	c.slurmds[0].intercept(func(m slurmwire.Message, next func() []byte) []byte {
		if calls.Add(1) == 1 {
			return signed(0, reattachReply(m.Version, "", slurmwire.CodeNoSuchJob, nil))
		}
		return next()
	})
	assert.Len(t, c.attach(c.backend(Config{})).Processes(), 1)
}

func TestRequestsAreConcurrentButBounded(t *testing.T) {
	tasks := make([][]uint32, 2*maxRequests)
	for i := range tasks {
		tasks[i] = []uint32{uint32(i)}
	}
	c := newCluster(t, tasks...)
	var inside atomic.Int32
	release := make(chan struct{})
	c.connect = func(s *stepd) {
		defer inside.Add(-1)
		assert.LessOrEqual(t, inside.Add(1), int32(maxRequests))
		<-release
		s.greet(s.key, 1, 1)
	}
	go func() {
		defer close(release)
		assert.Eventually(t, func() bool { return inside.Load() >= maxRequests }, patience, 20*time.Millisecond)
	}()
	assert.Len(t, c.attach(c.backend(Config{})).Processes(), len(tasks))
}

func TestListenersStayWithinSrunPortRange(t *testing.T) {
	c := newCluster(t, []uint32{0})
	busy := c.controller.address.Port
	_, err := c.backend(Config{}, fmt.Sprintf("SrunPortRange=%d-%d", busy, busy)).Attach(t.Context(), attach.Request{Step: testStep})
	assert.ErrorContains(t, err, "no free port in SrunPortRange")

	c.attach(c.backend(Config{}, "SrunPortRange=21000-21099"))
	s := <-c.stepds[0]
	assert.Equal(t, []uint16{210, 210}, []uint16{s.ioPort / 100, s.messagePort / 100})
}

func TestInputIsNeverBroadcastAndDetachingDoesNotEndIt(t *testing.T) {
	l, s := attachOne(t, 3, 4, 5)
	all := l.Layout().Tasks()
	s.send(s.frame(slurmwire.FrameTest, 0, "")) // must get no answer
	s.exit(0, 5)
	long := strings.Repeat("x", slurmwire.MaxFrameData)
	require.NoError(t, l.WriteInput(t.Context(), all, nil))
	require.NoError(t, l.WriteInput(t.Context(), all, []byte(long+"y")))
	require.NoError(t, l.CloseInput(t.Context(), all[1:]))
	assert.ErrorContains(t, l.WriteInput(t.Context(), []attach.Task{{ID: 9}}, []byte("x")), "no task 9")
	for _, want := range []string{"0 3 " + long, "0 3 y", "0 4 " + long, "0 4 y", "0 4 "} {
		assert.Equal(t, want, s.readInput())
	}
	require.NoError(t, l.Close())
	rest, _ := io.ReadAll(s)
	assert.Empty(t, rest)
	assert.ErrorIs(t, l.WriteInput(t.Context(), all, []byte("x")), fs.ErrClosed)
}

func TestInterruptedInputLeavesWholeFrames(t *testing.T) {
	l, s := attachOne(t, 0)
	tasks := l.Layout().Tasks()
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	block := bytes.Repeat([]byte{'x'}, slurmwire.MaxFrameData)
	require.ErrorIs(t, l.WriteInput(ctx, tasks, bytes.Repeat(block, 32<<10)), context.DeadlineExceeded)

	sent := make(chan error)
	go func() { sent <- l.WriteInput(t.Context(), tasks, []byte("next")) }()
	for frame := s.readInput(); frame != "0 0 next"; frame = s.readInput() {
		require.Equal(t, "0 0 "+string(block), frame)
	}
	assert.NoError(t, <-sent)
}

func TestReadOnlyAndFilteredRequest(t *testing.T) {
	c := newCluster(t, []uint32{0, 1})
	l, err := c.backend(Config{}).Attach(t.Context(), attach.Request{Step: testStep, ReadOnly: true, Wants: func(id int, _ attach.Stream) bool { return id == 1 }})
	require.NoError(t, err)
	defer l.Close()
	assert.ErrorIs(t, l.CloseInput(t.Context(), l.Layout().Tasks()), attach.ErrReadOnly)
	s := <-c.stepds[0]
	s.send(slices.Concat(s.frame(slurmwire.FrameStdout, 0, "hidden"), s.frame(slurmwire.FrameStdout, 1, "shown")))
	s.finish()
	assert.Equal(t, []string{"n0/1 1 shown", "n0/0 exited with exit code 0", "n0/1 exited with exit code 0"}, events(t, l))
}

func TestCloseInterruptsAndFreesThePorts(t *testing.T) {
	l, s := attachOne(t, 0)
	s.dial(s.messagePort)
	results := make(chan error)
	go func() { results <- l.Stream(t.Context(), func(e attach.Event) { t.Error(describe(e)) }) }()
	go func() { results <- l.WriteInput(t.Context(), l.Layout().Tasks(), make([]byte, 32<<20)) }()
	s.readInput()
	require.NoError(t, l.Close())
	assert.ErrorIs(t, <-results, fs.ErrClosed)
	assert.ErrorIs(t, <-results, fs.ErrClosed)
	_, err := l.(*link).ioListener.Accept()
	assert.ErrorIs(t, err, net.ErrClosed)
}

// The node writes far more than sockets hold while nobody streams.
func TestNodesAreDrainedWhileTheViewerIsAway(t *testing.T) {
	const frames = 24 << 10
	for name, limit := range map[string]jobstep.Size{"within the limit": 0, "past the limit": 1 << 20, "without a file": 1} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t, []uint32{0})
			l := c.attach(c.backend(Config{BufferSize: limit, BufferDir: t.TempDir()}))
			s := <-c.stepds[0]
			for i := range frames {
				s.print(0, fmt.Sprintf("%01000d", i))
			}
			s.finish()

			var position, missed int64
			var last attach.EventKind
			require.NoError(t, l.Stream(t.Context(), func(e attach.Event) {
				switch last = e.Kind; e.Kind {
				case attach.Output:
					require.Equal(t, fmt.Sprintf("%01000d", position/1000), string(e.Data))
					position += int64(len(e.Data))
				case attach.Gap:
					assert.ErrorIs(t, e.Err, spool.ErrFull)
					position += e.Missed
					missed += e.Missed
				}
			}))
			assert.EqualValues(t, frames*1000, position)
			assert.Equal(t, limit != 0, missed > 0)
			assert.Equal(t, attach.TaskExit, last)
		})
	}
}

func TestEndOfABurstIsNotHeldBack(t *testing.T) {
	l, s := attachOne(t, 0)
	seen := watch(t, l)
	line := strings.Repeat("x", 1000)
	for range 3 {
		s.send(bytes.Repeat(s.frame(slurmwire.FrameStdout, 0, line), 50))
		for range 50 {
			require.Equal(t, "n0/0 1 "+line, <-seen)
		}
		s.print(0, "prompt> ")
		require.Equal(t, "n0/0 1 prompt> ", <-seen)
	}
}

func TestSilentHostIsLostButBusyTasksAreNot(t *testing.T) {
	t.Parallel()
	c := newCluster(t, []uint32{0}, []uint32{1}, []uint32{2})
	b := c.backend(Config{}, "MessageTimeout=2")
	l := c.attach(b)
	seen := watch(t, l)
	tasks := l.Layout().Tasks()
	go func() { _ = l.WriteInput(t.Context(), tasks[2:], make([]byte, 32<<20)) }() // never read
	for _, stepds := range c.stepds[:2] {
		raw, err := (<-stepds).SyscallConn()
		require.NoError(t, err)
		dropAll := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}
		require.NoError(t, raw.Control(func(fd uintptr) {
			err = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &dropAll})
		}))
		if errors.Is(err, unix.EPERM) && os.Geteuid() != 0 {
			t.Skip("this kernel lets only root filter a TCP socket")
		}
		require.NoError(t, err)
	}
	require.NoError(t, l.WriteInput(t.Context(), tasks[1:2], []byte("in flight")))
	const lost = " lost: the node stopped answering: connection timed out"
	assert.ElementsMatch(t, []string{"n0" + lost, "n1" + lost}, []string{<-seen, <-seen})
	(<-c.stepds[2]).print(0, "alive")
	assert.Equal(t, "n2/2 1 alive", <-seen)
}

// However the bytes are cut into reads, the same frames are kept.
func FuzzSift(f *testing.F) {
	s := stepd{tasks: []uint32{4, 5}}
	f.Add(slices.Concat(s.frame(1, 0, "a"), s.frame(4, 0, ""), s.frame(2, 1, "bc"), s.frame(2, 1, ""), s.frame(1, 1, "d")), uint8(7))
	f.Fuzz(func(t *testing.T, data []byte, size uint8) {
		l := newLink(&Backend{}, step{Layout: slurmwire.Layout{Nodes: []string{"n"}, Tasks: [][]uint32{s.tasks}}},
			attach.Request{Wants: func(_ int, stream attach.Stream) bool { return stream == attach.Stdout }})
		defer l.Close()
		sift := func(size int) (all []byte) {
			d := drainer{node: l.nodes[0]}
			for piece := range slices.Chunk(data, size) {
				kept, err := d.sift(slices.Concat(d.partial, piece))
				if all = append(all, kept...); err != nil {
					break
				}
			}
			return all
		}
		kept := sift(int(size) + 1)
		require.Equal(t, sift(len(data)+1), kept)
		for at, data := range l.nodes[0].frames(kept) {
			require.True(t, at.stream == 0 || len(data) == 0)
		}
	})
}
