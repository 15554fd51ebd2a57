package main

const usage = `Usage: stepattach [-lQvVhu] [--layout [--json]] [--pty] [--read-only]
                  [--input-filter=TASKS] [--output-filter=TASKS]
                  [--error-filter=TASKS] [--connect=ADDR]...
                  [--wait[=DURATION]] JOB[.STEP]
       stepattach --list [--json] [JOB]
`

const help = `Usage: stepattach [options] JOB[.STEP]
       stepattach --list [JOB]

Show a running step's output, pass input to it, and exit with its status.
On Slurm, JOB may be 42, 42_7, 42+1 or a SLUID, and alone means its only step.

  -l, --label                start each line with its task's id
      --input-filter=TASKS   send stdin only to these tasks, such as 0,4-7
      --output-filter=TASKS  show only these tasks' stdout, and their stderr
                             unless --error-filter is given
      --error-filter=TASKS   show only these tasks' stderr
      --read-only            send nothing; stdin from /dev/null means the same
      --wait[=DURATION]      wait for a pending job or step, or at most this long
      --layout               print which tasks run where, and do not attach
      --json                 print the layout or the list as JSON
      --debugger-test        print the process table on attaching

Terminals:
      --pty                  join the terminal of task 0
      --pty-task=ID          join this task's terminal instead
      --detach-key=KEY       leave --pty with this key (default ctrl-]), or none

Slurm, the default:
      --list                 list your running steps, or those of JOB
      --slurm-protocol=N     speak this protocol version, and do not probe
      --buffer-limit=SIZE    output kept on disk for a slow reader (default 1G)

A manager that embeds jobstep:
      --connect=ADDR         unix:PATH, HOST:PORT or n[1-3]:PORT; repeatable
      --tls-cert=FILE        our certificate, required for HOST:PORT
      --tls-key=FILE         its key, if not in the same file
      --tls-ca=FILE          the authority that signed the servers' certificates
      --tls-server-name=NAME expect this name in them, and not the host's
      --lossless             have the tasks wait for us, if the manager allows
      --timeout=DURATION     give a node up after this long (default 15s)

  -Q, --quiet                print only errors
  -v, --verbose              say what is going on; repeat for more
  -V, --version              print the version
  -h, --help                 print this text
  -u, --usage                print a short summary

Long options may be shortened. Ctrl-C detaches and leaves the step running; the
end of stdin is passed on to the tasks. The exit status is the highest task
status, and at least $SLURM_EXIT_ERROR (default 1) if anything was lost. Ctrl-Z
is refused for Slurm and with --lossless, since the tasks would have to wait.
`
