package pmi

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
)

// In PMI-1 a rank sends a line of NAME=VALUE words, and waits for a line in reply:
//
//	init, get_maxes, get_appnum, get_my_kvsname
//	put, barrier_in, get                          any number of times
//	finalize
//	abort                                         at any time, and without a reply

// Descriptor is the number under which a rank, or a PMIx server, finds its socket.
const Descriptor = 3

// Connect serves PMI-1 to a rank, which is to be started with the socket and the variables.
func (j *Job) Connect(number int) (socket *os.File, env []string, err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.isClosed() {
		return nil, nil, ErrClosed
	}
	r := &j.ranks[number-j.first]
	if r.socket, socket, err = socketPair(); err != nil {
		return nil, nil, err
	}
	r.gone, r.served = make(chan struct{}), make(chan struct{})
	go func() {
		defer close(r.served)
		defer r.socket.Close()
		j.serve(r, r.socket)
	}()
	return socket, []string{"PMI_FD=" + strconv.Itoa(Descriptor), "PMI_RANK=" + strconv.Itoa(number), "PMI_SIZE=" + strconv.Itoa(j.size)}, nil
}

// serve ends the job for a request that it cannot take, since MPI would hang or go on with half its data.
func (j *Job) serve(r *rank, conn io.ReadWriter) {
	lines := bufio.NewScanner(conn)
	lines.Buffer(make([]byte, 128), maxLine)
	var err error
	for err == nil && lines.Scan() {
		var reply string
		if reply, err = j.answer(r, lines.Text()); err == nil && reply != "" {
			_, _ = io.WriteString(conn, reply+"\n") // a rank that has gone may have sent more
		}
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		err = fmt.Errorf("a line is past the limit of %d bytes", maxLine)
	}
	if err != nil && !errors.Is(err, ErrClosed) {
		j.fail(Failure{Rank: r.number, Cause: fmt.Sprintf("rank %d made a PMI request that cannot be served: %v", r.number, err)})
	}
}

// parseRequest lets a value or an abort's message run to the end of the line, since it may hold spaces.
func parseRequest(line string) (map[string]string, error) {
	fields := map[string]string{}
	for rest := strings.TrimLeft(line, " "); rest != ""; rest = strings.TrimLeft(rest, " ") {
		name, after, found := strings.Cut(rest, "=")
		if !found || name == "" || strings.Contains(name, " ") {
			return nil, fmt.Errorf("%.40q is not NAME=VALUE", rest)
		}
		if name == "value" || name == "message" || name == "error_msg" {
			fields[name] = after
			break
		}
		fields[name], rest, _ = strings.Cut(after, " ")
	}
	return fields, nil
}

func (j *Job) answer(r *rank, line string) (reply string, err error) {
	request, err := parseRequest(line)
	if err != nil {
		return "", err
	}
	switch command := request["cmd"]; command {
	case "init":
		if version := request["pmi_version"]; version != "1" {
			return "", fmt.Errorf("it asks for PMI version %.10q, and only 1 is served", version)
		}
		j.setStage(r, initialized)
		return "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0", nil
	case "get_maxes":
		return fmt.Sprintf("cmd=maxes kvsname_max=%d keylen_max=%d vallen_max=%d", maxName, maxKey, maxValue), nil
	case "get_appnum":
		return "cmd=appnum appnum=0", nil
	case "get_universe_size":
		return "cmd=universe_size size=" + strconv.Itoa(j.size), nil
	case "get_my_kvsname":
		return "cmd=my_kvsname kvsname=" + j.store.name, nil
	case "put":
		return "cmd=put_result rc=0 msg=success", j.put(request["key"], request["value"])
	case "get":
		return j.get(request["key"]), nil
	case "barrier_in":
		return "cmd=barrier_out", j.barrier(r)
	case "finalize":
		j.setStage(r, finalized)
		return "cmd=finalize_ack", nil
	case "abort":
		code, err := strconv.Atoi(request["exitcode"])
		if err != nil {
			code = 1
		}
		j.abort(r, code, "")
		return "", nil // at a reply, or at the end of the connection, MPICH would return from MPI_Abort
	case "publish_name", "unpublish_name", "lookup_name": // a program can do without these
		return "cmd=" + strings.TrimSuffix(command, "_name") + "_result rc=-1 msg=not_supported", nil
	}
	if request["mcmd"] == "spawn" {
		return "", errors.New("MPI_Comm_spawn is not supported")
	}
	return "", fmt.Errorf("%.40q is no command", line)
}

func (j *Job) put(key, value string) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.store.put(key, value)
}

func (j *Job) get(key string) (reply string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if value, found := j.store.values[key]; found {
		return "cmd=get_result rc=0 msg=success value=" + value
	}
	return "cmd=get_result rc=-1 msg=not_found value=unknown"
}

// barrier reads nothing more from the rank while it waits, so each is counted once.
func (j *Job) barrier(r *rank) error {
	var entered *round
	j.update(func() *Failure {
		entered = j.round
		entered.arrived++
		if failure := j.checkForDeadlock(); failure != nil || entered.arrived < len(j.ranks) {
			return failure
		}
		return j.fill(j.store.takePart())
	})
	select {
	case <-entered.done:
		return nil
	case <-r.gone:
	case <-j.closed:
	}
	return ErrClosed
}
