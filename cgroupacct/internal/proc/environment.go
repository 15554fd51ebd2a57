package proc

import (
	"strconv"
	"strings"
)

// Environment is a process's variables as /proc has them. It is empty during an exec.
type Environment string

// ReadEnvironment takes all in one call, since an exec between two would cut it short.
// It can hang with a process that waits for storage.
func ReadEnvironment(pid int) (Environment, error) {
	for size := 16 << 10; ; size *= 8 {
		text, err := ReadFile("/proc/"+strconv.Itoa(pid)+"/environ", make([]byte, size))
		if len(text) < size {
			return Environment(text), err
		}
	}
}

// Values returns those of each variable that has the name.
func (e Environment) Values(name string) (values []string) {
	for variable := range strings.SplitSeq(string(e), "\x00") {
		if key, value, isSet := strings.Cut(variable, "="); isSet && key == name {
			values = append(values, value)
		}
	}
	return values
}
