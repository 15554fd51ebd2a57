package slurm

import (
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/internal/testkit/testbuf"
)

// These tests cover the kinds of step, the protocol's traps and the errors.

// usableProtocols returns the versions in which the lab's release can attach.
func usableProtocols(t *testing.T) []int {
	switch r := release(t); {
	case r >= "26.05":
		return []int{42, 43, 44, 45}
	case r >= "24.11":
		return []int{40, 41, 42}
	}
	return []int{38}
}

func TestLabEveryUsableVersion(t *testing.T) {
	inLab(t)
	for _, protocol := range usableProtocols(t) {
		s := launch(t, "-N2 -n2", `read -r line; echo $line; exit $ID`)
		s.read("id.1")
		// From 40 on, the addresses can only have come from the controller.
		conf := labConf(t, map[bool]string{true: "NodeName"}[protocol >= 40])
		session := s.attach(Config{Protocol: protocol, Conf: parseConf(t, conf)})
		require.NoError(t, session.WriteInput(t.Context(), []byte("hi\n")))
		result, lines := copyAll(t, session)
		assert.NoError(t, result.Err(), protocol)
		assert.Equal(t, 1, result.ExitCode())
		assert.Equal(t, []string{"0: hi\n", "1: hi\n"}, lines)
	}
}

// A frame for all tasks would crash slurmstepd here.
func TestLabTasksThatReadFiles(t *testing.T) {
	inLab(t)
	s := prepare(t, `echo ready; gate go; cat`)
	s.write("in.0", "zero\n")
	s.write("in.1", "one\n")
	s.run(srunCommand("-N1 -n2 --input=in.%t"))
	session := s.attach(Config{})
	require.NoError(t, session.WriteInput(t.Context(), []byte("typed\n")))
	require.NoError(t, session.CloseInput(t.Context()))
	s.view("stepattach").sees("ready", 2) // by now the node has read our frames
	s.open("go")
	result, lines := copyAll(t, session)
	assert.NoError(t, result.Err())
	assert.Equal(t, []string{"0: ready\n", "0: zero\n", "1: one\n", "1: ready\n"}, lines)
	assert.Zero(t, s.srun.wait())
}

func TestLabUnreadStdinDoesNoHarm(t *testing.T) {
	inLab(t)
	s := launch(t, "-N2 -n3", `echo ready; gate go; echo done; exit 3`)
	zeros, err := os.Open("/dev/zero")
	require.NoError(t, err)
	defer zeros.Close()
	cmd := viewer("stepattach", s.id)
	cmd.Stdin = zeros
	ours := start(t, cmd).sees("ready", 3)
	s.view("stepattach").sees("ready", 3)
	s.open("go")
	assert.Equal(t, 3, ours.wait())
	assert.Equal(t, 3, strings.Count(ours.stdout.String(), "done\n"))
	assert.NotRegexp(t, "lost|unknown", ours.stderr.String())
}

func TestLabDetachingLeavesTheStepAlone(t *testing.T) {
	inLab(t)
	s := launch(t, "-N2 -n2", `echo ready; read -r line; echo got $line`)
	for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		p := s.view("stepattach").sees("ready", 2)
		require.NoError(t, p.cmd.Process.Signal(sig))
		p.wait()
	}
	again := s.view("stepattach").sees("ready", 2)
	again.types("more\n")
	assert.Zero(t, again.wait())
	assert.Zero(t, s.srun.wait())
	assert.Equal(t, 2, strings.Count(s.srun.stdout.String(), "got more\n"))
}

func TestLabOutputToFiles(t *testing.T) {
	inLab(t)
	s := launch(t, "-N2 -n2 --output=out.%t", `echo hidden; gate go; exit 2`)
	s.read("id.1")
	ours := s.view("stepattach").sees("files", 1)
	session := s.attach(Config{})
	s.open("go")
	assert.Equal(t, 2, ours.wait())
	assert.Empty(t, ours.stdout.String())
	var kinds []attach.EventKind
	_, err := session.Events(t.Context(), func(e attach.Event) { kinds = append(kinds, e.Kind) })
	require.NoError(t, err)
	assert.ElementsMatch(t, []attach.EventKind{attach.Redirected, attach.Redirected, attach.TaskExit, attach.TaskExit}, kinds)
}

func TestLabBufferLimit(t *testing.T) {
	inLab(t)
	const size = 32 << 20
	cmd := srunCommand("-n1")
	cmd.Stdout = io.Discard
	s := prepare(t, fmt.Sprintf(`echo ready >&2; gate go; head -c %d /dev/zero`, size)).run(cmd)
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	cmd = viewer("stepattach", "--buffer-limit=1M", s.id)
	cmd.Stdout = w
	ours := start(t, cmd).sees("ready", 1)
	w.Close()
	s.open("go")
	assert.Zero(t, s.srun.wait())
	delivered, err := io.Copy(io.Discard, r)
	require.NoError(t, err)
	ours.fails(fmt.Sprintf("(?s)limit of 1 MiB.*output was missed: %d bytes", size-delivered))
}

