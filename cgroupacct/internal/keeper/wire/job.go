package wire

import (
	"fmt"
	"io"
)

// A job has a keeper too. That starts no task, and is a further manager of each of the
// job's steps, so that a wish for the whole job is still one request:
//
//	manager                      job's keeper                 step's keeper
//	launch {plan with a job}  ->
//	join {step}               ->                              on a new connection
//	                          <- reply
//	                                                          is started with the manager's end
//	                             follow                    ->
//	stop, suspend, signal     -> the same, for each step   ->
//	                             job_time, at each change  ->
//	end_job                   -> stop, for each step       ->
//
// The job's keeper hangs up on a step that is drained. A step whose keeper loses that
// connection any sooner is lost with its job.
const (
	OpJoin    Operation = "join" // Data is the step's name within its job
	OpEndJob  Operation = "end_job"
	OpJobTime Operation = "job_time" // Time is what the job has left, or 0 for no limit; On: its clock runs
)

// JobPlan makes a [Plan] a job's.
type JobPlan struct {
	// MainStep names the step with whose end the job ends, if there is one.
	MainStep string `json:"main_step,omitempty"`
}

// Join makes conn, a new connection to a job's keeper, that of one of its steps.
func Join(conn io.ReadWriteCloser, step string) error {
	frames := NewConn(byteWise{conn})
	if err := writeJSON(frames, frameRequest, &Request{ID: 1, Op: OpJoin, Data: Text(step)}); err != nil {
		return fmt.Errorf("%w: %w", ErrGone, err)
	}
	_, payload, err := frames.read()
	if err != nil {
		return fmt.Errorf("%w: %w", ErrGone, err)
	}
	var reply Reply
	if err := deliver(payload, func(r Reply) { reply = r }); err != nil || reply.Failure == nil {
		return err
	}
	return reply.Failure
}

// byteWise keeps a buffered reader from taking what follows the reply, which is for
// the step's keeper.
type byteWise struct{ io.ReadWriteCloser }

func (b byteWise) Read(p []byte) (int, error) { return b.ReadWriteCloser.Read(p[:min(len(p), 1)]) }
