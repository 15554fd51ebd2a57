package main

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The golden notes are what releases have stored, with newlines in place of the NULs.
func resumedFrom(t *testing.T, golden string, flags ...string) *options {
	note, err := os.ReadFile("testdata/golden/" + golden)
	require.NoError(t, err)
	o := mustParse(t, append(flags, "-state", "unused", "-resume")...)
	require.NoError(t, o.applyNote(strings.ReplaceAll(strings.TrimSpace(string(note)), "\n", "\x00")))
	return o
}

func TestGoldenNotes(t *testing.T) {
	for _, golden := range []string{"note-1", "note-2"} {
		o := resumedFrom(t, golden, "-json", "other")
		assert.Equal(t, []any{"/data/progress", 90 * time.Second, 6, "other"}, []any{o.watch.path, o.watch.every, o.watch.misses, o.report})
		assert.Equal(t, "linux task=2s,filesystem=2s,taskio=2s", o.conf.Get("JobAcctGatherType")+" "+o.conf.Get("JobAcctGatherFrequency"))
	}
	o := resumedFrom(t, "note-2")
	assert.Equal(t, []string{"/data/record", "/data/profile", "unix:/data/socket"}, []string{o.report, o.conf.Get(profileKey), o.listen})
	assert.Equal(t, "other", resumedFrom(t, "note-2", "-profile", "other").conf.Get(profileKey))
}

func TestNoteHasEveryFlagOfTheWatch(t *testing.T) {
	first := newParts(mustParse(t, "-set", "JobAcctGatherType=linux", "-watch", "log", "-watch-cpu", "-watch-every", "7", "-watch-misses", "9", "-watch-blame-unseen", "true"))
	defer first.close()
	require.NoError(t, first.openNode(t.Context()))
	first.writeNote()

	o := mustParse(t, "-state", "unused", "-resume")
	require.NoError(t, o.applyNote(string(first.spec.Note)))
	assert.Equal(t, first.watch, o.watch)
}

func TestNoteHasTheSinkButNotItsPassword(t *testing.T) {
	conf := t.TempDir() + "/acct_gather.conf"
	require.NoError(t, os.WriteFile(conf, []byte("ProfileInfluxDBHost=db:8086\nProfileInfluxDBPass=secret\n"), 0o600))
	first := mustParse(t, "-conf", conf, "-set", "AcctGatherProfileType=influxdb", "-json", "/dev/fd/63", "true")
	note := "--\x00" + strings.Join(first.resultArguments(), "\x00")
	assert.NotContains(t, note, "secret")

	o := mustParse(t, "-state", "unused", "-resume")
	require.NoError(t, o.applyNote(note))
	assert.Equal(t, "influxdb db:8086 secret", o.conf.Get("AcctGatherProfileType")+" "+o.conf.Get("ProfileInfluxDBHost")+" "+o.conf.Get(passwordKey))
	assert.Equal(t, stdoutPath, o.report, "a descriptor does not outlive the first steprun")
}
