package repocheck

import (
	"encoding/json"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// docPage is a Markdown file, split into its Go blocks and its prose.
type docPage struct {
	path   string
	blocks []goBlock
	prose  string // outside all fences
}

type goBlock struct {
	line int // of its first line of code
	code string
}

var fenceLine = regexp.MustCompile("^\\s*(`{3,}|~{3,})\\s*([^\\s`]*)[^`]*$")

func readDocPage(t *testing.T, path string) docPage {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	page := docPage{path: path}
	fence, isGo := "", false
	for i, line := range strings.SplitAfter(string(data), "\n") {
		m := fenceLine.FindStringSubmatch(line)
		switch {
		case fence == "" && m == nil:
			page.prose += line
		case fence == "":
			fence, isGo = m[1], m[2] == "go"
			if isGo {
				page.blocks = append(page.blocks, goBlock{line: i + 2})
			}
		case m != nil && m[2] == "" && strings.HasPrefix(m[1], fence):
			fence = ""
		case isGo:
			page.blocks[len(page.blocks)-1].code += line
		}
	}
	require.Empty(t, fence, "%s: a code block is never closed", path)
	return page
}

func readDocPages(t *testing.T) []docPage {
	t.Helper()
	var pages []docPage
	for _, pattern := range []string{"*.md", "docs/*.md"} {
		paths, err := filepath.Glob(pattern)
		require.NoError(t, err)
		for _, path := range paths {
			pages = append(pages, readDocPage(t, path))
		}
	}
	require.NotEmpty(t, pages)
	return pages
}

func isInternalPath(importPath string) bool {
	return slices.Contains(strings.Split(importPath, "/"), "internal")
}

// importablePackages returns by name what a user can import from this module and
// from the standard library, in that order.
func importablePackages(t *testing.T) map[string][]listedPackage {
	byName := map[string][]listedPackage{}
	for _, p := range goList(t, "./...", "std") {
		if p.Name != "main" && !isInternalPath(p.ImportPath) && !isBeneath(p.ImportPath, "vendor") {
			byName[p.Name] = append(byName[p.Name], p)
		}
	}
	return byName
}

// declares tells apart packages of one name, such as math/rand and crypto/rand.
func (p listedPackage) declares(symbol string) bool {
	return slices.ContainsFunc(p.GoFiles, func(name string) bool {
		file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(p.Dir, name), nil, 0)
		return err == nil && file.Scope.Lookup(symbol) != nil
	})
}

// importsFor returns import declarations for the packages that file names.
func importsFor(file *ast.File, packages map[string][]listedPackage) string {
	symbols := map[string][]string{}
	ast.Inspect(file, func(n ast.Node) bool {
		if selector, ok := n.(*ast.SelectorExpr); ok {
			if name, ok := selector.X.(*ast.Ident); ok && name.Obj == nil {
				symbols[name.Name] = append(symbols[name.Name], selector.Sel.Name)
			}
		}
		return true
	})
	imports := ""
	for name, used := range symbols {
		candidates := packages[name]
		for i, p := range candidates {
			if i == len(candidates)-1 || !slices.ContainsFunc(used, func(s string) bool { return !p.declares(s) }) {
				imports += fmt.Sprintf("import %q\n", p.ImportPath)
				break
			}
		}
	}
	return imports
}

// asFile returns the block as a Go file whose errors point into the page.
func (b goBlock) asFile(page string, packages map[string][]listedPackage) (string, error) {
	page, err := filepath.Abs(page)
	if err != nil {
		return "", err
	}
	code := fmt.Sprintf("//line %s:%d\n%s", page, b.line, b.code)
	if _, err := parser.ParseFile(token.NewFileSet(), "", code, parser.PackageClauseOnly); err != nil {
		const clause = "package block\n"
		file, err := parser.ParseFile(token.NewFileSet(), "", clause+code, 0)
		if err != nil {
			return "", fmt.Errorf("a block must be a whole file or top-level declarations: %w", err)
		}
		code = clause + importsFor(file, packages) + code
	}
	if strings.Contains(b.code, `"`+modulePath+"/internal/") {
		return "", fmt.Errorf("%s:%d: users cannot import an internal package", page, b.line)
	}
	return code, nil
}

// buildGoBlocks compiles each block as a package of this module that exists only
// in an overlay, so that nothing is written to the checkout.
func buildGoBlocks(t *testing.T, pages ...docPage) error {
	packages, scratch := importablePackages(t), t.TempDir()
	overlay := struct{ Replace map[string]string }{map[string]string{}}
	var targets []string
	for _, page := range pages {
		for _, block := range page.blocks {
			code, err := block.asFile(page.path, packages)
			if err != nil {
				return err
			}
			name := fmt.Sprint("block", len(targets))
			source := filepath.Join(scratch, name+".go")
			require.NoError(t, os.WriteFile(source, []byte(code), 0o600))
			overlay.Replace["docs/"+name+"/block.go"] = source
			targets = append(targets, "./docs/"+name)
		}
	}
	require.NotEmpty(t, targets)
	data, err := json.Marshal(overlay)
	require.NoError(t, err)
	overlayFile := filepath.Join(scratch, "overlay.json")
	require.NoError(t, os.WriteFile(overlayFile, data, 0o600))

	args := append([]string{"build", "-buildvcs=false", "-overlay", overlayFile, "-o", os.DevNull}, targets...)
	if out, err := exec.CommandContext(t.Context(), "go", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, out)
	}
	return nil
}

