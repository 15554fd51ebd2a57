package cgroupacct

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
	"github.com/jobstep/jobstep/cgroupacct/internal/survey"
	"github.com/jobstep/jobstep/cgroupacct/internal/systemd"
)

// Feature is something that a host may lack. Later versions may add more.
type Feature string

// The features, in the order in which [Check] reports them.
const (
	// FeatureLayout is a mounted cgroup hierarchy. Where it is supported, its
	// Detail is "v1", "v2" or "hybrid".
	FeatureLayout Feature = "layout"
	// FeatureDelegation is the right to make cgroups at the prefix. It is
	// supported where [Open] would succeed.
	FeatureDelegation Feature = "delegation"
	FeatureMemory     Feature = "memory"     // the memory metrics and limit
	FeaturePeak       Feature = "peak"       // a MemoryPeak that the kernel tracks
	FeatureSwap       Feature = "swap"       // MemorySwap and the swap limit
	FeatureOOMKills   Feature = "oom_kills"  // OOMKills
	FeatureCPUTime    Feature = "cpu_time"   // CPUUser and CPUSystem
	FeatureCpuset     Feature = "cpuset"     // Limits.CPUs and MemoryNodes
	FeatureFreeze     Feature = "freeze"     // Step.Suspend, and signals that miss no forking process
	FeatureKill       Feature = "kill"       // cgroup.kill
	FeatureClone3     Feature = "clone3"     // a start inside a v2 cgroup without ptrace
	FeatureCPUQuota   Feature = "cpu_quota"  // Limits.CPUQuota
	FeaturePids       Feature = "pids"       // Limits.Pids
	FeatureHugePages  Feature = "huge_pages" // Limits.HugePages
	FeatureDevices    Feature = "devices"    // Limits.AllowDevices and DenyDevices
)

// Finding says whether a host has one feature. Its JSON form is stable, but the
// wording of Detail and Remedy is for people and may change.
type Finding struct {
	Feature   Feature `json:"feature"`
	Supported bool    `json:"supported"`
	// Detail is what was found, or what follows from the lack.
	Detail string `json:"detail"`
	// Remedy says how to get a feature that is not supported.
	Remedy string `json:"remedy,omitempty"`
}

// String returns a line, and a second one for a remedy.
func (f Finding) String() string {
	verdict := "no"
	if f.Supported {
		verdict = "yes"
	}
	text := fmt.Sprintf("%-11s %-4s %s", f.Feature, verdict, f.Detail)
	if f.Remedy != "" {
		text += fmt.Sprintf("\n%17sto mend: %s", "", f.Remedy)
	}
	return text
}

// Findings has one [Finding] for each [Feature].
type Findings []Finding

// Supports reports whether the host has a feature.
func (fs Findings) Supports(feature Feature) bool {
	return slices.ContainsFunc(fs, func(f Finding) bool { return f.Feature == feature && f.Supported })
}

// String returns a table, without a final newline.
func (fs Findings) String() string {
	lines := make([]string, len(fs))
	for i, f := range fs {
		lines[i] = f.String()
	}
	return strings.Join(lines, "\n")
}

// Check says what [CgroupPlugin] would get on this host, and how to mend what it
// would lack. conf may be nil. The error is for a bad configuration or the end
// of ctx; a poor host is none. Where [FeatureDelegation] is not supported, the
// other findings tell what the kernel offers.
//
// It makes the prefix to prove that it can, and then undoes that. It finds out
// whether a [Config.SystemdScope] could be had, but asks for none.
func Check(ctx context.Context, cfg Config, conf *jobstep.Conf) (Findings, error) {
	cfg, err := cfg.with(conf)
	var s examiner
	if err == nil {
		s.Survey, err = survey.Host(ctx, cfg.forHierarchy())
	}
	if err != nil {
		return nil, fmt.Errorf("cgroupacct: check: %w", err)
	}
	findings := Findings{
		s.layout(), s.delegation(), s.memoryAccounting(), s.peak(), s.swap(), s.oomKills(),
		s.cpuTime(), s.cpusets(), s.freezing(), s.killing(), s.clone3(),
		s.limit(FeatureCPUQuota, "cpu"), s.limit(FeaturePids, "pids"), s.hugePages(), s.limit(FeatureDevices, "devices"),
	}
	return append(findings, cfg.site.limitsOn(findings, s.refusesMemoryLimits()), cfg.site.settings(conf, s.Mounts.V1(s.Sys, "memory") != nil)), nil
}

