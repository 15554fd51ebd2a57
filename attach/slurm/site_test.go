package slurm

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jobstep/jobstep/attach/internal/slurmwire"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/munge"
)

func TestSiteDefaults(t *testing.T) {
	s, err := readSite(parseConf(t, "SlurmctldHost=ctl", "SrunPortRange=0-0", "TLSType=tls/none", "AuthInfo=cred_expire=60"))
	require.NoError(t, err)
	assert.Equal(t, site{
		controllers: []controller{{"ctl", portRange{6817, 6817}}}, slurmdPort: 6818,
		timeout: 10 * time.Second, connectTimeout: 2 * time.Second, takeoverTimeout: 2 * time.Minute, slurmdPatience: 10 * time.Second,
		munge: munge.Client{Socket: munge.DefaultSocket},
	}, s)
}

func controllerHosts(s site) (hosts []string) {
	for _, c := range s.controllers {
		hosts = append(hosts, c.host)
	}
	return hosts
}

func TestSiteSettings(t *testing.T) {
	s, err := readSite(parseConf(t,
		"slurmctldhost=a(10.0.0.1)", "SlurmctldHost=b,c(fe80::1)", "SlurmctldPort=7000-7003", "SlurmdPort=7100", "AuthType=auth/munge",
		"AuthInfo=ttl=60,socket=/x/y", "SlurmUser=64030", "MessageTimeout=30", "SrunPortRange=60001-63000", "TCPTimeout=5", "SlurmctldTimeout=7"))
	require.NoError(t, err)
	ports := portRange{7000, 7003}
	assert.Equal(t, site{
		controllers: []controller{{"10.0.0.1", ports}, {"b", ports}, {"fe80::1", ports}}, slurmdPort: 7100, listenPorts: portRange{60001, 63000},
		timeout: 30 * time.Second, connectTimeout: 5 * time.Second, takeoverTimeout: 7 * time.Second, slurmdPatience: 10 * time.Second,
		munge: munge.Client{Socket: "/x/y", TTL: time.Minute}, slurmUser: 64030,
	}, s)

	s, err = readSite(parseConf(t, "ControlMachine=a", "ControlAddr=10.0.0.1", "BackupController=b", "AuthInfo=/bare/socket", "SlurmUser=root"))
	require.NoError(t, err)
	assert.Equal(t, []string{"10.0.0.1", "b"}, controllerHosts(s))
	assert.Equal(t, "/bare/socket", s.munge.Socket)
	assert.Empty(t, s.unknownUser)

	s, err = readSite(parseConf(t, "SlurmctldHost=a", "SlurmctldHost=b", "SlurmctldAddr=floating"))
	require.NoError(t, err)
	assert.Equal(t, []string{"floating"}, controllerHosts(s))
}

func TestUnknownSlurmUserStillGuardsExits(t *testing.T) {
	c := newCluster(t, []uint32{0})
	c.attach(c.backend(Config{}, "SlurmUser=known-only-to-a-directory"))
	s := <-c.stepds[0]
	assert.False(t, s.tell(signed(slurmUID, s.exitMessage(7, 1, 0, 0))))
	s.finish()
}

func TestUnknownSlurmUserVouchesForNobody(t *testing.T) {
	c := newCluster(t, []uint32{0})
	c.controller.intercept(func(_ slurmwire.Message, next func() []byte) []byte {
		reply, err := slurmwire.ReadMessage(bytes.NewReader(next()), slurmwire.MaxReply)
		assert.NoError(t, err)
		return signed(slurmUID, reply)
	})
	const unknown = "SlurmUser=known-only-to-a-directory"
	_, err := c.backend(Config{Protocol: 38}, unknown).Layout(t.Context(), testStep)
	require.ErrorIs(t, err, attach.ErrDenied)
	assert.ErrorContains(t, err, "sets SlurmUser to the number")
	_, err = c.backend(Config{Protocol: 38}, unknown, fmt.Sprint("SlurmUser=", slurmUID)).Layout(t.Context(), testStep)
	assert.NoError(t, err)
}

