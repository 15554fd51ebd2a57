package slurm

import (
	"fmt"
	"maps"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach/internal/hostlist"
)

// maxSiteNodes bounds the work of expanding a site's NodeName lines.
const maxSiteNodes = 1 << 20

// nodeEndpoints returns the addresses of those nodes that have a NodeName line.
func (s site) nodeEndpoints(nodes []string) (map[string]endpoint, error) {
	if len(nodes) == 0 {
		return nil, nil
	}
	found := make(map[string]endpoint, len(nodes))
	for _, node := range nodes {
		found[node] = endpoint{}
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
	maps.DeleteFunc(found, func(_ string, e endpoint) bool { return e == endpoint{} })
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
		setting, _ := line.Lookup(key)
		if setting.Value != "" {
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
	*b -= listBudget(len(values))
	if *b < 0 {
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
