package cgroupacct_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// check also holds every result to the rules for all findings.
func (w *world) check() cgroupacct.Findings {
	w.Helper()
	before := w.handedDown()
	findings, err := cgroupacct.Check(w.Context(), w.cfg, nil)
	require.NoError(w, err)
	assert.Equal(w, before, w.handedDown(), "cgroups or controllers were left changed")
	require.Len(w, findings, 17)
	for _, f := range findings {
		assert.NotEmpty(w, f.Detail, f.Feature)
		assert.Equal(w, f.Supported, f.Remedy == "", "%s", f)
	}
	return findings
}

// handedDown returns every cgroup, with the controllers that it hands down.
func (w *world) handedDown() map[string]string {
	all := map[string]string{}
	for _, dir := range w.cgroups() {
		content, _ := w.sys.ReadFile(dir + "/cgroup.subtree_control")
		all[dir] = strings.TrimSpace(string(content))
	}
	return all
}

func lacks(findings cgroupacct.Findings) (features []cgroupacct.Feature) {
	for _, f := range findings {
		if !findings.Supports(f.Feature) {
			features = append(features, f.Feature)
		}
	}
	return features
}

func checkFullHost(w *world) {
	for _, w.cfg.Prefix = range []string{"", "/slurm", "site/jobs"} {
		findings := w.check()
		assert.Equal(w, string(w.layout), findings[0].Detail)
		assert.Contains(w, findings[1].Detail, w.memoryTree().Mount)
		assert.Contains(w, findings[1].Detail, w.cfg.Prefix)
		var want []cgroupacct.Feature
		if !w.tracksPeak() {
			want = append(want, cgroupacct.FeaturePeak)
		}
		if w.layout == cgrouptest.V1 || !w.linuxIsAtLeast(5, 14) {
			want = append(want, cgroupacct.FeatureKill)
		}
		assert.Equal(w, want, lacks(findings), "%s", findings)
	}
}

func checkBesideAStep(w *world) {
	step := create(w.T, w.open(), stepID, cgroupacct.StepConfig{MemoryLimit: 256 * mib})
	run(w.T, step, 0)
	assert.True(w, w.check().Supports(cgroupacct.FeatureDelegation))
	assert.NoError(w, step.Sample(0, new(jobstep.Usage)))
}

func TestCheck(t *testing.T)                  { onFakes(t, checkFullHost) }
func TestKernelCheck(t *testing.T)            { checkFullHost(kernelWorld(t)) }
func TestCheckBesideAStep(t *testing.T)       { onFakes(t, checkBesideAStep) }
func TestKernelCheckBesideAStep(t *testing.T) { checkBesideAStep(kernelWorld(t)) }

func TestCheckNamesWhatIsLacking(t *testing.T) {
	t.Parallel()
	type features = []cgroupacct.Feature
	for _, c := range []struct {
		host   cgrouptest.Config
		lacks  features
		remedy string
	}{
		{cgrouptest.Config{NoPeakFile: true}, features{cgroupacct.FeaturePeak}, "Linux 5.19"},
		{cgrouptest.Config{NoKillFile: true}, features{cgroupacct.FeatureKill}, "Linux 5.14"},
		{cgrouptest.Config{ReadOnly: true}, features{cgroupacct.FeatureDelegation}, "to mend: run as root"},
		{cgrouptest.Config{ReadOnly: true, NoPeakFile: true}, features{cgroupacct.FeatureDelegation, cgroupacct.FeaturePeak}, "Linux 5.19"},
		{cgrouptest.Config{ReadOnly: true, Layout: cgrouptest.Hybrid}, features{cgroupacct.FeatureDelegation}, "Delegate=yes"},
		{cgrouptest.Config{ReadOnly: true, Layout: cgrouptest.V1}, features{cgroupacct.FeatureDelegation, cgroupacct.FeatureKill}, "cgroup v2"},
	} {
		t.Run(fmt.Sprintf("%+v", c.host), func(t *testing.T) {
			findings := fakeWorld(t, c.host).check()
			assert.Equal(t, c.lacks, lacks(findings), "%s", findings)
			assert.Contains(t, findings.String(), c.remedy)
		})
	}
}

func TestCheckAgreesWithOpen(t *testing.T) {
	t.Parallel()
	for want, spoil := range map[string]func(*cgrouptest.Tree){
		"holds other processes": func(tree *cgrouptest.Tree) { tree.SpawnIn("/sys/fs/cgroup/system.slice/manager.service") },
		"out of cgroup ids":     func(tree *cgrouptest.Tree) { tree.Fail(cgrouptest.OpMkdir, "jobstep", syscall.ENOSPC) },
		"wait for the lock":     func(tree *cgrouptest.Tree) { tree.Fail(cgrouptest.OpLock, "cgroup", syscall.EWOULDBLOCK) },
	} {
		t.Run(want, func(t *testing.T) {
			w := fakeWorld(t, cgrouptest.Config{Layout: cgrouptest.V2})
			if want == "wait for the lock" {
				w.cfg.LockTimeout = time.Millisecond
			}
			spoil(w.fake)
			findings := w.check()
			assert.Equal(t, []cgroupacct.Feature{cgroupacct.FeatureDelegation}, lacks(findings))
			assert.Contains(t, findings[1].String(), want)
			_, err := cgroupacct.Open(w.cfg)
			assert.ErrorContains(t, err, want)
		})
	}
}

