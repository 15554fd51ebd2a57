package cgroupacct_test

import (
	"testing"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/stretchr/testify/assert"
)

func TestAnUnknownStatusIsNoSuccess(t *testing.T) {
	const unknown = cgroupacct.UnknownStatus
	for _, c := range []struct {
		tasks []int
		want  int
	}{
		{nil, unknown},
		{[]int{0, 0}, 0},
		{[]int{0, unknown}, unknown},
		{[]int{unknown, 137, 3, 0}, 137},
	} {
		var report cgroupacct.Report
		for task, status := range c.tasks {
			report.Tasks = append(report.Tasks, cgroupacct.TaskReport{Task: task, Status: status})
		}
		assert.Equal(t, c.want, report.Status(), "%v", c.tasks)
	}
}
