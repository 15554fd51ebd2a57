package slurm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// confPaths ends with the copy that slurmd or sackd keeps on a configless host.
var confPaths = []string{"/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/usr/local/etc/slurm.conf", "/run/slurm/conf/slurm.conf"}

// controllerService has no final dot, so that the resolver tries its search domains.
const controllerService = "_slurmctld._tcp"

// errNoConf means that this host shows no sign of belonging to a cluster.
var errNoConf = failure(errors.ErrUnsupported, "set SLURM_CONF to the cluster's slurm.conf, or SLURM_CONF_SERVER to its controller")

// confSources are where slurm.conf may come from, in the order in which they are tried.
type confSources struct {
	named     string   // $SLURM_CONF
	paths     []string // the usual places
	servers   string   // $SLURM_CONF_SERVER
	lookupSRV func(ctx context.Context, service, proto, name string) (string, []*net.SRV, error)
}

func hostConfSources() confSources {
	return confSources{
		named: os.Getenv("SLURM_CONF"), paths: confPaths,
		servers: strings.TrimSpace(os.Getenv("SLURM_CONF_SERVER")), lookupSRV: net.DefaultResolver.LookupSRV,
	}
}

// findConf may leave b set up for the servers that it fetched from.
func (b *Backend) findConf(ctx context.Context, from confSources) (*jobstep.Conf, error) {
	if from.named != "" {
		conf, err := jobstep.LoadConf(from.named)
		if err != nil {
			return nil, failure(err, "reading $SLURM_CONF: %s", strings.TrimPrefix(err.Error(), "jobstep: "))
		}
		return conf, nil
	}
	for _, path := range from.paths {
		if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			return jobstep.LoadConf(path)
		}
	}
	servers, err := from.findServers(ctx)
	if err != nil {
		return nil, err
	}
	conf, err := b.fetchConf(ctx, servers)
	if err != nil {
		return nil, fmt.Errorf("fetching slurm.conf: %w", err)
	}
	return conf, nil
}

func (s confSources) findServers(ctx context.Context) ([]controller, error) {
	if s.servers != "" {
		return parseConfServers(s.servers)
	}
	lookupCtx, cancel := context.WithTimeout(ctx, defaultSite().timeout)
	defer cancel()
	_, records, err := s.lookupSRV(lookupCtx, "", "", controllerService)
	var servers []controller
	for _, record := range records { // the resolver has sorted them by priority
		if record.Target != "." && record.Port != 0 {
			// Without its final dot, a name is also looked for in /etc/hosts.
			servers = append(servers, controller{strings.TrimSuffix(record.Target, "."), portRange{record.Port, record.Port}})
		}
	}
	if len(servers) > 0 {
		return servers, nil
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	why := ""
	if lookup, ok := errors.AsType[*net.DNSError](err); ok && !lookup.IsNotFound {
		why = fmt.Sprintf(" (%s)", lookup.Err)
	}
	return nil, fmt.Errorf("found none of %s, and no DNS record %s%s: %w", strings.Join(s.paths, ", "), controllerService, why, errNoConf)
}

// parseConfServers reads "host[:port]" entries between commas, with IPv6 in brackets.
func parseConfServers(list string) ([]controller, error) {
	var servers []controller
	for entry := range strings.SplitSeq(list, ",") {
		entry = strings.TrimSpace(entry)
		if entry == "" {
			continue
		}
		hasPort := strings.Contains(entry, ":") && !strings.HasSuffix(entry, "]")
		address := entry
		if !hasPort {
			address = fmt.Sprintf("%s:%d", entry, defaultControllerPort)
		}
		host, portText, err := net.SplitHostPort(address)
		if err != nil || host == "" {
			return nil, fmt.Errorf("SLURM_CONF_SERVER: %.80q is not HOST, HOST:PORT or [IPV6]:PORT", entry)
		}
		port, err := parsePort(portText)
		if err != nil {
			return nil, fmt.Errorf("SLURM_CONF_SERVER: %w", err)
		}
		servers = append(servers, controller{host, portRange{port, port}})
	}
	if len(servers) == 0 {
		return nil, errors.New("SLURM_CONF_SERVER names no host")
	}
	return servers, nil
}

// fetchConf asks with Slurm's defaults, having nothing else to go by.
func (b *Backend) fetchConf(ctx context.Context, servers []controller) (*jobstep.Conf, error) {
	b.site = defaultSite()
	b.site.controllers = servers
	// The file cannot vouch for its own signer, so only the customary account is trusted.
	_ = b.site.readSlurmUser("slurm") // which never fails
	b.site.unknownUser = "SlurmUser is not known before slurm.conf is. Name a copy of that in SLURM_CONF"
	b.chooseAuth()
	reply, _, err := b.callController(ctx, slurmwire.ConfigRequest)
	if err != nil {
		return nil, err
	}
	b.active.Store(0) // slurm.conf has its own order of controllers
	files, err := slurmwire.ParseConfig(reply)
	if err != nil {
		return nil, err
	}
	return loadFetchedConf(files)
}

func loadFetchedConf(files map[string]string) (*jobstep.Conf, error) {
	text, ok := files["slurm.conf"]
	if !ok {
		return nil, errors.New("the controller sent none")
	}
	if !strings.Contains(strings.ToLower(text), "include") {
		return jobstep.ParseConf("the controller's slurm.conf", strings.NewReader(text))
	}
	// Include reads from the disk, so the files have to be there for a moment.
	dir, err := os.MkdirTemp("", "fetched-conf")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			return nil, err
		}
	}
	return jobstep.LoadConf(filepath.Join(dir, "slurm.conf"))
}
