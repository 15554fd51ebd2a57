package slurm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
	"github.com/jobstep/jobstep/internal/syncx"
)

// maxSlurmdPatience caps the wait for a slurmd that refuses connections.
const maxSlurmdPatience = 10 * time.Second

// errWrongNode means that an address led to another node's slurmd.
var errWrongNode = fmt.Errorf("wrong node: %w", attach.ErrUnreachable)

type endpoint struct {
	host string
	port uint16
}

func (e endpoint) String() string {
	return net.JoinHostPort(strings.Trim(e.host, "[]"), strconv.Itoa(int(e.port)))
}

// An addressBook finds the slurmd of some nodes. It is safe for concurrent use.
//
// Each source can be wrong. The controller tells addresses as it resolves them,
// so a node on its own host may be 127.0.1.1; slurm.conf knows nothing of dynamic
// nodes, or of an address that has changed. So there is a first choice and a second:
//
//	a node with a NodeName line:  that line, then the controller's address
//	any other node:               the controller's address, then the node's name
//
// The controller is asked only when needed, since that counts against a rate limit.
type addressBook struct {
	backend *Backend
	listed  map[string]endpoint
	told    func() map[string]netip.AddrPort
}

func (b *Backend) newAddressBook(ctx context.Context, v slurmwire.Version, nodes []string) (*addressBook, error) {
	listed, err := b.site.nodeEndpoints(nodes)
	if err != nil && !v.HasNodeAddresses() {
		return nil, err
	}
	if err != nil {
		b.log.Debug("slurm.conf gives no node addresses", "error", err)
	}
	told := sync.OnceValue(func() map[string]netip.AddrPort {
		if !v.HasNodeAddresses() {
			return nil
		}
		addresses, err := b.askAddresses(ctx, nodes)
		if err != nil {
			b.log.Debug("the controller gave no node addresses", "error", err)
		}
		return addresses
	})
	return &addressBook{backend: b, listed: listed, told: told}, nil
}

func (b *Backend) askAddresses(ctx context.Context, nodes []string) (map[string]netip.AddrPort, error) {
	reply, _, err := b.callController(ctx, func(v slurmwire.Version) slurmwire.Message {
		return slurmwire.AddressRequest(v, nodes)
	})
	if err != nil {
		return nil, err
	}
	token, err := slurmwire.ParseAddressReply(reply)
	if err != nil {
		return nil, err
	}
	return b.openAddressToken(ctx, token)
}

// reach runs call with the node's addresses until one leads to its slurmd. It
// waits for a slurmd that is restarting.
func (a *addressBook) reach(ctx context.Context, node string, call func(address string) error) error {
	b := a.backend
	giveUp := time.Now().Add(b.site.slurmdPatience)
	for round := 0; ; round++ {
		err := a.tryAddresses(ctx, node, call)
		restarting := errors.Is(err, errNoConnection) && errors.Is(err, syscall.ECONNREFUSED)
		if !restarting || time.Now().After(giveUp) {
			return err
		}
		if round == 0 {
			b.waiting(fmt.Sprintf("slurmd on %s: %v", node, err))
		}
		if err := syncx.Sleep(ctx, b.retryPause); err != nil {
			return err
		}
	}
}

func (a *addressBook) tryAddresses(ctx context.Context, node string, call func(address string) error) error {
	chosen, err := a.callersChoice(ctx, node)
	if err != nil {
		return err
	}
	if chosen != "" {
		return call(chosen)
	}
	first := a.firstChoice(node)
	firstErr := call(first.String())
	if !misdirected(firstErr) {
		return firstErr
	}
	second := a.secondChoice(node)
	if second == first {
		return firstErr
	}
	err = call(second.String())
	if !misdirected(err) {
		return err
	}
	return joinOnOneLine(firstErr, err)
}

func misdirected(err error) bool {
	return errors.Is(err, errNoConnection) || errors.Is(err, errWrongNode)
}

// callersChoice returns what Config.NodeAddress says, which is final unless "".
func (a *addressBook) callersChoice(ctx context.Context, node string) (string, error) {
	if a.backend.nodeAddress == nil {
		return "", nil
	}
	address, err := a.backend.nodeAddress(ctx, node)
	if err != nil {
		return "", fmt.Errorf("finding the address of %s: %w", node, err)
	}
	_, _, noPort := net.SplitHostPort(address)
	if address == "" || noPort == nil {
		return address, nil
	}
	return endpoint{address, a.firstChoice(node).port}.String(), nil
}

func (a *addressBook) firstChoice(node string) endpoint {
	if listed, ok := a.listed[node]; ok {
		return listed
	}
	return a.toldOr(node, endpoint{node, a.backend.site.slurmdPort})
}

func (a *addressBook) secondChoice(node string) endpoint {
	if listed, ok := a.listed[node]; ok {
		return a.toldOr(node, listed)
	}
	return endpoint{node, a.firstChoice(node).port}
}

func (a *addressBook) toldOr(node string, otherwise endpoint) endpoint {
	address, ok := a.told()[node]
	if !ok {
		return otherwise
	}
	return endpoint{address.Addr().String(), address.Port()}
}

// callStepManager sends a request to the slurmd of the node that manages a job's steps.
func (a *addressBook) callStepManager(ctx context.Context, node string, newest slurmwire.Version, build request) (reply slurmwire.Message, err error) {
	err = a.reach(ctx, node, func(address string) error {
		reply, _, err = a.backend.negotiate(ctx, address, newest, build)
		return err
	})
	if err != nil {
		return reply, fmt.Errorf("step manager on %s: %w", node, err)
	}
	return reply, nil
}
