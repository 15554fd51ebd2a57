package filemontest_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/jobstep/jobstep/filemon"
	"github.com/jobstep/jobstep/filemon/filemontest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestHoursPassAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fs := filemontest.New(t)
		sensor, err := filemon.Open(fs.Config())
		require.NoError(t, err)
		defer sensor.Close()
		fs.Append("/scratch/out", 100)

		began := time.Now()
		alert, err := sensor.Wait(context.Background(), filemon.Request{
			Path: "/scratch/out", Signs: filemon.Size, Interval: time.Hour, Misses: 3,
		})
		require.NoError(t, err)
		require.Equal(t, filemon.Stalled, alert.Reason)
		require.Equal(t, 3*time.Hour, time.Since(began))
	})
}

func TestMountsGoByWholeComponents(t *testing.T) {
	fs := filemontest.New(t)
	fs.AddMount("/a/b/")
	fs.AddMount("/a")
	for path, want := range map[string]string{"/": "/", "/ab": "/", "/a": "/a", "/a/bc": "/a", "/a/b/c": "/a/b"} {
		require.Equal(t, want, fs.Mount(path).Point, path)
	}
}

type complaints struct {
	testing.TB
	got []string
}

func (c *complaints) Errorf(format string, args ...any) {
	c.got = append(c.got, fmt.Sprintf(format, args...))
}

func TestUseOfAMissingFileFailsTheTest(t *testing.T) {
	c := &complaints{TB: t}
	fs := filemontest.New(c)
	fs.Read("/typo")
	fs.Truncate("/typo", 0)
	fs.Rename("/typo", "/other")
	require.Len(t, c.got, 3)
	require.Contains(t, c.got[0], `no file "/typo"`)
}
