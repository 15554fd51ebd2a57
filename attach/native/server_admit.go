package native

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
	"github.com/jobstep/jobstep/internal/syncx"
)

// startWait is how long a greeting waits for tasks that are being started, so
// that an early viewer gets a whole process table.
const startWait = time.Second

// A refusal is an error that the viewer is told.
type refusal wire.Refusal

func (r *refusal) Error() string { return r.Text }

func refuse(reason wire.Reason, format string, args ...any) *refusal {
	return &refusal{reason, fmt.Sprintf(format, args...)}
}

func isNodeName(name string) bool {
	return name != "" && len(name) <= 255 && utf8.ValidString(name) &&
		!strings.ContainsFunc(name, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) })
}

// greet takes a connection up to the server's answer. It returns no viewer if
// there is nothing more to do.
func (s *Server) greet(raw net.Conn) (*viewer, error) {
	if err := raw.SetDeadline(time.Now().Add(s.cfg.Timeout)); err != nil {
		return nil, err
	}
	conn, peer, err := authenticate(raw, s.cfg.TLS)
	if err != nil {
		return nil, fmt.Errorf("authentication: %w", err)
	}
	v := &viewer{raw: raw, conn: &watchedConn{Conn: conn}, wakeup: syncx.NewWakeup()}
	v.frames = wire.NewReader(v.conn)
	frame, err := v.frames.Next()
	if err != nil {
		return nil, err
	}
	var hello wire.Hello
	if frame.Type != wire.TypeHello {
		return nil, wire.Violation("the first frame has type %d", frame.Type)
	}
	if err := hello.Decode(frame.Payload); err != nil {
		return nil, err
	}
	refused := s.admit(v, peer, hello)
	if refused != nil {
		_, _ = conn.Write(wire.Refusal(*refused).Append(nil))
		return nil, refused
	}
	if hello.Describe {
		_, err := conn.Write(v.out)
		return nil, err
	}
	s.cfg.Logger.Info("viewer attached", "step", v.step.id, "uid", peer.UID, "remote", peer.Addr,
		"control", v.control, "lossless", v.lossless, "resumed", hello.Resume)
	return v, nil
}

// admit decides on a viewer, and leaves the greeting in v.out.
func (s *Server) admit(v *viewer, peer Peer, hello wire.Hello) *refusal {
	if !hello.Compatible() {
		return refuse(wire.BadVersion, "the server speaks protocol version %d, the client %d to %d",
			wire.Version, hello.MinVersion, hello.MaxVersion)
	}
	step := s.findStep(hello.Step)
	if step == nil {
		if hello.Resume && isAttendedInstance(hello.Instance) && s.expectsTakeovers() {
			return s.refuseForNow(hello)
		}
		return refuse(wire.NoStep, "step %.300q is not on node %s; it may have finished", hello.Step, s.cfg.Node)
	}
	access := step.cfg.accessOf(peer)
	switch {
	case !access.Watch:
		return refuse(wire.Denied, "%s may not attach to step %s", peer.describe(), step.id)
	case hello.Lossless && !access.Lossless:
		return refuse(wire.Denied, "the manager does not grant %s lossless delivery of step %s", peer.describe(), step.id)
	}
	v.step, v.control, v.lossless = step, access.Control && !hello.ReadOnly, hello.Lossless
	v.heartbeat = heartbeatInterval(hello.HeartbeatMillis)

	step.mu.Lock()
	defer step.mu.Unlock()
	isNew := !hello.Resume && !hello.Describe
	if !hello.Describe {
		step.demand.arriving++
		defer func() { step.demand.arriving-- }()
		step.wantOutput()
		step.awaitPast(v.heartbeat, isNew)
	}
	isAnotherRun := hello.Resume && hello.Instance != step.instance
	isBetweenManagers := step.handedOver || (isNew && step.replaying) || (!hello.Describe && step.demand.isCatchingUp)
	switch {
	case isBetweenManagers && !isAnotherRun:
		return s.refuseForNow(hello)
	case step.closed || isAnotherRun:
		return refuse(wire.StepClosed, "the manager has closed step %s", step.id)
	}
	if !hello.Describe {
		refused := step.addViewer(v, hello)
		if refused != nil {
			return refused
		}
	}
	v.prepare(hello.Resume)
	return nil
}

// refuseForNow answers for a step that is passing from one manager to the next.
func (s *Server) refuseForNow(hello wire.Hello) *refusal {
	reason := wire.NoStep
	if hello.Resume {
		reason = wire.TakingOver
	}
	return refuse(reason, "node %s is waiting for its manager to take over step %.300q", s.cfg.Node, hello.Step)
}

// awaitPast holds back a viewer's greeting until we know what went before, but for less
// than the four heartbeats that the viewer waits for it. The caller holds mu.
func (s *Step) awaitPast(heartbeat time.Duration, isNew bool) {
	server := s.server
	// Until a replay is over, we cannot tell where the viewer's own starts.
	isReplaying := func() bool { return s.demand.isCatchingUp || (isNew && s.replaying) }
	limit := min(startWait, heartbeat, server.cfg.Timeout/4)
	if isReplaying() {
		limit = min(3*heartbeat, server.cfg.Timeout/2)
	}
	ctx, cancel := context.WithTimeout(server.ctx, limit)
	defer cancel()
	_ = await(ctx, &s.changed, func() bool {
		isStarting := isReplaying() || (isNew && slices.ContainsFunc(s.tasks, (*Task).isStarting))
		return s.closed || !isStarting
	})
}

// prepare writes the greeting, and holds each stream at the earliest offset
// that the viewer is likely to subscribe from.
func (v *viewer) prepare(resuming bool) {
	step := v.step
	welcome := wire.Welcome{
		Version:         wire.Version,
		Control:         v.control,
		HeartbeatMillis: heartbeatMillis(step.server.cfg.Timeout),
		Instance:        step.instance,
		Tasks:           len(step.tasks),
		Node:            step.server.cfg.Node,
	}
	if v.record != nil {
		welcome.InputReceived = v.record.received
	}
	v.out = welcome.Append(v.out)
	v.cursors = make([]int64, len(step.streams))
	v.told = make([]progress, len(step.tasks))
	for i, stream := range step.streams {
		if resuming {
			v.cursors[i] = stream.kept.Start()
		} else {
			v.cursors[i] = stream.replayStart(int64(step.cfg.ReplaySize))
		}
	}
	for i := range step.tasks {
		v.describeTask(i, [2]int64(v.cursors[2*i:]))
	}
}

func (v *viewer) describeTask(index int, replay [2]int64) {
	t := v.step.tasks[index]
	v.out = wire.Task{
		Index: uint16(index), ID: uint32(t.id), PID: uint32(t.pid),
		Terminal: t.terminal, Replay: replay, Executable: t.executable,
	}.Append(v.out)
	if t.pid != 0 {
		v.told[index] = toldStart
	}
}
