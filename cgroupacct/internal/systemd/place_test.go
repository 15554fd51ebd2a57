package systemd

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func placeAt(path string) place {
	return placeOf(strings.FieldsFunc(path, func(r rune) bool { return r == '/' }))
}

func TestPlaceAmongUnits(t *testing.T) {
	const manager = "/user.slice/user-7.slice/user@7.service"
	for _, c := range []struct {
		path, unit  string
		manager     int
		below       string
		canDelegate bool
	}{
		{"/system.slice/a.service", "a.service", systemManager, "", true},
		{"/system.slice/_cpu.service/jobstep.manager", "cpu.service", systemManager, "jobstep.manager", true},
		{"/system.slice/slurmstepd.scope/job_1/b.scope", "slurmstepd.scope", systemManager, "job_1/b.scope", true},
		{"/system.slice/jobs", "system.slice", systemManager, "jobs", false},
		{"/system.slice/user@x.service/a.scope", "user@x.service", systemManager, "a.scope", true},
		{manager + "/jobs", "user@7.service", systemManager, "jobs", false},
		{manager + "/app.slice/a.scope", "a.scope", 7, "", true},
		{manager + "/user@0.service/a.scope", "user@0.service", 7, "a.scope", true},
	} {
		p := placeAt(c.path)
		assert.Equal(t, c.unit, p.unit().name, c.path)
		assert.Equal(t, c.manager, p.unit().manager, c.path)
		assert.Equal(t, c.below, strings.Join(p.below, "/"), c.path)
		assert.Equal(t, c.canDelegate, p.unit().canDelegate(), c.path)
	}
	assert.Empty(t, placeAt("/").units)
	assert.Empty(t, placeAt("/slurm/a.scope").units)
}

func TestNearestMove(t *testing.T) {
	const user = "/user.slice/user-7.slice"
	for _, c := range []struct {
		path   string
		uid    int
		slice  string // "" if there is no move
		leaves string
	}{
		{"/init.scope", 0, "-.slice", "init.scope"},
		{"/a.slice/a-b.slice/c.service", 0, "a-b.slice", "c.service"},
		{user + "/session-3.scope", 0, "user-7.slice", "session-3.scope"},
		{user + "/user@7.service/app.slice/term.scope", 0, "user-7.slice", "user@7.service app.slice term.scope"},
		{user + "/session-3.scope", 7, "app.slice", "session-3.scope"},
		{user + "/user@7.service/app.slice/app-x.slice/term.scope", 7, "app-x.slice", "term.scope"},
		{user + "/user@7.service/init.scope", 7, "-.slice", "init.scope"},
		{user + "/session-3.scope", 8, "", ""}, // after su
		{user + "/user@7.service/app.slice/term.scope", 8, "", ""},
		{user + "/other.service", 7, "", ""},
		{"/system.slice/cron.service", 7, "", ""},
		{"/system.slice", 0, "", ""},
	} {
		m, ok := placeAt(c.path).nearestMove(c.uid)
		if assert.Equal(t, c.slice != "", ok, "%+v", c); !ok {
			continue
		}
		var leaves []string
		for _, u := range m.leaves {
			leaves = append(leaves, u.name)
		}
		assert.Equal(t, c.slice, m.slice, "%+v", c)
		assert.Equal(t, c.leaves, strings.Join(leaves, " "), "%+v", c)
	}
}

func FuzzPlace(f *testing.F) {
	f.Add("/user.slice/user-7.slice/user@7.service/app.slice/a.scope/b", uint16(7))
	f.Add("/user.slice/user-0.slice/user@0.service/_.slice", uint16(0))
	f.Fuzz(func(t *testing.T, path string, uid uint16) {
		names := strings.FieldsFunc(path, func(r rune) bool { return r == '/' })
		p := placeOf(names)
		if len(p.units) == 0 {
			require.True(t, slices.Equal(names, p.below))
			return
		}
		require.Equal(t, "/"+strings.Join(names, "/"), strings.Join(append([]string{p.unit().path}, p.below...), "/"))
		if m, ok := p.nearestMove(int(uid)); ok {
			require.Equal(t, p.unit(), m.leaves[len(m.leaves)-1])
			require.True(t, strings.HasSuffix(m.slice, ".slice"))
		}
	})
}

func TestWhatCountsAsALimit(t *testing.T) {
	for _, none := range []string{"", "\n", "max\n", "max 100000\n", "-1\n", "9223372036854771712\n"} {
		assert.False(t, isLimit(none), "%q", none)
	}
	for _, limit := range []string{"0\n", "1073741824\n", "50000 100000\n", "0-3\n", "8:0 rbps=1000 wbps=max\n"} {
		assert.True(t, isLimit(limit), "%q", limit)
	}
	assert.Empty(t, confinement(map[string]any{
		"DevicePolicy": "auto", "RuntimeMaxUSec": uint64(math.MaxUint64), "DeviceAllow": [][]any{},
		"RestrictNetworkInterfaces": []any{false, []string{}},
	}))
	assert.Equal(t, "DeviceAllow", confinement(map[string]any{"DeviceAllow": [][]any{{"/dev/null", "r"}}}))
}
