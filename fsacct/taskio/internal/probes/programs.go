// SPDX-License-Identifier: Apache-2.0 OR MIT OR GPL-2.0-only
//
// The kernel loads these programs only under a licence that is compatible with
// the GPL, so this file is offered under MIT or GPL-2.0 as well.

package probes

import (
	"slices"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

const (
	programLicence = "Dual MIT/GPL"

	// maxCgroupDepth bounds the climb from a thread's cgroup to its step's.
	maxCgroupDepth = 256
	// resultQueued is -EIOCBQUEUED: the result will come with the completion.
	resultQueued = -529
	// openedByExec is __FMODE_EXEC, in the flags of a file that execve has opened.
	openedByExec = 0x20
)

// A call overwrites R0 to R5. The others have these uses in a probe's program.
const (
	contextRegister = asm.R6 // the probed function's registers
	stepRegister    = asm.R7 // on entry, the step's cgroup
	taskRegister    = asm.R8 // on entry, the task's cgroup
	resultRegister  = asm.R9 // later, the call's result
)

// frame is the stack of a probe's program.
type frame struct {
	note     note
	row      row
	key      uint64 // for calls or requests
	scratch  uint64
	fileName [256]byte // NAME_MAX and a NUL
}

// Offsets within a note, and from the frame pointer.
const (
	stepInNote     = int16(unsafe.Offsetof(note{}.Row.Step))
	typeInNote     = int16(unsafe.Offsetof(note{}.Row.Type))
	functionInNote = int16(unsafe.Offsetof(note{}.Function))

	frameStart   = -int16(unsafe.Sizeof(frame{}))
	noteSlot     = frameStart + int16(unsafe.Offsetof(frame{}.note)) // which begins with its row's key
	rowSlot      = frameStart + int16(unsafe.Offsetof(frame{}.row))
	keySlot      = frameStart + int16(unsafe.Offsetof(frame{}.key))
	scratchSlot  = frameStart + int16(unsafe.Offsetof(frame{}.scratch))
	fileNameSlot = frameStart + int16(unsafe.Offsetof(frame{}.fileName))

	stepSlot        = noteSlot + stepInNote
	typeSlot        = noteSlot + typeInNote
	taskSlot        = noteSlot + int16(unsafe.Offsetof(note{}.Row.Task))
	deviceSlot      = noteSlot + int16(unsafe.Offsetof(note{}.Row.Device))
	writesSlot      = noteSlot + int16(unsafe.Offsetof(note{}.Row.Writes))
	fileSlot        = noteSlot + int16(unsafe.Offsetof(note{}.File))
	requestSlot     = noteSlot + int16(unsafe.Offsetof(note{}.Request))
	nameAddressSlot = noteSlot + int16(unsafe.Offsetof(note{}.Name))
	beganSlot       = noteSlot + int16(unsafe.Offsetof(note{}.Began))
	functionSlot    = noteSlot + functionInNote
	activitySlot    = noteSlot + int16(unsafe.Offsetof(note{}.Activity))
	nameSlot        = rowSlot + int16(unsafe.Offsetof(row{}.Name))
)

// rowCounters says where in a row the activities that are not timed are counted.
var rowCounters = map[activity]uintptr{
	opening:      unsafe.Offsetof(row{}.Metadata) + unsafe.Offsetof(row{}.Metadata.Opens),
	statting:     unsafe.Offsetof(row{}.Metadata) + unsafe.Offsetof(row{}.Metadata.Stats),
	removing:     unsafe.Offsetof(row{}.Metadata) + unsafe.Offsetof(row{}.Metadata.Removes),
	changingName: unsafe.Offsetof(row{}.Metadata) + unsafe.Offsetof(row{}.Metadata.NameChanges),
	mapping:      unsafe.Offsetof(row{}.Mappings),
}

// A callClass stands beside a thread's id in the key of calls. A thread has one
// note at most for each class.
type callClass int32

func transferClass(t Type) callClass { return 2 * callClass(t) }
func waitClass(t Type) callClass     { return 2*callClass(t) + 1 }

// probeBuilder writes the program of one probe.
type probeBuilder struct {
	assembler
	probe  probe
	place  place
	kernel *kernelLayout
	maps   *sharedMaps
}

func probeProgram(p probe, at place, kernel *kernelLayout, maps *sharedMaps) *ebpf.ProgramSpec {
	b := &probeBuilder{probe: p, place: at, kernel: kernel, maps: maps}
	b.emit(asm.Mov.Reg(contextRegister, asm.R1))
	switch p.role {
	case onEntry:
		b.entry()
	case onReturn:
		b.leave()
	case onCompletion:
		b.completion()
	}
	b.mark(exit)
	b.emit(asm.Mov.Imm(asm.R0, 0), asm.Return()) // 0 asks perf to record nothing
	return &ebpf.ProgramSpec{Name: "jobstep_" + string(p.role), Type: ebpf.Kprobe, License: programLicence, Instructions: b.code}
}

// entry runs when a file system begins a call:
//
//	runs++
//	step, task = the thread's ancestors at the set's depth, and one below
//	if step not in steps: return
//	note = {step, task, device, type; task's name}
//
// What follows depends on the activity.
func (b *probeBuilder) entry() {
	b.increment(runTallies[b.probe.fsType][0])
	b.loadThreadCgroup()
	b.climbToStep()
	b.storeCgroupID(stepSlot, stepRegister)
	b.lookUp(b.maps.steps.Map, stepSlot, exit)
	b.describeTask()
	b.describeCall()
	if b.probe.onlyNFS4 {
		b.leaveUnlessNFS4()
	}
	switch b.probe.activity {
	case reading, writing:
		b.beginTransfer()
	case waiting:
		b.beginWait()
	case mapping:
		b.leaveIfCode()
		b.count()
	default:
		b.count()
	}
}

// beginTransfer notes an asynchronous request too, because that may complete before
// the call returns:
//
//	calls[thread, transfer] = note
//	if note.request: requests[note.request] = note
func (b *probeBuilder) beginTransfer() {
	b.startClock()
	b.storeThreadKey(transferClass(b.probe.fsType))
	b.remember(b.maps.calls.Map, keySlot)
	if b.probe.subject == kiocbFirst {
		b.jumpIfZero(requestSlot, exit)
		b.remember(b.maps.requests.Map, requestSlot)
	}
}

// beginWait passes over a wait within a call that is being timed, such as the
// fsync of a write to a file with O_SYNC:
//
//	if calls[thread, transfer]: return
//	if calls[thread, wait] is another function's: return
//	make the note's row, by which a reading finds the wait while it lasts
//	calls[thread, wait] = note
func (b *probeBuilder) beginWait() {
	noTransfer, outermost := b.newLabel(), b.newLabel()
	b.storeThreadKey(transferClass(b.probe.fsType))
	b.lookUp(b.maps.calls.Map, keySlot, noTransfer)
	b.emit(asm.Ja.Label(exit))
	b.mark(noTransfer)
	b.storeThreadKey(waitClass(b.probe.fsType))
	b.lookUp(b.maps.calls.Map, keySlot, outermost)
	b.leaveIfOthersNote()
	b.mark(outermost)
	b.findRow()
	b.startClock()
	b.remember(b.maps.calls.Map, keySlot)
}

func (b *probeBuilder) functionNumber() int32 {
	return int32(slices.Index(functions, b.probe.function))
}

// leaveIfOthersNote ends the program unless this function made the note at R0.
func (b *probeBuilder) leaveIfOthersNote() {
	b.emit(asm.LoadMem(asm.R1, asm.R0, functionInNote, asm.Word), asm.JNE.Imm(asm.R1, b.functionNumber(), exit))
}

// startClock completes the note of a call that is timed.
func (b *probeBuilder) startClock() {
	b.emit(
		asm.FnKtimeGetNs.Call(),
		asm.StoreMem(asm.RFP, beganSlot, asm.R0, asm.DWord),
		asm.StoreImm(asm.RFP, functionSlot, int64(b.functionNumber()), asm.Word),
		asm.StoreImm(asm.RFP, activitySlot, int64(b.probe.activity), asm.Word),
	)
}

// leaveUnlessNFS4 tells the type "nfs4" from "nfs" for the superblock in scratchSlot.
func (b *probeBuilder) leaveUnlessNFS4() {
	b.readMember(scratchSlot, scratchSlot, b.kernel.superType, asm.DWord)
	b.readMember(scratchSlot, scratchSlot, b.kernel.typeName, asm.DWord)
	b.readMember(scratchSlot, scratchSlot, int16(len("nfs")), asm.Byte)
	b.emit(asm.LoadMem(asm.R1, asm.RFP, scratchSlot, asm.Byte), asm.JNE.Imm(asm.R1, '4', exit))
}

// leaveIfCode ends the program if the file is one that execve runs, or is named
// as a shared library is: "*.so" or "*.so.*". Nothing else tells the dynamic
// loader's first mapping of a library from a mapping of data.
func (b *probeBuilder) leaveIfCode() {
	b.readMember(scratchSlot, fileSlot, b.kernel.fileFlags, asm.Word)
	b.emit(asm.LoadMem(asm.R1, asm.RFP, scratchSlot, asm.Word), asm.JSet.Imm(asm.R1, openedByExec, exit))

	const nameSize = int16(len(frame{}.fileName))
	b.readMember(scratchSlot, fileSlot, b.kernel.filePath+b.kernel.pathDentry, asm.DWord)
	b.readMember(scratchSlot, scratchSlot, b.kernel.dentryName, asm.DWord)
	b.readString(fileNameSlot, nameSize, scratchSlot)

	const lastFour, letter = asm.R2, asm.R1
	const dotSo = '.'<<24 | 's'<<16 | 'o'<<8
	isData := b.newLabel()
	b.emit(asm.Mov.Imm(lastFour, 0))
	for i := range nameSize {
		b.emit(
			asm.LoadMem(letter, asm.RFP, fileNameSlot+i, asm.Byte),
			asm.LSh.Imm32(lastFour, 8), asm.Or.Reg32(lastFour, letter),
			asm.JEq.Imm32(lastFour, dotSo, exit), asm.JEq.Imm32(lastFour, dotSo|'.', exit),
			asm.JEq.Imm(letter, 0, isData),
		)
	}
	b.mark(isData)
}

// count does totals[note.row].activity++.
func (b *probeBuilder) count() {
	b.findRow()
	b.addOne(int16(rowCounters[b.probe.activity]))
}

// leave runs when a timed call returns:
//
//	runs++
//	note = take calls[thread, class], or return if it is not this call's
//	if result is "queued": return
//	if note.request: delete requests[note.request]
//	credit(note, result)
func (b *probeBuilder) leave() {
	b.increment(runTallies[b.probe.fsType][0])
	if b.probe.activity == waiting {
		b.storeThreadKey(waitClass(b.probe.fsType))
		b.lookUp(b.maps.calls.Map, keySlot, exit)
		b.leaveIfOthersNote()
		b.takeNote(b.maps.calls.Map)
		b.emit(asm.Mov.Imm(resultRegister, 0)) // it has moved no data of its own
		b.credit()
		return
	}
	b.storeThreadKey(transferClass(b.probe.fsType))
	b.lookUp(b.maps.calls.Map, keySlot, exit)
	b.takeNote(b.maps.calls.Map)
	b.emit(
		asm.LoadMem(resultRegister, contextRegister, b.kernel.result, asm.DWord),
		asm.JEq.Imm(resultRegister, resultQueued, exit),
	)
	synchronous := b.newLabel()
	b.jumpIfZero(requestSlot, synchronous)
	b.delete(b.maps.requests.Map, requestSlot)
	b.mark(synchronous)
	b.credit()
}

// completion runs when a libaio or io_uring request ends, in any thread:
//
//	note = take requests[kiocb], or return
//	if kiocb's file != note.file: gap(note); return
//	credit(note, result)
//
// The files differ if the note's own completion was missed, and its kiocb reused.
func (b *probeBuilder) completion() {
	b.emit(
		asm.LoadMem(asm.R1, contextRegister, b.kernel.firstArgument, asm.DWord),
		asm.StoreMem(asm.RFP, keySlot, asm.R1, asm.DWord),
	)
	b.lookUp(b.maps.requests.Map, keySlot, exit)
	b.takeNote(b.maps.requests.Map)
	b.readMember(scratchSlot, keySlot, b.kernel.kiocbFile, asm.DWord)
	sameFile := b.newLabel()
	b.emit(
		asm.LoadMem(asm.R1, asm.RFP, scratchSlot, asm.DWord),
		asm.LoadMem(asm.R2, asm.RFP, fileSlot, asm.DWord),
		asm.JEq.Reg(asm.R1, asm.R2, sameFile),
	)
	b.countGap(asm.RFP, noteSlot)
	b.emit(asm.Ja.Label(exit))
	b.mark(sameFile)
	b.emit(asm.LoadMem(resultRegister, contextRegister, b.kernel.secondArgument, asm.DWord))
	b.credit()
}

// loadThreadCgroup puts the thread's own cgroup in stepRegister.
func (b *probeBuilder) loadThreadCgroup() {
	b.emit(asm.FnGetCurrentTaskBtf.Call(), asm.Mov.Reg(stepRegister, asm.R0))
	b.follow(stepRegister, b.kernel.taskCgroups)
	if b.place.version == 2 {
		b.follow(stepRegister, b.kernel.cssSetDefault)
	} else {
		b.follow(stepRegister, b.kernel.cssSetMemory)
		b.follow(stepRegister, b.kernel.cssCgroup)
	}
}

// climbToStep leaves the ancestor at the set's depth in stepRegister, and the
// cgroup that it came from in taskRegister:
//
//	task = step
//	while step.level > depth:
//		if that was the last try: orphans[type]++; return
//		task, step = step, step.parent
func (b *probeBuilder) climbToStep() {
	again, arrived := b.newLabel(), b.newLabel()
	const tries = asm.R2
	b.emit(asm.Mov.Reg(taskRegister, stepRegister), asm.Mov.Imm(tries, 0))
	b.mark(again)
	b.emit(
		asm.LoadMem(asm.R1, stepRegister, b.kernel.cgroupLevel, asm.Word),
		asm.JLE.Imm(asm.R1, int32(b.place.depth), arrived),
		asm.Mov.Reg(taskRegister, stepRegister),
	)
	b.follow(stepRegister, b.kernel.cgroupParent)
	b.follow(stepRegister, b.kernel.cssCgroup)
	b.emit(asm.Add.Imm(tries, 1), asm.JLE.Imm(tries, maxCgroupDepth, again))
	b.increment(orphanTally(b.probe.fsType))
	b.emit(asm.Ja.Label(exit))
	b.mark(arrived)
}

// storeCgroupID stores a cgroup's id, which is its directory's inode number.
func (b *probeBuilder) storeCgroupID(slot int16, cgroup asm.Register) {
	b.emit(asm.Mov.Reg(asm.R1, cgroup))
	b.follow(asm.R1, b.kernel.cgroupNode)
	b.emit(asm.LoadMem(asm.R1, asm.R1, b.kernel.nodeID, asm.DWord), asm.StoreMem(asm.RFP, slot, asm.R1, asm.DWord))
}

// describeTask notes the id of the task's cgroup, and where its name is.
func (b *probeBuilder) describeTask() {
	b.storeCgroupID(taskSlot, taskRegister)
	b.follow(taskRegister, b.kernel.cgroupNode)
	b.emit(asm.LoadMem(asm.R1, taskRegister, b.kernel.nodeName, asm.DWord), asm.StoreMem(asm.RFP, nameAddressSlot, asm.R1, asm.DWord))
}

// describeCall notes the type and the device, and the file and the
// request where the call has them. The superblock's address stays in scratchSlot.
func (b *probeBuilder) describeCall() {
	b.emit(
		asm.StoreImm(asm.RFP, typeSlot, int64(b.probe.fsType), asm.Half),
		asm.StoreImm(asm.RFP, writesSlot, 0, asm.Half),
	)
	b.zero(fileSlot, 8)
	b.zero(requestSlot, 8)
	if b.probe.subject == noSubject {
		b.emit(asm.StoreImm(asm.RFP, deviceSlot, 0, asm.Word))
		return
	}
	b.findSuperblock()
	b.readMember(deviceSlot, scratchSlot, b.kernel.superDevice, asm.Word)
}

// findSuperblock leaves the superblock's address in scratchSlot.
func (b *probeBuilder) findSuperblock() {
	storeArgument := func(slot, register int16) {
		b.emit(asm.LoadMem(asm.R1, contextRegister, register, asm.DWord), asm.StoreMem(asm.RFP, slot, asm.R1, asm.DWord))
	}
	inodeOfFile := func() { b.readMember(scratchSlot, fileSlot, b.kernel.fileInode, asm.DWord) }
	superblock := b.kernel.inodeSuper
	switch b.probe.subject {
	case kiocbFirst:
		asynchronous := b.newLabel()
		storeArgument(requestSlot, b.kernel.firstArgument)
		b.readMember(fileSlot, requestSlot, b.kernel.kiocbFile, asm.DWord)
		b.readMember(scratchSlot, requestSlot, b.kernel.kiocbComplete, asm.DWord)
		b.emit(asm.LoadMem(asm.R1, asm.RFP, scratchSlot, asm.DWord), asm.JNE.Imm(asm.R1, 0, asynchronous))
		b.zero(requestSlot, 8)
		b.mark(asynchronous)
		inodeOfFile()
	case fileFirst:
		storeArgument(fileSlot, b.kernel.firstArgument)
		inodeOfFile()
	case areaFirst:
		storeArgument(scratchSlot, b.kernel.firstArgument)
		b.readMember(fileSlot, scratchSlot, b.kernel.areaFile, asm.DWord)
		inodeOfFile()
	case inodeFirst:
		storeArgument(scratchSlot, b.kernel.firstArgument)
	case inodeSecond:
		storeArgument(scratchSlot, b.kernel.secondArgument)
	case pathSecond:
		storeArgument(scratchSlot, b.kernel.secondArgument)
		b.readMember(scratchSlot, scratchSlot, b.kernel.pathDentry, asm.DWord)
		superblock = b.kernel.dentrySuper
	}
	b.readMember(scratchSlot, scratchSlot, superblock, asm.DWord)
}

// storeThreadKey makes the key of calls.
func (b *probeBuilder) storeThreadKey(class callClass) {
	b.emit(
		asm.FnGetCurrentPidTgid.Call(),
		asm.LSh.Imm(asm.R0, 32), // drops the process's id
		asm.Or.Imm(asm.R0, int32(class)),
		asm.StoreMem(asm.RFP, keySlot, asm.R0, asm.DWord),
	)
}

// remember stores the note. One that is there already never got its result:
//
//	if key in notes: gap(notes[key])
//	notes[key] = note, or gap(note) if notes is full
func (b *probeBuilder) remember(notes *ebpf.Map, key int16) {
	replace, done := b.newLabel(), b.newLabel()
	b.update(notes, key, noteSlot, unix.BPF_NOEXIST)
	b.emit(asm.JEq.Imm32(asm.R0, 0, done))
	b.lookUp(notes, key, replace)
	b.countGap(asm.R0, 0)
	b.mark(replace)
	b.update(notes, key, noteSlot, unix.BPF_ANY)
	b.emit(asm.JEq.Imm32(asm.R0, 0, done))
	b.countGap(asm.RFP, noteSlot)
	b.mark(done)
}

// takeNote moves the note at R0, whose key is in keySlot, to the stack.
func (b *probeBuilder) takeNote(notes *ebpf.Map) {
	b.copy(asm.RFP, noteSlot, asm.R0, 0, int16(unsafe.Sizeof(note{})))
	b.delete(notes, keySlot)
}

// credit adds a call that has ended to the note's row. One that failed has waited too.
//
//	totals[note.row].wait += now - note.began
//	if result > 0: totals[note.row] += {1, result} in the note's direction
func (b *probeBuilder) credit() {
	const waited = taskRegister
	b.emit(
		asm.FnKtimeGetNs.Call(),
		asm.Mov.Reg(waited, asm.R0),
		asm.LoadMem(asm.R1, asm.RFP, beganSlot, asm.DWord),
		asm.Sub.Reg(waited, asm.R1),
	)
	b.findRow()
	b.emit(
		asm.AddAtomic.Mem(asm.R0, waited, asm.DWord, int16(unsafe.Offsetof(row{}.Wait))),
		asm.JSLE.Imm(resultRegister, 0, exit),
	)
	addCall := func(calls, bytes uintptr) {
		b.addOne(int16(calls))
		b.emit(asm.AddAtomic.Mem(asm.R0, resultRegister, asm.DWord, int16(bytes)), asm.Ja.Label(exit))
	}
	wrote := b.newLabel()
	b.emit(asm.LoadMem(asm.R1, asm.RFP, activitySlot, asm.Word), asm.JEq.Imm(asm.R1, int32(writing), wrote))
	addCall(unsafe.Offsetof(row{}.Calls), unsafe.Offsetof(row{}.Bytes))
	b.mark(wrote)
	addCall(unsafe.Offsetof(row{}.Writes), unsafe.Offsetof(row{}.WriteBytes))
}

// findRow leaves the address of the note's row in R0, or ends the program:
//
//	if note.row not in totals: totals[note.row] = {zeros, task's name}; rowChanges++
//	if totals was full: gap(note); return
func (b *probeBuilder) findRow() {
	newRow, full, haveRow := b.newLabel(), b.newLabel(), b.newLabel()
	b.lookUp(b.maps.totals.Map, noteSlot, newRow)
	b.emit(asm.Ja.Label(haveRow))

	b.mark(newRow)
	b.makeRow()
	b.lookUp(b.maps.totals.Map, noteSlot, full)
	b.emit(asm.Ja.Label(haveRow))

	b.mark(full)
	b.countGap(asm.RFP, noteSlot)
	b.emit(asm.Ja.Label(exit))
	b.mark(haveRow)
}

// makeRow adds an empty row for the note, unless another CPU has just done so.
func (b *probeBuilder) makeRow() {
	b.zero(rowSlot, int16(unsafe.Sizeof(row{})))
	b.readString(nameSlot, int16(len(row{}.Name)), nameAddressSlot)
	b.update(b.maps.totals.Map, noteSlot, rowSlot, unix.BPF_NOEXIST)
	done := b.newLabel()
	b.emit(asm.JNE.Imm32(asm.R0, 0, done))
	b.increment(rowChangesTally)
	b.mark(done)
}

// countGap does steps[note.step].gaps[note.type]++ for the note at base+offset.
func (b *probeBuilder) countGap(base asm.Register, offset int16) {
	const fsType = resultRegister // a program has no use for the result after a gap
	done := b.newLabel()
	b.emit(asm.LoadMem(fsType, base, offset+typeInNote, asm.Half))
	b.copy(asm.RFP, scratchSlot, base, offset+stepInNote, 8)
	b.lookUp(b.maps.steps.Map, scratchSlot, done)
	b.emit(asm.JGE.Imm(fsType, TypeCount, done), asm.Mul.Imm(fsType, 8), asm.Add.Reg(asm.R0, fsType))
	b.addOne(int16(unsafe.Offsetof(stepEntry{}.Gaps)))
	b.mark(done)
}

// increment does tallies[this CPU][which]++.
func (b *probeBuilder) increment(which tally) {
	done := b.newLabel()
	b.emit(asm.FnGetSmpProcessorId.Call(), asm.StoreMem(asm.RFP, scratchSlot, asm.R0, asm.Word))
	b.lookUp(b.maps.tallies.Map, scratchSlot, done)
	b.addOne(8 * int16(which))
	b.mark(done)
}

// trialProgram is the least that needs all that the probes need: the privilege
// to trace, and leave to read the kernel's memory.
func trialProgram() *ebpf.ProgramSpec {
	var a assembler
	a.zero(scratchSlot, 8)
	a.readMember(scratchSlot, scratchSlot, 0, asm.DWord)
	a.emit(asm.FnGetCurrentTaskBtf.Call(), asm.Mov.Imm(asm.R0, 0), asm.Return())
	return &ebpf.ProgramSpec{Name: "jobstep_trial", Type: ebpf.Kprobe, License: programLicence, Instructions: a.code}
}
