package main

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/attach/native"
)

func TestLayout(t *testing.T) {
	t.Parallel()
	args := []string{"--layout"}
	for i, ids := range [][]int{{0, 3, 5, 7, 8, 9, 10, 11}, {1, 4, 6}, {2}} {
		args = append(args, startNode(t, fmt.Sprint("n", i+1), native.StepConfig{TaskIDs: ids}, native.TaskConfig{}, "").flag)
	}
	for file, args := range map[string][]string{"layout.txt": args, "layout.json": append([]string{"--json"}, args...)} {
		want, err := os.ReadFile("testdata/golden/" + file)
		require.NoError(t, err)
		require.Equal(t, string(want), stepattach(t, args...).exits(0).stdout.String())
	}
	stepattach(t, append(args, "--connect=unix:"+workDir+"/absent")...).exits(1, "there is no socket at "+workDir+"/absent")
}

func TestLabelsFiltersAndStatus(t *testing.T) {
	t.Parallel()
	n := tasks(t, `echo out$TASK; echo err$TASK >&2; exit $((TASK % 10 * 3))`, 0, 1, 2, 10)
	p := stepattach(t, n.flag, "-l").exits(6, "stepattach: error: task 2 exited with exit code 6\n", " 1: err1\n")
	require.ElementsMatch(t, []string{" 0: out0", " 1: out1", " 2: out2", "10: out10"}, p.stdout.Lines())

	p = stepattach(t, n.flag, "--out", "0,2-9").exits(6, "err0", "err2")
	require.ElementsMatch(t, []string{"out0", "out2"}, p.stdout.Lines())
	require.NotContains(t, p.stderr.String(), "err1")

	p = stepattach(t, n.flag, "--output-filter=99", "--error-filter=1").exits(6, "err1", "filter 99 matches none of tasks 0-2,10")
	require.Empty(t, p.stdout.String())
}

func TestKilledTask(t *testing.T) {
	t.Parallel()
	stepattach(t, tasks(t, `kill -TERM $$`).flag, "-Q").exits(143, "task 0 was killed by signal 15 (SIGTERM)")
}

func TestLinesOfBusyTasksStayWhole(t *testing.T) {
	t.Parallel()
	p := stepattach(t, tasks(t, `read go; seq 200000`, 0, 1, 2, 3).flag, "-l").withInput("\n").exits(0)
	var counts [4]int
	for _, line := range p.stdout.Lines() {
		task := line[0] - '0'
		if counts[task]++; line[3:] != strconv.Itoa(counts[task]) {
			t.Fatalf("line %d of task %d is %q", counts[task], task, line)
		}
	}
	require.Equal(t, [4]int{200000, 200000, 200000, 200000}, counts)
	require.Empty(t, p.stderr.String())
}

func TestOnlyTheEndOfRealInputClosesStdin(t *testing.T) {
	t.Parallel()
	n := tasks(t, `echo ready; sed s/^/$TASK/`, 0, 1)
	interrupted := stepattach(t, n.flag)
	interrupted.keyboard()
	watchers := []*process{stepattach(t, n.flag), stepattach(t, n.flag, "--read-only").withInput("unheard\n"), stepattach(t, n.flag).withInput(""), interrupted}
	for _, p := range watchers {
		p.start().stdout.Await(t, "ready")
	}
	interrupted.signal(syscall.SIGINT)
	interrupted.exits(130)

	one := stepattach(t, n.flag, "--input-filter=1").withInput("a\n").start()
	one.stdout.Await(t, "1a\n")
	stepattach(t, n.flag).withInput("b\n").exits(0)
	for _, p := range []*process{watchers[0], watchers[1], watchers[2], one} {
		require.ElementsMatch(t, []string{"ready", "ready", "1a", "0b"}, p.exits(0).stdout.Lines())
	}
}

func TestRefusedInputIsAFailure(t *testing.T) {
	t.Parallel()
	watchOnly := native.StepConfig{Authorize: func(native.Peer, native.Access) native.Access { return native.Access{Watch: true} }}
	n := startNode(t, "n1", watchOnly, native.TaskConfig{}, `exec sleep 600`)
	p := stepattach(t, n.flag).withInput("x\n").start()
	p.stderr.Await(t, "input was not delivered: native: node n1 allows only watching")
	n.server.Close()
	p.exits(1)
}

func TestOwnErrors(t *testing.T) {
	t.Parallel()
	n := tasks(t, `echo hi`)
	command(t, program, n.flag, "42.1").exits(1, `no such step: step "42.1" is not on node n1`)
	stepattach(t, n.flag, "--lossless").exits(1, "access denied")
	stepattach(t, "--connect=127.0.0.1:1").exits(1, "needs mutual TLS")
	for setting, status := range map[string]int{"63": 63, "0": 1, "256": 1} {
		p := command(t, program, n.flag, "42")
		p.Env = append(p.Env, "SLURM_EXIT_ERROR="+setting)
		p.exits(status, "want JOB.STEP")
		require.Equal(t, status == 1, strings.Contains(p.stderr.String(), "SLURM_EXIT_ERROR"))
	}

	p := stepattach(t)
	p.Env = append(p.Env, "SLURM_CONF="+workDir+"/absent.conf")
	p.exits(1, "absent.conf")

	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	require.NoError(t, err)
	defer full.Close()
	for _, flag := range []string{"-l", "--layout"} {
		p = stepattach(t, n.flag, flag)
		p.Stdout = full
		p.exits(1, "no space left on device")
	}

	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer w.Close()
	r.Close()
	p = stepattach(t, tasks(t, `while echo hi; do sleep 0.1; done`).flag)
	p.Stdout = w
	p.exits(141, "broken pipe")
}

