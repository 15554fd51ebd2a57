package proctree

import (
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
)

// trackVariable in the environment finds a process whose parent has gone.
const trackVariable = "JOBSTEP_TRACK"

// ownerByEnvironment reports in sure whether a later look would find the same.
func (t *Table) ownerByEnvironment(stat proc.Stat, giveUp time.Time) (owner *task, sure bool) {
	start, seen := t.unrelated[stat.Pid]
	isUnrelated := seen && start == stat.Birth
	if isUnrelated || stat.Birth < t.born {
		return nil, true
	}
	tokens, sure := t.tokensOf(stat)
	if !sure && t.awaited[stat.Pid] != stat.Birth {
		tokens, sure = t.tokensAfterExec(stat.Process, giveUp)
	}
	for _, token := range tokens {
		if owner == nil {
			owner = t.ownerOf(token)
		}
	}
	// Until its exec, a child of ours shows our environment.
	return owner, sure && stat.Parent != os.Getpid()
}

// tokensAfterExec keeps a daemon that is just starting from being missed at its step's end.
// An exec can pass between two looks, so it takes several to believe in an empty environment.
func (t *Table) tokensAfterExec(p proc.Process, giveUp time.Time) (tokens []string, sure bool) {
	for looks := 5; looks > 0 && !sure && time.Now().Before(giveUp); {
		stat, err := t.stat(p.Pid)
		switch {
		case err != nil || stat.Process != p:
			return nil, false
		case stat.IsInExec || stat.State == 'D': // as when an exec moves to another CPU
			time.Sleep(100 * time.Microsecond)
		default:
			tokens, sure = t.tokensOf(stat)
			looks--
		}
	}
	return tokens, sure
}

// tokensOf returns those in a process's environment, its own task's first.
func (t *Table) tokensOf(stat proc.Stat) (tokens []string, sure bool) {
	if stat.State == 'D' {
		return nil, false // reading its environment could hang with it
	}
	environment, err := read(t, func() (proc.Environment, error) { return proc.ReadEnvironment(stat.Pid) })
	if isShortage(err) {
		return nil, false
	}
	for _, list := range environment.Values(trackVariable) {
		tokens = append(tokens, strings.Split(list, ",")...)
	}
	// During exec the environment reads as empty.
	return tokens, err != nil || len(environment) > 0
}

func (t *Table) ownerOf(token string) *task {
	const maxTasks = 65536 // a job can put any number in its environment
	stepToken, digits, _ := strings.Cut(token, ".")
	number, err := strconv.ParseUint(digits, 10, 31)
	if step := t.restored[stepToken]; step != nil && err == nil && len(step.tasks) < maxTasks {
		return step.task(int(number))
	}
	return t.tokens[token]
}
