package main

import (
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLayouts(t *testing.T) {
	const (
		deep  = `/system.slice/my\x2dmanager.service/jobstep`
		scope = "/system.slice/slurmstepd.scope"
		named = "/system.slice/node7_slurmstepd.scope"
	)
	for name, c := range map[string]struct {
		cgroups map[string]files
		want    samples
	}{
		"no cgroups": {nil, samples{}},
		"v2":         {map[string]files{deep + "/uid_5/job_17.pbs01": v2Job}, wholeJob("17.pbs01", "5", deep, deep)},
		"v2 with a prefix named like a mount": {
			map[string]files{"/": {"cgroup.controllers": "memory\n"}, "/memory/uid_5/job_1": v2Job},
			wholeJob("1", "5", "/memory", "/memory"),
		},
		"v1 at two paths": {
			map[string]files{"memory" + deep + "/uid_5/job_1": v1Memory, "cpu,cpuacct/jobstep/uid_5/job_1": v1CPU},
			wholeJob("1", "5", deep, "/jobstep"),
		},
		"hybrid": {
			map[string]files{"memory/jobstep/uid_5/job_1": v1Memory, "cpuacct": v1CPU, "unified" + deep + "/uid_5/job_1": v2CPU},
			wholeJob("1", "5", "/jobstep", deep),
		},
		"hybrid with CPU time in two mounts": {
			map[string]files{"memory/a/uid_5/job_1": v1Memory, "cpuacct/a/uid_5/job_1": v1CPU, "unified/b/uid_5/job_1": v2CPU},
			wholeJob("1", "5", "/a", "/a"),
		},
		"Slurm v1": {
			map[string]files{"memory/slurm_node7/uid_5/job_1": v1Memory, "cpuacct/slurm_node7/uid_5/job_1": v1CPU, "memory/slurm_node7/system": v1Memory},
			wholeJob("1", "5", "/slurm_node7", "/slurm_node7"),
		},
		"Slurm v2":           {map[string]files{scope + "/job_1": v2Job, scope + "/system": v2Job}, wholeJob("1", "", scope, scope)},
		"Slurm's node scope": {map[string]files{named + "/job_1": v2Job}, wholeJob("1", "", named, named)},
		"Slurm 26.05":        {map[string]files{scope + "/s5K1KKYAYG5D00": v2Job}, wholeJob("s5K1KKYAYG5D00", "", scope, scope)},
		"nobody's job":       {map[string]files{"/system.slice/job_1": v2Job, "/system.slice/s5K1KKYAYG5D00": v2Job}, samples{}},
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			for cgroup, content := range c.cgroups {
				put(t, root, cgroup, content)
			}
			assert.Equal(t, c.want, start(t, "-sysroot", root).jobs())
		})
	}
}

func TestCgroupsInsideAJobAreNoJobs(t *testing.T) {
	root := t.TempDir()
	for job, task := range map[string]string{"jobstep/uid_5/job_1": "/step_0/task_0/", "slurmstepd.scope/job_2": "/step_0/user/task_0/"} {
		put(t, root, job, v2Job)
		for _, name := range []string{"job_99", "uid_0/job_99", "jobstep/uid_5/job_1", "slurmstepd.scope/job_99", "\xff\n/uid_0/job_\xff"} {
			put(t, root, job+task+name, v2Job)
			put(t, root, job+"/"+name, v2Job)
		}
	}
	// On v1, Slurm gives the user the uid directory too.
	for _, name := range []string{"job_\xff", "job_", "99", "mine/uid_0/job_99"} {
		put(t, root, "jobstep/uid_5/"+name, v2Job)
	}
	want := wholeJob("1", "5", "/jobstep", "/jobstep")
	maps.Copy(want, wholeJob("2", "", "/slurmstepd.scope", "/slurmstepd.scope"))
	assert.Equal(t, want, start(t, "-sysroot", root).jobs())
}

func TestOnlyTrustedUsersHaveTrees(t *testing.T) {
	root := t.TempDir()
	put(t, root, "jobstep/uid_0/job_1", v2Job)
	owner := uint32(os.Geteuid())
	assert.Empty(t, startWith(t, options{sysroot: root, trusted: []uint32{owner + 1}}).jobs())
	assert.NotEmpty(t, startWith(t, options{sysroot: root, trusted: []uint32{owner}}).jobs())
}

func TestOneIDInSeveralTrees(t *testing.T) {
	root, want := t.TempDir(), samples{}
	for tree, label := range map[string]string{"/a": "/a", "/b\n\"é": "/b\n\"é", "/\xfe": `"/\xfe"`, "/\xff": `"/\xff"`, `/\xff`: `/\xff`} {
		for _, uid := range []string{"5", "05"} {
			put(t, root, tree+"/uid_"+uid+"/job_1", v2Job)
			maps.Copy(want, wholeJob("1", uid, label, label))
		}
	}
	assert.Equal(t, want, start(t, "-sysroot", root).jobs())
}

func TestDepthLimit(t *testing.T) {
	root, deepest := t.TempDir(), strings.Repeat("/d", maxDepth)
	put(t, root, deepest+"/uid_5/job_1", v2Job)
	put(t, root, deepest+"/d/uid_5/job_2", v2Job)
	got := start(t, "-sysroot", root).scrape()
	assert.Equal(t, wholeJob("1", "5", deepest, deepest), got.withPrefix("jobstep_job_"))
	assert.Equal(t, 1.0, got[cgroupErrors])
}

