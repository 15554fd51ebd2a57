package releaseagent_test

import (
	"os"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/testkit/testbed"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/jobstep/jobstep/releaseagent"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	workload.Main()
	if dir := os.Getenv(managerVariable); dir != "" {
		runManager(dir)
	}
	goleak.VerifyTestMain(m)
}

// A scenario must pass on each fake layout and on the kernel.
type scenario func(b *testbed.Bed)

func (s scenario) name() string {
	name := runtime.FuncForPC(reflect.ValueOf(s).Pointer()).Name()
	return name[strings.LastIndexByte(name, '.')+1:]
}

var scenarios = slices.Concat(sweepScenarios, releaseScenarios, watchScenarios, isolationScenarios)

func TestFakes(t *testing.T) {
	for _, layout := range []cgrouptest.Layout{cgrouptest.V1, cgrouptest.V2, cgrouptest.Hybrid} {
		for _, s := range scenarios {
			t.Run(string(layout)+"/"+s.name(), func(t *testing.T) {
				t.Parallel()
				s(testbed.Fake(t, layout))
			})
		}
	}
}

func TestKernelScenarios(t *testing.T) {
	testbed.Kernel(t)
	for _, s := range scenarios {
		t.Run(s.name(), func(t *testing.T) { s(testbed.Kernel(t)) })
	}
}

func agentWith(b *testbed.Bed, cfg releaseagent.Config) *releaseagent.Agent {
	b.Helper()
	if cfg.FS == nil {
		cfg.FS = b.FS
	}
	agent, err := releaseagent.Open(cfg)
	require.NoError(b, err)
	return agent
}

func agentOn(b *testbed.Bed) *releaseagent.Agent { return agentWith(b, releaseagent.Config{}) }

func sweep(b *testbed.Bed, dir string, cfg releaseagent.SweepConfig) releaseagent.Report {
	b.Helper()
	report, err := agentOn(b).Sweep(b.Context(), dir, cfg)
	require.NoError(b, err)
	return report
}

func sweepAll(b *testbed.Bed) releaseagent.Report {
	b.Helper()
	return sweep(b, testbed.Root, releaseagent.SweepConfig{})
}

func release(b *testbed.Bed, dir string) releaseagent.Report {
	b.Helper()
	report, err := agentOn(b).Release(b.Context(), dir)
	require.NoError(b, err)
	return report
}

func reasons(report releaseagent.Report) map[string]releaseagent.Reason {
	byDir := map[string]releaseagent.Reason{}
	for _, kept := range report.Kept {
		byDir[kept.Dir] = kept.Reason
	}
	return byDir
}
