package probes

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/cilium/ebpf/btf"
)

// kernelLayout says where the running kernel keeps what the programs read. The
// numbers are offsets, named for a struct and its member.
type kernelLayout struct {
	registers

	taskCgroups, cssSetDefault, cssSetMemory int16
	cssCgroup, cgroupParent                  int16
	cgroupLevel, cgroupNode                  int16
	nodeID, nodeName                         int16

	kiocbFile, kiocbComplete           int16
	fileInode, inodeSuper, superDevice int16
	fileFlags, filePath, pathDentry    int16
	dentrySuper, dentryName            int16
	superType, typeName                int16

	hasAreas bool // it has struct vm_area_desc
	areaFile int16

	splicesFromCache bool // it has filemap_splice_read; see spliceFunctions
}

// registers are offsets in struct pt_regs.
type registers struct{ firstArgument, secondArgument, result int16 }

func registersOf(architecture string) (registers, error) {
	switch architecture {
	case "amd64":
		return registers{firstArgument: 112, secondArgument: 104, result: 80}, nil // di, si, ax
	case "arm64":
		return registers{firstArgument: 0, secondArgument: 8, result: 0}, nil // x0, x1, x0
	}
	return registers{}, fmt.Errorf("the probes are for amd64 and arm64, not %s: %w", architecture, errors.ErrUnsupported)
}

func loadKernelLayout() (*kernelLayout, error) {
	regs, err := registersOf(runtime.GOARCH)
	if err != nil {
		return nil, err
	}
	spec, err := btf.LoadKernelSpec()
	if err != nil {
		return nil, fmt.Errorf("the kernel has no BTF, for which it needs CONFIG_DEBUG_INFO_BTF (%w): %w", err, errors.ErrUnsupported)
	}
	types := kernelTypes{spec: spec}
	if types.structNamed("bpf_perf_link") == nil {
		return nil, fmt.Errorf("the kernel cannot pin a kprobe, as Linux 5.15 and later can: %w", errors.ErrUnsupported)
	}
	const pointerSize = 8
	layout := &kernelLayout{
		registers:     regs,
		taskCgroups:   types.offset("task_struct", "cgroups"),
		cssSetDefault: types.offset("css_set", "dfl_cgrp"),
		cssSetMemory:  types.offset("css_set", "subsys") + pointerSize*types.constant("cgroup_subsys_id", "memory_cgrp_id"),
		cssCgroup:     types.offset("cgroup_subsys_state", "cgroup"),
		cgroupParent:  types.offset("cgroup", "self") + types.offset("cgroup_subsys_state", "parent"),
		cgroupLevel:   types.offset("cgroup", "level"),
		cgroupNode:    types.offset("cgroup", "kn"),
		nodeID:        types.offset("kernfs_node", "id"),
		nodeName:      types.offset("kernfs_node", "name"),
		kiocbFile:     types.offset("kiocb", "ki_filp"),
		kiocbComplete: types.offset("kiocb", "ki_complete"),
		fileInode:     types.offset("file", "f_inode"),
		inodeSuper:    types.offset("inode", "i_sb"),
		superDevice:   types.offset("super_block", "s_dev"),
		superType:     types.offset("super_block", "s_type"),
		typeName:      types.offset("file_system_type", "name"),
		fileFlags:     types.offset("file", "f_flags"),
		filePath:      types.offset("file", "f_path"),
		pathDentry:    types.offset("path", "dentry"),
		dentrySuper:   types.offset("dentry", "d_sb"),
		dentryName:    types.offset("dentry", "d_name") + types.offset("qstr", "name"),

		hasAreas: types.structNamed("vm_area_desc") != nil,

		splicesFromCache: types.has("filemap_splice_read"),
	}
	if layout.hasAreas {
		layout.areaFile = types.offset("vm_area_desc", "file")
	}
	if len(types.missing) > 0 {
		return nil, fmt.Errorf("the kernel's BTF lacks %v: %w", types.missing, errors.ErrUnsupported)
	}
	return layout, nil
}

// canFollow is false of an argument whose type this kernel lacks.
func (k *kernelLayout) canFollow(s subject) bool { return s != areaFirst || k.hasAreas }

// kernelTypes looks things up in BTF, and lists those that it could not find.
type kernelTypes struct {
	spec    *btf.Spec
	missing []string
}

func (k *kernelTypes) has(name string) bool {
	found, _ := k.spec.AnyTypesByName(name)
	return len(found) > 0
}

func (k *kernelTypes) structNamed(name string) *btf.Struct {
	// A name can stand for several types. The core kernel's comes first.
	candidates, _ := k.spec.AnyTypesByName(name)
	for _, candidate := range candidates {
		if found, ok := candidate.(*btf.Struct); ok {
			return found
		}
	}
	return nil
}

func (k *kernelTypes) offset(structName, member string) int16 {
	if outer := k.structNamed(structName); outer != nil {
		if bits, ok := findMember(outer, member); ok {
			return int16(bits.Bytes())
		}
	}
	k.missing = append(k.missing, structName+"."+member)
	return 0
}

// findMember also looks inside members that have no name.
func findMember(outer btf.Type, name string) (btf.Bits, bool) {
	var members []btf.Member
	switch outer := btf.UnderlyingType(outer).(type) {
	case *btf.Struct:
		members = outer.Members
	case *btf.Union:
		members = outer.Members
	}
	for _, m := range members {
		if m.Name == name {
			return m.Offset, true
		}
		if m.Name != "" {
			continue
		}
		if inner, ok := findMember(m.Type, name); ok {
			return m.Offset + inner, true
		}
	}
	return 0, false
}

func (k *kernelTypes) constant(enumName, name string) int16 {
	var enum *btf.Enum
	if err := k.spec.TypeByName(enumName, &enum); err == nil {
		for _, v := range enum.Values {
			if v.Name == name {
				return int16(v.Value)
			}
		}
	}
	k.missing = append(k.missing, name)
	return 0
}
