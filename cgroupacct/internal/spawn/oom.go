package spawn

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"golang.org/x/sys/unix"
)

const oomScoreFile = "/proc/self/oom_score_adj"

// A child copies its OOM score from the whole process as it is forked, and
// os/exec runs nothing of ours before exec. A score that was written afterwards
// would miss what the child had forked by then. So the process itself takes the
// task's score for the length of the fork.

// oomScore is the state of that, of which a process has one. Forks that want the
// same score run together; one that wants another waits until they are done.
var oomScore struct {
	queue sync.Mutex // held while waiting, so that later forks do not overtake

	mu      sync.Mutex // guards what follows; taken after queue
	forks   int
	own     int // the score to go back to
	current int
	file    *os.File // open while the two differ, so that going back needs no descriptor
}

// scoreRule gives a child's score from the process's own.
type scoreRule func(own int) int

// withOOMScore runs fork while the process has the score for the child.
func withOOMScore(wanted scoreRule, fork func() error) error {
	if err := takeOOMScore(wanted); err != nil {
		return fmt.Errorf("give the command its OOM score: %w", err)
	}
	defer returnOOMScore()
	return fork()
}

func taskScore(configured int) scoreRule {
	return func(own int) int {
		if configured != 0 {
			return configured
		}
		return max(own, 0)
	}
}

func takeOOMScore(wanted scoreRule) error {
	o := &oomScore
	o.queue.Lock()
	defer o.queue.Unlock()
	o.mu.Lock()
	defer o.mu.Unlock()
	for o.forks > 0 && o.current != wanted(o.own) {
		o.mu.Unlock()
		_ = unix.Nanosleep(&unix.Timespec{Nsec: 500_000}, nil) // about one fork, in real time even under synctest
		o.mu.Lock()
	}
	if o.forks == 0 {
		if err := changeOOMScore(wanted); err != nil {
			return err
		}
	}
	o.forks++
	return nil
}

// changeOOMScore is for the first of the forks, and needs mu.
func changeOOMScore(wanted scoreRule) error {
	own, err := readOOMScore()
	if err != nil {
		return err
	}
	o := &oomScore
	o.own, o.current = own, wanted(own)
	if o.current == own {
		return nil
	}
	file, err := os.OpenFile(oomScoreFile, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	if _, err := file.WriteString(strconv.Itoa(o.current)); err != nil {
		return errors.Join(err, file.Close())
	}
	o.file = file
	return nil
}

func returnOOMScore() {
	o := &oomScore
	o.mu.Lock()
	defer o.mu.Unlock()
	o.forks--
	if o.forks == 0 && o.file != nil {
		_, _ = o.file.WriteString(strconv.Itoa(o.own)) // a process may always go back to a score that it had
		_ = o.file.Close()
		o.file = nil
	}
}

func readOOMScore() (int, error) {
	text, err := proc.ReadFile(oomScoreFile, make([]byte, 16))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}