func TestCheckWithoutCgroups(t *testing.T) {
	t.Parallel()
	tree := cgrouptest.NewV2(t)
	tree.Fail(cgrouptest.OpRead, "mountinfo", syscall.ENOENT)
	findings, err := cgroupacct.Check(t.Context(), tree.Config(), nil)
	require.NoError(t, err)
	assert.Len(t, lacks(findings), len(findings)-3, "all but clone3 and the two on the site:\n%s", findings)
	assert.Contains(t, findings[0].Remedy, "mount -t cgroup2")
}

func TestCheckRefusesBadInput(t *testing.T) {
	t.Parallel()
	cfg := cgrouptest.NewV2(t).Config()
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := cgroupacct.Check(ended, cfg, nil)
	assert.ErrorIs(t, err, context.Canceled)

	cfg.Prefix = "../up"
	_, err = cgroupacct.Check(t.Context(), cfg, nil)
	assert.ErrorContains(t, err, `cgroupacct: check: prefix "../up"`)
	_, err = cgroupacct.Check(t.Context(), cgroupacct.Config{FS: fstest.MapFS{}}, nil)
	assert.ErrorContains(t, err, "cannot act as a cgroup tree")
}

func TestCheckReadsTheConfiguration(t *testing.T) {
	t.Parallel()
	conf, err := jobstep.ParseConf("slurm.conf", strings.NewReader("CgroupPrefix=/site"))
	require.NoError(t, err)
	findings, err := cgroupacct.Check(t.Context(), cgrouptest.NewV2(t).Config(), conf)
	require.NoError(t, err)
	assert.Equal(t, "/sys/fs/cgroup/site", findings[1].Detail)
}

func TestFindingsAsJSON(t *testing.T) {
	data, err := json.Marshal(cgroupacct.Findings{
		{Feature: cgroupacct.FeatureLayout, Supported: true, Detail: "v2"},
		{Feature: cgroupacct.FeaturePeak, Detail: "sampled", Remedy: "upgrade"},
	})
	require.NoError(t, err)
	assert.JSONEq(t, `[{"feature": "layout", "supported": true, "detail": "v2"},
		{"feature": "peak", "supported": false, "detail": "sampled", "remedy": "upgrade"}]`, string(data))
}

func ExampleFindings() {
	findings := cgroupacct.Findings{ // as from cgroupacct.Check
		{Feature: cgroupacct.FeatureLayout, Supported: true, Detail: "v2"},
		{Feature: cgroupacct.FeaturePeak, Detail: "the peak is the highest sample", Remedy: "use Linux 5.19 or later"},
	}
	fmt.Println(findings)
	fmt.Println(findings.Supports(cgroupacct.FeaturePeak))
	// Output:
	// layout      yes  v2
	// peak        no   the peak is the highest sample
	//                  to mend: use Linux 5.19 or later
	// false
}

// prunedMeanwhile loses a cgroup just as its access is tested, and may regain it.
type prunedMeanwhile struct {
	fs.FS
	cgroupfs.System
	kernel.Kernel
	dir           string
	remade, spent bool
}

func (p *prunedMeanwhile) Writable(path string) bool {
	if path == p.dir && !p.spent && p.Rmdir(path) == nil {
		p.spent = true
		if p.remade {
			defer func() { _ = p.Mkdir(path, 0o755) }()
		}
	}
	return p.System.Writable(path)
}

// Another Node's Open, or the end of its last step, removes the prefix.
func TestPrefixThatIsPrunedMeanwhileCostsNoHierarchy(t *testing.T) {
	t.Parallel()
	for _, controller := range []string{"memory", "cpuacct", "freezer"} {
		for _, remade := range []bool{false, true} {
			w := fakeWorld(t, cgrouptest.Config{Layout: cgrouptest.V1})
			own, err := w.mounts().V1(w.sys, controller).Own(w.sys)
			require.NoError(t, err)
			host := &prunedMeanwhile{FS: w.cfg.FS, System: w.sys, Kernel: kernel.Of(w.sys), dir: own.Child("jobstep").Dir, remade: remade}
			require.NoError(t, w.sys.Mkdir(host.dir, 0o755))
			findings, err := cgroupacct.Check(t.Context(), cgroupacct.Config{FS: host}, nil)
			require.NoError(t, err)
			assert.True(t, host.spent)
			assert.Equal(t, []cgroupacct.Feature{cgroupacct.FeatureKill}, lacks(findings), "%s, remade: %t", controller, remade)
		}
	}
}
