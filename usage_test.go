package jobstep_test

import (
	"encoding/json"
	"maps"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/testkit/seeded"
)

func byteGauge(name string) jobstep.Metric {
	return jobstep.Metric{Name: name, Unit: jobstep.Bytes, Kind: jobstep.Gauge, Scope: jobstep.TaskScope}
}

func usageByName(u jobstep.Usage) map[string]uint64 {
	values := map[string]uint64{}
	for m, value := range u.All() {
		values[m.Name] = value
	}
	return values
}

func TestUsageTellsZeroFromUnmeasured(t *testing.T) {
	var u jobstep.Usage
	u.Set(byteGauge("a"), 0)
	_, ok := u.Get(byteGauge("a"))
	assert.True(t, ok)
	_, ok = u.Get(byteGauge("b"))
	assert.False(t, ok)
}

func TestUsageKeepsTheOrderOfFirstSetting(t *testing.T) {
	var u jobstep.Usage
	u.Set(byteGauge("b"), 1)
	u.Set(byteGauge("a"), 2)
	u.Set(byteGauge("b"), 3)
	assert.Equal(t, "b=3 a=2", u.String())
	for m := range u.All() {
		assert.Equal(t, byteGauge("b"), m)
		break
	}
}

func TestUsageRefillsWithoutAllocating(t *testing.T) {
	var u, other jobstep.Usage
	other.Set(byteGauge("b"), 2)
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		u.Reset()
		u.Set(byteGauge("a"), 1)
		u.Merge(other)
	}))
}

func TestUsageMergeKeepsDescriptions(t *testing.T) {
	var u, saved jobstep.Usage
	u.Set(byteGauge("a"), 1)
	require.NoError(t, json.Unmarshal([]byte(`{"a":2,"b":3}`), &saved))
	u.Merge(saved)
	assert.Equal(t, map[jobstep.Metric]uint64{byteGauge("a"): 2, {Name: "b"}: 3}, maps.Collect(u.All()))
}

func TestUsageInJSON(t *testing.T) {
	var u jobstep.Usage
	data, err := json.Marshal(u)
	require.NoError(t, err)
	assert.Equal(t, `{}`, string(data))

	u.Set(byteGauge("b"), math.MaxUint64)
	u.Set(byteGauge("a"), 0)
	data, err = json.Marshal(u)
	require.NoError(t, err)
	assert.Equal(t, `{"a":0,"b":18446744073709551615}`, string(data))

	for _, bad := range []string{`[]`, `7`, `{"a":-1}`, `{"a":1.5}`, `{"a":"1"}`, `{"a":18446744073709551616}`} {
		assert.ErrorContains(t, json.Unmarshal([]byte(bad), &u), "unsigned integers", bad)
	}
	require.NoError(t, json.Unmarshal([]byte(`null`), &u))
	assert.Equal(t, "b=18446744073709551615 a=0", u.String(), "neither an error nor null changes it")

	require.NoError(t, json.Unmarshal([]byte(`{"a":null,"c":9007199254740993}`), &u))
	assert.Equal(t, "c=9007199254740993", u.String())
}

func TestUsageBehavesLikeAMap(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		var u, clone jobstep.Usage
		model, cloneModel := map[string]uint64{}, map[string]uint64{}
		t.Repeat(map[string]func(*rapid.T){
			"set": func(t *rapid.T) {
				name, value := rapid.StringMatching(`[a-f]`).Draw(t, "name"), rapid.Uint64().Draw(t, "value")
				u.Set(byteGauge(name), value)
				model[name] = value
			},
			"reset": func(*rapid.T) { u.Reset(); clear(model) },
			"clone": func(*rapid.T) { clone, cloneModel = u.Clone(), maps.Clone(model) },
			"merge": func(*rapid.T) { u.Merge(clone); maps.Copy(model, cloneModel) },
			"through JSON": func(t *rapid.T) {
				data, err := json.Marshal(u)
				require.NoError(t, err)
				require.NoError(t, json.Unmarshal(data, &u))
			},
			"": func(t *rapid.T) {
				require.Equal(t, model, usageByName(u))
				require.Equal(t, len(model), u.Len())
				require.Equal(t, cloneModel, usageByName(clone))
			},
		})
	})
}

func FuzzUsageJSON(f *testing.F) {
	for _, seed := range []string{`{}`, `null`, `{"a":1,"b":null,"a":18446744073709551615}`, `{"\ud800":1e3}`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var u, again jobstep.Usage
		if u.UnmarshalJSON(data) != nil {
			require.Zero(t, u.Len())
			return
		}
		written, err := json.Marshal(u)
		require.NoError(t, err)
		require.NoError(t, json.Unmarshal(written, &again))
		require.Equal(t, u, again)
	})
}
