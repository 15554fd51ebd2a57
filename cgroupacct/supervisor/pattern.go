package supervisor

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep"
)

var patternField = regexp.MustCompile(`%0*(10|[0-9]?)(.?)`)

// ExpandPattern returns the file that a pattern such as [Spec.Output] names for a task.
// As in Slurm, %j is the job, %s the step, %J both, %t the task, %N the host's name up
// to its first dot, and %% a percent sign. A width of up to 10 pads a number with
// zeros: %4t or %04t.
func ExpandPattern(pattern string, id jobstep.StepID, host string, task int) (path string, err error) {
	if !strings.Contains(pattern, "%") {
		return pattern, nil
	}
	path = patternField.ReplaceAllStringFunc(pattern, func(field string) string {
		parts := patternField.FindStringSubmatch(field)
		width, _ := strconv.Atoi(parts[1]) // none is 0
		switch parts[2] {
		case "j":
			return padded(id.Job(), width)
		case "s":
			return padded(id.Step(), width)
		case "J":
			return padded(id.Job(), width) + "." + id.Step()
		case "t":
			return padded(strconv.Itoa(task), width)
		case "N":
			short, _, _ := strings.Cut(host, ".")
			return short
		}
		if field != "%%" {
			err = cmp.Or(err, fmt.Errorf("file name %.200q: %q is none of %%j, %%s, %%J, %%t, %%N and %%%%", pattern, field))
		}
		return "%"
	})
	return path, err
}

// padded leaves a name, such as batch, as it is.
func padded(text string, width int) string {
	if strings.Trim(text, "0123456789") != "" {
		return text
	}
	return strings.Repeat("0", max(width-len(text), 0)) + text
}

// keeps reports whether the files of an output pattern must keep what they hold, which
// may be from another node of the step.
func (s Spec) keeps(pattern string) bool {
	hasOtherNodes := s.FirstTask > 0 || s.TotalTasks > s.Tasks || len(s.MPI.Nodes) > 1
	here, _ := ExpandPattern(pattern, s.ID, "here", 0) // planTask reports any error
	there, _ := ExpandPattern(pattern, s.ID, "there", 1)
	return s.Append || (hasOtherNodes && here == there)
}
