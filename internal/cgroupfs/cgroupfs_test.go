package cgroupfs

import (
	"errors"
	"io/fs"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/kerneltext"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// tables is a host that has only a mount table and the caller's cgroups.
type tables struct {
	System
	mountinfo, cgroup string
	readOnly          string
}

func (t tables) ReadFile(path string) ([]byte, error) {
	return []byte(map[string]string{"/proc/self/mountinfo": t.mountinfo, "/proc/self/cgroup": t.cgroup}[path]), nil
}

func (t tables) Stat(path string) (Info, error) {
	if _, hidden := Below("/hidden", path); hidden {
		return Info{}, fs.ErrNotExist
	}
	return Info{}, nil
}

func (t tables) Writable(path string) bool {
	_, below := Below(t.readOnly, path)
	return t.readOnly == "" || !below
}

const mountTable = `1 0 0:1 / / rw - overlay overlay rw,lowerdir=/a
2 1 0:2 / /hidden/memory rw - cgroup cgroup rw,memory
3 1 0:2 /other /elsewhere rw - cgroup cgroup rw,memory
4 1 0:2 /docker/abc /my\040cgroups/memory rw shared:4 - cgroup cgroup rw,memory,cpuset
5 1 0:3 / /ro/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct
6 1 0:3 /docker /cg/cpuacct rw - cgroup cgroup rw,cpu,cpuacct
7 1 0:4 / /cg/top rw - cgroup cgroup rw,freezer
8 7 0:5 /.. /cg/top rw - cgroup2 cgroup2 rw,nsdelegate
`

func TestFindsOwnCgroupAmongManyMounts(t *testing.T) {
	sys := tables{mountinfo: mountTable, readOnly: "/ro", cgroup: "3:cpuset,memory:/docker/abc/a:b\n2:cpu,cpuacct:/docker/abc\n0::/\n"}
	mounts, err := ReadMounts(sys)
	require.NoError(t, err)
	for controller, want := range map[string]string{"memory": "/my cgroups/memory/a:b", "cpuacct": "/cg/cpuacct/abc"} {
		own, err := mounts.V1(sys, controller).Own(sys)
		require.NoError(t, err)
		assert.Equal(t, want, own.Dir)
	}
	assert.Same(t, mounts.V1(sys, "memory"), mounts.V1(sys, "cpuset"))
	assert.Nil(t, mounts.V1(sys, "freezer"), "another mount covers it")
	_, err = mounts.V2(sys).Own(sys)
	assert.ErrorIs(t, err, errors.ErrUnsupported, "it was mounted outside the cgroup namespace")
}

func FuzzMountTables(f *testing.F) {
	f.Add(mountTable, "3:memory:/docker/abc/../x\n0::/../../y\n")
	f.Fuzz(func(t *testing.T, mountinfo, cgroup string) {
		sys := tables{mountinfo: mountinfo, cgroup: cgroup}
		mounts, _ := ReadMounts(sys)
		for _, h := range mounts {
			if own, err := h.Own(sys); err == nil {
				names, below := Below(h.Mount, own.Dir)
				require.True(t, below)
				require.NotContains(t, names, "..")
			}
		}
	})
}

func TestSets(t *testing.T) {
	assert.Equal(t, "0-2,5,7-8", Union(Set{8, 2, 0}, Set{1, 1, 5, 7}).String())
	for _, bad := range []string{"1-", "2-1", "1,1", "x", "0-65536"} {
		_, err := kerneltext.ParseList(bad)
		assert.Error(t, err, bad)
	}
}

func FuzzParseSet(f *testing.F) {
	f.Add("0-3,8,10-11\n")
	f.Fuzz(func(t *testing.T, list string) {
		if set, err := kerneltext.ParseList(list); err == nil {
			again, err := kerneltext.ParseList(Set(set).String())
			require.NoError(t, err)
			require.Equal(t, Union(set), Set(again))
		}
	})
}

func FuzzNames(f *testing.F) {
	f.Add("39.a.0", "38", "task_07")
	f.Add("1.batch", "", "uid_1000")
	f.Fuzz(func(t *testing.T, text, leader, name string) {
		if id, err := jobstep.ParseStepID(text); err == nil {
			parsed, ok := ParseStepNames(StepNames(id, leader))
			require.True(t, ok)
			require.Equal(t, id, parsed)
		}
		if task, ok := ParseTaskName(name); ok {
			require.Equal(t, name, TaskName(task))
		}
		if uid, ok := ParseUIDName(name); ok {
			require.Equal(t, name, UIDName(uid))
		}
	})
}
