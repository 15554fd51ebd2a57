package cgroupacct

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/jobstep/jobstep"
)

// FeatureSiteLimits is supported unless a Constrain key of cgroup.conf asks for what
// the host lacks, so that a step with an [Allocation] would be refused.
const FeatureSiteLimits Feature = "site_limits"

// FeatureSettings is supported if the Conf has no key that would change a limit
// or a figure in Slurm and is ignored here. Otherwise its Detail names each.
const FeatureSettings Feature = "settings"

// ignoredKeys are the keys of Slurm that bear on a step's containment or its
// figures, and that jobstep does not act on.
var ignoredKeys = strings.Fields(`
	ConstrainKmemSpace AllowedKmemSpace MaxKmemPercent MinKmemSpace
	AllowedDevicesFile TaskAffinity SignalChildrenProcesses CgroupPlugin CgroupAutomount CgroupReleaseAgentDir
	CgroupSlice CgroupJobIdPaths EnableControllers EnableExtraControllers IgnoreSystemd IgnoreSystemdOnFailure SystemdTimeout
	ProctrackType TaskPluginParam MemLimitEnforce VSizeFactor KillWait KillOnBadExit OverTimeLimit
	UnkillableStepProgram PropagateResourceLimits PropagateResourceLimitsExcept PropagatePrioProcess
	DefMemPerCPU DefMemPerGPU DefMemPerNode MaxMemPerCPU MaxMemPerNode DefCpuPerGPU MaxTasksPerNode
	GresTypes AutoDetect AllowSpecResourcesUsage CpuFreqDef LaunchParameters UsePAM WaitTime JobFileAppend
	AccountingStorageTRES AcctGatherEnergyType AcctGatherInterconnectType AcctGatherNodeFreq ProfileHDF5Dir ProfileHDF5Default`)

// ignoredLineKeys are the like on lines that describe an object, by the line's first key.
// They steer what a scheduler grants, which reaches us as an [Allocation] or a wall
// time. File is that of a device in gres.conf.
var ignoredLineKeys = []struct{ line, keys string }{
	{"NodeName", "MemSpecLimit CoreSpecCount CpuSpecList CpuBind Gres RestrictedCoresPerGPU File AutoDetect"},
	{"Name", "File"},
	{"PartitionName", `DefaultTime MaxTime OverTimeLimit GraceTime CpuBind MaxCPUsPerNode DefCpuPerGPU
		DefMemPerCPU DefMemPerGPU DefMemPerNode MaxMemPerCPU MaxMemPerNode`},
}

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
	nameWords := func(key string, honoured ...string) {
		setting, _ := conf.Lookup(key)
		for _, word := range wordsOf(setting.Value) {
			if !slices.Contains(honoured, strings.ToLower(word)) {
				name(setting, fmt.Sprintf("=%.40q", word))
			}
		}
	}

	for _, setting := range overruledKeys(conf) {
		name(setting, " without task/cgroup in TaskPlugin")
	}
	if s.constrainRAM != yes {
		nameKey("AllowedRAMSpace", " without ConstrainRAMSpace=yes")
	} else if s.ramPercent > 100 && !memoryIsV1 {
		nameKey("AllowedRAMSpace", "'s throttling between the allocation and the limit")
	}
	if s.constrainRAM != yes && s.constrainSwap != yes {
		nameKey("MaxRAMPercent", " without ConstrainRAMSpace=yes")
		nameKey("MinRAMSpace", " without ConstrainRAMSpace=yes")
	}
	if s.constrainSwap != yes {
		nameKey("AllowedSwapSpace", " without ConstrainSwapSpace=yes")
		nameKey("MaxSwapPercent", " without ConstrainSwapSpace=yes")
		nameKey("MemorySwappiness", " without ConstrainSwapSpace=yes")
	} else if !memoryIsV1 {
		nameKey("MemorySwappiness", " on cgroup v2")
	}
	nameWords("JobAcctGatherParams", "usepss", "noshared", "noshare")
	nameWords("TaskPlugin", "task/cgroup", "cgroup", "task/none", "none")
	nameWords("JobContainerType", "job_container/tmpfs", "tmpfs", "job_container/none", "none")
	nameWords("NamespaceType", "namespace/tmpfs", "tmpfs", "namespace/none", "none")
	if mount := conf.Get("CgroupMountpoint"); filepath.Clean(mount) != "/sys/fs/cgroup" {
		nameKey("CgroupMountpoint", " except by the release agent")
	}
	for _, key := range ignoredKeys {
		nameKey(key, "")
	}
	heedsMemSpecLimit := s.unreserved > 0 && (s.constrainRAM == yes || s.constrainSwap == yes)
	for _, kind := range ignoredLineKeys {
		lines := conf.Records(kind.line)
		for _, key := range strings.Fields(kind.keys) {
			if key != "MemSpecLimit" || !heedsMemSpecLimit {
				name(firstSetting(lines, key), "")
			}
		}
	}
	for _, setting := range unknownKeys(conf) {
		if likely := likelyKey(setting.Key); likely != "" {
			name(setting, ", perhaps for "+likely)
		} else {
			name(setting, "")
		}
	}

	if len(ignored) == 0 {
		return supported(FeatureSettings, "no key is ignored")
	}
	return lacking(FeatureSettings, "ignored: "+strings.Join(ignored, ", "), "have the manager do what these keys ask, where the site relies on them")
}

// firstSetting returns the zero Setting if none of the lines has the key.
func firstSetting(lines []jobstep.Record, key string) jobstep.Setting {
	for _, line := range lines {
		if setting, ok := line.Lookup(key); ok {
			return setting
		}
	}
	return jobstep.Setting{}
}

// limitsOn says whether a host with those findings can do what the Constrain keys ask.
func (s site) limitsOn(host Findings, refusesMemoryLimits bool) Finding {
	var unmet []string
	need := func(key string, a answer, feature Feature) {
		if !host.Supports(FeatureDelegation) {
			feature = FeatureDelegation
		}
		if a == yes && !host.Supports(feature) {
			unmet = append(unmet, fmt.Sprintf("%s needs %s", key, feature))
		}
	}
	memory := FeatureMemory
	if refusesMemoryLimits {
		memory = FeatureHugePages
	}
	need("ConstrainRAMSpace", s.constrainRAM, memory)
	need("ConstrainSwapSpace", s.constrainSwap, memory)
	need("ConstrainCores", s.constrainCores, FeatureCpuset)
	need("ConstrainDevices", s.constrainDevices, FeatureDevices)
	switch {
	case len(unmet) > 0:
		return lacking(FeatureSiteLimits, "steps are refused: "+strings.Join(unmet, ", "), "mend those findings, or set those keys to no")
	case s.constrains():
		return supported(FeatureSiteLimits, "cgroups enforce the Constrain keys, and measure the steps whatever JobAcctGatherType says")
	}
	return supported(FeatureSiteLimits, "no Constrain key is in force")
}
