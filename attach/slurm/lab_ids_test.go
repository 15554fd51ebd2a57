package slurm

import (
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
)

// These tests cover naming, listing, awaiting and signalling steps.

func stepattach(t *testing.T, args ...string) string {
	t.Helper()
	return output(t, viewer("stepattach").Path, args...)
}

// listed returns the first column of --list.
func listed(t *testing.T, job ...string) (ids []string) {
	t.Helper()
	for line := range strings.Lines(stepattach(t, append([]string{"--list"}, job...)...)) {
		if id := strings.Fields(line)[0]; id != "STEP" {
			ids = append(ids, id)
		}
	}
	return ids
}

// shows attaches to id, and checks the first line that the step printed.
func shows(t *testing.T, id, want string) {
	t.Helper()
	assert.Equal(t, want+"\n", start(t, viewer("stepattach", id)).sees("\n", 1).stdout.String(), id)
}

func refuses(t *testing.T, pattern string, args ...string) {
	t.Helper()
	p := start(t, viewer("stepattach", args...))
	p.fails(pattern)
	assert.Empty(t, p.stdout.String())
	assert.Equal(t, 1, strings.Count(p.stderr.String(), "error:"), p.stderr.String())
}

// submit starts a batch job in the directory of the step's script.
func (s *labStep) submit(options ...string) (job string) {
	cmd := exec.Command("sbatch", append([]string{"--parsable", "--exclude=n4"}, options...)...)
	cmd.Dir = s.dir
	s.srun = start(s.t, cmd)
	require.Zero(s.t, s.srun.wait())
	job = strings.TrimSpace(s.srun.stdout.String())
	s.t.Cleanup(func() { _ = exec.Command("scancel", job).Run() })
	return job
}

func TestLabArrayElements(t *testing.T) {
	inLab(t)
	s := prepare(t, `N=$SLURM_ARRAY_TASK_ID; echo element $N; echo >up.$N; gate end.$N`)
	array := s.submit("--array=0-3%2", "--wrap=srun bash task")
	s.read("up.0")
	s.read("up.1")
	shows(t, array+"_0.0", "element 0")
	shows(t, array+"_1", "element 1")
	assert.Equal(t, []string{array + "_0.0", array + "_1.0"}, listed(t, array))
	assert.Subset(t, listed(t), []string{array + "_0.0", array + "_1.0"})
	refuses(t, fmt.Sprintf("name one of %[1]s_0.0, %[1]s_1.0\n", array), array)
	refuses(t, "pending", array+"_2.0")

	// While it is pending, element 2 is shown under the id that element 3 will have.
	waiting := start(t, viewer("stepattach", "--wait", array+"_2.0")).sees("waiting", 1)
	s.open("end.0")
	s.open("end.1")
	assert.Equal(t, "element 2\n", waiting.sees("element 2\n", 1).stdout.String())
	s.read("up.3")
	shows(t, array+"_3", "element 3")
	refuses(t, "has no (running )?array element 9", "--wait", array+"_9.0")
	s.open("end.2")
	assert.Zero(t, waiting.wait())
}

func TestLabHeterogeneousComponents(t *testing.T) {
	inLab(t)
	s := prepare(t, `echo component $ID; gate end`).run(exec.Command("srun", "-wn1", "bash", "task", ":", "-wn2", "bash", "task"))
	s.read("id.1")
	leader := jobstep.MustStepID(s.id).Job()
	shows(t, leader+"+0.0", "component 0")
	shows(t, leader+"+1.0", "component 1")
	shows(t, leader+"+1", "component 1")
	assert.Equal(t, []string{leader + "+0.0", leader + "+1.0"}, listed(t, leader))
	refuses(t, "has 2 running steps", leader)

	// The sum of leader and offset is a job that runs, and is no component.
	next := launch(t, "-n1", "echo unrelated; gate end")
	number := func(job string) int {
		n, err := strconv.Atoi(job)
		require.NoError(t, err)
		return n
	}
	first, unrelated := number(leader), number(jobstep.MustStepID(next.id).Job())
	for _, id := range []string{
		fmt.Sprintf("%d+%d.0", first, unrelated-first),
		fmt.Sprintf("%d+%d.0", first+1, unrelated-first-1),
		fmt.Sprintf("%d+0.0", unrelated),
	} {
		refuses(t, "no heterogeneous component", "--wait", id)
	}
	refuses(t, "array element 0", fmt.Sprintf("%d_0.0", unrelated))
}

