package main

import (
	"encoding/xml"
	"strings"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const samples = `{"time":"2026-03-01T12:00:02Z","step":"7.0","task":3,"scope":"task","usage":{"memory_bytes":2097152},"delta":{"cpu_user_nanoseconds":2000000000,"cpu_system_nanoseconds":1000000000},"elapsed_nanoseconds":2000000000}
{"time":"2026-03-01T12:00:02Z","step":"7.0","task":-1,"scope":"task","usage":{"memory_bytes":9}}
{"time":"2026-03-01T12:00:0

{"time":"2026-03-01T12:00:04Z","step":"7.0","task":3,"scope":"task","delta":{"nfs_task_read_bytes":4194304,"nfs_task_write_bytes":4194304,"nfs_task_reads":9,"nfs_task_wait_nanoseconds":2000000000,"lustre_task_wait_nanoseconds":1000000000,"nfs_task_opens":8,"nfs_task_stats":32},"elapsed_nanoseconds":4000000000}
{"time":"2026-03-01T12:00:04Z","step":"7.0","task":3,"source":"task","delta":{"block_write_bytes":4194304},"elapsed_nanoseconds":4000000000}
{"time":"2026-03-01T12:00:04Z","step":"7.0","task":-1,"scope":"node","delta":{"nfs_read_bytes":20971520,"nfs_removes":400},"elapsed_nanoseconds":4000000000}
`

func TestDrawsLevelsAndRates(t *testing.T) {
	p, err := readProfile(strings.NewReader(samples), jobstep.StepID{})
	require.NoError(t, err)
	assert.Equal(t, lines{3: {{X: 2, Y: 2}}}, p.memory)
	assert.Equal(t, lines{3: {{X: 2, Y: 1.5}}}, p.cpu)
	assert.Equal(t, lines{3: {{X: 4, Y: 2}}, wholeNode: {{X: 4, Y: 5}}}, p.traffic)
	assert.Equal(t, lines{3: {{X: 4, Y: 1}}}, p.block)
	assert.Equal(t, lines{3: {{X: 4, Y: 0.75}}}, p.wait)
	assert.Equal(t, lines{3: {{X: 4, Y: 10}}, wholeNode: {{X: 4, Y: 100}}}, p.metadata)
	assert.Equal(t, 1, p.torn)

	var svg strings.Builder
	require.NoError(t, p.draw(&svg))
	require.NoError(t, xml.Unmarshal([]byte(svg.String()), new(struct{})))
	assert.Regexp(t, `(?s)step 7\.0.*task 3.*whole node.*storage wait.*metadata calls`, svg.String())
}

func TestChoosesOneStep(t *testing.T) {
	two := samples + strings.ReplaceAll(samples, "7.0", "8.0")
	_, err := readProfile(strings.NewReader(two), jobstep.StepID{})
	require.ErrorContains(t, err, "choose one with -step")
	p, err := readProfile(strings.NewReader(two), jobstep.MustStepID("8.0"))
	require.NoError(t, err)
	assert.Len(t, p.memory[3], 1)
	_, err = readProfile(strings.NewReader(two), jobstep.MustStepID("9.0"))
	assert.ErrorContains(t, err, "no samples")
}

func FuzzReadProfile(f *testing.F) {
	f.Add(samples)
	f.Fuzz(func(t *testing.T, text string) {
		if p, err := readProfile(strings.NewReader(text), jobstep.StepID{}); err == nil {
			require.False(t, p.step.IsZero())
		}
	})
}
