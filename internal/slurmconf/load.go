// Package slurmconf reads the syntax of slurm.conf and its kin, and the times and
// lists of hosts in their values.
package slurmconf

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

// Limits on one Loader, includes and all.
const (
	maxBytes        = 32 << 20
	maxPairs        = 1 << 20
	maxFiles        = 10_000
	maxIncludeDepth = 32
	maxIncludePath  = 4096
)

// Pair is one Key=Value and the place it came from.
type Pair struct {
	Key, Value string
	File       string
	Line       int
}

// Loader reads files and their includes, and passes on each line's pairs. The
// limits hold for all that one Loader reads.
type Loader struct {
	// Add is given each line that has pairs, in order.
	Add func(line []Pair)
	// ClusterName returns the value so far, for "%c" in an Include.
	ClusterName func() string

	dir                 string        // of the outermost file
	including           []fs.FileInfo // the files being read, outermost first
	bytes, pairs, files int
	depth               int // of Include
}

// LoadFile reads a file, or a pipe that already has a writer.
func (l *Loader) LoadFile(path string) error {
	l.dir = dirPrefix(path)
	return l.loadFile(path)
}

// Load reads text as if it were in the file of that name.
func (l *Loader) Load(name string, r io.Reader) error {
	l.dir = dirPrefix(name)
	return l.load(name, r)
}

func (l *Loader) loadFile(path string) error {
	l.files++
	if l.files > maxFiles {
		return fmt.Errorf("%s: more than %d files in one configuration", path, maxFiles)
	}
	f, info, err := openFile(path, l.depth == 0)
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

// openFile never waits for a pipe's writer, and opens no device but /dev/null.
func openFile(path string, pipeAllowed bool) (*os.File, fs.FileInfo, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, nil, err
	}
	isAllowedPipe := pipeAllowed && info.Mode().Type() == fs.ModeNamedPipe
	switch {
	case info.IsDir():
		return nil, nil, fmt.Errorf("%s is a directory: name each file in it", path)
	case info.Mode().IsRegular(), isAllowedPipe, isNullDevice(info):
		f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
		return f, info, err
	}
	return nil, nil, fmt.Errorf("%s is not a regular file", path)
}

func isNullDevice(info fs.FileInfo) bool {
	null, err := os.Stat(os.DevNull)
	return err == nil && os.SameFile(null, info)
}

func (l *Loader) load(name string, r io.Reader) error {
	data, err := io.ReadAll(io.LimitReader(r, int64(maxBytes-l.bytes)+1))
	if err != nil {
		return fmt.Errorf("reading %s: %w", name, err)
	}
	l.bytes += len(data)
	if l.bytes > maxBytes {
		return fmt.Errorf("%s: the configuration is larger than %d MiB", name, maxBytes>>20)
	}
	text, err := decode(data)
	if err != nil {
		return fmt.Errorf("reading %s: %w", name, err)
	}
	for line := range logicalLines(text) {
		if err := l.loadLine(name, line); err != nil {
			return err
		}
	}
	return nil
}

func (l *Loader) loadLine(name string, line logicalLine) error {
	if path, ok := line.includePath(); ok {
		if err := l.include(name, path); err != nil {
			return fmt.Errorf("%s:%d: Include: %w", name, line.first, err)
		}
		return nil
	}
	record, err := line.pairs(name, maxPairs-l.pairs)
	if err != nil {
		return err
	}
	l.pairs += len(record)
	l.Add(record)
	return nil
}

func (l *Loader) include(from, path string) error {
	if l.depth == maxIncludeDepth {
		return fmt.Errorf("includes are nested more than %d deep", maxIncludeDepth)
	}
	path, err := expandIncludePath(path, l.ClusterName())
	if err != nil {
		return err
	}
	path, err = findInclude(path, l.dir, dirPrefix(from))
	if err != nil {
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