func TestLabHeterogeneousStep(t *testing.T) {
	inLab(t)
	s := prepare(t, `read -r line; echo $line $ID; exit $((ID + 1))`).run(exec.Command("salloc", "-wn[1-3]", "--ntasks-per-node=2",
		"srun", "-N1", "-n1", "bash", "task", ":", "-N2", "-n2", "bash", "task"))
	s.read("id.1")
	s.read("id.2")
	s.id = jobstep.MustStepID(s.id).Job() + ".0"
	assert.Equal(t, output(t, "sattach", "--layout", s.id), output(t, viewer("stepattach").Path, "--layout", s.id))

	assert.Regexp(t, `NAME\n`+s.id+` +3 +\S+ +n1,n\[2-3\] +bash$`, stepattach(t, "--list", jobstep.MustStepID(s.id).Job()))

	session := s.attach(Config{})
	require.NoError(t, session.WriteInput(t.Context(), []byte("rank\n")))
	// Each task must exit with its own status, though two have the id 0.
	printed := map[attach.Task]string{}
	result, err := session.Events(t.Context(), func(e attach.Event) { printed[e.Task] += string(e.Data) })
	require.NoError(t, err)
	require.NoError(t, result.Err())
	require.Len(t, result.Tasks, 3)
	for i, task := range result.Tasks {
		assert.Equal(t, i/2, task.Task.ID)
		assert.Equal(t, fmt.Sprintln("rank", task.Status.Code-1), printed[task.Task])
	}
}

func TestLabStepManager(t *testing.T) {
	inLab(t)
	if release(t) < "24.05" {
		t.Skip("step managers came with Slurm 24.05")
	}
	s := prepare(t, `gate go; echo hi`).run(exec.Command("salloc", "--stepmgr", "-wn[1-2]", "srun", "bash", "task"))
	s.read("id.1")
	var log testbuf.Buffer
	session := s.attach(Config{Logger: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))})
	assert.Contains(t, log.String(), "reply=8003")
	job := jobstep.MustStepID(s.id).Job()
	assert.Equal(t, []string{s.id}, listed(t, job))
	assert.Contains(t, listed(t), s.id)
	assert.Contains(t, stepattach(t, "--layout", job), "2 tasks")
	assert.NoError(t, session.Signal(t.Context(), syscall.SIGCONT))
	s.open("go")
	result, lines := copyAll(t, session)
	assert.NoError(t, result.Err())
	assert.Equal(t, []string{"0: hi\n", "1: hi\n"}, lines)
}

func TestLabStepsThatCannotBeAttached(t *testing.T) {
	inLab(t)
	pending := output(t, "sbatch", "--parsable", "--hold", "--wrap=true")
	defer output(t, "scancel", pending)
	finished, running := launch(t, "-n1", ""), launch(t, "-n1", "gate end")
	finished.srun.wait()
	job := jobstep.MustStepID(running.id).Job()
	for id, want := range map[string]string{
		"999999.0":      "no such step",
		job + ".5":      "no such step",
		pending + ".0":  "the job is pending",
		finished.id:     "the job has finished",
		job + ".batch":  "batch and extern steps",
		job + ".extern": "batch and extern steps",
	} {
		start(t, viewer("stepattach", id)).fails(want)
	}
}

func TestLabMisconfiguredHost(t *testing.T) {
	inLab(t)
	s := launch(t, "-n1", "gate end")
	// A munged of our own, with a key that is not the cluster's.
	stranger := filepath.Join(s.dir, "m")
	require.NoError(t, os.WriteFile(stranger+".key", []byte(strings.Repeat("k", 64)), 0o600))
	start(t, exec.Command("munged", "--foreground", "--force", "--socket", stranger, "--key-file", stranger+".key",
		"--pid-file", stranger+".pid", "--seed-file", stranger+".seed"))
	await(t, "munged", func() bool { _, err := os.Stat(stranger + ".pid"); return err == nil })

	for line, want := range map[string]string{
		"AuthInfo=socket=" + stranger + ".absent": "start munged",
		"AuthInfo=socket=" + stranger:             "MUNGE key",
		fmt.Sprint("SlurmctldPort=", deadPort(t)): "gave up on the controller after 2s: cannot connect to ctl:[0-9]+: connection refused",
		"AuthType=auth/none":                      "only auth/munge and auth/slurm",
		"AuthType=auth/slurm":                     "start sackd",
	} {
		s.write("slurm.conf", labConf(t, "", line, "MessageTimeout=2"))
		cmd := viewer("stepattach", s.id)
		cmd.Env = append(os.Environ(), "SLURM_CONF="+filepath.Join(s.dir, "slurm.conf"))
		start(t, cmd).fails(want)
	}
	s.write("slurm.conf", labConf(t, "", "TLSType=tls/s2n"))
	cmd := viewer("stepattach", "--layout", s.id)
	cmd.Env = append(os.Environ(), "SLURM_CONF="+filepath.Join(s.dir, "slurm.conf"))
	if release(t) >= "25.05" {
		start(t, cmd).fails("requires TLS")
	} else {
		assert.Zero(t, start(t, cmd).wait())
	}
	refused := map[bool]string{true: "43", false: "38"}[release(t) < "24.11"]
	s.view("stepattach", "--slurm-protocol="+refused).fails("does not take the pinned version " + refused)
}
