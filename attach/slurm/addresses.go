package slurm

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach/internal/hostlist"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// maxSiteNodes bounds the work of expanding a site's NodeName lines.
const maxSiteNodes = 1 << 20

type endpoint struct {
	host string
	port uint16
}

func (e endpoint) String() string {
	return net.JoinHostPort(strings.Trim(e.host, "[]"), strconv.Itoa(int(e.port)))
}

// locate finds the slurmd of each node. The controller knows best, since
// addresses can change while it runs; slurm.conf fills in the rest.
func (b *Backend) locate(ctx context.Context, v slurmwire.Version, nodes []string) (map[string]endpoint, error) {
	var told map[string]netip.AddrPort
	if v.HasNodeAddresses() {
		var err error
		if told, err = b.askAddresses(ctx, nodes); err != nil {
			b.log.Debug("the controller gave no node addresses; using slurm.conf", "error", err)
		}
	}
	untold := slices.DeleteFunc(slices.Clone(nodes), func(node string) bool { return told[node].IsValid() })
	found, err := b.site.nodeEndpoints(untold)
	if err != nil {
		return nil, err
	}
	for node, address := range told {
		found[node] = endpoint{address.Addr().String(), address.Port()}
	}
	return found, nil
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
	ctx, cancel := context.WithTimeout(ctx, b.site.timeout)
	defer cancel()
	uid, payload, err := b.auth.Decode(ctx, token)
	if err == nil {
		err = b.checkReplier(uid)
	}
	if err != nil {
		return nil, err
	}
	return slurmwire.ParseAddresses(payload)
}

// slurmdAddress gives the caller's resolver the last word on a node's address.
func (b *Backend) slurmdAddress(ctx context.Context, node string, found endpoint) (string, error) {
	if b.nodeAddress == nil {
		return found.String(), nil
	}
	address, err := b.nodeAddress(ctx, node)
	if err != nil {
		return "", fmt.Errorf("finding the address of %s: %w", node, err)
	}
	if _, _, err := net.SplitHostPort(address); err == nil {
		return address, nil
	}
	if address != "" {
		found.host = address
	}
	return found.String(), nil
}

// nodeEndpoints reads the NodeName lines. A node that has none gets its own
// name and SlurmdPort.
func (s site) nodeEndpoints(nodes []string) (map[string]endpoint, error) {
	found := make(map[string]endpoint, len(nodes))
	if len(nodes) == 0 {
		return found, nil
	}
	for _, node := range nodes {
		found[node] = endpoint{node, s.slurmdPort}
	}
	defaultPorts := []string{strconv.Itoa(int(s.slurmdPort))}
	budget := listBudget(3 * maxSiteNodes) // a name, an address and a port for each
	for _, line := range s.nodeLines {
		ports := defaultPorts
		if setting, ok := line.Lookup("Port"); ok {
			var err error
			if ports, err = budget.ports(setting); err != nil {
				return nil, err
			}
		}
		if strings.EqualFold(line[0].Value, "DEFAULT") {
			defaultPorts = ports
		} else if err := readNodeLine(line, ports, &budget, found); err != nil {
			return nil, err
		}
	}
	return found, nil
}

// readNodeLine updates those nodes of found that the line describes.
func readNodeLine(line jobstep.Record, ports []string, budget *listBudget, found map[string]endpoint) error {
	names, err := budget.expand(line[0])
	if err != nil {
		return err
	}
	hosts := names
	for _, key := range []string{"NodeHostname", "NodeAddr"} {
		if setting, _ := line.Lookup(key); setting.Value != "" {
			if hosts, err = budget.expand(setting); err != nil {
				return err
			}
		}
	}
	for i, name := range names {
		if _, wanted := found[name]; !wanted {
			continue
		}
		host, hasHost := byPosition(hosts, i)
		portText, hasPort := byPosition(ports, i)
		if !hasHost || !hasPort {
			return line[0].Wrap(fmt.Errorf("%d nodes have %d addresses and %d ports; give one of each, or one for each node", len(names), len(hosts), len(ports)))
		}
		port, err := parsePort(portText)
		if err != nil {
			return line[0].Wrap(err)
		}
		found[name] = endpoint{host, port}
	}
	return nil
}

// byPosition returns the value for node i from a list, or the only value.
func byPosition(values []string, i int) (string, bool) {
	if len(values) == 1 {
		i = 0
	}
	if i >= len(values) {
		return "", false
	}
	return values[i], true
}

// A listBudget is how many more names may be expanded.
type listBudget int

func (b *listBudget) expand(s jobstep.Setting) ([]string, error) {
	values, err := hostlist.Expand(s.Value)
	if *b -= listBudget(len(values)); *b < 0 {
		err = fmt.Errorf("slurm.conf describes more than %d nodes", maxSiteNodes)
	}
	if err != nil {
		return nil, s.Wrap(err)
	}
	return values, nil
}

// ports expands a list of ports, whose ranges need no brackets.
func (b *listBudget) ports(s jobstep.Setting) ([]string, error) {
	if !strings.Contains(s.Value, "[") {
		s.Value = "[" + s.Value + "]"
	}
	return b.expand(s)
}
