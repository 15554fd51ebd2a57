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
)

// Limits on one call of LoadConf or ParseConf, includes and all.
const (
	maxConfBytes    = 32 << 20
	maxConfSettings = 1 << 20
	maxConfFiles    = 10_000
	maxIncludeDepth = 32
)

// LoadConf reads files in order into one Conf, such as a site's slurm.conf,
// cgroup.conf and acct_gather.conf. With no paths it returns an empty Conf.
//
// A relative Include is looked for in the directory of the file given here and
// then beside the file that includes it; "%c" in it is the ClusterName in lower
// case. Include cycles are refused, as is input past 32 MiB, 1,048,576 pairs,
// 10,000 files or 32 levels of Include. Errors give the file and line.
func LoadConf(paths ...string) (*Conf, error) {
	var l confLoader
	for _, path := range paths {
		l.dir = filepath.Dir(path)
		if err := l.loadFile(path); err != nil {
			return nil, fmt.Errorf("jobstep: %w", err)
		}
	}
	return &l.conf, nil
}

// ParseConf is [LoadConf] for text that is not in a file. The name stands in
// errors, and its directory is where a relative Include is looked for.
func ParseConf(name string, r io.Reader) (*Conf, error) {
	l := confLoader{dir: filepath.Dir(name)}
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
}

func (l *confLoader) loadFile(path string) error {
	if l.files++; l.files > maxConfFiles {
		return fmt.Errorf("%s: more than %d files in one configuration", path, maxConfFiles)
	}
	if len(l.including) > maxIncludeDepth {
		return fmt.Errorf("%s: includes are nested more than %d deep", path, maxIncludeDepth)
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if slices.ContainsFunc(l.including, func(outer fs.FileInfo) bool { return os.SameFile(outer, info) }) {
		return fmt.Errorf("include cycle: %s is already being read", path)
	}
	l.including = append(l.including, info)
	defer func() { l.including = l.including[:len(l.including)-1] }()
	return l.load(path, f)
}

func (l *confLoader) load(name string, r io.Reader) error {
	data, err := io.ReadAll(io.LimitReader(r, int64(maxConfBytes-l.bytes)+1))
	if err != nil {
		return err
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
	if path == "" {
		return errors.New("no file is named")
	}
	if strings.Contains(path, "%c") {
		cluster := l.conf.Get("ClusterName")
		if cluster == "" {
			return errors.New("%c needs ClusterName to be set first")
		}
		if len(path) > maxPathLength || len(cluster) > maxPathLength {
			return fmt.Errorf("the path is longer than %d bytes", maxPathLength)
		}
		path = strings.ReplaceAll(path, "%c", strings.ToLower(cluster))
	}
	if len(path) > maxPathLength {
		return fmt.Errorf("the path is longer than %d bytes", maxPathLength)
	}
	if filepath.IsAbs(path) {
		return l.loadFile(path)
	}
	found := filepath.Join(l.dir, path)
	if _, err := os.Stat(found); errors.Is(err, fs.ErrNotExist) {
		found = filepath.Join(filepath.Dir(from), path)
	}
	return l.loadFile(found)
}

const maxPathLength = 4096
