package native

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach/internal/accept"
)

// ServerConfig configures a [Server]. The zero value serves Unix sockets.
type ServerConfig struct {
	// Node is the name that viewers see; "" means the host's name.
	Node string
	// TLS is required for anything but a Unix socket; see [LoadTLS]. It must
	// have ClientCAs. Whatever it says, the server insists on TLS 1.3 and on a
	// verified client certificate.
	TLS *tls.Config
	// MaxViewers is the most viewers of one step; 0 means 64.
	MaxViewers int
	// Timeout bounds a handshake and a viewer's silence; 0 means 30 s.
	Timeout time.Duration
	// Linger is how long a step that has ended waits for viewers that lag or are
	// redialling; 0 means 3 s.
	Linger time.Duration
	Logger *slog.Logger // nil is silent
}

const (
	// maxPending bounds the connections that have not been admitted yet.
	maxPending = 128
	// takeoverWait is how long after it begins to listen, or hands a step over, a
	// server lets viewers wait for an attended step that it does not have.
	takeoverWait = time.Minute
)

// A Server lets viewers attach to the steps of one node. Under a supervisor it is
// a [jobstep.Attendant]; a manager that starts its own commands calls
// [Server.AddStep]. It is safe for concurrent use.
type Server struct {
	cfg     ServerConfig
	ctx     context.Context // ends when Close begins
	cancel  context.CancelFunc
	running sync.WaitGroup // listeners and connections
	pending accept.Pending

	// mu guards what follows, and the ending of ctx. No other lock is taken with it.
	mu             sync.Mutex
	steps          map[jobstep.StepID]*Step
	listenedAt     time.Time
	takeoversUntil time.Time
}

var errServerClosed = fmt.Errorf("native: server: %w", fs.ErrClosed)

// NewServer returns a server without steps or listeners.
func NewServer(cfg ServerConfig) (*Server, error) {
	if cfg.MaxViewers < 0 || cfg.Timeout < 0 || cfg.Linger < 0 {
		return nil, errors.New("native: MaxViewers, Timeout and Linger must not be negative")
	}
	cfg.MaxViewers = cmp.Or(cfg.MaxViewers, 64)
	cfg.Timeout = cmp.Or(cfg.Timeout, 30*time.Second)
	cfg.Linger = cmp.Or(cfg.Linger, 3*time.Second)
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	if cfg.Node == "" {
		host, err := os.Hostname()
		if err != nil {
			return nil, fmt.Errorf("native: naming this node: %w", err)
		}
		cfg.Node = host
	}
	if !isNodeName(cfg.Node) {
		return nil, fmt.Errorf("native: node name %.300q: want 1 to 255 printable bytes without spaces", cfg.Node)
	}
	if cfg.TLS != nil {
		if cfg.TLS.ClientCAs == nil {
			return nil, errors.New("native: the TLS configuration has no ClientCAs, so any public authority could name a user")
		}
		cfg.TLS = cfg.TLS.Clone()
		cfg.TLS.ClientAuth = tls.RequireAndVerifyClientCert
		cfg.TLS.MinVersion = tls.VersionTLS13
		cfg.TLS.SessionTicketsDisabled = true
	}
	s := &Server{cfg: cfg, steps: map[jobstep.StepID]*Step{}, pending: accept.Pending{Limit: maxPending}}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s, nil
}

// Listen serves "unix:PATH" or "HOST:PORT" in the background until Close, and
// returns the address, which tells the port if 0 was asked for. A socket file
// replaces a stale one, is open to all users, and is removed by Close.
func (s *Server) Listen(addr string) (net.Addr, error) {
	parsed, err := parseAddress(addr)
	if err != nil {
		return nil, err
	}
	if !parsed.isUnix() && s.cfg.TLS == nil {
		return nil, fmt.Errorf("native: listening on %s: %w", parsed, errNeedsTLS)
	}
	if err := s.beginListening(); err != nil {
		return nil, err
	}
	listener, err := parsed.listen()
	if err != nil {
		s.running.Done()
		return nil, fmt.Errorf("native: listening on %s: %w", parsed, err)
	}
	go func() {
		defer s.running.Done()
		if err := s.accept(listener); err != nil {
			s.cfg.Logger.Error("attach server stopped listening", "error", err)
		}
	}()
	return listener.Addr(), nil
}

// Serve serves any listener until Close, and then returns nil. It always closes
// the listener. Pass a plain one: the server adds TLS itself.
func (s *Server) Serve(listener net.Listener) error {
	if !isUnix(listener.Addr()) && s.cfg.TLS == nil {
		listener.Close()
		return fmt.Errorf("native: serving %s: %w", listener.Addr(), errNeedsTLS)
	}
	if err := s.beginListening(); err != nil {
		listener.Close()
		return err
	}
	defer s.running.Done()
	return s.accept(listener)
}

// beginListening adds to running, unless Close may already be waiting on it.
func (s *Server) beginListening() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return errServerClosed
	}
	s.running.Add(1)
	s.listenedAt = time.Now()
	s.expectTakeovers()
	return nil
}

func (s *Server) lastListen() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.listenedAt
}

// expectTakeovers is called with mu held.
func (s *Server) expectTakeovers() { s.takeoversUntil = time.Now().Add(takeoverWait) }

func (s *Server) expectsTakeovers() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Now().Before(s.takeoversUntil)
}

func (s *Server) accept(listener net.Listener) error {
	err := accept.Loop(s.ctx, listener, s.cfg.Logger, func(conn net.Conn) {
		greeted := s.pending.Add(conn)
		s.running.Go(func() { s.serveConnection(conn, greeted) })
	})
	if err != nil {
		return fmt.Errorf("native: serving %s: %w", listener.Addr(), err)
	}
	return nil
}

func (s *Server) serveConnection(conn net.Conn, greeted func()) {
	defer conn.Close()
	v, err := s.greet(conn)
	greeted()
	if v != nil {
		err = v.serve()
	}
	if err != nil {
		s.cfg.Logger.Info("attach connection ended", "remote", conn.RemoteAddr(), "error", err)
	}
}

func (s *Server) findStep(id string) *Step {
	parsed, err := jobstep.ParseStepID(id)
	if err != nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.steps[parsed]
}

// eachStep visits all steps at once, so that their waits do not add up.
func (s *Server) eachStep(visit func(*Step) error) error {
	s.mu.Lock()
	steps := slices.Collect(maps.Values(s.steps))
	s.mu.Unlock()
	errs := make([]error, len(steps))
	var visits sync.WaitGroup
	for i, step := range steps {
		visits.Go(func() { errs[i] = visit(step) })
	}
	visits.Wait()
	return errors.Join(errs...)
}

// Shutdown calls [Step.Shutdown] for every step, and then Close.
func (s *Server) Shutdown(ctx context.Context) error {
	err := s.eachStep(func(step *Step) error { return step.Shutdown(ctx) })
	return errors.Join(err, s.Close())
}

// Close stops listening and calls [Step.Close] for every step. Attended steps run
// on, and their viewers redial for the next server.
func (s *Server) Close() error {
	s.mu.Lock()
	s.cancel()
	s.mu.Unlock()
	s.pending.Close()
	err := s.eachStep((*Step).Close)
	s.running.Wait()
	return err
}
