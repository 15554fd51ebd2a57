package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestRunsTasksAndReports(t *testing.T) {
	t.Parallel()
	p := prepare(t, "-n", "3", "-id", "9.batch", "--", "sh", "-c",
		`echo $JOBSTEP_ID:$JOBSTEP_TASK:$(cat); (sleep 600 &); [ $JOBSTEP_TASK = 1 ] && kill -USR1 $$; exit $JOBSTEP_TASK`)
	p.Stdin = strings.NewReader("typed")
	assert.ElementsMatch(t, []string{"9.batch:0:typed", "9.batch:1:", "9.batch:2:"}, strings.Fields(p.start().exits(138)))
	report := p.report()
	assert.Equal(t, "9.batch jobacct_gather/linux", report.Step.String()+" "+report.Accounting)
	for task, status := range []int{0, 138, 2} {
		assert.Equal(t, status, report.Tasks[task].Status)
	}
	assert.Regexp(t, `(?s)accounting with jobacct_gather/linux \(configured\).*peak memory.*\n +step +138 .*peaks are sampled`, p.stderr.String())
}

func TestOutputPassesThroughWhole(t *testing.T) {
	t.Parallel()
	for _, flags := range [][]string{nil, {"-listen", "unix:" + t.TempDir() + "/s"}} {
		output := steprun(t, append(flags, "-n", "2", "-json", "-", "--", "head", "-c", "20000000", "/dev/zero")...).exits(0)
		report := strings.TrimLeft(output, "\x00")
		assert.Equal(t, 40_000_000, len(output)-len(report))
		assert.True(t, json.Valid([]byte(report)))
	}
}

func TestSignalsEndTheStep(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		checkSignal(t, signal)
	}
	deaf := steprun(t, doing("trap", "print=ready", "sleep")...)
	deaf.awaitLine("ready")
	require.NoError(t, deaf.Process.Signal(syscall.SIGTERM))
	assert.Equal(t, "15\n", deaf.exits(137))
}

func checkSignal(t *testing.T, signal syscall.Signal, flags ...string) {
	p := steprun(t, append(flags, "-n", "2", "--", "sh", "-c", "(trap '' INT TERM; sleep 600 &); echo ready; exec sleep 600")...)
	p.awaitLine("ready")
	p.awaitLine("ready")
	require.NoError(t, p.Process.Signal(signal))
	p.exits(128 + int(signal))
	assert.Len(t, p.report().Tasks, 2)
	assert.Equal(t, jobstep.StepCancelled, p.report().State)
}

// steprunsPid is for a task's script, whose parent is the keeper.
const steprunsPid = "$(cut -d' ' -f4 /proc/$PPID/stat)"

func TestSurvivesAHangUpUnderNohup(t *testing.T) {
	t.Parallel()
	p := prepare(t, "--", "sh", "-c", "kill -HUP $PPID "+steprunsPid+"; sleep 0.2; echo alive")
	p.Path, p.Args = "/bin/sh", append([]string{"sh", "-c", `trap '' HUP; exec "$@"`, "sh"}, p.Args...)
	assert.Equal(t, "alive\n", p.start().exits(0))
}

func TestSignalDuringTheStartIsNoSuccess(t *testing.T) {
	t.Parallel()
	p := prepare(t, "-n", "5000", "--", "sh", "-c", "trap '' TERM; [ $JOBSTEP_TASK != 0 ] || kill -TERM "+steprunsPid)
	p.start().exits(128 + int(syscall.SIGTERM))
	assert.Less(t, len(p.report().Tasks), 5000)
	assert.Regexp(t, `cut short when \d+ of 5000 tasks`, p.stderr.String())
}