func TestUnmeasuredIsAbsent(t *testing.T) {
	root := t.TempDir()
	put(t, root, "p/uid_5/job_1", files{"memory.current": "1000\n"})
	put(t, root, "p/uid_5/job_2", nil)
	assert.Equal(t, samples{series("memory_bytes", "1", "5", "/p"): 1000, cgroupErrors: 0, lustreErrors: 0}, start(t, "-sysroot", root).scrape())
}

func TestABadFileSpoilsNothingElse(t *testing.T) {
	root := t.TempDir()
	put(t, root, "p/uid_5/job_1", files{"memory.current": "lots\n", "cpu.stat": v2CPU["cpu.stat"]})
	put(t, root, "p/uid_5/job_2", v2Job)
	want := wholeJob("2", "5", "/p", "/p")
	maps.Copy(want, wholeJob("1", "5", "/p", "/p").withPrefix("jobstep_job_cpu"))
	want[cgroupErrors], want[lustreErrors] = 1, 0
	e := start(t, "-sysroot", root)
	assert.Equal(t, want, e.scrape())
	assert.Equal(t, want, e.scrape())
	require.Len(t, e.log, 1)
	assert.Contains(t, <-e.log, "job_1/memory.current")
}

func TestV1CountersFallOnlyForANewJob(t *testing.T) {
	const job = "cpuacct/p/uid_5/job_1"
	root, user := t.TempDir(), series("cpu_user_seconds_total", "1", "5", "/p")
	dir := put(t, root, job, v1CPU)
	e := start(t, "-sysroot", root)
	assert.Equal(t, 2.0, e.jobs()[user])

	// Shared out afresh by these ticks, user time would be 1.5 s.
	later := files{"cpuacct.stat": "user 200\nsystem 200\n", "cpuacct.usage": "3000000000\n"}
	put(t, root, job, later)
	assert.Equal(t, 2.0, e.jobs()[user])

	require.NoError(t, os.Rename(dir, filepath.Join(root, "ended")))
	put(t, root, job, later)
	assert.Equal(t, 1.5, e.jobs()[user])
}

func TestJobsVanishBetweenSearchAndReading(t *testing.T) {
	for _, known := range []bool{false, true} {
		root := t.TempDir()
		gone, emptied := put(t, root, "p/uid_5/job_1", v2Job), put(t, root, "p/uid_5/job_2", v2Job)
		put(t, root, "p/uid_5/job_3", v2Job)
		jobs, _ := findJobs(options{sysroot: root, trusted: []uint32{uint32(os.Geteuid())}})
		require.Len(t, jobs, 3)
		var c collector
		if known {
			require.Empty(t, c.collectJobs(make(chan prometheus.Metric, 100), jobs))
		}
		require.NoError(t, os.RemoveAll(gone))
		for name := range v2Job {
			require.NoError(t, os.Remove(filepath.Join(emptied, name)))
		}
		out := make(chan prometheus.Metric, 100)
		assert.Empty(t, c.collectJobs(out, jobs))
		assert.Len(t, out, len(wholeJob("", "", "", "")))
		assert.Len(t, c.readers, 1)
		closeReaders(c.readers)
	}
}

func TestLustre(t *testing.T) {
	tree := fsaccttest.NewLustre(t, "2.15")
	e := start(t, "-sysroot", tree.Root())
	assert.Equal(t, samples{cgroupErrors: 0, lustreErrors: 0}, e.scrape())

	scratch, home := tree.Mount("scratch"), tree.Mount("home")
	scratch.Add(fsacct.Counters{Reads: 1, ReadBytes: 100, Writes: 2, WriteBytes: 200})
	home.Add(fsacct.Counters{Reads: 3, ReadBytes: 50})
	want := samples{
		"jobstep_node_lustre_reads_total": 4, "jobstep_node_lustre_read_bytes_total": 150,
		"jobstep_node_lustre_writes_total": 2, "jobstep_node_lustre_write_bytes_total": 200,
		"jobstep_node_lustre_gaps_total": 0, cgroupErrors: 0, lustreErrors: 0,
	}
	assert.Equal(t, want, e.scrape())

	scratch.Unmount()
	home.SetMalformed(true)
	want["jobstep_node_lustre_gaps_total"], want[lustreErrors] = 1, 1
	assert.Equal(t, want, e.scrape())
}

func TestOptions(t *testing.T) {
	opts, err := parseOptions([]string{"-trust", "7", "-trust", "8"})
	require.NoError(t, err)
	assert.True(t, netip.MustParseAddrPort(opts.listen).Addr().IsLoopback())
	assert.Equal(t, []uint32{0, uint32(os.Geteuid()), 7, 8}, opts.trusted)

	for arg, want := range map[string]string{
		"-listen=": "want HOST:PORT", "-listen=9731": "want HOST:PORT", "-trust=alice": "want a user's number",
		"-sysroot=" + t.TempDir() + "/missing": "no such file", "extra": "unexpected argument",
	} {
		_, err := parseOptions([]string{arg})
		assert.ErrorContains(t, err, want, arg)
	}
}
