// Release-agent removes the cgroups that finished jobs leave behind: as the
// kernel's release hook on cgroup v1, as a watcher on v2, or in one sweep.
// Run it with -h for the command lines.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"log/syslog"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/term"

	"github.com/jobstep/jobstep/internal/printable"
)

const usage = `usage: release-agent CGROUP          the kernel's call: remove an empty cgroup
       release-agent sync CGROUP     the same, for a caller that holds the lock
       release-agent sweep [-n] [-min-age D] [-ignore-recovery] [-json] DIR
                                     remove every stale cgroup at or below DIR
       release-agent watch [-grace D] DIR
                                     remove cgroups as they become empty (v2)
       release-agent install [-replace] [CONTROLLER...]
                                     have the kernel call this program (v1)
       release-agent uninstall [CONTROLLER...]

CGROUP is a path below the mount point, such as /slurm/uid_1000/job_7, or a whole
one. Installed as release_<controller>, the program serves that controller.
DIR is a directory at or below /sys/fs/cgroup. D is a duration, such as 90s or 2h.

  -n                print what would be removed, and change nothing
  -min-age D        keep cgroups that were made or changed less than D ago
  -ignore-recovery  also remove empty steps that are kept for recovery; their
                    usage is lost
  -json             print the report as JSON
  -grace D          how long a new cgroup may wait for its first process (10s)
  -replace          displace another release agent

For every form:
  -lock-timeout D   how long to wait for the lock on a mount (30s)

For every form but install, since the kernel passes no flags:
  -prefix P         the job hierarchy (jobstep, slurm and slurm_<node>)
  -conf FILE        read CgroupPrefix and CgroupMountpoint here
                    (/etc/slurm/cgroup.conf)

Exit status: 0 on success, also for a cgroup that is gone or that a manager will
remove; 1 on failure; 2 if CGROUP is not empty.
`

// kernelConf is the only configuration that the kernel's call can find.
const kernelConf = "/etc/slurm/cgroup.conf"

const (
	exitFailure = 1
	exitInUse   = 2
)

// process is what a run takes from its surroundings.
type process struct {
	program        string // as it was called
	stdout, stderr io.Writer
	systemLog      func(priority syslog.Priority, message string)
	defaultConf    string
	tree           fs.FS
}

func main() {
	p := process{program: os.Args[0], stdout: os.Stdout, stderr: os.Stderr, systemLog: writeSystemLog, defaultConf: kernelConf}
	if term.IsTerminal(int(os.Stderr.Fd())) {
		p.systemLog = func(syslog.Priority, string) {} // a person is the caller
	}
	slurmConf := os.Getenv("SLURM_CONF")
	if slurmConf != "" {
		p.defaultConf = filepath.Join(filepath.Dir(slurmConf), "cgroup.conf")
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	status := p.run(ctx, os.Args[1:])
	stop()
	os.Exit(status)
}

func (p process) run(ctx context.Context, args []string) int {
	line, err := parseCommandLine(args)
	if errors.Is(err, flag.ErrHelp) {
		fmt.Fprint(p.stdout, usage)
		return 0
	} else if err != nil {
		fmt.Fprintf(p.stderr, "release-agent: %s\n\n%s", printable.String(err.Error()), usage)
		return exitFailure
	}
	err = p.execute(ctx, line)
	if err == nil {
		return 0
	}
	status, priority := exitFailure, syslog.LOG_ERR
	if errors.Is(err, errInUse) {
		status, priority = exitInUse, syslog.LOG_INFO // a new job may simply have come first
	}
	for message := range strings.SplitSeq(err.Error(), "\n") {
		message = printable.String(strings.TrimPrefix(message, "releaseagent: "))
		fmt.Fprintln(p.stderr, "release-agent:", message)
		if line.verb == kernelCall {
			p.systemLog(priority, message) // the kernel gives its hook no stderr
		}
	}
	return status
}

// writeSystemLog uses the kernel's log where no syslog daemon listens.
func writeSystemLog(priority syslog.Priority, message string) {
	const tag, maxLength = "release-agent", 900 // /dev/kmsg refuses a long line
	priority |= syslog.LOG_DAEMON
	if log, err := syslog.New(priority, tag); err == nil {
		defer log.Close()
		if _, err := io.WriteString(log, message); err == nil {
			return
		}
	}
	if kmsg, err := os.OpenFile("/dev/kmsg", os.O_WRONLY, 0); err == nil {
		defer kmsg.Close()
		fmt.Fprintf(kmsg, "<%d>%s[%d]: %s\n", priority, tag, os.Getpid(), message[:min(len(message), maxLength)])
	}
}