func TestRefusals(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/bad.conf", []byte("A=1\nnonsense\n"), 0o644))
	for _, c := range []struct {
		args   []string
		status int
		cause  string
	}{
		{[]string{"-mem", "32M"}, exitFailed, "cannot enforce a memory limit"},
		{[]string{"-mem", "lots"}, exitUsage, `size "lots"`},
		{[]string{"-alloc-mem", "4000"}, exitUsage, "4000M if that is MiB"},
		{[]string{"-mem", "1G", "-swap", "2000000"}, exitUsage, "2000000M if that is MiB"},
		{[]string{"-time", "90 min"}, exitUsage, "such as 90s, 15m, 1:30:00"},
		{[]string{"-cpu-quota", "50%"}, exitUsage, "such as 0.5"},
		{[]string{"-pids", "many"}, exitUsage, "such as 4"},
		{[]string{"-pty=yes"}, exitUsage, "type the flag alone"},
		{[]string{"-json", "--"}, exitUsage, "want a file's name"},
		{[]string{"-id", "../x.0"}, exitUsage, "job id"},
		{[]string{"-n", "0"}, exitUsage, "-n must be"},
		{[]string{"-cpus", "3-1"}, exitUsage, "such as 0-3,8"},
		{[]string{"-user", "no such user"}, exitUsage, "does not know it"},
		{[]string{"-user", "54321"}, exitUsage, "give its group too"},
		{[]string{"-rlimit", "memlock=64"}, exitUsage, "64K if that is KiB"},
		{[]string{"-rlimit", "files=64"}, exitUsage, "nofile"},
		{[]string{"-rlimit", "nofile=9:8"}, exitUsage, "above the hard one"},
		{[]string{"-time", "1h", "-warn", "USR1"}, exitUsage, "such as USR1@5m"},
		{[]string{"-warn", "USR1@60"}, exitUsage, "needs -time"},
		{[]string{"-time", "1m", "-warn", "B:usr1@60"}, exitFailed, "before the tasks can handle it"},
		{[]string{"-umask", "u=rwx"}, exitUsage, "such as 027"},
		{[]string{"-env", "A,B"}, exitUsage, "one -env for each"},
		{[]string{"-env", "ALL"}, exitUsage, "such as PATH"},
		{[]string{"-env", "none"}, exitUsage, "such as PATH"},
		{[]string{"-cpus-per-task", "9999"}, exitFailed, "cannot have 9999"},
		{[]string{"-n", "4", "-total-tasks", "3"}, exitFailed, "has no task 3"},
		{[]string{"-resume"}, exitUsage, "run no command"},
		{[]string{"-output", "%x"}, exitFailed, "is none of %j"},
		{[]string{"-output", dir + "/none/out"}, exitFailed, "none/out"},
		{[]string{"-pids", "5"}, exitFailed, "needs jobacct_gather/cgroup"},
		{[]string{"-job-mem", "32M"}, exitFailed, "needs jobacct_gather/cgroup"},
		{[]string{"-set", "oops"}, exitUsage, "want KEY=VALUE"},
		{[]string{"-watch", "f", "-watch-every", "9000h"}, exitUsage, "at most 366 days"},
		{[]string{"-watch", "f", "-watch-misses", "0"}, exitUsage, "-watch-misses must be"},
		{[]string{"-set", "JobAcctGatherType=cgruop"}, exitFailed, "the choices are: jobacct_gather/cgroup"},
		{[]string{"-conf", dir + "/bad.conf"}, exitUsage, "bad.conf:2:"},
		{[]string{"-sysroot", dir + "/none"}, exitUsage, "-sysroot"},
		{[]string{"-json", dir + "/none/report"}, exitFailed, "none/report"},
		{[]string{"-listen", "127.0.0.1:0"}, exitFailed, "TLS"},
		{[]string{"no-such-program"}, exitNotFound, "no-such-program"},
		{[]string{""}, exitNotFound, "not found"},
		{[]string{dir + "/bad.conf"}, exitCannotRun, "permission denied"},
	} {
		p := steprun(t, append(c.args, "echo", "ran")...)
		assert.Empty(t, p.exits(c.status))
		assert.Contains(t, p.stderr.String(), c.cause)
	}
}

func TestOutputToNoneGoesNowhere(t *testing.T) {
	t.Parallel()
	p := steprun(t, "-output", "none", "-error", "NONE", "sh", "-c", "echo printed; [ /dev/stdout -ef /dev/null ] && [ /dev/stderr -ef /dev/null ]")
	assert.NotContains(t, p.exits(0), "printed")
}

func TestFileSystemTotalsAndProfile(t *testing.T) {
	t.Parallel()
	tree := fsaccttest.NewLustre(t, "2.15")
	scratch := tree.Mount("scratch")
	scratch.Add(fsacct.Counters{Reads: 100, ReadBytes: 5000})
	conf, profile := filepath.Join(t.TempDir(), "slurm.conf"), filepath.Join(t.TempDir(), "profile")
	require.NoError(t, os.WriteFile(conf, []byte("JobAcctGatherType=loses_to_set\nAcctGatherFilesystemType=lustre\n"), 0o644))
	p := prepare(t, append([]string{"-conf", conf, "-sysroot", tree.Root(), "-profile", profile, "-interval", "10ms"}, doing("print=ready", "input")...)...)
	stdin, err := p.StdinPipe()
	require.NoError(t, err)
	p.start().awaitLine("ready")
	scratch.Add(fsacct.Counters{Reads: 3, ReadBytes: 96, Writes: 45, WriteBytes: 176653})
	require.NoError(t, stdin.Close())
	p.exits(0)

	lustre := fsacct.MetricsOf("lustre")
	assert.EqualValues(t, 3, value(t, p.report().Usage, lustre.Reads))
	assert.Contains(t, p.stderr.String(), "lustre, whole node: reads 3 (96 B), writes 45 (172.5 KiB)")
	lines, err := os.ReadFile(profile)
	require.NoError(t, err)
	var written uint64
	for line := range bytes.Lines(lines) {
		var sample jobstep.Sample
		require.NoError(t, json.Unmarshal(line, &sample))
		delta, _ := sample.Delta.Get(lustre.WriteBytes)
		written += delta
	}
	assert.EqualValues(t, 176653, written)
}