func TestSignalEndsAViewerWhoseOutputIsBlocked(t *testing.T) {
	t.Parallel()
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	defer w.Close()
	p := stepattach(t, tasks(t, `seq 100000; exec sleep 600`).flag, "-l")
	p.Stdout = w
	p.start()
	_, err = r.Read(make([]byte, 1))
	require.NoError(t, err)
	p.signal(syscall.SIGTERM)
	p.exits(143)
}

func TestStoppedViewerDoesNotStopTheJob(t *testing.T) {
	t.Parallel()
	const size = 20_000_000
	n := startNode(t, "n1", native.StepConfig{BufferSize: 1 << 20, AllowLossless: true}, native.TaskConfig{},
		fmt.Sprint(`printf .; read go; head -c `, size, ` /dev/zero`))
	stopped := stepattach(t, n.flag).start()
	stopped.stdout.Await(t, ".")
	stopped.signal(syscall.SIGSTOP)
	stopped.awaitStopped()

	require.Equal(t, size+1, len(stepattach(t, n.flag, "--lossless").withInput("\n").exits(0).stdout.String()))
	require.NoError(t, n.server.Shutdown(t.Context()))
	require.Equal(t, size+1, len(n.output.String()))

	stopped.signal(syscall.SIGCONT)
	stopped.exits(1, "bytes of the stdout of task 0")
	require.Contains(t, stopped.stderr.String(), fmt.Sprintf("output was missed: %d bytes in all", size+1-len(stopped.stdout.String())))
	require.NotContains(t, stopped.stderr.String(), "lost")
}

func TestClientStaysSmall(t *testing.T) {
	t.Parallel()
	n := startNode(t, "n1", native.StepConfig{TaskIDs: []int{0, 1, 2, 3}, AllowLossless: true}, native.TaskConfig{},
		`read go; yes $(printf %079d 0) | head -n 200000; echo done$TASK >&2; read go`)
	p := stepattach(t, n.flag, "--lossless", "-l")
	p.Stdout = nil
	keyboard := p.keyboard()
	p.start()
	typeText(t, keyboard, "\n")
	for id := range 4 {
		p.stderr.Await(t, fmt.Sprint("done", id))
	}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Process.Pid))
	require.NoError(t, err)
	peak, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+) kB`).FindSubmatch(status)[1]))
	require.NoError(t, err)
	t.Logf("peak RSS: %d KiB", peak)
	require.Less(t, peak, 32<<10)
	typeText(t, keyboard, "\n")
	p.exits(0)
}

func TestDebuggerTest(t *testing.T) {
	t.Parallel()
	n := tasks(t, "", 0, 1)
	want := fmt.Sprintf("stepattach: task:0, host:n1, pid:%d, executable:/bin/sh\n"+
		"stepattach: task:1, host:n1, pid:%d, executable:/bin/sh\n", n.pids[0], n.pids[1])
	require.Equal(t, want, stepattach(t, n.flag, "--debugger-test").exits(0).stderr.String())
	require.Empty(t, stepattach(t, n.flag, "--d", "-Q").exits(0).stderr.String())
	stepattach(t, n.flag, "-v").exits(0, "msg=attached")
}

func TestHelp(t *testing.T) {
	t.Parallel()
	text := command(t, program, "-h").exits(0).stdout.String()
	manual, err := os.ReadFile("../../../docs/stepattach.md")
	require.NoError(t, err)
	new(options).flagSet().VisitAll(func(f *pflag.Flag) {
		require.Contains(t, text, "--"+f.Name)
		require.Contains(t, string(manual), "--"+f.Name)
	})
	require.Equal(t, usage, command(t, program, "-u").exits(0).stdout.String())
	require.Regexp(t, `^stepattach \S+\n$`, command(t, program, "--vers").exits(0).stdout.String())
}

func TestBadOptions(t *testing.T) {
	for args, want := range map[string]string{
		"":                            "exactly one",
		"1.0 2.0":                     "exactly one",
		"--la 1.0":                    "--la is ambiguous: --label, --layout",
		"--tls 1.0":                   "ambiguous",
		"--bogus 1.0":                 "--bogus",
		"-vQ 1.0":                     "exclude each other",
		"--json 1.0":                  "needs --layout",
		"--pt --in=0 1.0":             "--input-filter cannot be used with --pty",
		"--out=3-1 1.0":               "rising range",
		"--pty --detach-key=q 1.0":    "want a control key",
		"--wait=0 1":                  "positive duration",
		"--wait 30 1.0":               "--wait=DURATION",
		"--list 1.0":                  "--list takes a job",
		"--list --wait":               "cannot be used with --list",
		"--con=a:1 --list":            "is for Slurm",
		"--tls-ca=x 1.0":              "needs --connect",
		"--con=a:1 --timeout=0s 1.0":  "want a positive duration",
		"--buffer-limit=500 1.0":      "500M if that is MiB",
		"--slurm-protocol=24.11 1.0":  "such as 42",
		"--con=a:1 --buffer-l=1G 1.0": "is for Slurm",
	} {
		_, err := parseOptions(strings.Fields(args))
		require.ErrorContains(t, err, want, args)
	}
}

func FuzzOptions(f *testing.F) {
	f.Add("--pty --detach-key=^a --conn n[1-2]:7 -vvl 1.0")
	f.Add("--out=1-3 --buffer-limit=1G 36_1.0")
	f.Fuzz(func(t *testing.T, line string) {
		if o, err := parseOptions(strings.Fields(line)); err == nil {
			require.True(t, o.help || o.usage || o.version || o.list || o.job != "" || !o.step.IsZero())
			require.True(t, o.detachKey >= noKey && o.detachKey <= controlMask)
		}
	})
}
