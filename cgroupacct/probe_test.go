package cgroupacct_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const probeMarker = "-jobstep-probe"

type demand = cgrouptest.Demand

// probeMain makes the test binary a task that tries each demand on its stdin, and
// answers true, false or an unexpected error.
func probeMain() {
	if len(os.Args) < 2 || os.Args[1] != probeMarker {
		return
	}
	fmt.Println("ready")
	for input := json.NewDecoder(os.Stdin); ; {
		var d demand
		if input.Decode(&d) != nil {
			syscall.Exit(0)
		}
		if granted, err := try(d); err != nil {
			fmt.Println(err)
		} else {
			fmt.Println(granted)
		}
	}
}

// grantedUnless takes one errno for the kernel's refusal.
func grantedUnless(err error, refusal syscall.Errno) (bool, error) {
	if errors.Is(err, refusal) {
		return false, nil
	}
	return err == nil, err
}

func try(d demand) (granted bool, err error) {
	switch {
	case d.Memory > 0:
		err := workload.Command(fmt.Sprint("touch=", uint64(d.Memory)/mib)).Run()
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL {
			return false, nil
		}
		return err == nil, err
	case len(d.CPUs) > 0:
		var set unix.CPUSet
		err := unix.SchedGetaffinity(0, &set)
		return !slices.ContainsFunc(d.CPUs, func(cpu int) bool { return !set.IsSet(cpu) }), err
	case d.CPUQuota > 0:
		return coresObtained() >= d.CPUQuota, nil
	case d.Pids > 0:
		return grantedUnless(forkMany(d.Pids), syscall.EAGAIN)
	case d.Device != "":
		_, err := os.OpenFile(d.Device, os.O_RDONLY, 0)
		return grantedUnless(err, syscall.EPERM)
	}
	pages, err := unix.Mmap(-1, 0, int(d.HugePages[2*mib]), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_HUGETLB)
	if err == nil {
		clear(pages)
		err = unix.Munmap(pages)
	}
	return grantedUnless(err, syscall.ENOMEM)
}

// coresObtained spins for a while, and returns the CPU time that it got for each second.
func coresObtained() float64 {
	used := func() time.Duration {
		var now unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now)
		return time.Duration(now.Nano())
	}
	began, before := time.Now(), used()
	var after time.Duration
	for time.Since(began) < time.Second/2 {
		after = used()
	}
	return float64(after-before) / float64(time.Since(began))
}

// forkMany has n children at once. A zombie counts until it is waited for.
func forkMany(n int) error {
	for range n {
		child := exec.Command("true")
		if err := child.Start(); err != nil {
			return err
		}
		defer func() { _ = child.Wait() }()
	}
	return nil
}

// probe is a task that tries to pass its limits. On a fake tree the tree answers.
type probe struct {
	w      *world
	step   *cgroupacct.Step
	number int
	task   *task
}

func (w *world) probe(step *cgroupacct.Step, number int) *probe {
	w.Helper()
	if w.fake != nil {
		require.NoError(w, step.Attach(w.Context(), number, w.fake.Spawn()))
		return &probe{w, step, number, nil}
	}
	cmd := workload.Command()
	cmd.Args[1] = probeMarker
	cmd.Env = append(os.Environ(), "GOMAXPROCS=1") // so that it needs no new thread at its limit
	task := start(w.T, step, number, cmd)
	require.Equal(w, "ready", task.line())
	return &probe{w, step, number, task}
}

func (p *probe) gets(d demand) bool {
	p.w.Helper()
	if p.w.fake != nil {
		return p.w.fake.Allows(p.step.ID(), p.number, d)
	}
	require.NoError(p.w, json.NewEncoder(p.task.stdin).Encode(d))
	answer := p.task.line()
	require.Contains(p.w, []string{"true", "false"}, answer)
	return answer == "true"
}

func (p *probe) expect(granted bool, demands ...demand) {
	p.w.Helper()
	for _, d := range demands {
		got := p.gets(d)
		// A busy emulator can spoil one measurement of CPU time, but not every one.
		for try := 0; got != granted && d.CPUQuota > 0 && try < 20; try++ {
			got = p.gets(d)
		}
		assert.Equal(p.w, granted, got, "step %s task %d asked for %+v", p.step.ID(), p.number, d)
	}
}

func (p *probe) isGranted(demands ...demand) { p.w.Helper(); p.expect(true, demands...) }
func (p *probe) isRefused(demands ...demand) { p.w.Helper(); p.expect(false, demands...) }
