package jobstep_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/jobstep/jobstep"
)

func TestMetricValidate(t *testing.T) {
	good := jobstep.Metric{Name: strings.Repeat("a", 64), Unit: "joules", Kind: jobstep.Counter, Scope: jobstep.NodeScope}
	assert.NoError(t, good.Validate())

	for _, name := range []string{"", "9lives", "_a", "Energy", "a b", "a\n", "a=b", good.Name + "a"} {
		m := good
		m.Name = name
		assert.ErrorContains(t, m.Validate(), "metric name", "%q", name)
	}
	for want, spoil := range map[string]func(*jobstep.Metric){
		"has no unit":      func(m *jobstep.Metric) { m.Unit = "" },
		`has kind "rate"`:  func(m *jobstep.Metric) { m.Kind = "rate" },
		`has scope "rack"`: func(m *jobstep.Metric) { m.Scope = "rack" },
	} {
		m := good
		spoil(&m)
		assert.ErrorContains(t, m.Validate(), want)
	}
}