func TestAttach(t *testing.T) {
	t.Parallel()
	address := "unix:" + t.TempDir() + "/s"
	p := steprun(t, "-id", "5.0", "-listen", address, "--", "sh", "-c", `echo ready; read word; echo "got $word"; exit 4`)
	p.awaitLine("ready")
	backend, err := native.NewBackend(native.Config{Addresses: []string{address}})
	require.NoError(t, err)
	session, err := attach.Open(t.Context(), backend, jobstep.MustStepID("5.0"), attach.Config{})
	require.NoError(t, err)
	defer session.Close()
	var seen bytes.Buffer
	go func() { assert.NoError(t, session.WriteInput(t.Context(), []byte("hello\n"))) }()
	result, err := session.Copy(t.Context(), attach.CopyConfig{Stdout: &seen})
	require.NoError(t, err)
	assert.Equal(t, 4, result.ExitCode())
	assert.Equal(t, "ready\ngot hello\n", seen.String())
	assert.Equal(t, "got hello\n", p.exits(4))
}

func TestTerminal(t *testing.T) {
	t.Parallel()
	p := prepare(t, "-pty", "-n", "2", "--", "sh", "-c", `test -t 0 && test -t 1 && echo "terminal:$(cat)"`)
	p.Stdin = strings.NewReader("typed\n")
	assert.ElementsMatch(t, []string{"typed", "terminal:typed", "terminal:"}, strings.Fields(p.start().exits(0)))
}

func TestWallTimeAndOutputFiles(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	steprun(t, "-id", "3.1", "-output", dir+"/%j.%s.%t", "--", "sh", "-c", "echo out; echo err >&2").exits(0)
	output, err := os.ReadFile(dir + "/3.1.0")
	require.NoError(t, err)
	assert.Equal(t, "out\nerr\n", string(output))

	p := steprun(t, "-time", "100ms", "sleep", "600")
	p.exits(exitStalled)
	assert.Equal(t, "timeout 15", fmt.Sprint(p.report().State, " ", p.report().Tasks[0].Signal))
}

func TestOptionalPartsOnlyWarn(t *testing.T) {
	t.Parallel()
	fifo := t.TempDir() + "/unread"
	require.NoError(t, syscall.Mkfifo(fifo, 0o600))
	for warning, flags := range map[string][]string{
		"unread: context deadline":  {"-profile", fifo},
		"no space left":             {"-profile", "/dev/full"},
		"none/profile":              {"-profile", t.TempDir() + "/none/profile"},
		"hdf5":                      {"-set", "AcctGatherProfileType=acct_gather_profile/hdf5"},
		"lustre":                    {"-set", "AcctGatherFilesystemType=lustre", "-sysroot", t.TempDir()},
		"-set CgruopPrefix has no ": {"-set", "CgruopPrefix=x"},
	} {
		p := steprun(t, append(flags, "true")...)
		p.exits(0)
		assert.Contains(t, p.stderr.String(), warning)
		assert.NotContains(t, p.stderr.String(), "-set JobAcctGatherType")
	}
}

func TestBlockedStdoutDoesNotOutlastASignal(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	p := steprun(t, "-listen", "unix:"+dir+"/s", "--", "sh", "-c", "echo ready; head -c 70000 /dev/zero; echo >$0; exec yes", dir+"/full")
	p.awaitLine("ready")
	require.Eventually(t, func() bool {
		_, err := os.Stat(dir + "/full")
		return err == nil
	}, 2*time.Minute, 10*time.Millisecond)
	require.NoError(t, p.Process.Signal(syscall.SIGTERM))
	require.EqualError(t, p.Wait(), "exit status 143")
	assert.Equal(t, jobstep.StepCancelled, p.report().State)
}

func TestBlockedStderrHoldsUpOnlyTheTable(t *testing.T) {
	t.Parallel()
	unread, stderr, err := os.Pipe()
	require.NoError(t, err)
	defer unread.Close()
	defer stderr.Close()
	p := prepare(t, "-time", "1s", "--", "sh", "-c", "exec yes >&2")
	p.Stderr = stderr
	p.start()
	require.Eventually(t, func() bool {
		report, _ := os.ReadFile(p.reportPath)
		return json.Valid(report)
	}, 2*time.Minute, 10*time.Millisecond)
	assert.Equal(t, jobstep.StepTimeout, p.report().State)
}

