package cgroupacct

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/jobstep/jobstep"
)

// FeatureSettings is supported if the Conf has no key that would change a limit
// or a figure in Slurm and is ignored here. Otherwise its Detail names each.
const FeatureSettings Feature = "settings"

// ignoredKeys are the keys of Slurm that bear on a step's containment or its
// figures, and that jobstep does not act on.
var ignoredKeys = strings.Fields(`
	MaxRAMPercent MaxSwapPercent MinRAMSpace ConstrainKmemSpace AllowedKmemSpace MaxKmemPercent MinKmemSpace
	AllowedDevicesFile TaskAffinity SignalChildrenProcesses CgroupPlugin CgroupAutomount CgroupReleaseAgentDir
	CgroupSlice CgroupJobIdPaths EnableControllers EnableExtraControllers IgnoreSystemd IgnoreSystemdOnFailure SystemdTimeout
	ProctrackType TaskPlugin TaskPluginParam JobContainerType MemLimitEnforce VSizeFactor KillWait KillOnBadExit OverTimeLimit
	UnkillableStepProgram PropagateResourceLimits PropagateResourceLimitsExcept PropagatePrioProcess
	DefMemPerCPU DefMemPerGPU DefMemPerNode MaxMemPerCPU MaxMemPerNode
	AcctGatherEnergyType AcctGatherInterconnectType AcctGatherNodeFreq ProfileHDF5Dir ProfileHDF5Default`)

// ignoredNodeKeys set CPUs and memory aside for the system, on NodeName lines.
var ignoredNodeKeys = []string{"MemSpecLimit", "CoreSpecCount", "CpuSpecList"}

// settings names the ignored keys of conf, from which s was read.
func (s site) settings(conf *jobstep.Conf, memoryIsV1 bool) Finding {
	var ignored []string
	name := func(setting jobstep.Setting, note string) {
		if setting.Value == "" {
			return
		}
		text := setting.Key + note
		if setting.File != "" {
			text += fmt.Sprintf(" (%s:%d)", setting.File, setting.Line)
		}
		ignored = append(ignored, text)
	}
	nameKey := func(key, note string) {
		setting, _ := conf.Lookup(key)
		name(setting, note)
	}

	if s.constrainRAM != yes {
		nameKey("AllowedRAMSpace", " without ConstrainRAMSpace=yes")
	}
	if s.constrainSwap != yes {
		nameKey("AllowedSwapSpace", " without ConstrainSwapSpace=yes")
		nameKey("MemorySwappiness", " without ConstrainSwapSpace=yes")
	} else if !memoryIsV1 {
		nameKey("MemorySwappiness", " on cgroup v2")
	}
	params, _ := conf.Lookup("JobAcctGatherParams")
	for _, word := range wordsOf(params.Value) {
		if !slices.Contains([]string{"usepss", "noshared", "noshare"}, strings.ToLower(word)) {
			name(params, fmt.Sprintf("=%.40q", word))
		}
	}
	if mount := conf.Get("CgroupMountpoint"); filepath.Clean(mount) != "/sys/fs/cgroup" {
		nameKey("CgroupMountpoint", " except by the release agent")
	}
	for _, key := range ignoredKeys {
		nameKey(key, "")
	}
	nodes := conf.Records("NodeName")
	for _, key := range ignoredNodeKeys {
		for _, node := range nodes {
			if setting, ok := node.Lookup(key); ok {
				name(setting, "")
				break
			}
		}
	}
	// Every key of cgroup.conf bears on us, also a misspelt one or one of a later Slurm.
	for _, setting := range conf.Unread() {
		if filepath.Base(setting.File) == "cgroup.conf" && !isKeyOfOtherPackage(setting.Key) {
			name(setting, "")
		}
	}

	if len(ignored) == 0 {
		return supported(FeatureSettings, "no key is ignored")
	}
	return lacking(FeatureSettings, "ignored: "+strings.Join(ignored, ", "), "have the manager do what these keys ask, where the site relies on them")
}

// isKeyOfOtherPackage is for a site that keeps jobstep's other keys in cgroup.conf.
func isKeyOfOtherPackage(key string) bool {
	return slices.ContainsFunc([]string{"jobacctgather", "acctgather", "profile"},
		func(prefix string) bool { return strings.HasPrefix(strings.ToLower(key), prefix) })
}
