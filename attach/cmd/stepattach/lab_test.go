package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach/internal/testcert"
	"github.com/jobstep/jobstep/attach/native"
)

// runNode is a manager in a process of its own, with one task that counts until
// its stdin ends. Its arguments are the task id, the address and the TLS files.
func runNode(args []string) error {
	id, err := strconv.Atoi(args[0])
	if err != nil {
		return err
	}
	tls, err := native.LoadTLS(args[2], args[3], args[4])
	if err != nil {
		return err
	}
	var n node
	if n.server, err = native.NewServer(native.ServerConfig{Node: fmt.Sprint("n", id), TLS: tls, Linger: patience}); err != nil {
		return err
	}
	if n.step, err = n.server.AddStep(jobstep.MustStepID(step), native.StepConfig{TaskIDs: []int{id}}); err != nil {
		return err
	}
	const script = `i=0; while echo $((i += 1)); do sleep 0.02; done & read go; kill $!; wait; echo done`
	if err := n.start(context.Background(), id, native.TaskConfig{}, script); err != nil {
		return err
	}
	if _, err := n.server.Listen(args[1]); err != nil {
		return err
	}
	fmt.Println("listening")
	return n.server.Shutdown(context.Background())
}

// A cluster is nodes in network namespaces, each with a cable to the viewer's.
type cluster struct {
	t      *testing.T
	prefix string
	ca     *testcert.Authority
	nodes  []*process
	flags  []string
}

func (c *cluster) ip(format string, args ...any) {
	c.t.Helper()
	out, err := exec.Command("ip", strings.Fields(fmt.Sprintf(format, args...))...).CombinedOutput()
	require.NoError(c.t, err, "%s", out)
}

func (c *cluster) addNamespace(name string) string {
	c.ip("netns add %s", c.prefix+name)
	c.t.Cleanup(func() { c.ip("netns delete %s", c.prefix+name) })
	return c.prefix + name
}

func newCluster(t *testing.T, nodes int) *cluster {
	c := &cluster{t: t, prefix: fmt.Sprintf("jobstep-%d-%s-", os.Getpid(), t.Name()), ca: testcert.New(t)}
	viewer := c.addNamespace("viewer")
	self, err := os.Executable()
	require.NoError(t, err)
	for i := range nodes {
		id, host := strconv.Itoa(i), fmt.Sprintf("10.0.%d.2", i)
		namespace := c.addNamespace(id)
		c.ip("-n %s link add to%d type veth peer name eth0 netns %s", viewer, i, namespace)
		c.ip("-n %s address add 10.0.%d.1/24 dev to%d", viewer, i, i)
		c.ip("-n %s address add %s/24 dev eth0", namespace, host)
		c.ip("-n %s link set to%d up", viewer, i)
		c.ip("-n %s link set eth0 up", namespace)
		files := c.ca.Issue(t, "node", host)
		p := command(t, "ip", "netns", "exec", namespace, self, id, host+":7000", files.Cert, files.Key, files.CA)
		p.Env = append(p.Env, nodeVariable+"=1")
		p.start().stdout.Await(t, "listening")
		c.nodes, c.flags = append(c.nodes, p), append(c.flags, "--connect="+host+":7000")
	}
	return c
}

func (c *cluster) stepattach(files testcert.Files, args ...string) *process {
	args = append(args, "--tls-cert", files.Cert, "--tls-key", files.Key, "--tls-ca", files.CA, step)
	return command(c.t, "ip", append(append([]string{"netns", "exec", c.prefix + "viewer", program}, c.flags...), args...)...)
}

func (c *cluster) setCable(node int, state string) {
	c.ip("-n %s%d link set eth0 %s", c.prefix, node, state)
}

// requireCounting checks that each task's lines are 1, 2, 3 and so on.
func requireCounting(t *testing.T, p *process) {
	counts := map[string]int{}
	for _, line := range p.stdout.Lines() {
		if task, text, _ := strings.Cut(line, ": "); text != "done" {
			counts[task]++
			require.Equal(t, strconv.Itoa(counts[task]), text, "task %s", task)
		}
	}
}

