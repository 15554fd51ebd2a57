package slurm

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// A jobName is a job as people write it. Only a raw id is understood by every request.
type jobName struct {
	form   jobForm
	id     uint32 // the number before any suffix
	suffix uint32 // an element's index, or a component's offset
	unique uint64 // of a SLUID
}

type jobForm int

const (
	rawID        jobForm = iota // 123
	arrayElement                // 123_4
	hetComponent                // 123+1
	sluid                       // s8FVNS0DR1M800
)

var (
	numberedJob  = regexp.MustCompile(`^([0-9]+)(?:([_+])([0-9]+))?$`)
	suffixedStep = regexp.MustCompile(`^([0-9]+)\+[0-9]+$`)
)

func parseJobName(text string) (jobName, error) {
	if unique, ok := parseSLUID(text); ok {
		return jobName{form: sluid, unique: unique}, nil
	}
	bad := fmt.Errorf("%w: %.140q is not a Slurm job id, such as 42, 42_7, 42+1 or a SLUID", attach.ErrNoStep, text)
	match := numberedJob.FindStringSubmatch(text)
	if match == nil {
		return jobName{}, bad
	}
	id, ok := parseNumber(match[1])
	if !ok || id == 0 {
		return jobName{}, bad
	}
	if match[2] == "" {
		return jobName{form: rawID, id: id}, nil
	}
	suffix, ok := parseNumber(match[3])
	switch {
	case !ok:
		return jobName{}, bad
	case match[2] == "_":
		return jobName{form: arrayElement, id: id, suffix: suffix}, nil
	case suffix > slurmwire.MaxID-id: // the sum would wrap round to another job
		return jobName{}, bad
	}
	return jobName{form: hetComponent, id: id, suffix: suffix}, nil
}

// parseNumber refuses the high numbers that have a meaning of their own.
func parseNumber(digits string) (uint32, bool) {
	n, err := strconv.ParseUint(digits, 10, 32)
	return uint32(n), err == nil && n <= slurmwire.MaxID
}

// sluidLookalikes are the letters that a SLUID's alphabet leaves out as too like digits.
var sluidLookalikes = strings.NewReplacer("O", "0", "I", "1", "L", "1")

// parseSLUID reads "s" and 13 digits in base 32. It refuses 0, which in a
// request means any job.
func parseSLUID(text string) (unique uint64, ok bool) {
	const alphabet, length = "0123456789ABCDEFGHJKMNPQRSTVWXYZ", 13
	digits, ok := strings.CutPrefix(strings.ToUpper(text), "S")
	if !ok || len(text) != 1+length || len(digits) != length {
		return 0, false
	}
	for _, digit := range sluidLookalikes.Replace(digits) {
		value := strings.IndexRune(alphabet, digit)
		if value < 0 || unique > math.MaxUint64>>5 {
			return 0, false
		}
		unique = unique<<5 | uint64(value)
	}
	return unique, unique != 0
}

func parseStepNumber(id jobstep.StepID) (uint32, error) {
	switch id.Step() {
	case jobstep.InteractiveStep:
		return slurmwire.InteractiveStep, nil
	case jobstep.BatchStep, jobstep.ExternStep:
		return 0, failure(errors.ErrUnsupported, "batch and extern steps have no streams to attach to; read the job's output file, or attach to a step that srun started")
	}
	if match := suffixedStep.FindStringSubmatch(id.Step()); match != nil {
		return 0, failure(errors.ErrUnsupported, "the components of a heterogeneous step are attached together, as %s.%s", id.Job(), match[1])
	}
	number, ok := parseNumber(id.Step())
	if !ok {
		return 0, fmt.Errorf("%w: %q is not a Slurm step id, which is a number or \"interactive\"", attach.ErrNoStep, id.Step())
	}
	return number, nil
}