// examiner draws findings from what was seen of the host.
type examiner struct{ *survey.Survey }

func supported(feature Feature, detail string) Finding { return Finding{feature, true, detail, ""} }

func lacking(feature Feature, detail, remedy string) Finding {
	return Finding{feature, false, detail, remedy}
}

func unknown(feature Feature) Finding {
	return lacking(feature, "unknown, for want of a cgroup to look at", "mend delegation and memory, then check again")
}

// lacksInnerCgroup reports whether only the root of a v2 hierarchy was seen.
func (s examiner) lacksInnerCgroup() bool {
	return s.Freezer != nil && s.Freezer.V2 && s.Freezer.Dir == s.Freezer.Mount
}

func (s examiner) layout() Finding {
	// Not memory alone: a hybrid host may have had that controller disabled.
	hasV1 := slices.ContainsFunc([]string{"memory", "cpuacct", "cpuset", "freezer"},
		func(controller string) bool { return s.Mounts.V1(s.Sys, controller) != nil })
	switch hasV2 := s.Mounts.V2(s.Sys) != nil; {
	case hasV1 && hasV2:
		return supported(FeatureLayout, "hybrid")
	case hasV1:
		return supported(FeatureLayout, "v1")
	case hasV2:
		return supported(FeatureLayout, "v2")
	}
	return lacking(FeatureLayout, "no cgroup hierarchy is mounted", "mount -t cgroup2 cgroup2 /sys/fs/cgroup")
}

// oneLine is for the text of joined errors.
func oneLine(text string) string { return strings.ReplaceAll(text, "\n", ", ") }

func (s examiner) delegation() Finding {
	finding := s.rightToPrefix()
	if blkio, isUnsteady := s.Right.Unsteady["blkio"]; isUnsteady && finding.Supported {
		finding.Detail += "; disk I/O is not measured: " + blkio.Error()
	}
	return finding
}

func (s examiner) rightToPrefix() Finding {
	if m, ok := errors.AsType[failure.Mendable](s.Refusal); ok {
		return lacking(FeatureDelegation, oneLine(m.Problem), m.Remedy)
	}
	switch {
	case s.Refusal != nil:
		return lacking(FeatureDelegation, oneLine(s.Refusal.Error()), "remove that cause; until then jobacct_gather/linux measures through /proc")
	case s.Right.Scope != nil:
		return supported(FeatureDelegation, "systemd will be asked for a scope in "+s.Right.Scope.Slice())
	case s.Right.Unit != "":
		return supported(FeatureDelegation, s.Prefix+", which systemd has delegated with "+s.Right.Unit)
	case s.Right.Unmanaged:
		return supported(FeatureDelegation, s.Prefix+", outside systemd's units and their limits")
	}
	return supported(FeatureDelegation, s.Prefix)
}

func (s examiner) memoryAccounting() Finding {
	if s.Memory.Has("memory.stat") || s.Memory.Lists("cgroup.controllers", "memory") {
		return supported(FeatureMemory, "the memory controller of "+s.Memory.Mount)
	}
	return lacking(FeatureMemory, "there is no memory controller, so no cgroup accounting",
		"boot with cgroup_enable=memory and without cgroup_disable=memory; in a container, have it handed down")
}

// ofMemory is for what shows only in a cgroup that has the memory controller.
func (s examiner) ofMemory(feature Feature, found bool, source, loss, remedy string) Finding {
	switch {
	case !s.Memory.Has("memory.current") && !s.Memory.Has("memory.usage_in_bytes"):
		return unknown(feature)
	case found:
		return supported(feature, source)
	}
	return lacking(feature, loss, remedy)
}

func (s examiner) peak() Finding {
	file := s.Memory.Either("memory.max_usage_in_bytes", "memory.peak")
	return s.ofMemory(FeaturePeak, s.Memory.Has(file), file,
		"the peak is the highest sample, and may be too low", "use Linux 5.19 or later")
}

func (s examiner) swap() Finding {
	file := s.Memory.Either("memory.memsw.limit_in_bytes", "memory.swap.current")
	return s.ofMemory(FeatureSwap, s.Memory.Has(file), file,
		"swap is neither measured nor limited", "boot with swapaccount=1, on a kernel built with CONFIG_SWAP")
}

func (s examiner) oomKills() Finding {
	file := s.Memory.Either("memory.oom_control", "memory.events")
	return s.ofMemory(FeatureOOMKills, s.Memory.Lists(file, "oom_kill"), file,
		"OOM kills are not counted", "use Linux 4.13 or later")
}

