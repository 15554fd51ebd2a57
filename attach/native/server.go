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
	// Linger is how long Shutdown waits for viewers that lag or are redialling;
	// 0 means 3 s.
	Linger time.Duration
	Logger *slog.Logger // nil is silent
}

// maxNewcomers bounds the connections that have not been admitted yet.
const maxNewcomers = 128

// A Server lets viewers attach to the steps of one node. It is safe for
// concurrent use.
type Server struct {
	cfg     ServerConfig
	ctx     context.Context // ends when Close begins
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu        sync.Mutex
	steps     map[jobstep.StepID]*Step
	newcomers []*newcomer // oldest first
}

type newcomer struct{ net.Conn }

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
		var err error
		if cfg.Node, err = os.Hostname(); err != nil {
			return nil, fmt.Errorf("native: naming this node: %w", err)
		}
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
	s := &Server{cfg: cfg, steps: map[jobstep.StepID]*Step{}}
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
	if !s.enter() {
		return nil, errServerClosed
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
	if !s.enter() {
		listener.Close()
		return errServerClosed
	}
	defer s.running.Done()
	return s.accept(listener)
}

// enter adds to running, unless Close may already be waiting on it.
func (s *Server) enter() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return false
	}
	s.running.Add(1)
	return true
}

func (s *Server) accept(listener net.Listener) error {
	closeListener := sync.OnceValue(listener.Close)
	defer closeListener() //nolint:errcheck // Nothing is left to do about it.
	defer context.AfterFunc(s.ctx, func() { _ = closeListener() })()
	for {
		conn, err := listener.Accept()
		var passing interface{ Temporary() bool }
		switch {
		case err == nil:
			s.welcome(&newcomer{conn})
		case s.ctx.Err() != nil:
			return nil
		case errors.As(err, &passing) && passing.Temporary():
			s.cfg.Logger.Warn("attach server cannot accept for now", "error", err)
			sleep(s.ctx, 100*time.Millisecond)
		default:
			return fmt.Errorf("native: serving %s: %w", listener.Addr(), err)
		}
	}
}

// welcome makes room by dropping the oldest newcomer. Turning the newest away
// instead would let anyone lock all viewers out with a few idle connections.
func (s *Server) welcome(conn *newcomer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		conn.Close()
		return
	}
	if len(s.newcomers) == maxNewcomers {
		s.newcomers[0].Close()
		s.newcomers = slices.Delete(s.newcomers, 0, 1)
	}
	s.newcomers = append(s.newcomers, conn)
	s.running.Go(func() {
		defer conn.Close()
		v, err := s.greet(conn.Conn)
		s.forget(conn)
		if v != nil {
			err = v.serve()
		}
		if err != nil {
			s.cfg.Logger.Info("attach connection ended", "remote", conn.RemoteAddr(), "error", err)
		}
	})
}

func (s *Server) forget(conn *newcomer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.newcomers = slices.DeleteFunc(s.newcomers, func(c *newcomer) bool { return c == conn })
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

// Close stops listening and calls [Step.Close] for every step.
func (s *Server) Close() error {
	s.mu.Lock()
	s.cancel()
	for _, conn := range s.newcomers {
		conn.Close()
	}
	s.mu.Unlock()
	err := s.eachStep((*Step).Close)
	s.running.Wait()
	return err
}
