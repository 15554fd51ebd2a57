package spawn

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// On cgroup v1 a single thread can change cgroups. The forking thread enters the
// task's, forks, and goes home again.

// openHomes opens the "tasks" files of the cgroups that the thread is in. It
// does so first, so that the thread never enters a cgroup that it cannot leave.
func openHomes(v1 []Cgroup) ([]*os.File, error) {
	if len(v1) == 0 {
		return nil, nil
	}
	table, err := os.ReadFile("/proc/thread-self/cgroup")
	if err != nil {
		return nil, err
	}
	var homes []*os.File
	for _, c := range v1 {
		dir, ok := homeIn(c, string(table))
		if !ok {
			return homes, unsupported("the process's own cgroup is not mounted on " + c.Mount)
		}
		tasks, err := os.OpenFile(dir+"/tasks", os.O_WRONLY, 0)
		if err != nil {
			return homes, err
		}
		homes = append(homes, tasks)
	}
	return homes, nil
}

// homeIn returns the directory that a table of "id:controllers:path" lines names
// in the hierarchy of c. ok is false if that lies outside the mount.
func homeIn(c Cgroup, table string) (dir string, ok bool) {
	for line := range strings.Lines(table) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
		if len(fields) < 3 {
			continue
		}
		controller, _, _ := strings.Cut(fields[1], ",")
		if !slices.Contains(c.Options, controller) {
			continue
		}
		below, inside := strings.CutPrefix(fields[2]+"/", strings.TrimSuffix(c.Root, "/")+"/")
		climbs := slices.Contains(strings.Split(below, "/"), "..")
		return filepath.Join(c.Mount, below), inside && !climbs
	}
	return "", false
}

// isNoWayBack reports whether an error of openHomes rules a visit out.
func isNoWayBack(err error) bool {
	return errors.Is(err, os.ErrPermission) || errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.EROFS)
}

func visit(v1 []Cgroup) error {
	for _, c := range v1 {
		if err := writeFile(c.Dir+"/tasks", "0"); err != nil {
			return err
		}
	}
	return nil
}

func leave(homes []*os.File) error {
	var errs []error
	for _, home := range homes {
		_, err := home.WriteString("0")
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func closeAll(files []*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}
