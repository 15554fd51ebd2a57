package systemd

import (
	"bytes"
	"fmt"
	"math"
	"reflect"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/kerneltext"
)

// limitFiles are the limits that systemd can put on a unit, by v1 controller.
// Weights and protections are left out: they cap nothing.
var limitFiles = []struct {
	controller string
	v1, v2     []string
}{
	{"memory", []string{"memory.limit_in_bytes"}, []string{"memory.max", "memory.high", "memory.swap.max", "memory.zswap.max"}},
	{"cpu", []string{"cpu.cfs_quota_us"}, []string{"cpu.max", cgroupfs.CPUsFile, cgroupfs.MemsFile}},
	{"blkio", []string{
		"blkio.throttle.read_bps_device", "blkio.throttle.write_bps_device",
		"blkio.throttle.read_iops_device", "blkio.throttle.write_iops_device",
	}, []string{"io.max"}},
	{controller: "devices"},
	{controller: "pids"}, // see tasksMaxOf
}

// isLimit reports whether the content of one of the limitFiles caps anything.
func isLimit(content string) bool {
	words := strings.Fields(content)
	if len(words) == 0 || words[0] == "max" || words[0] == "-1" {
		return false
	}
	n, err := strconv.ParseUint(words[0], 10, 64)
	return err != nil || n <= math.MaxInt64/2 // v1 spells "none" as a huge number
}

// confinement returns a setting that confines a unit without showing in its
// cgroup's files, or "".
func confinement(properties map[string]any) string {
	if policy, ok := properties["DevicePolicy"].(string); ok && policy != "auto" {
		return "DevicePolicy"
	}
	if limit, ok := properties["RuntimeMaxUSec"].(uint64); ok && limit != math.MaxUint64 {
		return "RuntimeMaxSec"
	}
	isList := func(value any) bool {
		list := reflect.ValueOf(value)
		return list.Kind() == reflect.Slice && list.Len() > 0
	}
	for _, name := range []string{"DeviceAllow", "IPAddressDeny", "IPIngressFilterPath", "IPEgressFilterPath", "SocketBindDeny", "BPFProgram"} {
		if isList(properties[name]) {
			return name
		}
	}
	if pair, ok := properties["RestrictNetworkInterfaces"].([]any); ok && len(pair) == 2 && isList(pair[1]) {
		return "RestrictNetworkInterfaces"
	}
	return ""
}

func (h systemdHost) hierarchyOf(controller string) *cgroupfs.Hierarchy {
	if h.memory.V2 {
		return h.memory
	}
	return h.mounts.V1(h.sys, controller)
}

func wouldEscape(what string) error {
	return failure.Mendable{Problem: "its jobs would escape " + what}
}

// checkNoLimits refuses a move that would shed a limit.
func (h systemdHost) checkNoLimits(p place, m move) error {
	for _, files := range limitFiles {
		in, names := h.hierarchyOf(files.controller), files.v1
		if in == nil {
			continue
		}
		if in.V2 {
			names = files.v2
		}
		if h.wasPlacedByOthers(in, p) {
			return wouldEscape("the cgroup that something other than systemd has put it in, under " + in.Mount)
		}
		for _, u := range m.leaves {
			for _, name := range names {
				content, err := h.sys.ReadFile(in.Mount + u.path + "/" + name)
				if cgroupfs.IgnoreGone(err) != nil {
					return err
				}
				if isLimit(string(content)) {
					return wouldEscape(fmt.Sprintf("the %s of %s", name, u.name))
				}
			}
		}
	}
	for _, u := range m.leaves {
		if !h.units.reaches(u) {
			continue
		}
		properties, err := h.units.properties(u)
		if err != nil {
			return err
		}
		if name := confinement(properties); name != "" {
			return wouldEscape(fmt.Sprintf("the %s= of %s", name, u.name))
		}
	}
	return nil
}

// tasksMaxOf returns the task limit for a scope to take along. Nearly every unit
// has one, so only a limit below the default counts as meant for this unit.
func (h systemdHost) tasksMaxOf(m move) (uint64, error) {
	lowest := uint64(math.MaxUint64)
	in := h.hierarchyOf("pids")
	if in == nil {
		return lowest, nil
	}
	usual, err := h.units.defaultTasksMax(m.manager)
	if err != nil {
		return 0, err
	}
	for _, u := range m.leaves {
		content, err := h.sys.ReadFile(in.Mount + u.path + "/pids.max")
		if cgroupfs.IgnoreGone(err) != nil {
			return 0, err
		}
		limit, isNumber := kerneltext.ParseUint(bytes.TrimSpace(content))
		if !isNumber {
			continue // "max", or no such file
		}
		if limit < usual {
			return 0, wouldEscape("the pids.max of " + u.name)
		}
		lowest = min(lowest, limit)
	}
	return lowest, nil
}
