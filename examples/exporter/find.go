package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/jobstep/jobstep"
)

const maxDepth = 64

var (
	uidDir   = regexp.MustCompile(`^uid_([0-9]+)$`)
	scopeDir = regexp.MustCompile(`(^|_)slurmstepd\.scope$`)
	// Slurm 26.05 names a job's directory by an opaque id, its SLUID.
	scopeJobDir = regexp.MustCompile(`^(job_[0-9]+|s[0-9A-Z]{13})$`)
)

// job is a job's cgroup in one hierarchy. On v1 its memory and its CPU time are
// two of these, perhaps in trees with different paths.
type job struct {
	id, uid     string
	mount, tree string // tree is the path from mount to the manager's directory
	dir         string
}

// search is one look for every job on the node.
type search struct {
	trusted  []uint32
	jobs     []job
	problems []error
}

func findJobs(opts options) ([]job, []error) {
	s := search{trusted: opts.trusted}
	root := filepath.Clean(opts.sysroot + "/sys/fs/cgroup")
	for _, mount := range mounts(root) {
		s.walk(mount, "/", 0)
	}
	return s.jobs, s.problems
}

// mounts returns the hierarchies that may have figures, each under one of its names.
func mounts(root string) (found []string) {
	var seen []fs.FileInfo
	for _, name := range []string{"memory", "cpuacct", "cpu,cpuacct", "unified", "cpu", "pids", "blkio", "hugetlb"} {
		info, err := os.Stat(filepath.Join(root, name))
		isSame := func(other fs.FileInfo) bool { return os.SameFile(info, other) }
		if err == nil && !slices.ContainsFunc(seen, isSame) {
			seen = append(seen, info)
			found = append(found, filepath.Join(root, name))
		}
	}
	if _, err := os.Stat(filepath.Join(root, "cgroup.controllers")); err == nil || found == nil {
		return []string{root} // v2
	}
	return found
}

// walk looks for jobs at and below tree. It enters neither a job nor a cgroup
// that was handed to an untrusted user: there, anyone may choose the names.
func (s *search) walk(mount, tree string, depth int) {
	dir := filepath.Join(mount, tree)
	info, err := os.Stat(dir)
	if err != nil {
		s.note(err)
		return
	}
	if depth > 0 && !slices.Contains(s.trusted, info.Sys().(*syscall.Stat_t).Uid) {
		return
	}
	if depth > maxDepth {
		s.note(fmt.Errorf("%s is more than %d levels deep, and is not searched", dir, maxDepth))
		return
	}
	isScope := scopeDir.MatchString(filepath.Base(tree))
	for _, name := range s.subdirs(dir) {
		child, uid := filepath.Join(dir, name), uidDir.FindStringSubmatch(name)
		switch {
		case isScope:
			if scopeJobDir.MatchString(name) {
				s.jobs = append(s.jobs, job{strings.TrimPrefix(name, "job_"), "", mount, tree, child})
			}
		case uid != nil:
			for _, name := range s.subdirs(child) {
				id, isJob := strings.CutPrefix(name, "job_")
				if _, err := jobstep.NewStepID(id, "0"); isJob && err == nil {
					s.jobs = append(s.jobs, job{id, uid[1], mount, tree, filepath.Join(child, name)})
				}
			}
		default:
			s.walk(mount, filepath.Join(tree, name), depth+1)
		}
	}
}

func (s *search) subdirs(dir string) (names []string) {
	entries, err := os.ReadDir(dir)
	s.note(err)
	for _, entry := range entries {
		if entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return slices.Compact(names) // a listing is no snapshot, and a repeat would fail the scrape
}

func (s *search) note(err error) {
	if err != nil && !isGone(err) {
		s.problems = append(s.problems, err)
	}
}

// isGone reports whether err comes of a cgroup's removal, as when a job ends.
func isGone(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENODEV)
}