func TestLaunchThatFailsHalfWayIsNotTheTasksStatus(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	require.NoError(t, os.Mkdir(dir+"/1", 0o755))
	p := steprun(t, "-n", "2", "-output", dir+"/%t", "sleep", "600")
	p.exits(exitFailed)
	assert.Regexp(t, `(?s)\n +0 +137 .*is a directory`, p.stderr.String())
}

func TestStepPastItsDescriptorsIsRefusedWhole(t *testing.T) {
	t.Parallel()
	for _, flags := range [][]string{nil, {"-state", t.TempDir()}} {
		p := prepare(t, append(flags, "-n", "100", "-listen", "unix:"+t.TempDir()+"/s", "echo", "ran")...)
		p.Path, p.Args = "/bin/sh", append([]string{"sh", "-c", `ulimit -n 256; exec "$@"`, "sh"}, p.Args...)
		assert.Empty(t, p.start().exits(exitFailed))
		assert.Contains(t, p.stderr.String(), "the limit is 256")
	}
}

func TestWindowSizeFollowsTheCallers(t *testing.T) {
	t.Parallel()
	master, terminal, err := pty.Open()
	require.NoError(t, err)
	defer master.Close()
	defer terminal.Close()
	require.NoError(t, pty.Setsize(master, &pty.Winsize{Rows: 50, Cols: 132}))
	p := prepare(t, "-pty", "-first-task", "3", "sh", "-c", `stty size; until [ "$(stty size)" = "60 99" ]; do sleep 0.1; done`)
	p.Stdin = terminal
	p.start().awaitLine("50 132\r")
	require.NoError(t, pty.Setsize(master, &pty.Winsize{Rows: 60, Cols: 99}))
	require.NoError(t, p.Process.Signal(syscall.SIGWINCH)) // it is not steprun's controlling terminal
	p.exits(0)
}

func TestKeysReachATerminalOneByOne(t *testing.T) {
	t.Parallel()
	master, terminal, err := pty.Open()
	require.NoError(t, err)
	defer master.Close()
	defer terminal.Close()
	modes := func() *unix.Termios {
		modes, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS)
		require.NoError(t, err)
		return modes
	}
	before := modes()
	p := prepare(t, "-pty", "-time", "2m", "sh", "-c", `stty raw -echo; echo ready; echo "got $(head -c1)"`)
	p.Stdin, p.Stdout, p.SysProcAttr = terminal, terminal, &syscall.SysProcAttr{Setsid: true, Setctty: true}
	require.NoError(t, p.Start())
	screen := bufio.NewScanner(master)
	require.True(t, screen.Scan())
	_, err = master.WriteString("q")
	require.NoError(t, err)
	require.NoError(t, p.Wait())
	require.True(t, screen.Scan())
	assert.Equal(t, "got q", screen.Text())
	assert.Equal(t, before, modes())
}

// A terminal sends Ctrl-C to its whole foreground process group.
func TestOneCtrlCReachesATaskOnce(t *testing.T) {
	t.Parallel()
	p := prepare(t, "-grace", "3s", "--", "sh", "-c", "trap 'echo interrupted' INT; echo ready; while :; do sleep 0.05; done")
	p.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	p.start().awaitLine("ready")
	require.NoError(t, syscall.Kill(-p.Process.Pid, syscall.SIGINT))
	assert.Equal(t, "interrupted\n", p.exits(137))
}

func TestTasksEndWithAKilledSteprunThatNothingCanResume(t *testing.T) {
	t.Parallel()
	p := steprun(t, "--", "sh", "-c", "trap 'echo saved; exit' TERM; kill -KILL "+steprunsPid+"; while :; do sleep 0.1; done")
	p.awaitLine("saved")
}

func TestUSR1ReachesTheScriptAlone(t *testing.T) {
	t.Parallel()
	p := steprun(t, "--", "sh", "-c", "sleep 600 & trap 'kill $!; wait $!; echo $?; exit 0' USR1; echo ready; wait")
	p.awaitLine("ready")
	require.NoError(t, p.Process.Signal(syscall.SIGUSR1))
	assert.Equal(t, "143\n", p.exits(0))
}

func TestKillOnBadExitHasThatTasksStatus(t *testing.T) {
	t.Parallel()
	steprun(t, "-n", "3", "-kill-on-bad-exit", "--", "sh", "-c", "[ $JOBSTEP_TASK != 1 ] || exit 7; exec sleep 600").exits(7)
}
