package slurm

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach/internal/munge"
	"github.com/jobstep/jobstep/internal/accounts"
)

const defaultControllerPort = 6817

// A site is what a client needs from slurm.conf.
type site struct {
	cluster     string
	controllers []controller // in failover order
	slurmdPort  uint16
	listenPorts portRange // zero for any
	nodeLines   []jobstep.Record
	tls         bool // TLSType is set, which matters only from Slurm 25.05 on

	timeout         time.Duration // MessageTimeout
	connectTimeout  time.Duration // TCPTimeout
	takeoverTimeout time.Duration // SlurmctldTimeout
	slurmdPatience  time.Duration // for one that refuses connections

	authSlurm bool
	munge     munge.Client
	slurmUser uint32
	// unknownUser says how to mend it if SlurmUser's uid is not known.
	unknownUser string
}

func defaultSite() site {
	return site{
		slurmdPort:      6818,
		timeout:         10 * time.Second,
		connectTimeout:  2 * time.Second,
		takeoverTimeout: 120 * time.Second,
		munge:           munge.Client{Socket: munge.DefaultSocket},
	}
}

func readSite(conf *jobstep.Conf) (site, error) {
	s := defaultSite()
	s.cluster, s.nodeLines = conf.Get("ClusterName"), conf.Records("NodeName")
	ports := portRange{defaultControllerPort, defaultControllerPort}
	for _, key := range []struct {
		name string
		read func(string) error
	}{
		{"AuthType", s.readAuthType},
		{"TLSType", s.readTLSType},
		{"AuthInfo", s.readAuthInfo},
		{"SlurmUser", s.readSlurmUser},
		{"MessageTimeout", readSeconds(&s.timeout, 1)},
		{"TCPTimeout", readSeconds(&s.connectTimeout, 0)},
		{"SlurmctldTimeout", readSeconds(&s.takeoverTimeout, 0)},
		{"SlurmctldPort", func(v string) (err error) { ports, err = parsePortRange(v); return err }},
		{"SlurmdPort", func(v string) (err error) { s.slurmdPort, err = parsePort(v); return err }},
		{"SrunPortRange", s.readListenPorts},
	} {
		setting, _ := conf.Lookup(key.name)
		value := strings.TrimSpace(setting.Value)
		if value == "" {
			continue
		}
		if err := key.read(value); err != nil {
			return site{}, setting.Wrap(err)
		}
	}
	s.connectTimeout = cmp.Or(s.connectTimeout, s.timeout) // a connect must end somehow
	s.slurmdPatience = min(s.timeout, maxSlurmdPatience)

	hosts, err := readControllers(conf)
	for _, host := range hosts {
		s.controllers = append(s.controllers, controller{host, ports})
	}
	return s, err
}

func (s *site) readAuthType(value string) error {
	plugin := strings.TrimPrefix(strings.ToLower(value), "auth/")
	if plugin != "munge" && plugin != "slurm" {
		return failure(errors.ErrUnsupported, "only auth/munge and auth/slurm are implemented, not %.40q; use sattach on this cluster", value)
	}
	s.authSlurm = plugin == "slurm"
	return nil
}

func (s *site) readTLSType(value string) error {
	s.tls = strings.TrimPrefix(strings.ToLower(value), "tls/") != "none"
	return nil
}

func (s *site) readAuthInfo(value string) error {
	if !strings.Contains(value, "=") {
		// Under auth/slurm a bare word is an option, such as use_client_ids.
		if !s.authSlurm {
			s.munge.Socket = value
		}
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

// readSlurmUser tolerates an unknown name, because from Slurm 23.02 on only root signs most replies.
func (s *site) readSlurmUser(value string) error {
	if !accounts.IsNumber(value) {
		account, err := accounts.Lookup(value)
		if err == nil {
			value = fmt.Sprint(account.UID)
		} else if !errors.Is(err, accounts.ErrUnknown) {
			s.unknownUser = fmt.Sprintf("SlurmUser %.40q could not be looked up: %v", value, err)
			return nil
		}
	}
	if uid, err := strconv.ParseUint(value, 10, 32); err == nil {
		s.slurmUser = uint32(uid)
	} else {
		s.unknownUser = fmt.Sprintf("SlurmUser %.40q is not a user that this host's name service knows. Add it, or name in SLURM_CONF "+
			"a file that includes slurm.conf and then sets SlurmUser to the number that `id -u` prints for that user", value)
	}
	return nil
}

func readSeconds(into *time.Duration, least uint64) func(string) error {
	return func(value string) error {
		seconds, err := strconv.ParseUint(value, 10, 16)
		if err != nil || seconds < least {
			return fmt.Errorf("%.40q is not a number of seconds from %d to 65535", value, least)
		}
		*into = time.Duration(seconds) * time.Second
		return nil
	}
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
	r.last, err = parsePort(last)
	if err == nil && r.last < r.first {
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
