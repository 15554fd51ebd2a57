package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMain(m *testing.M) {
	supervisor.KeepIfAsked()
	if filepath.Base(os.Args[0]) == "agent" {
		main()
		return
	}
	os.Exit(m.Run())
}

// site is an $AGENT_DIR, in which the jobs run too.
type site struct {
	*testing.T
	agent
}

func newSite(t *testing.T) *site {
	t.Parallel()
	dir, err := os.MkdirTemp("", "agent") //nolint:usetesting // a socket's path must be short
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
	s := &site{t, agent{dir: dir}}
	require.NoError(t, os.Symlink(must(os.Executable()), dir+"/agent"))
	// A shell writes these. A child of a parallel test could inherit our descriptor, and keep them from being run.
	for _, hook := range []string{"prolog", "epilog"} {
		write := exec.Command("sh", "-c", `printf '%s\n' '#!/bin/sh' "$1" >$0; chmod +x $0`, dir+"/"+hook, "echo "+hook+" $1 >>"+dir+"/hooks; [ $1 != 13 ]")
		require.NoError(t, write.Run())
	}
	return s
}

// serveOn starts an agent on a fake tree, and returns a way to end it as its death would.
func (s *site) serveOn(tree *cgrouptest.Tree) (kill func()) {
	a := &agent{dir: s.dir}
	listener, err := a.open(s.Context(), must(cgroupacct.Open(tree.Config())))
	require.NoError(s, err)
	life, die := context.WithCancel(context.Background())
	mortal := &mortalListener{Listener: listener, life: life}
	mortal.open.Go(func() { a.serve(mortal) })
	s.sup = a.sup
	return func() {
		assert.NoError(s, listener.Close())
		die()
		mortal.open.Wait()
		tree.Crash()
		a.sup.Abandon()
	}
}

// mortalListener cuts its connections when life ends.
type mortalListener struct {
	net.Listener
	life context.Context
	open sync.WaitGroup
}

func (l *mortalListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.open.Go(func() {
			<-l.life.Done()
			_ = conn.Close()
		})
	}
	return conn, err
}

// serveAsProcess uses no cgroups.
func (s *site) serveAsProcess() *exec.Cmd {
	require.NoError(s, os.WriteFile(s.dir+"/conf", []byte("JobAcctGatherType=linux\n"), 0o600))
	cmd := exec.CommandContext(s.Context(), s.dir+"/agent", "serve")
	cmd.Env = s.env()
	require.NoError(s, cmd.Start())
	s.eventually(func() bool { return s.ask(request{Verb: "list"}).Status == 0 })
	return cmd
}

func (s *site) env() []string {
	return []string{"AGENT_DIR=" + s.dir, "PATH=" + s.dir + ":" + os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0"}
}

func (s *site) command(verb string, args ...string) reply {
	return s.ask(request{verb, s.dir, args, s.env()})
}

func (s *site) eventually(holds func() bool) {
	s.Helper()
	require.Eventually(s, holds, 2*time.Minute, 10*time.Millisecond)
}

func (s *site) file(name string) string {
	data, _ := os.ReadFile(s.dir + "/" + name)
	return string(data)
}

// outcome waits until every job has been removed.
func (s *site) outcome(job string) string {
	s.Helper()
	s.eventually(func() bool { return s.command("list") == reply{} })
	var record supervisor.Record
	require.NoError(s, json.Unmarshal([]byte(s.file(job+".whole-job.json")), &record))
	return fmt.Sprint(record.State, " ", record.Job.Steps)
}

// rank speaks PMI as an MPI program does, and waits in between for the file go.
const rank = `ask() { echo "cmd=$*" >&$PMI_FD; read -r reply <&$PMI_FD; }
ask init pmi_version=1 pmi_subversion=1; ask barrier_in; echo rank of $PMI_SIZE
until [ -e go ]; do sleep 0.05; done; ask barrier_in; ask finalize`

// submitScript returns once the job is in the midst of its MPI step.
func (s *site) submitScript() {
	const script = `set -e; agent run 42.0 echo "$1"; agent run -n 2 -mpi pmi 42.1 bash -c "$0"; agent run 42.2 false || echo status $?`
	require.Equal(s, reply{}, s.command("submit", "-time", "1h", "42", "sh", "-c", script, rank, "caf\xe9"))
	s.eventually(func() bool { return s.file("42.1.out") == "rank of 2\nrank of 2\n" })
}

func (s *site) finishScript() {
	assert.Equal(s, fmt.Sprintf("42 running uid %d steps 2\n", os.Getuid()), s.command("list").Text)
	require.NoError(s, os.WriteFile(s.dir+"/go", nil, 0o600))
	assert.Equal(s, "completed [{42.batch completed 0} {42.0 completed 0} {42.1 completed 0} {42.2 failed 1}]", s.outcome("42"))
	assert.Equal(s, "caf\xe9\n", s.file("42.0.out"))
	assert.Contains(s, s.file("42.batch.out"), "status 1\n")
	assert.Equal(s, "prolog 42\nepilog 42\n", s.file("hooks"))
}

func TestBatchJobOutlivesItsAgent(t *testing.T) {
	s, tree := newSite(t), cgrouptest.NewV2(t)
	kill := s.serveOn(tree)
	s.submitScript()
	kill()
	defer s.serveOn(tree)()
	s.finishScript()
	assert.NotContains(t, strings.Join(tree.Cgroups(), " "), "job_42")
}

func TestKillAndUpgradeOfARealAgent(t *testing.T) {
	s := newSite(t)
	running := s.serveAsProcess()
	s.submitScript()
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		require.NoError(t, running.Process.Signal(signal))
		require.Error(t, running.Wait())
		running = s.serveAsProcess()
	}
	s.finishScript()
	require.NoError(t, running.Process.Kill())
	require.Error(t, running.Wait())
}

