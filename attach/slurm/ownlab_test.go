package slurm

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// The TestOwnLab tests stop daemons and change the network, so each has a lab of
// its own: internal/lab/slurm-test SUITE --own-labs ./attach/slurm -test.run OwnLab.

// A labSetup says how a lab differs from the usual one.
type labSetup struct {
	suite string // "" is the one under test
	dir   string // for the lab to see; "" is the test's
	conf  []string
}

func suiteUnderTest(t *testing.T) string {
	if os.Getenv("JOBSTEP_TEST_SLURM_LAB") == "" {
		t.Skip("needs internal/lab/slurm-test --own-labs")
	}
	return os.Getenv("JOBSTEP_TEST_SLURM_SUITE")
}

// inOwnLab starts a lab and runs the test again in there, where it calls body as root.
func inOwnLab(t *testing.T, setup labSetup, body func(*ownLab)) {
	suite := cmp.Or(setup.suite, suiteUnderTest(t))
	if os.Getenv("SLURM_LAB") != "" {
		body(&ownLab{t: t, dir: os.Getenv("SLURM_LAB")})
		return
	}
	t.Parallel()
	self, err := os.Executable()
	require.NoError(t, err)
	args := []string{"--suite", suite}
	for _, line := range setup.conf {
		args = append(args, "--conf", line)
	}
	args = append(args, "--", self, "-test.v", "-test.timeout=5m", "-test.run=^"+t.Name()+"$")
	cmd := exec.Command(os.Getenv("JOBSTEP_TEST_SLURM_LAB"), args...)
	cmd.Dir = setup.dir
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
}

type ownLab struct {
	t   *testing.T
	dir string
}

// sh runs commands as root. Their output goes to a file, which a daemon may keep open.
func (l *ownLab) sh(format string, args ...any) {
	l.t.Helper()
	log := filepath.Join(l.dir, "sh.out")
	err := exec.Command("bash", "-ec", fmt.Sprintf("exec &>"+log+"; "+format, args...)).Run()
	out, _ := os.ReadFile(log)
	require.NoError(l.t, err, "%s", out)
}

// alice starts a command as that user. It may begin with variables for env(1).
func (l *ownLab) alice(command ...string) *process {
	cmd := exec.Command("as-user", append([]string{"alice", "env"}, command...)...)
	cmd.Dir = "/"
	return start(l.t, cmd)
}

// view attaches to step 1.0 as alice.
func (l *ownLab) view(variables ...string) *process {
	return l.alice(append(variables, viewer("stepattach").Path, "1.0")...)
}

// launch starts step 1.0, which prints "up" on each node.
func (l *ownLab) launch() {
	l.alice("srun", "-N2", "sh", "-c", "echo up; exec sleep 600").sees("up", 2)
}

// confWith returns the variable that names a copy of slurm.conf, changed by a sed script.
func (l *ownLab) confWith(script string) string {
	path := filepath.Join(l.dir, "changed.conf")
	l.sh(`sed -E '%s' "$SLURM_CONF" >%s`, script, path)
	return "SLURM_CONF=" + path
}

func (l *ownLab) stop(daemon string, sig syscall.Signal) {
	text, err := os.ReadFile(filepath.Join(l.dir, daemon+".pid"))
	require.NoError(l.t, err)
	pid, err := strconv.Atoi(strings.TrimSpace(string(text)))
	require.NoError(l.t, err)
	require.NoError(l.t, syscall.Kill(pid, sig))
	await(l.t, daemon+" to stop", func() bool {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		return err != nil || strings.Contains(string(status), "zombie")
	})
}

// silentHost is on a link of the lab's own, where nothing has its hardware address.
const silentHost = "198.51.100.2"

func (l *ownLab) addSilentHost() {
	l.sh(`ip link add v0 type veth peer name v1; ip link set v0 up; ip link set v1 up
		ip address add 198.51.100.1/24 dev v0; ip neighbour add %s lladdr 02:00:00:00:00:02 dev v0`, silentHost)
}