func TestLabOneNodeKilledAndOneCutOff(t *testing.T) {
	needLab(t)
	t.Parallel()
	c := newCluster(t, 3)
	p := c.stepattach(c.ca.Issue(t, "root"), "-l", "--timeout=4s")
	keyboard := p.keyboard()
	typeText(t, keyboard, "g") // a viewer that has sent nothing would leave stdin open
	p.start()
	for id := range 3 {
		p.stdout.Await(t, fmt.Sprint(id, ": 10\n"))
	}
	c.nodes[1].signal(syscall.SIGKILL)
	c.setCable(2, "down")
	p.stderr.Await(t, "lost node n1: 10.0.1.2:7000 is unreachable")
	p.stderr.Await(t, "lost node n2: 10.0.2.2:7000 is unreachable")
	p.stdout.Await(t, fmt.Sprint("0: ", strings.Count(p.stdout.String(), "0: ")+10, "\n"))
	keyboard.Close()
	p.exits(1, "exit status unknown for tasks 1-2")
	require.Contains(t, p.stdout.String(), "0: done\n")
	requireCounting(t, p)
}

func TestLabShortCutResumes(t *testing.T) {
	needLab(t)
	t.Parallel()
	c := newCluster(t, 1)
	p := c.stepattach(c.ca.Issue(t, "root"), "-lv")
	keyboard := p.keyboard()
	p.start().stdout.Await(t, "0: 10\n")
	c.setCable(0, "down")
	typeText(t, keyboard, "typed during the cut\n")
	p.stderr.Await(t, "redialling")
	c.setCable(0, "up")
	require.Contains(t, p.exits(0).stdout.String(), "0: done\n")
	requireCounting(t, p)
}

func TestLabUntrustedCertificate(t *testing.T) {
	needLab(t)
	t.Parallel()
	c := newCluster(t, 1)
	files := testcert.New(t).Issue(t, "root")
	files.CA = c.ca.Issue(t, "").CA
	require.Empty(t, c.stepattach(files).exits(1, "access denied", "does not accept our certificate").stdout.String())
}

func TestLabAnotherUser(t *testing.T) {
	needLab(t)
	t.Parallel()
	const owner, stranger = 54321, 54322
	n := startNode(t, "n1", native.StepConfig{UID: owner}, native.TaskConfig{}, `echo private`)
	as := func(uid uint32, args ...string) *process {
		p := stepattach(t, append(args, n.flag)...)
		p.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid}}
		return p
	}
	require.Equal(t, "private\n", as(owner).exits(0).stdout.String())
	for _, flag := range []string{"-l", "--layout"} {
		require.Empty(t, as(stranger, flag).exits(1, "access denied: uid 54322 may not attach to step 42.0").stdout.String())
	}
}

func TestLabDebuggerReadsMPIR(t *testing.T) {
	needLab(t)
	t.Parallel()
	n := tasks(t, "", 0, 1)
	args := []string{"-nx", "-batch", "-iex", "set auto-load off"}
	for _, line := range []string{
		"handle SIGPIPE nostop", "set language c", "break MPIR_Breakpoint", "starti", "set var MPIR_being_debugged = 1", "continue",
		`printf "state %d size %d starter %d\n", MPIR_debug_state, MPIR_proctable_size, MPIR_i_am_starter`,
		`printf "%s %s %d\n", MPIR_proctable[0].host_name, MPIR_proctable[0].executable_name, MPIR_proctable[0].pid`,
		`printf "%s %s %d\n", MPIR_proctable[1].host_name, MPIR_proctable[1].executable_name, MPIR_proctable[1].pid`,
		"continue",
	} {
		args = append(args, "-ex", line)
	}
	p := command(t, "gdb", append(args, "--args", program, n.flag, step)...).exits(0)
	want := fmt.Sprintf("state 1 size 2 starter 1\nn1 /bin/sh %d\nn1 /bin/sh %d\n", n.pids[0], n.pids[1])
	require.Contains(t, p.stdout.String(), want, p.stderr.String())
	require.Contains(t, p.stdout.String(), "exited normally")
	require.NotContains(t, p.stderr.String(), "No symbol")
}
