package repocheck

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const modulePath = "github.com/jobstep/jobstep"

var featureFolders = []string{"attach", "cgroupacct", "filemon", "fsacct", "releaseagent"}

// listedPackage is a package as go list describes it, without its tests.
type listedPackage struct {
	ImportPath, Name, Dir   string
	Standard                bool
	Deps, GoFiles, CgoFiles []string
}

func goList(t *testing.T, args ...string) []listedPackage {
	t.Helper()
	// The test cache cannot see what go list reads, but it sees this walk.
	require.NoError(t, filepath.WalkDir(".", func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Name() == ".git" && entry.IsDir() {
			return fs.SkipDir
		}
		return err
	}))
	cmd := exec.CommandContext(t.Context(), "go", "list", "-e", "-json=ImportPath,Name,Dir,Standard,Deps,GoFiles,CgoFiles")
	cmd.Args = append(cmd.Args, args...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=1") // or files that use cgo are not listed
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%s", &stderr)

	var packages []listedPackage
	for decoder := json.NewDecoder(bytes.NewReader(out)); decoder.More(); {
		var p listedPackage
		require.NoError(t, decoder.Decode(&p))
		packages = append(packages, p)
	}
	return packages
}

func isBeneath(path, root string) bool { return path == root || strings.HasPrefix(path, root+"/") }

// topFolder returns "." for the root package and "" for one of another module.
func topFolder(importPath string) string {
	if importPath == modulePath {
		return "."
	}
	rest, ours := strings.CutPrefix(importPath, modulePath+"/")
	if !ours {
		return ""
	}
	folder, _, _ := strings.Cut(rest, "/")
	return folder
}

// brokenImportRule returns the rule that forbids a package of this module to
// link dep, directly or not, or "" if there is none.
func brokenImportRule(importPath string, dep listedPackage) string {
	from, to := topFolder(importPath), topFolder(dep.ImportPath)
	switch {
	case from == "." && !dep.Standard && to != "internal" && !isBeneath(dep.ImportPath, "golang.org/x/text"):
		return "the root package links only the standard library, internal packages and x/text"
	case isBeneath(dep.ImportPath, "github.com/cilium/ebpf") && from != "examples" && !isBeneath(importPath, modulePath+"/fsacct/taskio"):
		return "only fsacct/taskio, and the examples that use it, link the eBPF library"
	case slices.Contains(featureFolders, from) && slices.Contains(featureFolders, to) && from != to:
		return "feature packages never link each other"
	case (from == "filemon" || from == "fsacct") && isBeneath(dep.ImportPath, "github.com/godbus/dbus"):
		return "filemon and fsacct link no D-Bus"
	case from != "examples" && (to == "examples" || isBeneath(dep.ImportPath, "github.com/prometheus/client_golang")):
		return "only examples link examples or the Prometheus client"
	case isBeneath(dep.ImportPath, "gonum.org/v1/plot") && importPath != modulePath+"/examples/profileplot":
		return "only profileplot links the plotting library"
	}
	return ""
}

func TestImportRules(t *testing.T) {
	packages := goList(t, "-deps", "./...")
	byPath := map[string]listedPackage{}
	for _, p := range packages {
		byPath[p.ImportPath] = p
	}
	require.Contains(t, byPath[modulePath].Deps, "context")
	for _, p := range packages {
		if topFolder(p.ImportPath) == "" {
			continue
		}
		assert.Empty(t, p.CgoFiles, "%s uses cgo", p.ImportPath)
		for _, dep := range p.Deps {
			if rule := brokenImportRule(p.ImportPath, byPath[dep]); rule != "" {
				t.Errorf("%s links %s, but %s", p.ImportPath, dep, rule)
			}
		}
	}
}

func TestImportRulesTellGoodFromBad(t *testing.T) {
	const dbus, client = "github.com/godbus/dbus/v5", "github.com/prometheus/client_golang/prometheus"
	const ebpf = "github.com/cilium/ebpf/asm"
	for _, c := range []struct {
		from, dep string
		allowed   bool
	}{
		{"", modulePath + "/internal/statefile", true},
		{"", modulePath + "/filemon", false},
		{"", "golang.org/x/sys/unix", false},
		{"", "golang.org/x/text/transform", true},
		{"/fsacct/taskio", ebpf, true},
		{"/examples/steprun", ebpf, true},
		{"/fsacct", ebpf, false},
		{"/cgroupacct", ebpf, false},
		{"/attach/slurm", modulePath + "/attach", true},
		{"/releaseagent/cmd/release-agent", modulePath + "/cgroupacct", false},
		{"/cgroupacct", dbus, true},
		{"/filemon", dbus, false},
		{"/fsacct/fsaccttest", dbus, false},
		{"/fsacct", "github.com/prometheus/procfs", true},
		{"/examples/exporter", client, true},
		{"/internal/metrics", client, false},
		{"/examples/profileplot", "gonum.org/v1/plot/vg", true},
		{"/examples/steprun", "gonum.org/v1/plot/vg", false},
		{"/attach", modulePath + "/examples/gatherer", false},
	} {
		rule := brokenImportRule(modulePath+c.from, listedPackage{ImportPath: c.dep})
		assert.Equal(t, c.allowed, rule == "", fmt.Sprint(c))
	}
}

func TestTopLevelFolders(t *testing.T) {
	allowed := append([]string{"docs", "examples", "internal"}, featureFolders...)
	entries, err := os.ReadDir(".")
	require.NoError(t, err)
	for _, entry := range entries {
		// Hidden folders belong to tools: .ci, .git, an editor's.
		if entry.IsDir() && !strings.HasPrefix(entry.Name(), ".") {
			assert.Contains(t, allowed, entry.Name(), "the root package's test files go in internal/testdata")
		}
	}
}