// Whenever it dies, a job that it has taken ends with one record, and no step runs twice.
func TestKilledAtRandom(t *testing.T) {
	s := newSite(t)
	const rounds = 20
	var submitting sync.WaitGroup
	isTaken := make([]bool, rounds)
	for round := range rounds {
		running := s.serveAsProcess()
		submitting.Go(func() {
			script := fmt.Sprintf("for step in a b; do agent run %d.$step sh -c 'echo $JOBSTEP_ID >>ran'; done", 100+round)
			isTaken[round] = s.command("submit", fmt.Sprint(100+round), "sh", "-c", script).Status == 0
		})
		time.Sleep(rand.N(150 * time.Millisecond))
		require.NoError(t, running.Process.Kill())
		require.Error(t, running.Wait())
		submitting.Wait()
	}
	last := s.serveAsProcess()
	s.eventually(func() bool { return s.command("list") == reply{} })
	for round, wasTaken := range isTaken {
		job := fmt.Sprint(100 + round)
		if wasTaken {
			assert.Regexp(t, `^\w+ \[{\d+.batch `, s.outcome(job))
			assert.NotContains(t, s.file(job+".whole-job.json"), `"steps"]`, "its list of steps should be whole")
			assert.Equal(t, 1, strings.Count(s.file("hooks"), "prolog "+job))
			assert.Contains(t, s.file("hooks"), "epilog "+job)
		}
		assert.LessOrEqual(t, strings.Count(s.file("ran"), job+".a"), 1)
		assert.LessOrEqual(t, strings.Count(s.file("ran"), job+".b"), 1)
	}
	assert.Empty(t, must(os.ReadDir(s.dir+"/state")))
	require.NoError(t, last.Process.Kill())
	require.Error(t, last.Wait())
}

func TestCancel(t *testing.T) {
	s := newSite(t)
	defer s.serveOn(cgrouptest.NewV1(t))()
	require.Equal(t, reply{}, s.command("submit", "-mem", "1G", "7", "sleep", "1000"))
	for _, verb := range []string{"cancel", "run"} {
		_, err := s.handle(t.Context(), request{Verb: verb, Args: []string{"7.0", "true"}}, uint32(os.Getuid()+1))
		assert.EqualError(t, err, `you have no job "7"`)
	}
	require.Equal(t, reply{}, s.command("cancel", "7"))
	assert.Equal(t, "cancelled [{7.batch cancelled 143}]", s.outcome("7"))
}

func TestTimeIsReadAsInSlurm(t *testing.T) {
	s := newSite(t)
	defer s.serveOn(cgrouptest.NewV2(t))()
	for job, text := range []string{"90", "1:30:00", "0-1:30", "1h30m"} {
		id := strconv.Itoa(20 + job)
		require.Equal(t, reply{}, s.command("submit", "-time", text, id, "true"))
		s.eventually(func() bool { return s.command("list") == reply{} })
		assert.Contains(t, string(must(os.ReadFile(s.dir+"/"+id+".whole-job.json"))), `"time_limit_nanoseconds":5400000000000`, text)
	}
}

func TestBadJobsNeverEndIt(t *testing.T) {
	s := newSite(t)
	defer s.serveOn(cgrouptest.NewV2(t))()
	for _, c := range [][2]string{
		{"submit 1 sleeep 1", `"sleeep"`},
		{"submit 1 true", "job 1 has ended"},
		{"submit 2", "no command"},
		{"submit ../3 true", "is empty"},
		{"submit -mem lots 4 true", "-mem"},
		{"submit -mpi mip 5 true", "mip"},
		{"submit 13 true", "prolog and epilog: exit status 1"},
		{"run 6.0 true", `no job "6"`},
		{"sumbit 7 true", "usage"},
		{"submit", "usage"},
	} {
		words := strings.Fields(c[0])
		answer := s.command(words[0], words[1:]...)
		assert.Equal(t, 1, answer.Status, c[0])
		assert.Contains(t, answer.Text, c[1], c[0])
		s.eventually(func() bool { return s.command("list") == reply{} })
	}
	assert.Equal(t, "failed [{1.batch failed -1}]", s.outcome("1"))

	conn := must(net.Dial("unix", s.dir+"/socket"))
	must(conn.Write([]byte("no request\n")))
	require.NoError(t, conn.Close())
	require.Equal(t, reply{}, s.command("submit", "8", "true"))
	assert.Equal(t, "completed [{8.batch completed 0}]", s.outcome("8"))
}

// The docs give this bound.
func TestIsShort(t *testing.T) {
	assert.Less(t, bytes.Count(must(os.ReadFile("main.go")), []byte("\n")), 200)
}
