package cgroupacct_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type files map[string]string

// writeTo replaces each file by rename, as a test that drives a reader might.
func (f files) writeTo(t testing.TB, dir string) string {
	for name, content := range f {
		path := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path+".new", []byte(content), 0o644))
		require.NoError(t, os.Rename(path+".new", path))
	}
	return dir
}

func openReader(t testing.TB, dirs ...string) *cgroupacct.Reader {
	reader, err := cgroupacct.OpenReader(dirs...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, reader.Close()) })
	return reader
}

func read(t *testing.T, reader *cgroupacct.Reader) jobstep.Usage {
	var usage jobstep.Usage
	require.NoError(t, reader.Sample(&usage))
	return usage
}

var (
	plainV1 = files{
		"memory.stat": "cache 1\nrss 2\nshmem 3\nswap 4\npgfault 5\npgmajfault 6\ninactive_file 7\n" +
			"total_cache 400\ntotal_rss 500\ntotal_rss_huge 9\ntotal_shmem 100\ntotal_swap 60\ntotal_pgfault 99\ntotal_pgmajfault 8\ntotal_inactive_file 250\n",
		"memory.usage_in_bytes": "1000\n", "memory.max_usage_in_bytes": "2000\n",
		"memory.oom_control":        "oom_kill_disable 0\nunder_oom 0\noom_kill 1\n",
		"task_0/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n",
		"cpuacct.stat":              "user 30\nsystem 10\n", "cpuacct.usage": "440000000\n",
	}
	plainV2 = files{
		"memory.stat":    "anon 500\nfile 400\nshmem 100\nswapcached 20\nanon_thp 9\ninactive_file 250\npgfault 99\npgmajfault 8\n",
		"memory.current": "1000\n", "memory.peak": "2000\n", "memory.swap.current": "80\n",
		"memory.events":        "low 0\noom 0\noom_kill 3\noom_group_kill 7\n",
		"task_0/memory.events": "oom_kill 2\n",
		"cpu.stat":             "usage_usec 440000\nuser_usec 330000\nsystem_usec 110000\n",
	}
)

func TestReaderGivesOneMeaning(t *testing.T) {
	t.Parallel()
	const want = "memory_bytes=1000 memory_peak_bytes=2000 memory_peak_is_sampled=0 memory_rss_bytes=500 memory_cache_bytes=400 " +
		"memory_shared_bytes=100 memory_swap_bytes=60 memory_working_set_bytes=750 memory_major_faults=8 memory_oom_kills=3 " +
		"cpu_user_nanoseconds=330000000 cpu_system_nanoseconds=110000000"
	for name, retype := range map[string]func(string) string{
		"clean":            func(s string) string { return s },
		"no final newline": strings.TrimSpace,
		"BOM and CRLF":     func(s string) string { return "\ufeff" + strings.ReplaceAll(s, "\n", "\r\n") },
		"indents and tabs": strings.NewReplacer("\n", " \n\n\t", " ", "\t").Replace,
		"aligned":          strings.NewReplacer(" ", "   ").Replace,
		"long":             func(s string) string { return strings.Repeat("\n", 20000) + s },
	} {
		for _, plain := range []files{plainV1, plainV2} {
			typed := files{}
			for name, content := range plain {
				typed[name] = retype(content)
			}
			assert.Equal(t, want, read(t, openReader(t, typed.writeTo(t, t.TempDir()))).String(), name)
		}
	}
}

func TestReaderLeavesOutWhatHasNoFile(t *testing.T) {
	t.Parallel()
	for want, plain := range map[string]files{
		"memory_rss_bytes=5 memory_major_faults=2":                    {"memory.stat": "total_pgmajfault 2\ntotal_rss 5\npgmajfault 1\n"},
		"memory_bytes=7 memory_peak_bytes=7 memory_peak_is_sampled=1": {"memory.current": "7"},
		"memory_rss_bytes=0": {"memory.stat": "total_rss -4096\n", "memory.oom_control": "under_oom 0\n"},
		"cpu_user_nanoseconds=30000000 cpu_system_nanoseconds=0":       {"cpuacct.stat": "user 3\nsystem 0\n"},
		"cpu_user_nanoseconds=900 cpu_system_nanoseconds=0":            {"cpuacct.stat": "user 0\nsystem 0\n", "cpuacct.usage": "900"},
		"memory_bytes=7 memory_peak_bytes=7 memory_peak_is_sampled=0 ": {"memory.current": "7", "memory.peak": "6"},
	} {
		assert.Equal(t, strings.TrimSpace(want), read(t, openReader(t, plain.writeTo(t, t.TempDir()))).String())
	}
}

func TestReaderFollowsChanges(t *testing.T) {
	t.Parallel()
	memory := files{"memory.current": "30", "memory.stat": "inactive_file 99\n"}.writeTo(t, t.TempDir())
	cpu := files{"cpuacct.stat": "user 1\nsystem 3\n", "cpuacct.usage": "400"}.writeTo(t, t.TempDir())
	reader := openReader(t, cpu, memory)
	between(t, read(t, reader), cgroupacct.MemoryWorkingSet, 0, 0)

	files{"memory.current": "10"}.writeTo(t, memory)
	files{"cpuacct.stat": "user 9\nsystem 3\n", "cpuacct.usage": "480"}.writeTo(t, cpu)
	usage := read(t, reader)
	between(t, usage, cgroupacct.MemoryCurrent, 10, 10)
	between(t, usage, cgroupacct.MemoryPeak, 30, 30)
	between(t, usage, cgroupacct.CPUSystem, 300, 300) // a share never falls
	between(t, usage, cgroupacct.CPUUser, 180, 180)

	require.NoError(t, os.RemoveAll(memory))
	require.ErrorIs(t, reader.Sample(&usage), fs.ErrNotExist)
	require.NoError(t, reader.Close())
	require.ErrorIs(t, reader.Sample(&usage), fs.ErrClosed)
}

func TestReaderErrors(t *testing.T) {
	t.Parallel()
	_, err := cgroupacct.OpenReader(t.TempDir() + "/gone")
	require.ErrorIs(t, err, fs.ErrNotExist)
	_, err = cgroupacct.OpenReader(t.TempDir())
	require.ErrorIs(t, err, errors.ErrUnsupported)

	for want, plain := range map[string]files{
		`memory.current: want a whole number, found "64M"`:              {"memory.current": "64M"},
		`memory.current: want a whole number, found ""`:                 {"memory.current": ""},
		`found "18446744073709551616"`:                                  {"memory.current": "18446744073709551616"},
		`memory.stat: want a name and a whole number, found "anon 1.5"`: {"memory.stat": "anon 1.5\n"},
		`found "file"`:         {"memory.stat": "file"},
		"so not a cgroup file": {"memory.stat": strings.Repeat("x", 2*mib)},
	} {
		var usage jobstep.Usage
		assert.ErrorContains(t, openReader(t, plain.writeTo(t, t.TempDir())).Sample(&usage), want)
		assert.Zero(t, usage.Len())
	}
}
