package native

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/internal/accounts"
	"github.com/jobstep/jobstep/internal/stdio"
)

// UnknownUID is the [Peer.UID] of a certificate that names no user. Linux gives
// it to nobody.
const UnknownUID uint32 = math.MaxUint32

// A Peer is the authenticated party behind a connection.
type Peer struct {
	// UID comes from the kernel on a Unix socket. Under TLS it comes from the
	// certificate's common name, which is a user's name or uid, and it is
	// [UnknownUID] if that names no user.
	UID uint32
	// Certificate is the verified certificate, or nil on a Unix socket.
	Certificate *x509.Certificate
	Addr        net.Addr
}

func (p Peer) describe() string {
	if p.Certificate != nil {
		return fmt.Sprintf("the holder of certificate %q", p.Certificate.Subject.CommonName)
	}
	return fmt.Sprintf("uid %d", p.UID)
}

// Access says what a viewer may do. The zero value keeps it out.
type Access struct {
	// Watch allows seeing the tasks, their output and their statuses. Without
	// it the other fields grant nothing.
	Watch bool
	// Control allows input, window sizes and signals.
	Control bool
	// Lossless allows asking that the tasks wait for the viewer.
	Lossless bool
}

func (c *StepConfig) accessOf(peer Peer) Access {
	var usual Access
	if peer.UID == c.UID || isRootOrSelf(peer.UID) {
		usual = Access{Watch: true, Control: true, Lossless: c.AllowLossless}
	}
	if c.Authorize != nil {
		return c.Authorize(peer, usual)
	}
	return usual
}

// authenticate returns the connection to speak on, and who is at its far end.
func authenticate(raw net.Conn, cfg *tls.Config) (net.Conn, Peer, error) {
	peer := Peer{UID: UnknownUID, Addr: raw.RemoteAddr()}
	if isUnix(raw.LocalAddr()) {
		var err error
		peer.UID, err = peerUID(raw)
		return raw, peer, err
	}
	if cfg == nil {
		return nil, peer, errNeedsTLS
	}
	conn := tls.Server(raw, cfg)
	if err := conn.Handshake(); err != nil {
		return nil, peer, err
	}
	// GetConfigForClient could have swapped in a laxer configuration.
	chains := conn.ConnectionState().VerifiedChains
	if len(chains) == 0 {
		return nil, peer, errors.New("the client's certificate was not verified")
	}
	peer.Certificate = chains[0][0]
	peer.UID = uidOf(peer.Certificate.Subject.CommonName)
	return conn, peer, nil
}

var errNeedsTLS = errors.New("anything but a Unix socket needs mutual TLS: give a certificate, its key and a CA")

func isUnix(addr net.Addr) bool { return addr != nil && addr.Network() == "unix" }

func withSocket(conn net.Conn, use func(fd int) error) error {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return fmt.Errorf("a %T hides its socket: it must implement syscall.Conn", conn)
	}
	return stdio.WithDescriptor(socket, use)
}

// peerUID asks the kernel who is at the far end of a Unix socket.
func peerUID(conn net.Conn) (uint32, error) {
	uid := UnknownUID
	err := withSocket(conn, func(fd int) error {
		cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil {
			uid = cred.Uid
		}
		return err
	})
	return uid, err
}

func isRootOrSelf(uid uint32) bool { return uid == 0 || uid == uint32(os.Geteuid()) }

func uidOf(name string) uint32 {
	if !accounts.IsNumber(name) {
		account, err := accounts.Lookup(name)
		if err != nil {
			return UnknownUID
		}
		return account.UID
	}
	uid, err := strconv.ParseUint(name, 10, 32)
	if err != nil || strconv.FormatUint(uid, 10) != name {
		return UnknownUID
	}
	return uint32(uid)
}

// LoadTLS reads PEM files into a configuration for a [Server] or a [Backend]:
// the own certificate and its key, which may be one file, and the authorities
// whose certificates the other side may present.
func LoadTLS(certFile, keyFile, caFile string) (*tls.Config, error) {
	var pems [3][]byte
	for i, file := range []struct{ role, path string }{{"certificate", certFile}, {"key", keyFile}, {"CA", caFile}} {
		if file.path == "" {
			return nil, fmt.Errorf("native: TLS needs a certificate, its key and a CA, and no %s file is given", file.role)
		}
		pem, err := readPEM(file.path)
		if err != nil {
			return nil, fmt.Errorf("native: reading the TLS %s: %w", file.role, err)
		}
		pems[i] = pem
	}
	certificate, err := tls.X509KeyPair(pems[0], pems[1])
	if err != nil {
		return nil, fmt.Errorf("native: loading certificate %s with key %s: %w", certFile, keyFile, err)
	}
	authorities := x509.NewCertPool()
	if !authorities.AppendCertsFromPEM(pems[2]) {
		return nil, fmt.Errorf("native: CA file %s holds no PEM certificate", caFile)
	}
	return &tls.Config{
		Certificates: []tls.Certificate{certificate},
		RootCAs:      authorities,
		ClientCAs:    authorities,
		MinVersion:   tls.VersionTLS13,
	}, nil
}

const maxPEMSize = 4 << 20

func readPEM(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxPEMSize+1))
	if len(data) > maxPEMSize {
		return nil, fmt.Errorf("%s is larger than %d bytes", path, maxPEMSize)
	}
	return bytes.TrimPrefix(data, []byte("\ufeff")), err
}
