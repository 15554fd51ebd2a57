package childcall

// cloneAndRun returns the child's pid once it has ended, or a negative errno.
// It is in assembly because the child may touch neither the stack nor the runtime.
func cloneAndRun(flags uintptr, steps *step, count int) (pid int)
