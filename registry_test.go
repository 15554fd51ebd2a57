package jobstep_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/testkit/seeded"
)

var meterType = jobstep.PluginType[string]{Name: "meter", Key: "MeterType"}

// meterPlugin opens as its own name, or fails with err.
func meterPlugin(name string, priority int, err error) jobstep.Plugin {
	info := jobstep.PluginInfo{Name: name, APILevel: jobstep.APILevel, Priority: priority}
	return meterType.Plugin(info, func(context.Context, *jobstep.Conf) (string, error) { return name, err })
}

func registryOf(t require.TestingT, plugins ...jobstep.Plugin) *jobstep.Registry {
	r, err := jobstep.NewRegistry(plugins...)
	require.NoError(t, err)
	return r
}

func TestNewRegistryRefuses(t *testing.T) {
	atLevel := func(level int) jobstep.Plugin {
		return meterType.Plugin(jobstep.PluginInfo{Name: "b", APILevel: level},
			func(context.Context, *jobstep.Conf) (string, error) { return "", nil })
	}
	for want, plugin := range map[string]jobstep.Plugin{
		`"/" has no constructor`:                       {},
		`"meter/b" has no constructor`:                 meterType.Plugin(jobstep.PluginInfo{Name: "b", APILevel: 1}, nil),
		`"meter/": a type or name is`:                  meterPlugin("", 0, nil),
		`"meter/a/b": a type or name is`:               meterPlugin("a/b", 0, nil),
		`xx": a type or name is 1 to 64`:               meterPlugin(strings.Repeat("x", 65), 0, nil),
		"API level 0; the choices are 1 to 1":          atLevel(0),
		"API level 2; the choices are 1 to 1":          atLevel(2),
		"meter/A is given twice; names taken: meter/a": meterPlugin("A", 5, nil),
	} {
		_, err := jobstep.NewRegistry(meterPlugin("a", 0, nil), plugin)
		assert.ErrorContains(t, err, want)
	}
}

func TestRegistryOrdersByTypeThenPriority(t *testing.T) {
	other := jobstep.PluginType[int]{Name: "alarm"}.Plugin(jobstep.PluginInfo{Name: "a", APILevel: 1},
		func(context.Context, *jobstep.Conf) (int, error) { return 0, nil })
	r := registryOf(t, meterPlugin("z", 0, nil), meterPlugin("a", 0, nil), meterPlugin("top", 9, nil), other)
	assert.Equal(t, "[alarm/a meter/top meter/z meter/a]", fmt.Sprint(r.Plugins()))
	assert.Equal(t, other.Info(), r.Plugins()[0])
}

func TestOpenPluginByName(t *testing.T) {
	r := registryOf(t, meterPlugin("rapl", -1, nil), meterPlugin("ipmi", 1, nil))
	for _, name := range []string{"rapl", "meter/rapl", "METER/Rapl", " rapl "} {
		got, err := meterType.Open(t.Context(), r, name, nil)
		require.NoError(t, err)
		assert.Equal(t, "rapl", got)
	}
	for _, name := range []string{"", "rap", "alarm/rapl", "rapl,ipmi"} {
		_, err := meterType.Open(t.Context(), r, name, nil)
		assert.ErrorIs(t, err, jobstep.ErrUnknownPlugin)
		assert.ErrorContains(t, err, "the choices are: meter/ipmi, meter/rapl")
	}
	_, err := jobstep.PluginType[int]{Name: "meter"}.Open(t.Context(), r, "rapl", nil)
	assert.ErrorContains(t, err, "another PluginType of the same name")
}

