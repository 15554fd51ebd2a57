package accounts

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRootIsKnownByNameAndNumber(t *testing.T) {
	for _, lookup := range []func(string) (Account, error){Lookup, lookupInFiles} {
		for _, key := range []string{"root", "0"} {
			root, err := lookup(key)
			require.NoError(t, err)
			assert.Equal(t, "root", root.Name)
			groups, err := root.Groups()
			require.NoError(t, err)
			assert.Contains(t, groups, uint32(0))
		}
	}
}

func TestNothingElseIsTakenForRoot(t *testing.T) {
	for _, key := range []string{"", "+0", " 0", "-0", "4294967296", "--help", "root\n", "no such user"} {
		_, err := Lookup(key)
		assert.Error(t, err, "%q", key)
		_, err = LookupGroup(key)
		assert.Error(t, err, "%q", key)
	}
}

// The user is only in systemd's user database, which the C library reads through a
// module, as it would LDAP. CI installs that module, and builds this test without cgo.
func TestDirectoryUser(t *testing.T) {
	switch os.Getenv("JOBSTEP_TEST_DIRECTORY") {
	case "":
		t.Skip("needs root, libnss-systemd and JOBSTEP_TEST_DIRECTORY=1")
	case "inside":
		for _, key := range []string{"diruser", "61234"} {
			found, err := Lookup(key)
			require.NoError(t, err)
			assert.Equal(t, Account{"diruser", "/home/dir", "/bin/dash", 61234, 7000}, found)
			groups, err := found.Groups()
			require.NoError(t, err)
			assert.Equal(t, []uint32{7000, 7001}, groups)
		}
		gid, err := LookupGroup("project")
		require.NoError(t, err)
		assert.EqualValues(t, 7001, gid)
		return
	}
	const setUp = `mount -t tmpfs tmpfs /run; mkdir /run/userdb; cd /run/userdb
		printf '%s: files systemd\n' passwd group >/run/nsswitch.conf; mount --bind /run/nsswitch.conf /etc/nsswitch.conf
		echo '{"userName":"diruser","uid":61234,"gid":7000,"homeDirectory":"/home/dir","shell":"/bin/dash"}' | tee 61234.user >diruser.user
		echo '{"groupName":"project","gid":7001}' | tee 7001.group >project.group
		echo '{}' >diruser:project.membership
		JOBSTEP_TEST_DIRECTORY=inside exec "$0" -test.run TestDirectoryUser`
	self, err := os.Executable()
	require.NoError(t, err)
	output, err := exec.Command("unshare", "--mount", "--propagation", "private", "sh", "-ec", setUp, self).CombinedOutput()
	require.NoError(t, err, "%s", output)
}

func FuzzParseAccount(f *testing.F) {
	f.Add("alice:x:1000:100:Alice: the first:/home/alice:/bin/sh")
	f.Fuzz(func(t *testing.T, line string) {
		if account, err := parseAccount(line); err == nil {
			assert.True(t, strings.HasPrefix(line, account.Name+":"))
			assert.NotEmpty(t, account.Shell)
		}
	})
}
