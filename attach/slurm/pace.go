package slurm

import (
	"errors"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/internal/stdio"
)

// A node writes at most 1 KiB at a time, and waking for each write would be
// most of a client's cost. So once burstBytes come within burstWindow, the
// kernel is told to wake us only for batchBytes, until that takes longer than
// burstWindow. Sparse output, such as an echo, is never delayed.
const (
	burstBytes  = 8 << 10
	burstWindow = 10 * time.Millisecond
	batchBytes  = 96 << 10
)

// silentTimeouts is how many times MessageTimeout a node's kernel may leave
// our packets unanswered before the node counts as lost.
const silentTimeouts = 3

// readPaced calls read whenever conn may have data, until read fails with an
// error other than EAGAIN or the peer's host falls silent.
func readPaced(conn *net.TCPConn, timeout time.Duration, read func(fd int) (int, error)) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	// Linux takes at most 32767 s for these.
	probe := min(timeout, time.Hour)
	err = conn.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: probe, Interval: probe, Count: silentTimeouts - 1})
	if err != nil {
		return err
	}

	var n int
	var readErr error
	attempt := func(fd uintptr) (done bool) {
		n, readErr = read(int(fd))
		return !errors.Is(readErr, syscall.EAGAIN)
	}
	p := pacer{conn: conn}
	for err == nil {
		wait := timeout
		if p.batching {
			wait = burstWindow
		}
		now := time.Now()
		if err := conn.SetReadDeadline(now.Add(wait)); err != nil {
			return err
		}
		err = raw.Read(attempt)
		switch {
		case err == nil && readErr != nil:
			err = readErr
		case err == nil:
			err = p.received(n, now)
		case errors.Is(err, os.ErrDeadlineExceeded) && p.batching:
			err = p.setBatching(false)
		case errors.Is(err, os.ErrDeadlineExceeded):
			err = checkAnswering(conn, silentTimeouts*timeout)
		}
	}
	if errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.ENETUNREACH) {
		return failure(attach.ErrUnreachable, "the node stopped answering: %w", err)
	}
	return err
}

type pacer struct {
	conn     syscall.Conn
	batching bool
	since    time.Time
	bytes    int
}

func (p *pacer) received(n int, now time.Time) error {
	if now.Sub(p.since) > burstWindow {
		p.since, p.bytes = now, 0
	}
	p.bytes += n
	if p.bytes >= burstBytes && !p.batching {
		return p.setBatching(true)
	}
	return nil
}

func (p *pacer) setBatching(on bool) error {
	p.batching, p.bytes = on, 0
	lowWater := 1
	if on {
		lowWater = batchBytes
	}
	return stdio.WithDescriptor(p.conn, func(fd int) error {
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, lowWater)
	})
}

// checkAnswering covers the time when stdin is in flight. The kernel then sends
// no keep-alives, and would retransmit for a quarter of an hour. TCP_USER_TIMEOUT
// will not do: it also ends a connection whose tasks are merely not reading.
func checkAnswering(conn syscall.Conn, limit time.Duration) error {
	var info *unix.TCPInfo
	err := stdio.WithDescriptor(conn, func(fd int) (err error) {
		info, err = unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		return err
	})
	if err != nil {
		return err
	}
	unanswered := info.Retransmits > 1 || info.Probes > 1
	if unanswered && time.Duration(info.Last_ack_recv)*time.Millisecond >= limit {
		return syscall.ETIMEDOUT
	}
	return nil
}
