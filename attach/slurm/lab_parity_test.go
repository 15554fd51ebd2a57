package slurm

import (
	"math/rand/v2"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These tests compare stepattach with sattach where sattach is right.

func TestLabLayoutIsSattachs(t *testing.T) {
	inLab(t)
	for _, options := range []string{"-n1", "-N3 -n12 -O", "-N3 -n7 -m cyclic", "-m arbitrary -n4 -wn3,n1,n1,n2"} {
		s := launch(t, options, "gate end")
		ours, theirs := s.view("stepattach", "--layout"), s.view("sattach", "--layout")
		require.Zero(t, ours.wait())
		require.Zero(t, theirs.wait())
		assert.Contains(t, ours.stdout.String(), "Job step layout:")
		assert.Equal(t, theirs.stdout.String(), ours.stdout.String())
	}
}

func TestLabLabelsAndExitCodeAreSattachs(t *testing.T) {
	inLab(t)
	s := launch(t, "-N3 -n11", `echo ready; gate go; echo out $ID; echo err $ID >&2; exit $((ID % 3 * 3))`)
	ours, theirs := s.viewBoth(11, "-l")
	s.open("go")
	assert.Equal(t, 6, ours.wait())
	assert.Equal(t, 6, theirs.wait())
	assert.Contains(t, ours.stdout.String(), " 9: out 9\n")
	assert.Equal(t, theirs.stdout.SortedLines(), ours.stdout.SortedLines())
	taskLines := regexp.MustCompile(`(?m)^ ?\d+: err.*$`)
	assert.Len(t, taskLines.FindAllString(ours.stderr.String(), -1), 11)
	assert.ElementsMatch(t, taskLines.FindAllString(theirs.stderr.String(), -1), taskLines.FindAllString(ours.stderr.String(), -1))
}

func TestLabFiltersAreSattachs(t *testing.T) {
	inLab(t)
	for options, want := range map[string]string{
		"--output-filter=1":                  "ready 1\nerr 1\n",
		"--error-filter=2":                   "ready 0\nready 1\nready 2\nerr 2\n",
		"--output-filter=0 --error-filter=2": "ready 0\nerr 2\n",
	} {
		s := launch(t, "-N1 -n3", `echo ready $ID; gate go; echo err $ID >&2`)
		ours, theirs := s.viewBoth(1, strings.Fields(options)...)
		s.open("go")
		for _, p := range []*process{ours, theirs} {
			assert.Zero(t, p.wait())
			// sattach's late acknowledgements can add a complaint of Slurm's.
			stderr := regexp.MustCompile(`(?m)^.*MESSAGE_TASK_EXIT.*\n`).ReplaceAllString(p.stderr.String(), "")
			assert.Equal(t, want, strings.Join(p.stdout.SortedLines(), "")+stderr, "%s", p.cmd)
		}
	}
}

func TestLabStdinIsSattachs(t *testing.T) {
	inLab(t)
	for _, program := range []string{"stepattach", "sattach"} {
		s := launch(t, "-N2 -n3", `echo ready; while read -r line; do echo "$ID got $line"; done; echo "$ID ended"`)
		one := s.view(program, "--input-filter=2").sees("ready", 3)
		one.types("one\n")
		all := s.view(program).sees("ready", 3).sees("got one", 1)
		all.types("all\n")
		require.NoError(t, all.stdin.Close())
		assert.Zero(t, all.wait())
		assert.Equal(t, "0 ended\n0 got all\n1 ended\n1 got all\n2 ended\n2 got all\n2 got one\nready\nready\nready\n",
			strings.Join(all.stdout.SortedLines(), ""), program)
	}
}

func TestLabBytesAreExactBothWays(t *testing.T) {
	inLab(t)
	data := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	s := launch(t, "-n1", `echo ready >&2; cat`)
	ours, theirs := s.viewBoth(1)
	ours.types(string(data))
	require.NoError(t, ours.stdin.Close())
	for _, p := range []*process{ours, theirs} {
		assert.Zero(t, p.wait())
		assert.True(t, string(data) == p.stdout.String(), "%s changed the bytes", p.cmd.Path)
	}
}

func TestLabProcessTableIsSattachs(t *testing.T) {
	inLab(t)
	s := launch(t, "-N2 -n3", `echo $$ >pid.$ID; echo ready; gate end`)
	ours, theirs := s.viewBoth(3, "--debugger-test")
	rows := regexp.MustCompile(`task:.*`)
	table := rows.FindAllString(ours.sees("task:", 3).stderr.String(), -1)
	assert.Equal(t, rows.FindAllString(theirs.sees("task:", 3).stderr.String(), -1), table)
	assert.Contains(t, table[2], "pid:"+s.read("pid.2")+",")
}

// startOnTerminal gives cmd a terminal, and collects what it shows as stdout.
func startOnTerminal(t *testing.T, cmd *exec.Cmd, begin func(*exec.Cmd) *process) *process {
	master, slave, err := pty.Open()
	require.NoError(t, err)
	defer slave.Close()
	cmd.Stdin, cmd.Stdout = slave, slave
	p := begin(cmd)
	p.stdin = master
	copied := make(chan struct{})
	go func() { _, _ = master.WriteTo(&p.stdout); close(copied) }()
	t.Cleanup(func() { _ = cmd.Process.Kill(); master.Close(); <-copied })
	return p
}

func TestLabTerminalIsSattachs(t *testing.T) {
	inLab(t)
	for _, program := range []string{"stepattach", "sattach"} {
		s := prepare(t, `echo ready; read -r line; echo "got $line" >&2; gate end; exit 4`)
		startOnTerminal(t, srunCommand("--pty"), func(cmd *exec.Cmd) *process { return s.run(cmd).srun })
		p := startOnTerminal(t, viewer(program, "--pty", s.id), func(cmd *exec.Cmd) *process { return start(t, cmd) })
		p.sees("ready", 1).types("hi\r")
		// The task's terminal echoes, ends lines in CR LF, and merges stderr.
		p.sees("hi\r\ngot hi\r\n", 1)
		s.open("end")
		assert.Equal(t, 4, p.wait(), program)
	}
}

func TestLabReplayIsSattachs(t *testing.T) {
	inLab(t)
	s := launch(t, "-n1", `seq 100000; echo ready; gate end`)
	ours, theirs := s.viewBoth(1)
	s.open("end")
	assert.Zero(t, ours.wait())
	assert.Zero(t, theirs.wait())
	assert.True(t, strings.HasSuffix(ours.stdout.String(), "\n100000\nready\n"))
	assert.NotContains(t, ours.stdout.String(), "\n1000\n", "the node keeps only its last frames")
	assert.True(t, theirs.stdout.String() == ours.stdout.String())
}
