package native

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/attach/internal/hostlist"
)

// maxSocketPath is what fits in sockaddr_un.
const maxSocketPath = 107

type address struct {
	network string // "unix" or "tcp"
	target  string
}

func (a address) isUnix() bool { return a.network == "unix" }

// isFile is false for an abstract socket, which has no owner, mode or directory.
func (a address) isFile() bool { return a.isUnix() && a.target[0] != '@' && a.target[0] != 0 }

func (a address) String() string {
	if a.isUnix() {
		return "unix:" + a.target
	}
	return a.target
}

// host is the best name for a node that has not told its own.
func (a address) host() string {
	host, _, err := net.SplitHostPort(a.target)
	if err == nil && !a.isUnix() {
		return host
	}
	return a.String()
}

func parseAddress(text string) (address, error) {
	path, isSocket := strings.CutPrefix(text, "unix:")
	if isSocket {
		if strings.HasPrefix(path, "///") { // written as a URL
			path = path[2:]
		}
		if path == "" || len(path) > maxSocketPath {
			return address{}, fmt.Errorf("native: address %.200q: a socket's path must have 1 to %d bytes", text, maxSocketPath)
		}
		return address{"unix", path}, nil
	}
	target := strings.TrimSpace(text)
	_, port, err := net.SplitHostPort(target)
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil {
		return address{}, fmt.Errorf("native: address %.200q: want unix:PATH or HOST:PORT", text)
	}
	return address{"tcp", target}, nil
}

// expandAddress also takes a hostlist in place of the host: "n[1-3]:7000".
func expandAddress(text string) ([]address, error) {
	single, err := parseAddress(text)
	colon := strings.LastIndexByte(text, ':')
	hasPlainHost := colon > 0 && !strings.Contains(text[:colon], ":") // an IPv6 address is no hostlist
	if strings.HasPrefix(text, "unix:") || !hasPlainHost {
		return []address{single}, err
	}
	hosts, err := hostlist.Expand(text[:colon])
	if err != nil {
		return nil, fmt.Errorf("native: address %.200q: %w", text, err)
	}
	if len(hosts) == 0 {
		return nil, fmt.Errorf("native: address %.200q names no host", text)
	}
	addresses := make([]address, len(hosts))
	for i, host := range hosts {
		addresses[i], err = parseAddress(host + text[colon:])
		if err != nil {
			return nil, err
		}
	}
	return addresses, nil
}

func (a address) listen() (net.Listener, error) {
	listener, err := net.Listen(a.network, a.target)
	if !a.isFile() {
		return listener, err
	}
	if errors.Is(err, unix.EADDRINUSE) && isStaleSocket(a.target) {
		_ = os.Remove(a.target) // if it stays, the next attempt says so
		listener, err = net.Listen(a.network, a.target)
	}
	if err != nil {
		return nil, err
	}
	if err := openToAll(a.target); err != nil {
		listener.Close()
		return nil, fmt.Errorf("setting the mode of %s: %w", a.target, err)
	}
	return listener, nil
}

func isStaleSocket(path string) bool {
	info, err := os.Lstat(path)
	if err != nil || info.Mode().Type() != fs.ModeSocket {
		return false
	}
	conn, err := net.Dial("unix", path)
	if err == nil {
		conn.Close()
	}
	return errors.Is(err, unix.ECONNREFUSED)
}

// openToAll lets every user connect, since the server itself decides who gets
// in. A plain chmod would follow a link that someone had put in the socket's place.
func openToAll(path string) error {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFSOCK {
		return unix.ENOTSOCK
	}
	return unix.Chmod("/proc/self/fd/"+strconv.Itoa(fd), 0o666)
}
