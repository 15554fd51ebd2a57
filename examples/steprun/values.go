package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"golang.org/x/sys/unix"
)

// flagValue is a flag that one function parses. Package flag's own would read 010
// as octal, and say only "parse error" of what they refuse.
type flagValue[T any] struct {
	field *T
	parse func(string) (T, error)
}

func parsed[T any](field *T, parse func(string) (T, error)) flagValue[T] {
	return flagValue[T]{field, parse}
}

func (v flagValue[T]) Set(text string) (err error) {
	*v.field, err = v.parse(text)
	return err
}

// String is the zero value's for a flagValue that package flag makes for comparison.
func (v flagValue[T]) String() string {
	if v.field == nil {
		v.field = new(T)
	}
	return fmt.Sprint(*v.field)
}

func appended(list *[]string) func(string) error {
	return func(text string) error {
		*list = append(*list, text)
		return nil
	}
}

func isBareNumber(text string) bool {
	return strings.Trim(strings.TrimSpace(text), "0123456789.") == ""
}

func parseCount(text string) (int, error) {
	n, err := strconv.ParseUint(strings.TrimSpace(text), 10, 31)
	if err != nil {
		return 0, errors.New("want a whole number, such as 4")
	}
	return int(n), nil
}

func parseCores(text string) (float64, error) {
	cores, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	if err != nil || !isBareNumber(text) {
		return 0, errors.New("want a number of cores, such as 0.5 or 2")
	}
	return cores, nil
}

// cpuList reads a lone number as that CPU, as taskset does and scripts rely on. It
// warns, because in Slurm's flags that is a count.
func cpuList(name string, cpus *[]int) func(string) error {
	return func(text string) (err error) {
		*cpus, err = cgroupacct.ParseCPUs(text)
		if count, notACount := parseCount(text); err == nil && notACount == nil && count > 0 {
			log.Printf("-%s %d is only the CPU of that number (%[2]d-%[2]d says so without this warning); for a count, give a list such as 0-%d, or -cpus-per-task",
				name, count, count-1)
		}
		return err
	}
}

// leastBareSize is 16 MiB as bytes and 16 TiB as Slurm's MiB, so a bare number from
// there up can only mean bytes.
const leastBareSize = 16 << 20

func parseSize(text string) (jobstep.Size, error) {
	size, err := jobstep.ParseSize(text)
	if err == nil && isBareNumber(text) && 0 < size && size < leastBareSize {
		return 0, fmt.Errorf("want a unit: %dM if that is MiB, as in Slurm, or %[1]dB", uint64(size))
	}
	return size, err
}

// parseWallTime reads Slurm's --time, where a bare number is minutes and 0 is no limit.
func parseWallTime(text string) (time.Duration, error) {
	text = strings.TrimSpace(text)
	if slices.Contains([]string{"UNLIMITED", "INFINITE"}, strings.ToUpper(text)) {
		return 0, nil
	}
	if text != "" && isBareNumber(text) {
		text += "m"
	}
	return jobstep.ParseDuration(text)
}

// parsePath keeps a flag whose file was left out from taking the next word for it.
func parsePath(text string) (string, error) {
	if strings.HasPrefix(text, "-") {
		return "", fmt.Errorf("want a file's name; for one that starts with a dash, type ./%s", text)
	}
	return text, nil
}

// parsePattern reads none as srun does.
func parsePattern(text string) (string, error) {
	if strings.EqualFold(text, "none") {
		return os.DevNull, nil
	}
	return parsePath(text)
}

func parsePathOrStdout(text string) (string, error) {
	if text == stdoutPath {
		return text, nil
	}
	return parsePath(text)
}

const lastSignal = 64 // SIGRTMAX

// setWarning also reads Slurm's --signal=B:USR1@60, where a bare time is seconds.
func (o *options) setWarning(text string) (err error) {
	name, before, _ := strings.Cut(strings.ToUpper(strings.TrimSpace(text)), "@")
	name = strings.TrimSpace(strings.TrimPrefix(name, "B:"))
	signal := unix.SignalNum("SIG" + strings.TrimPrefix(name, "SIG"))
	if number, err := strconv.ParseUint(name, 10, 8); err == nil && number <= lastSignal {
		signal = syscall.Signal(number)
	}
	o.spec.Warning = signal
	o.spec.WarnAt, err = jobstep.ParseDuration(strings.ToLower(before))
	if signal == 0 || err != nil || o.spec.WarnAt <= 0 {
		return errors.New("want a signal and a time, such as USR1@5m")
	}
	return nil
}
