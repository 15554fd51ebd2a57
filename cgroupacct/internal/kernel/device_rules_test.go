package kernel

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A job's cgroup outlives an upgrade, and so does the copy of its rules.
func TestDeviceRulesKeepTheirStoredForm(t *testing.T) {
	const stored = `{"allow":[{"major":136,"minor":-1}],"deny":[{"block":true,"major":8,"minor":1}]}`
	var rules DeviceRules
	require.NoError(t, json.Unmarshal([]byte(stored), &rules))
	assert.Equal(t, DeviceRules{Allow: []Device{{false, 136, AnyMinor}}, Deny: []Device{{true, 8, 1}}}, rules)
}
