package main

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const showSettings = "grep Cpus_allowed_list /proc/self/status | cut -f2; umask; ulimit -Sn; cut -d' ' -f19 /proc/self/stat"

func TestOwnUsersTasksGetTheCallersSettings(t *testing.T) {
	t.Parallel()
	cpus := ownCPUs()
	last := cpus[len(cpus)-1]
	under := func(args ...string) string {
		p := prepare(t, append(args, "--", "sh", "-c", showSettings)...)
		p.Path, p.Args = "/bin/sh", append([]string{"sh", "-c", fmt.Sprintf(`umask 027; ulimit -Sn 500; exec nice -n 40 taskset -c %d "$@"`, last), "sh"}, p.Args...)
		return p.start().exits(0)
	}
	assert.Equal(t, fmt.Sprint(last, "\n0027\n500\n19\n"), under())
	assert.Equal(t, fmt.Sprint(last, "\n0002\n400\n19\n"), under("-umask", "2", "-rlimit", "nofile=400", "-cpus-per-task", "1"))
}

func TestUserGetsNoneOfTheCallersVariables(t *testing.T) {
	t.Parallel()
	p := prepare(t, "-user", fmt.Sprint(os.Geteuid(), ":", os.Getegid()), "-env", "WANTED", "-env", "UNSET", "-env", "GIVEN=a,b", "--",
		"sh", "-c", "echo ${SECRET-no} $WANTED ${UNSET-no} $GIVEN $PATH ${HOME:+home} ${USER:+user}")
	p.Env = append(p.Env, "SECRET=yes", "WANTED=yes", "HOME=", "USER=")
	assert.Equal(t, "no yes no a,b /usr/local/bin:/usr/bin:/bin home user\n", p.start().exits(0))
}

// It is not parallel, since a fork elsewhere could keep a new script busy.
func TestUsersCommandIsFoundOnTheCallersPathLast(t *testing.T) {
	dir := t.TempDir()
	for name, want := range map[string]string{"only-here": "plain\n", "echo": "given\n"} {
		require.NoError(t, os.WriteFile(dir+"/"+name, []byte("#!/bin/sh\necho $given\n"), 0o755))
		p := prepare(t, "-user", fmt.Sprint(os.Geteuid(), ":", os.Getegid()), "-env", "given=plain", "--", name, "given")
		p.Env = append(p.Env, "PATH="+dir+":"+os.Getenv("PATH"))
		assert.Equal(t, want, p.start().exits(0))
	}
}

func TestTasksDoNotInheritAnOuterStepsSize(t *testing.T) {
	t.Parallel()
	for total, want := range map[string]string{"0": "unknown\n", "6": "6\n"} {
		p := prepare(t, "-first-task", "2", "-total-tasks", total, "--", "sh", "-c", "echo ${JOBSTEP_TOTAL_TASKS-unknown}")
		p.Env = append(p.Env, "JOBSTEP_TOTAL_TASKS=99")
		assert.Equal(t, want, p.start().exits(0))
	}
}
