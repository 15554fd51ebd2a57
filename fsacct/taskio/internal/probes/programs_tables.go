// SPDX-License-Identifier: Apache-2.0 OR MIT OR GPL-2.0-only
//
// The kernel loads these programs only under a licence that is compatible with
// the GPL, so this file is offered under MIT or GPL-2.0 as well.

package probes

import (
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"
)

// accessorProgram serves a [table]. Its context is an [accessorContext]:
//
//	switch operation
//	get:    value = m[key], or return -ENOENT
//	put:    return update(m, key, value)
//	delete: return delete(m, key)
func accessorProgram(m *ebpf.Map, keySize, valueSize int16) *ebpf.ProgramSpec {
	const operationSize = int16(unsafe.Sizeof(getEntry))
	key, value := -keySize-valueSize, -valueSize
	var a assembler
	put, remove, absent := a.newLabel(), a.newLabel(), a.newLabel()
	a.emit(asm.Mov.Reg(contextRegister, asm.R1))
	a.copy(asm.RFP, key, contextRegister, operationSize, keySize+valueSize)
	a.emit(
		asm.LoadMem(asm.R1, contextRegister, 0, asm.DWord),
		asm.JEq.Imm(asm.R1, int32(putEntry), put),
		asm.JEq.Imm(asm.R1, int32(deleteEntry), remove),
	)
	a.lookUp(m, key, absent)
	a.copy(contextRegister, operationSize+keySize, asm.R0, 0, valueSize)
	a.emit(asm.Mov.Imm(asm.R0, 0), asm.Return())
	a.mark(absent)
	a.emit(asm.Mov.Imm(asm.R0, -int32(unix.ENOENT)), asm.Return())
	a.mark(put)
	a.update(m, key, value, unix.BPF_ANY)
	a.emit(asm.Return())
	a.mark(remove)
	a.delete(m, key)
	a.emit(asm.Return())
	return &ebpf.ProgramSpec{
		Name: "jobstep_access", Type: ebpf.Syscall, Flags: unix.BPF_F_SLEEPABLE, License: programLicence, Instructions: a.code,
	}
}

// listerProgram serves a [noteTable]:
//
//	for key, note in notes:
//		if listing has room: listing.notes[listing.count++] = {key, note.row}
func listerProgram(notes, listing *ebpf.Map) *ebpf.ProgramSpec {
	const (
		visit       = "visit"
		key, value  = asm.R2, asm.R3 // the arguments of visit
		entry, used = asm.R0, asm.R4
		firstEntry  = int16(unsafe.Offsetof(noteListing{}.Notes))
	)
	// The kernel calls back only a function that has a type.
	begin := func(name string, first asm.Instruction) asm.Instruction {
		signature := &btf.FuncProto{Return: &btf.Int{Name: "int", Size: 4, Encoding: btf.Signed}}
		return btf.WithFuncMetadata(first.WithSymbol(name), &btf.Func{Name: name, Type: signature})
	}
	var a assembler
	a.emit(
		begin("list", asm.LoadMapPtr(asm.R1, notes.FD())),
		asm.Instruction{OpCode: asm.LoadImmOp(asm.DWord), Dst: asm.R2, Src: asm.PseudoFunc, Constant: -1}.WithReference(visit),
		asm.Mov.Imm(asm.R3, 0), asm.Mov.Imm(asm.R4, 0),
		asm.FnForEachMapElem.Call(),
		asm.Mov.Imm(asm.R0, 0), asm.Return(),

		begin(visit, asm.LoadMapValue(entry, listing.FD(), 0)),
		asm.LoadMem(used, entry, 0, asm.DWord),
		asm.JGE.Imm(used, maxNotes, exit),
	)
	a.addOne(0)
	a.emit(asm.Mul.Imm(used, int32(unsafe.Sizeof(listedNote{}))), asm.Add.Reg(entry, used))
	a.copy(entry, firstEntry, key, 0, 8)
	a.copy(entry, firstEntry+int16(unsafe.Offsetof(listedNote{}.Row)), value, 0, int16(unsafe.Sizeof(rowKey{})))
	a.mark(exit)
	a.emit(asm.Mov.Imm(asm.R0, 0), asm.Return())
	return &ebpf.ProgramSpec{
		Name: "jobstep_list", Type: ebpf.Syscall, Flags: unix.BPF_F_SLEEPABLE, License: programLicence, Instructions: a.code,
	}
}