func (s examiner) cpuTime() Finding {
	if file := s.CPU.Either("cpuacct.stat", "cpu.stat"); s.CPU.Has(file) {
		return supported(FeatureCPUTime, file)
	}
	return lacking(FeatureCPUTime, "CPU time is not measured", "mount the cpuacct controller or cgroup v2 where the manager may write")
}

func (s examiner) cpusets() Finding {
	onV1 := s.Cpuset.Has("cpuset.cpus") && !s.Cpuset.V2
	if onV1 || s.Cpuset.Lists("cgroup.controllers", "cpuset") {
		return supported(FeatureCpuset, "the cpuset controller of "+s.Cpuset.Mount)
	}
	remedy := "mount the cpuset controller where the manager may write"
	if s.Cpuset != nil && strings.Contains(s.Cpuset.Dir, "/user@") {
		remedy = systemd.UserDelegateRemedy
	} else if s.Cpuset != nil {
		remedy = "enable cpuset in the cgroup.subtree_control of each cgroup above (in a systemd unit, set Delegate=yes)"
	}
	return lacking(FeatureCpuset, "steps cannot be confined to CPUs or memory nodes", remedy)
}

func (s examiner) freezing() Finding {
	// The top of a v1 hierarchy has no such file, but every cgroup below does.
	onV1 := s.Freezer != nil && !s.Freezer.V2
	file := s.Freezer.Either("freezer.state", "cgroup.freeze")
	if onV1 || s.Freezer.Has(file) {
		return supported(FeatureFreeze, file)
	}
	if s.lacksInnerCgroup() {
		return unknown(FeatureFreeze)
	}
	return lacking(FeatureFreeze, "steps cannot be suspended, and a signal may miss a process that is being forked",
		"mount the freezer controller where the manager may write, or use cgroup v2 on Linux 5.2 or later")
}

func (s examiner) killing() Finding {
	if s.Freezer.Has("cgroup.kill") || s.CPU.Has("cgroup.kill") {
		return supported(FeatureKill, "cgroup.kill")
	}
	if s.lacksInnerCgroup() {
		return unknown(FeatureKill)
	}
	return lacking(FeatureKill, "steps are killed by signals, repeated until no process is left", "use cgroup v2 on Linux 5.14 or later")
}

func (s examiner) clone3() Finding {
	if kernel.Of(s.Sys).CanCloneInto() {
		return supported(FeatureClone3, "CLONE_INTO_CGROUP")
	}
	return lacking(FeatureClone3, "on cgroup v2, tasks start under ptrace, which is slower",
		"use Linux 5.7 or later, and let any seccomp filter pass clone3")
}

func (s examiner) chargesHugePages() bool {
	return s.Memory != nil && limit.ChargesHugePages(s.Memory.Hierarchy)
}

// refusesMemoryLimits reports whether the host has huge pages that a step with a
// memory limit must be denied, and cannot be.
func (s examiner) refusesMemoryLimits() bool {
	return s.chargesHugePages() && len(limit.HugePagesOnOffer(s.Sys)) > 0 && s.Controllers["hugetlb"].Problem != nil
}

func (s examiner) hugePages() Finding {
	spin := limit.ErrHugePagesSpin
	switch {
	case s.refusesMemoryLimits():
		return lacking(FeatureHugePages, "memory limits are refused, since huge pages cannot be denied: "+spin.Problem, spin.Remedy)
	case s.chargesHugePages():
		return lacking(FeatureHugePages, "a step with a memory limit gets none: "+spin.Problem, spin.Remedy)
	}
	return s.limit(FeatureHugePages, "hugetlb")
}

// limit is for a limit that takes one further controller.
func (s examiner) limit(feature Feature, controller string) Finding {
	found := s.Controllers[controller]
	switch {
	case found.Problem == nil && found.V2 && feature == FeatureDevices:
		return supported(feature, "eBPF device programs in "+found.Mount)
	case found.Problem == nil:
		return supported(feature, "the "+controller+" controller of "+found.Mount)
	}
	if m, ok := errors.AsType[failure.Mendable](found.Problem); ok {
		return lacking(feature, m.Problem, m.Remedy)
	}
	remedy := "mount the " + controller + " controller where the manager may write"
	if feature == FeatureDevices && found.Mount != "" {
		remedy = "run the manager as root, outside a user namespace"
	} else if found.V2 {
		remedy = "enable " + controller + " in the cgroup.subtree_control of each cgroup above"
	}
	return lacking(feature, found.Problem.Error(), remedy)
}