func TestLabSLUID(t *testing.T) {
	inLab(t)
	s := launch(t, "-n1", "echo mine; gate end")
	refuses(t, "no such step", "--wait", "s0000000000010.0")
	if release(t) < "26.05" {
		return
	}
	sluidOf := func(job string) string { return output(t, "squeue", "-h", "-j", job, "-O", "sluid") }
	id := sluidOf(jobstep.MustStepID(s.id).Job())
	shows(t, id+".0", "mine")
	shows(t, strings.ToLower(id), "mine")

	held := s.submit("--hold", "--wrap=true")
	waiting := start(t, viewer("stepattach", "--wait", sluidOf(held))).sees("waiting: ", 1)
	output(t, "scancel", held)
	waiting.fails("(?s)pending.*error: .*has finished")
}

func TestLabListInEveryVersion(t *testing.T) {
	inLab(t)
	s := prepare(t, `echo >up.$SLURM_STEP_ID.$ID; gate end`)
	array := s.submit("--array=5", "-wn[1-2]", "-N2", "-n3", "--wrap=srun -J 'two words' bash task")
	s.read("up.0.2")
	for _, protocol := range usableProtocols(t) {
		b, err := Open(Config{Protocol: protocol})
		require.NoError(t, err)
		for _, job := range []string{array, array + "_5"} {
			steps, err := b.Steps(t.Context(), job)
			require.NoError(t, err, protocol)
			require.Len(t, steps, 1)
			assert.WithinDuration(t, time.Now(), steps[0].Start, 2*labPatience)
			want := attach.StepInfo{ID: jobstep.MustStepID(array + "_5.0"), Name: "two words", Tasks: 3, Hostlist: "n[1-2]", Start: steps[0].Start}
			assert.Equal(t, want, steps[0])
		}
	}
	assert.Regexp(t, `^\[\{"step":"`+array+`_5.0","name":"two words","tasks":3,`, stepattach(t, "--list", "--json", array))
	refuses(t, "unknown", "--list", "999999")
}

func TestLabWait(t *testing.T) {
	inLab(t)
	s := prepare(t, `echo step $SLURM_STEP_ID; gate end.$SLURM_STEP_ID; exit 3`)
	job := s.submit("--hold", "--wrap=srun bash task; srun bash task")
	refuses(t, `the job is pending.*; gave up waiting \(--wait=3s\)`, "--wait=3", job+".0")
	first := start(t, viewer("stepattach", "--wait", job)).sees("waiting: job "+job+": the job is pending", 1)
	second := start(t, viewer("stepattach", "--wait=10m", job+".1")).sees("waiting", 1)
	never := start(t, viewer("stepattach", "--wait", job+".2")).sees("waiting", 1)
	output(t, "scontrol", "release", job)
	first.sees("step 0", 1)
	s.open("end.0")
	assert.Equal(t, 3, first.wait())
	second.sees("step 1\n", 1)
	refuses(t, "it has ended", "--wait", job+".0")
	s.open("end.1")
	assert.Equal(t, 3, second.wait())
	never.fails("error: .*the job has finished")
	refuses(t, "unknown", "--wait", "999999.0")
}

func TestLabSignal(t *testing.T) {
	inLab(t)
	for _, protocol := range usableProtocols(t) {
		s := launch(t, "-N2 -n2", `trap 'echo caught; exit 4' USR1; echo >trapped.$ID; gate end`)
		s.read("trapped.0")
		s.read("trapped.1")
		session := s.attach(Config{Protocol: protocol})
		require.NoError(t, session.Signal(t.Context(), syscall.SIGUSR1), protocol)
		result, lines := copyAll(t, session)
		assert.Equal(t, 4, result.ExitCode())
		assert.Subset(t, lines, []string{"0: caught\n", "1: caught\n"})
	}
}
