package cgroupacct_test

import (
	"fmt"
	"slices"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/stretchr/testify/require"
)

// linuxIsAtLeast is true on a fake tree, which follows the latest kernel.
func (w *world) linuxIsAtLeast(major, minor int) bool {
	if w.fake != nil {
		return true
	}
	running := make([]int, 2)
	_, err := fmt.Sscanf(w.read("/proc/sys/kernel/osrelease"), "%d.%d", &running[0], &running[1])
	require.NoError(w, err)
	return slices.Compare(running, []int{major, minor}) >= 0
}

// tracksPeak reports whether the kernel keeps a peak of memory.
func (w *world) tracksPeak() bool { return w.layout != cgrouptest.V2 || w.linuxIsAtLeast(5, 19) }

// plainMetrics counts the metrics in usage but for pressure, which a last reading has
// without any further controller.
func plainMetrics(usage jobstep.Usage) int {
	count := usage.Len()
	for _, m := range []jobstep.Metric{cgroupacct.MemoryPressure, cgroupacct.CPUPressure, cgroupacct.IOPressure} {
		if _, measured := usage.Get(m); measured {
			count--
		}
	}
	return count
}
