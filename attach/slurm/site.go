package slurm

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"strconv"
	"strings"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach/internal/munge"
)

// confPaths ends with the copy that slurmd keeps on a configless node.
var confPaths = []string{"/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/usr/local/etc/slurm.conf", "/run/slurm/conf/slurm.conf"}

var errNoConf = fmt.Errorf("set SLURM_CONF to the cluster's slurm.conf (%w)", errors.ErrUnsupported)

func loadSiteConf(named string, defaults []string) (*jobstep.Conf, error) {
	if named != "" {
		conf, err := jobstep.LoadConf(named)
		if err != nil {
			return nil, fmt.Errorf("reading $SLURM_CONF: %w", err)
		}
		return conf, nil
	}
	for _, path := range defaults {
		if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			return jobstep.LoadConf(path)
		}
	}
	return nil, fmt.Errorf("found none of %s: %w", strings.Join(defaults, ", "), errNoConf)
}

// A site is what a client needs from slurm.conf.
type site struct {
	controllers     []string // hosts, in failover order
	controllerPorts portRange
	slurmdPort      uint16
	listenPorts     portRange // zero for any
	timeout         time.Duration
	munge           munge.Client
	slurmUser       uint32
	slurmUserKnown  bool
	nodeLines       []jobstep.Record // read only when the controller cannot give addresses
}

func readSite(conf *jobstep.Conf) (site, error) {
	s := site{
		controllerPorts: portRange{6817, 6817},
		slurmdPort:      6818,
		timeout:         10 * time.Second,
		munge:           munge.Client{Socket: munge.DefaultSocket},
		slurmUserKnown:  true, // root
		nodeLines:       conf.Records("NodeName"),
	}
	for _, key := range []struct {
		name string
		read func(string) error
	}{
		{"AuthType", checkAuthType},
		{"TLSType", checkTLSType},
		{"AuthInfo", s.readAuthInfo},
		{"SlurmUser", s.readSlurmUser},
		{"MessageTimeout", s.readTimeout},
		{"SlurmctldPort", func(v string) (err error) { s.controllerPorts, err = parsePortRange(v); return err }},
		{"SlurmdPort", func(v string) (err error) { s.slurmdPort, err = parsePort(v); return err }},
		{"SrunPortRange", s.readListenPorts},
	} {
		if setting, _ := conf.Lookup(key.name); strings.TrimSpace(setting.Value) != "" {
			if err := key.read(strings.TrimSpace(setting.Value)); err != nil {
				return site{}, setting.Wrap(err)
			}
		}
	}
	var err error
	s.controllers, err = readControllers(conf)
	return s, err
}

func checkAuthType(value string) error {
	if strings.TrimPrefix(strings.ToLower(value), "auth/") != "munge" {
		return fmt.Errorf("only auth/munge is implemented, not %.40q; use sattach on this cluster: %w", value, errors.ErrUnsupported)
	}
	return nil
}

var errTLS = fmt.Errorf("the cluster requires TLS, which is not implemented; use sattach there: %w", errors.ErrUnsupported)

func checkTLSType(value string) error {
	if strings.TrimPrefix(strings.ToLower(value), "tls/") != "none" {
		return errTLS
	}
	return nil
}

func (s *site) readAuthInfo(value string) error {
	if !strings.Contains(value, "=") {
		s.munge.Socket = value
		return nil
	}
	for option := range strings.SplitSeq(value, ",") {
		key, value, _ := strings.Cut(strings.TrimSpace(option), "=")
		switch strings.ToLower(key) {
		case "socket":
			s.munge.Socket = cmp.Or(value, s.munge.Socket)
		case "ttl":
			seconds, err := strconv.ParseUint(value, 10, 31)
			if err != nil {
				return fmt.Errorf("ttl %.40q is not a number of seconds", value)
			}
			s.munge.TTL = time.Duration(seconds) * time.Second
		}
	}
	return nil
}

// readSlurmUser tolerates an unknown name, because a static binary cannot see
// the users of a directory service.
func (s *site) readSlurmUser(value string) error {
	if u, err := user.Lookup(value); err == nil {
		value = u.Uid
	}
	if uid, err := strconv.ParseUint(value, 10, 32); err == nil {
		s.slurmUser = uint32(uid)
	} else {
		s.slurmUserKnown = false
	}
	return nil
}

func (s *site) readTimeout(value string) error {
	seconds, err := strconv.ParseUint(value, 10, 16)
	if err != nil || seconds == 0 {
		return fmt.Errorf("%.40q is not a number of seconds from 1 to 65535", value)
	}
	s.timeout = time.Duration(seconds) * time.Second
	return nil
}

func (s *site) readListenPorts(value string) (err error) {
	if value != "0-0" { // as scontrol prints an unset range
		s.listenPorts, err = parsePortRange(value)
	}
	return err
}

func readControllers(conf *jobstep.Conf) ([]string, error) {
	var hosts []string
	for _, setting := range conf.All("SlurmctldHost") {
		for entry := range strings.SplitSeq(setting.Value, ",") {
			name, address, hasAddress := strings.Cut(strings.TrimSpace(entry), "(")
			address, closed := strings.CutSuffix(address, ")")
			host := strings.TrimSpace(cmp.Or(address, name))
			if host == "" || hasAddress != closed || strings.ContainsAny(host, "() ") {
				return nil, setting.Wrap(fmt.Errorf("%.80q is neither NAME nor NAME(ADDRESS)", entry))
			}
			hosts = append(hosts, host)
		}
	}
	if len(hosts) == 0 { // the keys that SlurmctldHost replaced
		for _, keys := range [][2]string{{"ControlAddr", "ControlMachine"}, {"BackupAddr", "BackupController"}} {
			if list := cmp.Or(conf.Get(keys[0]), conf.Get(keys[1])); list != "" {
				hosts = append(hosts, strings.Split(list, ",")...)
			}
		}
	}
	if floating := conf.Get("SlurmctldAddr"); floating != "" {
		return []string{floating}, nil
	}
	if len(hosts) == 0 {
		return nil, errors.New("slurm.conf names no controller: it needs a SlurmctldHost line")
	}
	return hosts, nil
}

type portRange struct{ first, last uint16 }

func (r portRange) size() int { return int(r.last) - int(r.first) + 1 }

func parsePortRange(text string) (r portRange, err error) {
	first, last, isRange := strings.Cut(text, "-")
	if !isRange {
		last = first
	}
	if r.first, err = parsePort(first); err != nil {
		return r, err
	}
	if r.last, err = parsePort(last); err == nil && r.last < r.first {
		err = fmt.Errorf("the range %.40q runs backwards", text)
	}
	return r, err
}

func parsePort(text string) (uint16, error) {
	port, err := strconv.ParseUint(strings.TrimSpace(text), 10, 16)
	if err != nil || port == 0 {
		return 0, fmt.Errorf("%.40q is not a port from 1 to 65535", text)
	}
	return uint16(port), nil
}
