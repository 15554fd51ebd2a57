#include "go_asm.h"
#include "textflag.h"

#define SYS_clone 56
#define SYS_exit 60

// func cloneAndRun(flags uintptr, steps *step, count int) (pid int)
TEXT ·cloneAndRun(SB), NOSPLIT, $0-32
	// The wait may be long, so let the scheduler and the collector go on.
	CALL runtime·entersyscall(SB)
	MOVQ steps+8(FP), R12
	MOVQ count+16(FP), R13
	MOVQ flags+0(FP), DI
	XORL SI, SI             // no stack of its own
	XORL DX, DX
	XORL R10, R10
	XORL R8, R8
	MOVL $SYS_clone, AX
	SYSCALL
	TESTQ AX, AX
	JEQ  child
	MOVQ AX, pid+24(FP)
	CALL runtime·exitsyscall(SB)
	RET

	// R12 is the next step, and R13 how many are left.
child:
	MOVQ step_number(R12), AX
	MOVQ (step_args+0)(R12), DI
	MOVQ (step_args+8)(R12), SI
	MOVQ (step_args+16)(R12), DX
	MOVQ (step_args+24)(R12), R10
	MOVQ (step_args+32)(R12), R8
	SYSCALL
	MOVQ AX, step_result(R12)
	TESTQ AX, AX
	JGE  next
	CMPB step_mayFail(R12), $0
	JEQ  exit

next:
	ADDQ $step__size, R12
	DECQ R13
	JNE  child

exit:
	XORL DI, DI
	MOVL $SYS_exit, AX
	SYSCALL
	JMP  exit
