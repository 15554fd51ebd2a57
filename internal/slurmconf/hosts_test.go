package slurmconf

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

const someHosts = "login, gpu[01-16,20],n[8-100]-ib,r[1-12][0-1]0,bad[x,3-"

func TestListsHost(t *testing.T) {
	for name := range strings.FieldsSeq("login gpu01 gpu16 gpu20 n8-ib n100-ib r100 r1210") {
		assert.True(t, ListsHost(someHosts, name), name)
	}
	for _, name := range []string{"", "log", "gpu", "gpu1", "gpu001", "gpu17", "gpu+1", "20", "n08-ib", "n9", "r1310", "bad3"} {
		assert.False(t, ListsHost(someHosts, name), name)
	}
}

func FuzzListsHost(f *testing.F) {
	f.Add(someHosts, "r1210")
	f.Fuzz(func(t *testing.T, list, name string) {
		if ListsHost(list, name) {
			assert.True(t, ListsHost("other,"+list, name))
		}
	})
}