func TestBadSettings(t *testing.T) {
	for line, want := range map[string]string{
		"AuthType=auth/none":     `only auth/munge and auth/slurm are implemented, not "auth/none"`,
		"SlurmctldPort=70000":    `"70000" is not a port`,
		"SrunPortRange=900-800":  "runs backwards",
		"MessageTimeout=soon":    "not a number of seconds",
		"AuthInfo=ttl=-1":        "not a number of seconds",
		"SlurmctldHost=a(1.2.3.": "neither NAME nor NAME(ADDRESS)",
	} {
		_, err := Open(Config{Conf: parseConf(t, "SlurmctldHost=ctl", line)})
		assert.ErrorContains(t, err, "slurm: slurm.conf:2: ")
		assert.ErrorContains(t, err, want)
		assert.Equal(t, strings.Contains(line, "Type"), errors.Is(err, errors.ErrUnsupported), line)
	}
	_, err := Open(Config{Conf: parseConf(t)})
	assert.ErrorContains(t, err, "needs a SlurmctldHost line")
}

const nodeLines = `SlurmctldHost=ctl
SlurmdPort=7000
NodeName=plain CPUs=4
NodeName=h[1-2] NodeHostname=host[08-09]
NodeName=a[1-2] NodeHostname=unused[1-2] NodeAddr=10.0.0.[5-6] Port=[8001-8002]
NodeName=DEFAULT Port=7500
NodeName=DEFAULT CPUs=8
nodename=six nodeaddr=fe80::1
NodeName=m[1-3] NodeHostname=shared Port=9001-9002,9009
`

func TestNodeEndpoints(t *testing.T) {
	s, err := readSite(parseConf(t, nodeLines))
	require.NoError(t, err)
	for node, want := range map[string]string{
		"plain": "plain:7000", "h2": "host09:7000", "a2": "10.0.0.6:8002", "six": "[fe80::1]:7500",
		"m2": "shared:9002", "m3": "shared:9009", "dynamic": ":0",
	} {
		found, err := s.nodeEndpoints([]string{node})
		require.NoError(t, err)
		assert.Equal(t, want, found[node].String())
	}

	for lines, want := range map[string]string{
		"NodeName=n[1-3] NodeAddr=a,b":                "3 nodes have 2 addresses",
		"NodeName=n3 Port=99999":                      "not a port",
		strings.Repeat("NodeName=x[1-250000]\n", 100): "more than 1048576 nodes",
	} {
		_, err := site{slurmdPort: 1, nodeLines: parseConf(t, lines).Records("NodeName")}.nodeEndpoints([]string{"n3"})
		assert.ErrorContains(t, err, want)
	}
}

func TestPluginPrefersTheRegistrysController(t *testing.T) {
	path := filepath.Join(t.TempDir(), "slurm.conf")
	require.NoError(t, os.WriteFile(path, []byte("SlurmctldHost=hosts"), 0o644))
	t.Setenv("SLURM_CONF", path)
	registry, err := jobstep.NewRegistry(Plugin(Config{}))
	require.NoError(t, err)
	for want, conf := range map[string]*jobstep.Conf{"given": parseConf(t, "SlurmctldHost=given"), "hosts": nil} {
		b, err := attach.PluginType.Open(t.Context(), registry, "attach/slurm", conf)
		require.NoError(t, err)
		assert.Equal(t, []string{want}, controllerHosts(b.(*Backend).site))
	}
}

func FuzzSite(f *testing.F) {
	f.Add(nodeLines + "SlurmctldHost=b(c)\nSrunPortRange=1-2\nAuthInfo=socket=/s,ttl=1\n")
	f.Fuzz(func(t *testing.T, text string) {
		conf, err := jobstep.ParseConf("slurm.conf", strings.NewReader(strings.ReplaceAll(strings.ToLower(text), "include", "x")))
		if err != nil {
			return
		}
		s, err := readSite(conf)
		if err != nil {
			return
		}
		require.NotEmpty(t, s.controllers)
		require.Positive(t, s.controllers[0].ports.size())
		require.Positive(t, s.listenPorts.size())
		if found, err := s.nodeEndpoints([]string{"a2"}); err == nil && len(found) > 0 {
			require.NotZero(t, found["a2"].port)
		}
	})
}
