// Package authsock calls the local daemon that makes and checks credentials,
// and outlasts its being busy or restarted.
package authsock

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"strings"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/internal/errkind"
	"github.com/jobstep/jobstep/internal/syncx"
)

// ErrNoDaemon matches the errors that are the daemon's fault, and not this process's.
var ErrNoDaemon = errors.New("the authentication daemon does not answer")

// briefPatience is for the faults that seldom pass: a socket that does not
// exist, as for a moment during a restart, and a lack of descriptors.
const briefPatience = 3 * time.Second

// A Daemon answers one request on each connection to a Unix socket.
type Daemon struct {
	Name    string
	Sockets []string // the first that connects is used
	// Waiting, unless nil, is told once in each Call why it has to try again.
	Waiting func(reason string)
}

// Call runs exchange on a new connection, and again until ctx ends for as long
// as the daemon refuses or drops the connection.
func (d Daemon) Call(ctx context.Context, exchange func(conn io.ReadWriter) error) error {
	start, told := time.Now(), false
	pause := syncx.Backoff{First: time.Millisecond, Max: 200 * time.Millisecond}
	for {
		err := d.callOnce(ctx, exchange)
		if err == nil {
			return nil
		}
		if !mayPass(err, time.Since(start)) {
			return d.explain(err)
		}
		// A full backlog is usual when a step has many nodes.
		isUsual := errors.Is(err, syscall.EAGAIN)
		if d.Waiting != nil && !told && !isUsual {
			told = true
			d.Waiting(d.awaited(err))
		}
		if ended := pause.Wait(ctx); ended != nil {
			return d.explain(errkind.New(describe(err), errors.Join(err, ended)))
		}
	}
}

func (d Daemon) callOnce(ctx context.Context, exchange func(conn io.ReadWriter) error) error {
	conn, err := d.dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	err = exchange(conn)
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

// dial returns the most telling failure: a socket that does not exist says least.
func (d Daemon) dial(ctx context.Context) (net.Conn, error) {
	var failure error = syscall.ENOENT
	for _, socket := range d.Sockets {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
		if err == nil {
			return conn, nil
		}
		if errors.Is(failure, fs.ErrNotExist) {
			failure = err
		}
	}
	return nil, failure
}

func mayPass(err error, waited time.Duration) bool {
	if errors.Is(err, fs.ErrNotExist) || errkind.OutOfDescriptors(err) {
		return waited < briefPatience
	}
	return errors.Is(err, syscall.EAGAIN) || errors.Is(err, syscall.ECONNREFUSED) || dropped(err)
}

func dropped(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) ||
		errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

func (d Daemon) awaited(err error) string {
	if errkind.OutOfDescriptors(err) {
		return "a free file descriptor"
	}
	return fmt.Sprintf("%s on %s: %s", d.Name, d.where(), describe(err))
}

func (d Daemon) explain(err error) error {
	if errkind.OutOfDescriptors(err) {
		return errkind.New(fmt.Sprintf("cannot call %s: %s", d.Name, describe(err)), err)
	}
	return errkind.New(fmt.Sprintf("%s does not answer on %s: %s", d.Name, d.where(), describe(err)), errors.Join(ErrNoDaemon, err))
}

func (d Daemon) where() string { return strings.Join(d.Sockets, " or ") }

// describe leaves out the socket's path, which package net would repeat.
func describe(err error) string {
	if dropped(err) {
		return "it closed the connection"
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno.Error()
	}
	return err.Error()
}
