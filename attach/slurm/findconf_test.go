package slurm

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func noSuchRecord(context.Context, string, string, string) (string, []*net.SRV, error) {
	return "", nil, &net.DNSError{Err: "no such host", IsNotFound: true}
}

func TestWhereSlurmConfIsLookedFor(t *testing.T) {
	dir := t.TempDir()
	absent, first, second := filepath.Join(dir, "absent"), filepath.Join(dir, "first"), filepath.Join(dir, "second")
	for _, path := range []string{first, second} {
		require.NoError(t, os.WriteFile(path, []byte("SlurmctldHost="+filepath.Base(path)), 0o644))
	}
	for named, want := range map[string]string{"": "first", second: "second"} {
		b, err := open(t.Context(), Config{}, confSources{named: named, paths: []string{absent, first, second}, servers: ":"})
		require.NoError(t, err)
		assert.Equal(t, []string{want}, controllerHosts(b.site))
	}
	_, err := open(t.Context(), Config{}, confSources{named: absent, paths: []string{first}})
	assert.ErrorIs(t, err, fs.ErrNotExist)
	_, err = open(t.Context(), Config{}, confSources{paths: []string{absent}, lookupSRV: noSuchRecord})
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorIs(t, err, errNoConf)
}

func TestConfServers(t *testing.T) {
	servers, err := parseConfServers("a, b:7000,[::1],[fe80::1]:7001,")
	require.NoError(t, err)
	var addresses []string
	for _, server := range servers {
		addresses = append(addresses, server.address())
	}
	assert.Equal(t, []string{"a:6817", "b:7000", "[::1]:6817", "[fe80::1]:7001"}, addresses)
	for _, list := range []string{",", "a:", "a:0", ":7000", "fe80::1", "[::1"} {
		_, err := parseConfServers(list)
		assert.ErrorContains(t, err, "SLURM_CONF_SERVER", list)
	}
}

func TestFetchedIncludesLeaveNoFiles(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	conf, err := loadFetchedConf(map[string]string{"slurm.conf": "INCLUDE more.conf\n", "more.conf": "SlurmdPort=1\n"})
	require.NoError(t, err)
	assert.Equal(t, "1", conf.Get("SlurmdPort"))
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func FuzzConfServers(f *testing.F) {
	f.Add("a,b:7000,[::1],[fe80::1]:7001")
	f.Fuzz(func(t *testing.T, list string) {
		servers, err := parseConfServers(list)
		require.NotEqual(t, err == nil, len(servers) == 0)
		for _, server := range servers {
			require.NotEmpty(t, server.host)
			require.NotZero(t, server.ports.first)
		}
	})
}
