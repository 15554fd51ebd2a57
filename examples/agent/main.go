// Command agent is the node agent of docs/jobs.md, and its client. Its jobs run on if it is killed or upgraded.
package main

import (
	"cmp"
	"context"
	"encoding/gob"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
)

const usage = "usage: agent serve | list | cancel JOB | submit [-time 1h] [-mem 1G] JOB COMMAND | run [-n 4] [-mpi pmi] JOB.STEP COMMAND"

type agent struct {
	dir string
	sup *supervisor.Supervisor
}

type request struct {
	Verb, Dir string
	Args, Env []string
}

type reply struct {
	Text   string
	Status int
}

func main() {
	supervisor.KeepIfAsked()
	a := agent{dir: must(filepath.Abs(cmp.Or(os.Getenv("AGENT_DIR"), "/var/lib/agent")))}
	flag.Usage = func() { fmt.Fprintln(os.Stderr, usage) }
	if flag.Parse(); flag.Arg(0) != "serve" {
		answer := a.ask(request{flag.Arg(0), must(os.Getwd()), flag.Args()[min(1, flag.NArg()):], os.Environ()})
		fmt.Print(answer.Text)
		os.Exit(answer.Status)
	}
	cfg := cgroupacct.Config{Prefix: "/jobstep"}
	plugins := must(jobstep.NewRegistry(cgroupacct.CgroupPlugin(cfg), cgroupacct.LinuxPlugin(cfg)))
	node, _, err := cgroupacct.PluginType.Choose(context.Background(), plugins, must(jobstep.LoadConf(must(filepath.Glob(a.dir+"/conf"))...)))
	a.serve(must(a.open(context.Background(), must(node, err))))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// ask is the client. It repeats a run until some agent answers, which starts the step at most once.
func (a *agent) ask(req request) (answer reply) {
	for ; ; time.Sleep(time.Second / 4) {
		conn, err := net.Dial("unix", a.dir+"/socket")
		if err == nil {
			err = errors.Join(gob.NewEncoder(conn).Encode(req), gob.NewDecoder(conn).Decode(&answer), conn.Close())
		}
		if err == nil {
			return answer
		} else if req.Verb != "run" {
			return reply{fmt.Sprintln("no answer from the agent:", err), 1}
		}
	}
}

func (a *agent) open(ctx context.Context, node *cgroupacct.Node) (net.Listener, error) {
	cfg := supervisor.Config{Node: node, StateDir: a.dir + "/state", WithJobs: []jobstep.Attendant{hooks{dir: a.dir}}, Store: a.store, Logger: slog.Default()}
	a.sup = must(supervisor.Open(ctx, cfg))
	if _, err := a.sup.Recover(ctx); err != nil {
		log.Print(err) // those jobs are left as they were
	}
	_ = os.Remove(a.dir + "/socket") // that of the agent before
	listener, err := net.Listen("unix", a.dir+"/socket")
	return listener, cmp.Or(err, os.Chmod(a.dir+"/socket", 0o666), os.Chmod(a.dir, 0o711))
}

func (a *agent) store(_ context.Context, record supervisor.Record) error {
	file, err := os.OpenFile(a.dir+"/"+record.Step.String()+".json", os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_SYNC, 0o600)
	return errors.Join(err, json.NewEncoder(file).Encode(record), file.Close())
}

func (a *agent) serve(listener net.Listener) {
	for conn, err := listener.Accept(); !errors.Is(err, net.ErrClosed); conn, err = listener.Accept() {
		if err == nil {
			go a.answer(conn.(*net.UnixConn))
		}
	}
}

func (a *agent) answer(conn *net.UnixConn) {
	defer conn.Close()
	var req request
	var peer *syscall.Ucred
	raw, _ := conn.SyscallConn() // fails only for a nil connection
	_ = raw.Control(func(fd uintptr) { peer, _ = syscall.GetsockoptUcred(int(fd), syscall.SOL_SOCKET, syscall.SO_PEERCRED) })
	answer, err := reply{}, gob.NewDecoder(io.LimitReader(conn, 8<<20)).Decode(&req)
	if err == nil {
		answer, err = a.handle(context.Background(), req, peer.Uid)
	}
	if err != nil { // one bad job never ends the agent
		answer = reply{fmt.Sprintln(err), 1}
	}
	_ = gob.NewEncoder(conn).Encode(answer) // the client may have gone
}

func (a *agent) handle(ctx context.Context, req request, uid uint32) (answer reply, err error) {
	spec := supervisor.Spec{Dir: req.Dir, Env: req.Env, Output: "%j.%s.out"}
	flags := flag.NewFlagSet(req.Verb, flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.IntVar(&spec.Tasks, "n", 1, "")
	flags.StringVar((*string)(&spec.MPI.Protocol), "mpi", "", "")
	flags.Func("time", "", func(text string) (err error) {
		spec.Time, err = jobstep.ParseDuration(regexp.MustCompile(`^[ \d.]+$`).ReplaceAllString(text, "${0}m")) // bare minutes, as in Slurm
		return err
	})
	flags.TextVar(&spec.Limits.Memory, "mem", jobstep.Size(0), "")
	flagErr := flags.Parse(req.Args)
	jobID, stepName, _ := strings.Cut(flags.Arg(0), ".")
	spec.ID, err = jobstep.NewStepID(jobID, cmp.Or(stepName, jobstep.BatchStep))
	job, exists := a.sup.Job(jobID)
	_, recordErr := os.Stat(a.dir + "/" + filepath.Base(jobID) + "." + jobstep.WholeJob + ".json")
	switch {
	case req.Verb == "list":
		for _, job := range a.sup.Jobs() {
			answer.Text += fmt.Sprintln(job.ID(), job.Status().Phase, "uid", job.Status().User.UID, "steps", len(job.Steps()))
		}
		return answer, nil
	case flagErr != nil || err != nil || (req.Verb != "submit" && req.Verb != "run" && req.Verb != "cancel"):
		return answer, errors.Join(cmp.Or(flagErr, err), errors.New(usage))
	case recordErr == nil:
		return answer, fmt.Errorf("job %s has ended", jobID)
	case req.Verb != "submit" && (!exists || (uid != 0 && uid != job.Status().User.UID)):
		return answer, fmt.Errorf("you have no job %q", jobID)
	case req.Verb == "cancel":
		job.Cancel(syscall.SIGTERM, fmt.Sprint("cancelled by uid ", uid))
		return answer, nil
	}
	if spec.Command = flags.Args()[1:]; req.Verb == "run" {
		record, err := a.run(ctx, spec)
		return reply{fmt.Sprintln(record), record.Status()}, err
	}
	if spec.User, err = supervisor.LookupUser(fmt.Sprint(uid)); err == nil {
		job, err = a.sup.StartJob(ctx, supervisor.JobSpec{ID: jobID, MainStep: spec.ID.Step(), User: spec.User, Time: spec.Time, Limits: spec.Limits})
	}
	if err == nil {
		_, err = job.Start(ctx, spec)
	}
	return answer, err
}

// run looks among the steps first, since a record is stored before its step leaves those.
func (a *agent) run(ctx context.Context, spec supervisor.Spec) (record supervisor.Record, err error) {
	if step, runs := a.sup.Step(spec.ID); runs {
		return step.Wait(ctx)
	}
	if stored, err := os.ReadFile(a.dir + "/" + spec.ID.String() + ".json"); err == nil {
		err = json.Unmarshal(stored, &record)
		return record, err
	}
	return a.sup.Run(ctx, spec) // its id puts it in its job, whose user it gets
}

// hooks runs the site's prolog and epilog, each with the job's id and uid.
type hooks struct {
	dir string
	job jobstep.AttendedStep
}

func (hooks) Name() string                    { return "prolog and epilog" }
func (h hooks) End(ctx context.Context) error { return h.run(ctx, "epilog", true) }

func (h hooks) Attend(ctx context.Context, job jobstep.AttendedStep) (jobstep.Attendance, error) {
	h.job = job
	return h, h.run(ctx, "prolog", !job.Recovered)
}

func (h hooks) run(ctx context.Context, name string, isDue bool) error {
	if _, err := os.Lstat(h.dir + "/" + name); errors.Is(err, os.ErrNotExist) || !isDue {
		return nil
	}
	return exec.CommandContext(ctx, h.dir+"/"+name, h.job.ID.Job(), fmt.Sprint(h.job.User.UID)).Run()
}
