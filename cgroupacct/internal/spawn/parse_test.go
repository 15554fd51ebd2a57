package spawn

import (
	"debug/elf"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestInterpreterOf(t *testing.T) {
	for head, want := range map[string]string{
		"#!/bin/sh\necho": "/bin/sh", "#! \t/usr/bin/env python3\n": "/usr/bin/env", "#!": "", "echo": "", "\x7fELF\x02": "",
	} {
		assert.Equal(t, want, interpreterOf([]byte(head)), "%q", head)
	}

	shell, err := elf.Open("/bin/sh")
	require.NoError(t, err)
	defer shell.Close()
	var want []byte
	if section := shell.Section(".interp"); section != nil && shell.Class == elf.ELFCLASS64 {
		want, err = section.Data()
		require.NoError(t, err)
	}
	head, err := readHead("/bin/sh")
	require.NoError(t, err)
	assert.Equal(t, strings.TrimSuffix(string(want), "\x00"), interpreterOf(head))
}

func FuzzInterpreterOf(f *testing.F) {
	head, err := readHead("/bin/sh")
	require.NoError(f, err)
	f.Add(head)
	f.Add([]byte("#!/bin/sh -e\n"))
	f.Fuzz(func(t *testing.T, head []byte) {
		name := interpreterOf(head)
		require.Contains(t, string(head), name)
		require.NotContains(t, name, "\x00")
	})
}

func FuzzHomeIn(f *testing.F) {
	memory := Cgroup{Mount: "/m", Root: "/box", Options: []string{"rw", "memory"}}
	dir, ok := homeIn(memory, "3:cpu:/box/b\n2:memory:/box/a:1\n0::/box\n")
	require.True(f, ok)
	require.Equal(f, "/m/a:1", dir)
	f.Add("2:memory:/box/../a\n")
	f.Add("2:memory:/boxer\n")
	f.Fuzz(func(t *testing.T, table string) {
		if dir, ok := homeIn(memory, table); ok {
			require.True(t, strings.HasPrefix(dir+"/", "/m/"), dir)
		}
	})
}
