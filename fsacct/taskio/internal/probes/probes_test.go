package probes

import (
	"errors"
	"fmt"
	"testing"
	"unsafe"

	"github.com/cilium/ebpf/btf"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Pinned maps outlive a manager, so a change here needs a new setNameFormat.
func TestStoredLayout(t *testing.T) {
	assert.Equal(t, []uintptr{64, 24}, []uintptr{unsafe.Sizeof(stepEntry{}), unsafe.Sizeof(rowKey{})})
	for name, want := range map[string][]uintptr{"format1_v2_depth4": {32, 48}, "format2_v2_depth4": {96, 64}} {
		at, known := parseSetName(name)
		require.True(t, known, name)
		rowSize, noteSize := at.format.valueSizes()
		assert.Equal(t, want, []uintptr{rowSize, noteSize}, name)
	}
	_, known := parseSetName("format3_v2_depth4")
	assert.False(t, known, "a later release's set is left alone")
	assert.Len(t, trafficOnlyFormat.allProbes(), 12)
}

func TestOtherArchitecturesAreDeclined(t *testing.T) {
	_, err := registersOf("ppc64le")
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "ppc64le")
}

func TestFindMemberInsideAnUnnamedUnion(t *testing.T) {
	inner := &btf.Struct{Members: []btf.Member{{Name: "a"}, {Name: "level", Offset: 32}}}
	outer := &btf.Struct{Members: []btf.Member{
		{Name: "named", Type: inner},
		{Offset: 128, Type: &btf.Union{Members: []btf.Member{{Type: inner}}}},
	}}
	offset, ok := findMember(outer, "level")
	assert.True(t, ok)
	assert.EqualValues(t, 20, offset.Bytes())
	_, ok = findMember(outer, "absent")
	assert.False(t, ok)
}

func FuzzParsers(f *testing.F) {
	f.Add("  set1_2_return_nfs_file_read                 640             496\n")
	f.Add("format1_v1_depth12")
	f.Add("task_007")
	f.Fuzz(func(t *testing.T, text string) {
		profile, _ := parseProfile(text)
		for event, counts := range profile {
			again, err := parseProfile(fmt.Sprintln(event, counts.hits, counts.misses))
			require.NoError(t, err)
			require.Equal(t, counts, again[event])
		}
		if at, ok := parseSetName(text); ok {
			require.Equal(t, text, at.setName())
		}
		require.GreaterOrEqual(t, taskNumber(text), -1)
	})
}
