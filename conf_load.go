package jobstep

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// Limits on one call of LoadConf or ParseConf, includes and all.
const (
	maxConfBytes    = 32 << 20
	maxConfSettings = 1 << 20
	maxConfFiles    = 10_000
	maxIncludeDepth = 32
	maxIncludePath  = 4096
)

// LoadConf reads files in order into one Conf, such as a site's slurm.conf,
// cgroup.conf and acct_gather.conf. With no paths it returns an empty Conf.
//
// A relative Include is looked for in the directory of the file given here and
// then beside the file that includes it; "%c" in it is the ClusterName in lower
// case. Include cycles are refused, as is input past 32 MiB, 1,048,576 pairs,
// 10,000 files or 32 levels of Include. Errors give the file and line.
//
// A path given here may be a pipe that already has a writer, as a shell's <(...)
// has. An Include must name a regular file, so that it cannot block.
func LoadConf(paths ...string) (*Conf, error) {
	var l confLoader
	for _, path := range paths {
		l.dir = dirPrefix(path)
		if err := l.loadFile(path); err != nil {
			return nil, fmt.Errorf("jobstep: %w", err)
		}
	}
	return &l.conf, nil
}

// ParseConf is [LoadConf] for text that is not in a file. The name stands in
// errors, and its directory is where a relative Include is looked for.
func ParseConf(name string, r io.Reader) (*Conf, error) {
	l := confLoader{dir: dirPrefix(name)}
	if err := l.load(name, r); err != nil {
		return nil, fmt.Errorf("jobstep: %w", err)
	}
	return &l.conf, nil
}

type confLoader struct {
	conf                   Conf
	dir                    string        // of the outermost file
	including              []fs.FileInfo // the files being read, outermost first
	bytes, settings, files int
	depth                  int // of Include
}

func (l *confLoader) loadFile(path string) error {
	if l.files++; l.files > maxConfFiles {
		return fmt.Errorf("%s: more than %d files in one configuration", path, maxConfFiles)
	}
	f, info, err := openConfFile(path, l.depth == 0)
	if err != nil {
		return err
	}
	defer f.Close()
	if slices.ContainsFunc(l.including, func(outer fs.FileInfo) bool { return os.SameFile(outer, info) }) {
		return fmt.Errorf("include cycle: %s is already being read", path)
	}
	l.including = append(l.including, info)
	defer func() { l.including = l.including[:len(l.including)-1] }()
	before := l.bytes
	if err := l.load(path, f); err != nil {
		return err
	}
	if info.Mode().Type() == fs.ModeNamedPipe && l.bytes == before {
		return fmt.Errorf("%s is a pipe to which nothing was written", path)
	}
	return nil
}

// openConfFile never waits for a pipe's writer, and opens no device but /dev/null.
func openConfFile(path string, pipeAllowed bool) (*os.File, fs.FileInfo, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, nil, err
	}
	switch {
	case info.IsDir():
		return nil, nil, fmt.Errorf("%s is a directory: name each file in it", path)
	case info.Mode().IsRegular(), info.Mode().Type() == fs.ModeNamedPipe && pipeAllowed, isNullDevice(info):
		f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
		return f, info, err
	}
	return nil, nil, fmt.Errorf("%s is not a regular file", path)
}

func isNullDevice(info fs.FileInfo) bool {
	null, err := os.Stat(os.DevNull)
	return err == nil && os.SameFile(null, info)
}

func (l *confLoader) load(name string, r io.Reader) error {
	data, err := io.ReadAll(io.LimitReader(r, int64(maxConfBytes-l.bytes)+1))
	if err != nil {
		return fmt.Errorf("reading %s: %w", name, err)
	}
	if l.bytes += len(data); l.bytes > maxConfBytes {
		return fmt.Errorf("%s: the configuration is larger than %d MiB", name, maxConfBytes>>20)
	}
	for line := range confLines(decodeConfText(data)) {
		if err := l.loadLine(name, line); err != nil {
			return err
		}
	}
	return nil
}

func (l *confLoader) loadLine(name string, line confLine) error {
	if path, ok := line.includePath(); ok {
		if err := l.include(name, path); err != nil {
			return fmt.Errorf("%s:%d: Include: %w", name, line.first, err)
		}
		return nil
	}
	record, err := line.pairs(name, maxConfSettings-l.settings)
	if err != nil {
		return err
	}
	l.settings += len(record)
	l.conf.add(record)
	return nil
}

func (l *confLoader) include(from, path string) error {
	if l.depth == maxIncludeDepth {
		return fmt.Errorf("includes are nested more than %d deep", maxIncludeDepth)
	}
	path, err := expandIncludePath(path, l.conf.Get("ClusterName"))
	if err != nil {
		return err
	}
	if path, err = findInclude(path, l.dir, dirPrefix(from)); err != nil {
		return err
	}
	l.depth++
	defer func() { l.depth-- }()
	return l.loadFile(path)
}

func expandIncludePath(path, cluster string) (string, error) {
	uses := strings.Count(path, "%c")
	switch {
	case path == "":
		return "", errors.New("no file is named")
	case uses > 0 && cluster == "":
		return "", errors.New("%c needs ClusterName to be set first")
	case len(path) > maxIncludePath || int64(uses)*int64(len(cluster)) > maxIncludePath:
		return "", fmt.Errorf("the path is longer than %d bytes", maxIncludePath)
	}
	if uses > 0 {
		path = strings.ReplaceAll(path, "%c", strings.ToLower(cluster))
	}
	return path, nil
}

// findInclude tries both places, since Slurm 22.05 looks beside the including
// file and 24.11 beside slurm.conf.
func findInclude(path, outermostDir, includingDir string) (string, error) {
	candidates := []string{path}
	if !filepath.IsAbs(path) {
		candidates = slices.Compact([]string{outermostDir + path, includingDir + path})
	}
	for _, candidate := range candidates {
		if _, err := os.Stat(candidate); !errors.Is(err, fs.ErrNotExist) {
			return candidate, nil
		}
	}
	hint := ""
	if strings.ContainsAny(path, "*?[") {
		hint = " (as in Slurm, wildcards are not expanded: name each file)"
	}
	return "", fmt.Errorf("%s: %w%s", strings.Join(candidates, " or "), fs.ErrNotExist, hint)
}

// dirPrefix returns path up to its last slash. Unlike filepath.Dir and Join it
// leaves ".." to the kernel, which knows where a symbolic link leads.
func dirPrefix(path string) string {
	dir, _ := filepath.Split(path)
	return dir
}