func TestNamedPluginNeverFallsBack(t *testing.T) {
	r := registryOf(t, meterPlugin("rapl", 2, jobstep.Decline(fs.ErrPermission)), meterPlugin("ipmi", 1, nil), meterPlugin("none", -1, nil))
	conf, err := jobstep.ParseConf("slurm.conf", strings.NewReader("\nmetertype=meter/rapl"))
	require.NoError(t, err)
	got, _, err := meterType.Choose(t.Context(), r, conf)
	assert.EqualError(t, err, "jobstep: slurm.conf:2: metertype: meter/rapl: permission denied")
	assert.ErrorIs(t, err, fs.ErrPermission)
	assert.Empty(t, got)

	for value, want := range map[string]string{
		"none": "meter/none (configured)",
		"":     "meter/ipmi (chosen automatically; not meter/rapl: permission denied)",
	} {
		conf.Set("MeterType", value)
		_, choice, err := meterType.Choose(t.Context(), r, conf)
		require.NoError(t, err)
		assert.Equal(t, want, choice.String())
	}
}

func TestChooseEndsAtAFailure(t *testing.T) {
	_, _, err := meterType.Choose(t.Context(), registryOf(t, meterPlugin("a", 2, fs.ErrInvalid), meterPlugin("b", 1, nil)), nil)
	assert.ErrorIs(t, err, fs.ErrInvalid)
	assert.NotErrorIs(t, err, jobstep.ErrDeclined)
}

func TestChooseGivesEveryReason(t *testing.T) {
	r := registryOf(t, meterPlugin("a", 2, jobstep.Decline(fs.ErrNotExist)), meterPlugin("b", 1, jobstep.Decline(nil)))
	_, choice, err := meterType.Choose(t.Context(), r, nil)
	assert.EqualError(t, err, "jobstep: every meter plugin declined: meter/a: file does not exist\nmeter/b: plugin declined")
	assert.ErrorIs(t, err, jobstep.ErrDeclined)
	assert.ErrorIs(t, err, fs.ErrNotExist)
	assert.Len(t, choice.Declined, 2)
}

func TestChooseWithoutCandidates(t *testing.T) {
	_, _, err := meterType.Choose(t.Context(), registryOf(t, meterPlugin("none", -1, nil)), nil)
	assert.ErrorIs(t, err, jobstep.ErrUnknownPlugin)
	assert.ErrorContains(t, err, "the choices are: meter/none")

	var empty *jobstep.Registry
	_, _, err = meterType.Choose(t.Context(), empty, nil)
	assert.ErrorContains(t, err, "none registered")
	assert.Empty(t, empty.Plugins())
}

func TestCancelledChoiceDoesNotSettleForALesserPlugin(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	r := registryOf(t, meterPlugin("best", 2, jobstep.Decline(errors.New("probe failed"))), meterPlugin("lesser", 1, nil))
	_, _, err := meterType.Choose(ctx, r, nil)
	assert.ErrorIs(t, err, context.Canceled)
}

func TestChoicePrintsOnOneLine(t *testing.T) {
	r := registryOf(t, meterPlugin("a", 2, jobstep.Decline(errors.Join(fs.ErrNotExist, fs.ErrPermission))), meterPlugin("b", 1, nil))
	_, choice, err := meterType.Choose(t.Context(), r, nil)
	require.NoError(t, err)
	assert.Equal(t, "meter/b (chosen automatically; not meter/a: file does not exist permission denied)", choice.String())
}

func TestChooseTakesTheFirstWillingPluginOfTheHighestPriority(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		var plugins []jobstep.Plugin
		want, best := "", -1
		for i, priority := range rapid.SliceOfN(rapid.IntRange(-2, 3), 0, 20).Draw(t, "priorities") {
			name, refusal := fmt.Sprint("p", i), jobstep.Decline(nil)
			if rapid.Bool().Draw(t, "willing") {
				refusal = nil
				if priority > best {
					want, best = name, priority
				}
			}
			plugins = append(plugins, meterPlugin(name, priority, refusal))
		}
		got, choice, err := meterType.Choose(context.Background(), registryOf(t, plugins...), nil)
		require.Equal(t, want == "", err != nil)
		require.Equal(t, want, got)
		require.Equal(t, want, choice.Plugin.Name)
	})
}
