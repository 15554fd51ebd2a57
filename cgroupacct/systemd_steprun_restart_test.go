package cgroupacct_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The manager is steprun, in a unit whose restart kills every process that systemd
// counts to it. steprun would pass a SIGTERM on to its step, so it gets SIGKILL.
const keepingUnit = `[Service]
Delegate=yes
KillSignal=SIGKILL
ExecStart=/bin/sh /tmp/keeping.sh
`

const keepingScript = `
[ ! -d /tmp/kept ] || { touch /tmp/go; exec /lab/steprun -state /tmp/kept -resume -json /tmp/kept.json; }
exec /lab/steprun -state /tmp/kept -set CgroupPrefix=/kept -pty -output /tmp/kept.out -- \
	sh -c 'echo before; until [ -e /tmp/go ]; do sleep 0.5; done; echo after; exit 7'
`

func TestSystemdRestartSparesAKeeper(t *testing.T) {
	if os.Getenv("SYSTEMD_LAB") == "" {
		t.Skip("needs internal/lab/systemd-test")
	}
	require.NoError(t, os.WriteFile("/tmp/keeping.sh", []byte(keepingScript), 0o644))
	installManager(t, map[string]string{"manager.service": keepingUnit})
	isWritten := func(path string) func() bool {
		return func() bool {
			data, _ := os.ReadFile(path)
			return len(data) > 0
		}
	}
	mustRun(t, "systemctl", "start", "manager")
	waitFor(t, "the task's start", isWritten("/tmp/kept.out"))
	mustRun(t, "systemctl", "restart", "manager")
	waitFor(t, "the record", isWritten("/tmp/kept.json"))

	assert.Regexp(t, `"state":"failed".*"accounting":"jobacct_gather/cgroup","tasks":\[\{"task":0,"status":7,`, fileText(t, "/tmp/kept.json"))
	assert.Contains(t, fileText(t, "/tmp/kept.out"), "before\r\nafter")
	waitFor(t, "the clean-up", func() bool {
		left, _ := os.ReadDir("/tmp/kept")
		return len(left) == 0
	})
	// The manager that made the prefix was killed, so nobody removes that.
	mustRun(t, "sh", "-c", "find /sys/fs/cgroup -maxdepth 2 -name kept | xargs rmdir")
	// An absolute prefix had this enabled at the root, where other tests expect systemd's choice.
	_ = os.WriteFile("/sys/fs/cgroup/cgroup.subtree_control", []byte("-hugetlb"), 0)
}
