// SPDX-License-Identifier: Apache-2.0 OR MIT OR GPL-2.0-only
//
// The kernel loads these programs only under a licence that is compatible with
// the GPL, so this file is offered under MIT or GPL-2.0 as well.

package probes

import (
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
)

// assembler collects instructions. A slot is an offset from the frame pointer.
type assembler struct {
	code   asm.Instructions
	labels int
	next   string // the label of the next instruction
}

// exit labels the end of a probe's program.
const exit = "exit"

func (a *assembler) emit(code ...asm.Instruction) {
	for _, instruction := range code {
		if a.next != "" {
			instruction = instruction.WithSymbol(a.next)
			a.next = ""
		}
		a.code = append(a.code, instruction)
	}
}

func (a *assembler) newLabel() string {
	a.labels++
	return fmt.Sprint("label", a.labels)
}

func (a *assembler) mark(label string) {
	if a.next != "" {
		a.emit(asm.Ja.Label(label)) // an instruction has room for one label
	}
	a.next = label
}

func (a *assembler) loadAddress(to asm.Register, slot int16) {
	a.emit(asm.Mov.Reg(to, asm.RFP), asm.Add.Imm(to, int32(slot)))
}

func (a *assembler) jumpIfZero(slot int16, label string) {
	a.emit(asm.LoadMem(asm.R1, asm.RFP, slot, asm.DWord), asm.JEq.Imm(asm.R1, 0, label))
}

func (a *assembler) zero(slot, size int16) {
	a.emit(asm.Mov.Imm(asm.R1, 0))
	for at := int16(0); at < size; at += 8 {
		a.emit(asm.StoreMem(asm.RFP, slot+at, asm.R1, asm.DWord))
	}
}

func (a *assembler) copy(to asm.Register, toOffset int16, from asm.Register, fromOffset, size int16) {
	for at := int16(0); at < size; at += 8 {
		a.emit(asm.LoadMem(asm.R1, from, fromOffset+at, asm.DWord), asm.StoreMem(to, toOffset+at, asm.R1, asm.DWord))
	}
}

// follow replaces a pointer whose type the verifier knows by one of its members.
func (a *assembler) follow(pointer asm.Register, member int16) {
	a.emit(asm.LoadMem(pointer, pointer, member, asm.DWord), asm.JEq.Imm(pointer, 0, exit))
}

// readMember copies a member of the struct whose bare address is in a slot.
func (a *assembler) readMember(toSlot, addressSlot, member int16, size asm.Size) {
	a.emit(asm.LoadMem(asm.R3, asm.RFP, addressSlot, asm.DWord), asm.Add.Imm(asm.R3, int32(member)))
	a.loadAddress(asm.R1, toSlot)
	a.emit(asm.Mov.Imm(asm.R2, int32(size.Sizeof())), asm.FnProbeReadKernel.Call())
}

// readString copies the string whose bare address is in a slot.
func (a *assembler) readString(toSlot, size, addressSlot int16) {
	a.loadAddress(asm.R1, toSlot)
	a.emit(asm.Mov.Imm(asm.R2, int32(size)), asm.LoadMem(asm.R3, asm.RFP, addressSlot, asm.DWord), asm.FnProbeReadKernelStr.Call())
}

// addOne increments a counter in the map value that R0 points to.
func (a *assembler) addOne(offset int16) {
	a.emit(asm.Mov.Imm(asm.R1, 1), asm.AddAtomic.Mem(asm.R0, asm.R1, asm.DWord, offset))
}

func (a *assembler) loadMapAndKey(m *ebpf.Map, keySlot int16) {
	a.emit(asm.LoadMapPtr(asm.R1, m.FD()))
	a.loadAddress(asm.R2, keySlot)
}

// lookUp leaves the value's address in R0, or jumps.
func (a *assembler) lookUp(m *ebpf.Map, keySlot int16, ifAbsent string) {
	a.loadMapAndKey(m, keySlot)
	a.emit(asm.FnMapLookupElem.Call(), asm.JEq.Imm(asm.R0, 0, ifAbsent))
}

// update leaves 0 or a negative errno in the low half of R0.
func (a *assembler) update(m *ebpf.Map, keySlot, valueSlot int16, flags int32) {
	a.loadMapAndKey(m, keySlot)
	a.loadAddress(asm.R3, valueSlot)
	a.emit(asm.Mov.Imm(asm.R4, flags), asm.FnMapUpdateElem.Call())
}

func (a *assembler) delete(m *ebpf.Map, keySlot int16) {
	a.loadMapAndKey(m, keySlot)
	a.emit(asm.FnMapDeleteElem.Call())
}
