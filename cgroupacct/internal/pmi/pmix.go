package pmi

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
)

// A keeper and its step-pmix exchange lines of JSON:
//
//	keeper                        step-pmix
//	setup {data, text}        ->  the layout in JSON, and a directory for it to make
//	                          <-  env {rank, env} for each rank in order, or error {text}
//	                          <-  init, finalize or abort {rank, code, text}
//	noted                     ->  only then may the rank go on, so its exit cannot overtake the news
//	                          <-  fence {data}, when all ranks of the node wait in one
//	fence {data}              ->  with the data of all nodes
//
// step-pmix exits when the connection ends. The two are built apart, so only add to this.
const (
	PMIxSetup    PMIxKind = "setup"
	PMIxEnv      PMIxKind = "env"
	PMIxError    PMIxKind = "error"
	PMIxInit     PMIxKind = "init"
	PMIxFinalize PMIxKind = "finalize"
	PMIxAbort    PMIxKind = "abort"
	PMIxNoted    PMIxKind = "noted"
	PMIxFence    PMIxKind = "fence"

	// maxMessage has room for a round in base 64.
	maxMessage = MaxExchanged/3*4 + 1024
	// maxRankEnv bounds the bytes of a rank's variables.
	maxRankEnv = 16 << 10
)

// PMIxFlag is step-pmix's only argument.
const PMIxFlag = "-jobstep-pmix"

// HowToBuildPMIx ends the error of a step that lacks step-pmix.
const HowToBuildPMIx = "install libpmix-dev, and run: go install -tags pmix github.com/jobstep/jobstep/cgroupacct/cmd/step-pmix"

// PMIxKind says what a [PMIxMessage] is.
type PMIxKind string

// PMIxMessage has the fields that its kind needs.
type PMIxMessage struct {
	Kind PMIxKind `json:"kind"`
	Rank int      `json:"rank,omitempty"`
	Code int      `json:"code,omitempty"`
	Text string   `json:"text,omitempty"`
	// Env has a NUL after each variable.
	Env  []byte `json:"env,omitempty"`
	Data []byte `json:"data,omitempty"`
}

// PMIxConn is either end of the connection. One goroutine may receive, and any number send.
type PMIxConn struct {
	conn    io.ReadWriteCloser
	lines   *bufio.Scanner
	sending sync.Mutex
}

// NewPMIxConn takes over conn.
func NewPMIxConn(conn io.ReadWriteCloser) *PMIxConn {
	lines := bufio.NewScanner(conn)
	lines.Buffer(nil, maxMessage)
	return &PMIxConn{conn: conn, lines: lines}
}

// Send waits while the other end does not read.
func (c *PMIxConn) Send(message PMIxMessage) error {
	c.sending.Lock()
	defer c.sending.Unlock()
	return json.NewEncoder(c.conn).Encode(message)
}

// Receive returns [io.EOF] once the other end has gone.
func (c *PMIxConn) Receive() (message PMIxMessage, err error) {
	if c.lines.Scan() {
		err = json.Unmarshal(c.lines.Bytes(), &message)
		return message, err
	}
	if errors.Is(c.lines.Err(), bufio.ErrTooLong) {
		return message, ErrTooLarge
	}
	return message, io.EOF
}

func (c *PMIxConn) close() { _ = c.conn.Close() }

// ConnectPMIx returns the socket with which step-pmix is to be started. [Job.SetUpPMIx] comes next.
func (j *Job) ConnectPMIx() (socket *os.File, err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.isClosed() {
		return nil, ErrClosed
	}
	ours, socket, err := socketPair()
	if err == nil {
		j.server = NewPMIxConn(ours)
	}
	return socket, err
}

// SetUpPMIx returns the variables of each rank of the node, once step-pmix serves them.
func (j *Job) SetUpPMIx(dir string) (envs [][]string, err error) {
	layout, err := json.Marshal(j.layout)
	if err != nil {
		return nil, err
	}
	_ = j.server.Send(PMIxMessage{Kind: PMIxSetup, Data: layout, Text: dir}) // a server that has gone may have left its reason
	for len(envs) < len(j.ranks) {
		message, err := j.server.Receive()
		switch {
		case errors.Is(err, io.EOF):
			return nil, errors.New("it ended before it served the ranks")
		case err != nil:
			return nil, err
		case message.Kind == PMIxError:
			return nil, fmt.Errorf("%.200q", message.Text)
		case message.Kind != PMIxEnv || message.Rank != j.first+len(envs) || len(message.Env) > maxRankEnv:
			return nil, fmt.Errorf("it did not send the variables of rank %d, in at most %d bytes", j.first+len(envs), maxRankEnv)
		}
		envs = append(envs, strings.FieldsFunc(string(message.Env), func(r rune) bool { return r == 0 }))
	}
	go j.followPMIx()
	return envs, nil
}

func (j *Job) followPMIx() {
	toAnswer := make(chan *round, 1)
	defer close(toAnswer)
	go j.answerFences(toAnswer)
	var err error
	for err == nil {
		var message PMIxMessage
		if message, err = j.server.Receive(); err == nil {
			err = j.hear(message, toAnswer)
		}
	}
	if errors.Is(err, io.EOF) {
		err = errors.New("it has ended")
	}
	j.fail(Failure{Rank: NoRank, Cause: fmt.Sprintf("the ranks have lost step-pmix: %v", err)})
}

func (j *Job) hear(message PMIxMessage, toAnswer chan<- *round) error {
	if message.Kind == PMIxFence {
		return j.fence(message.Data, toAnswer)
	}
	if message.Rank < j.first || message.Rank-j.first >= len(j.ranks) {
		return fmt.Errorf("it tells of rank %d, which is not on this node", message.Rank)
	}
	switch r := &j.ranks[message.Rank-j.first]; message.Kind {
	case PMIxInit:
		j.setStage(r, initialized)
	case PMIxFinalize:
		j.setStage(r, finalized)
	case PMIxAbort:
		j.abort(r, message.Code, message.Text)
	default:
		return fmt.Errorf("it sent a message of the kind %.40q", message.Kind)
	}
	_ = j.server.Send(PMIxMessage{Kind: PMIxNoted}) // the next Receive sees a server that has gone
	return nil
}

// fence does not wait for the other nodes, since a rank may abort meanwhile.
func (j *Job) fence(part []byte, toAnswer chan<- *round) (err error) {
	j.update(func() *Failure {
		if j.round.arrived > 0 || len(toAnswer) > 0 {
			err = errors.New("it began a fence before the last had ended")
			return nil
		}
		j.round.arrived = len(j.ranks)
		toAnswer <- j.round
		return j.fill(part)
	})
	return err
}

func (j *Job) answerFences(toAnswer <-chan *round) {
	for r := range toAnswer {
		select {
		case <-r.done:
			_ = j.server.Send(PMIxMessage{Kind: PMIxFence, Data: r.all}) // followPMIx sees a server that has gone
		case <-j.closed:
		}
	}
}