var (
	inlineCode    = regexp.MustCompile("`[^`\n]*`")
	markdownLink  = regexp.MustCompile(`(?m)(?:\]\(|^ {0,3}\[[^\]^]+\]: )\s*<?([^\s)>]+)`)
	headingLine   = regexp.MustCompile(`(?m)^#{1,6} +(.*?)\s*$`)
	notInAnAnchor = regexp.MustCompile(`[^\pL\pN _-]`)
)

// anchors returns the names that GitHub gives to the page's headings.
func (p docPage) anchors() []string {
	var anchors []string
	seen := map[string]int{}
	for _, m := range headingLine.FindAllStringSubmatch(p.prose, -1) {
		anchor := strings.ReplaceAll(notInAnAnchor.ReplaceAllString(strings.ToLower(m[1]), ""), " ", "-")
		seen[anchor]++
		if seen[anchor] > 1 {
			anchor += fmt.Sprint("-", seen[anchor]-1)
		}
		anchors = append(anchors, anchor)
	}
	return anchors
}

func (p docPage) brokenLinks(t *testing.T) []string {
	var broken []string
	for _, m := range markdownLink.FindAllStringSubmatch(inlineCode.ReplaceAllString(p.prose, ""), -1) {
		link, err := url.Parse(m[1])
		require.NoError(t, err, p.path)
		if link.IsAbs() {
			continue
		}
		target := p.path
		if link.Path != "" {
			target = filepath.Join(filepath.Dir(p.path), link.Path)
		}
		_, err = os.Stat(target)
		hasAnchor := link.Fragment != "" && filepath.Ext(target) == ".md"
		fileIsMissing := err != nil || isBeneath(target, "..")
		if fileIsMissing || (hasAnchor && !slices.Contains(readDocPage(t, target).anchors(), link.Fragment)) {
			broken = append(broken, m[1])
		}
	}
	return broken
}

func TestDocsCompile(t *testing.T) {
	pages := slices.DeleteFunc(readDocPages(t), func(page docPage) bool { return page.path == tutorial })
	if err := buildGoBlocks(t, pages...); err != nil {
		t.Error(err)
	}
}

// Other blocks are given their imports. This one is pasted into an empty file.
func TestReadmesAgentBuildsAsPrinted(t *testing.T) {
	goList(t, "./...") // so that the test cache sees a change of the library
	blocks := readDocPage(t, "README.md").blocks
	require.NotEmpty(t, blocks)
	source := filepath.Join(t.TempDir(), "main.go")
	require.NoError(t, os.WriteFile(source, []byte(blocks[0].code), 0o600))
	output, err := exec.CommandContext(t.Context(), "go", "build", "-o", source+".out", source).CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.FileExists(t, source+".out")
}

func TestDocsLinksResolve(t *testing.T) {
	for _, page := range readDocPages(t) {
		assert.Empty(t, page.brokenLinks(t), "broken links in %s", page.path)
	}
}

func TestDocsChecksFindFaults(t *testing.T) {
	page := func(lines ...string) docPage {
		path := filepath.Join(t.TempDir(), "page.md")
		require.NoError(t, os.WriteFile(path, []byte(strings.Join(lines, "\n")), 0o600))
		return readDocPage(t, path)
	}
	err := buildGoBlocks(t, page(
		"```go", "var _ = jobstep.Missing", "```",
		"```go", "func f(path url.URL) { fmt.Println(path.Host, rand.IntN(2)) }", "```",
		"```go", "// A whole file.", "package main", "func main() { forgotten() }", "```",
		"```sh", "not Go", "```",
	))
	require.Error(t, err)
	faults := regexp.MustCompile(`page\.md:\d+`).FindAllString(err.Error(), -1)
	assert.ElementsMatch(t, []string{"page.md:2", "page.md:10"}, faults, "%v", err)

	_, err = goBlock{7, "x := 1"}.asFile("page.md", nil)
	assert.ErrorContains(t, err, "page.md:7")

	assert.Equal(t, []string{"gone.md", "#gone", "gone.go"}, page(
		"# The `Close` call", "[a](page.md#the-close-call) [b](gone.md) [c](#gone) [d](https://example.org/x) `f[T](x)`",
		"[e]: gone.go",
	).brokenLinks(t))
}
