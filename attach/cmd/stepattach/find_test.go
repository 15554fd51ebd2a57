package main

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/native"
)

func TestWaitForAServerAndThenItsStep(t *testing.T) {
	t.Parallel()
	early := tasks(t, `echo early`)
	address := "unix:" + workDir + "/late"
	p := stepattach(t, "--wait", early.flag, "--connect="+address).start()
	p.stderr.Await(t, "stepattach: waiting: ")

	server, err := native.NewServer(native.ServerConfig{Node: "n2"})
	require.NoError(t, err)
	defer server.Close()
	_, err = server.Listen(address)
	require.NoError(t, err)
	p.stderr.Await(t, "is not on node n2")
	late := node{server: server}
	late.step, err = server.AddStep(jobstep.MustStepID(step), native.StepConfig{TaskIDs: []int{1}})
	require.NoError(t, err)
	require.NoError(t, late.start(t.Context(), 1, native.TaskConfig{}, `echo late; exit 3`))
	require.ElementsMatch(t, []string{"early", "late"}, p.exits(3).stdout.Lines())
	late.tasks.Wait()
}

func TestWaitEnds(t *testing.T) {
	t.Parallel()
	absent := "--connect=unix:" + workDir + "/never"
	p := stepattach(t, "-Q", "--wait=1s", absent).exits(1, "never; gave up waiting (--wait=1s)")
	require.Len(t, p.stderr.Lines(), 1)

	p = stepattach(t, "--wait", absent).start()
	p.stderr.Await(t, "waiting")
	p.signal(syscall.SIGINT)
	p.exits(130)

	stepattach(t, "--wait", "--lossless", tasks(t, "").flag).exits(1, "access denied")
}

func TestStepTableKeepsNamesHarmless(t *testing.T) {
	now := time.Now()
	table := stepTable([]attach.StepInfo{
		{ID: jobstep.MustStepID("123_4.0"), Name: "two words", Tasks: 16, Hostlist: "n[1-2]", Start: now.Add(-90 * time.Second)},
		{ID: jobstep.MustStepID("7.1"), Name: "a\n8.0\x1b", Tasks: 1, Hostlist: "n3", Start: now.Add(time.Minute)},
	}, now)
	require.Equal(t, []string{
		`STEP     TASKS  TIME   NODES   NAME`,
		`123_4.0  16     1m30s  n[1-2]  two words`,
		`7.1      1      0s     n3      "a\n8.0\x1b"`,
		``,
	}, strings.Split(table, "\n"))
}
