package pmi

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const initRequest = "cmd=init pmi_version=1 pmi_subversion=1"

func layoutOf(node int, ranks ...int) Layout {
	layout := Layout{Name: "7.0", Node: node}
	for i, n := range ranks {
		layout.Nodes = append(layout.Nodes, Node{fmt.Sprint("n", i+1), n})
	}
	return layout
}

type testJob struct {
	*Job
	t        *testing.T
	failures chan Failure
}

func newTestJob(t *testing.T, layout Layout) testJob {
	failures := make(chan Failure, 16)
	j := testJob{NewJob(layout, func(f Failure) { failures <- f }), t, failures}
	t.Cleanup(j.Close)
	return j
}

// peer is a rank's or a PMIx server's end of its socket.
type peer struct {
	t *testing.T
	*os.File
	lines *bufio.Reader
}

func newPeer(t *testing.T, socket *os.File) peer {
	t.Cleanup(func() { _ = socket.Close() })
	return peer{t, socket, bufio.NewReader(socket)}
}

func (j testJob) rank(number int) peer {
	socket, _, err := j.Connect(number)
	require.NoError(j.t, err)
	return newPeer(j.t, socket)
}

func (p peer) send(line string) {
	_, err := p.WriteString(line + "\n")
	require.NoError(p.t, err)
}

func (p peer) read() string {
	line, err := p.lines.ReadString('\n')
	require.NoError(p.t, err)
	return strings.TrimSuffix(line, "\n")
}

func (p peer) ask(line string) string {
	p.send(line)
	return p.read()
}

func TestRepliesOfPMI1(t *testing.T) {
	j := newTestJob(t, layoutOf(1, 4, 4, 2))
	r := j.rank(5)
	for _, c := range [][2]string{
		{initRequest, "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0"},
		{"cmd=get_maxes", "cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024"},
		{"cmd=get_appnum", "cmd=appnum appnum=0"},
		{"cmd=get_universe_size", "cmd=universe_size size=10"},
		{"cmd=get kvsname=x key=PMI_process_mapping", "cmd=get_result rc=0 msg=success value=(vector,(0,2,4),(2,1,2))"},
		{"cmd=get kvsname=x key=K", "cmd=get_result rc=-1 msg=not_found value=unknown"},
		{"cmd=put kvsname=x key=K value=a b=c \xff ", "cmd=put_result rc=0 msg=success"},
		{"cmd=get  key=K kvsname=x", "cmd=get_result rc=0 msg=success value=a b=c \xff "},
		{"cmd=lookup_name service=s", "cmd=lookup_result rc=-1 msg=not_supported"},
		{"cmd=finalize", "cmd=finalize_ack"},
	} {
		assert.Equal(t, c[1], r.ask(c[0]))
	}
	name := r.ask("cmd=get_my_kvsname")
	assert.Regexp(t, `^cmd=my_kvsname kvsname=7\.0-\w+$`, name)
	assert.NotEqual(t, name, newTestJob(t, layoutOf(0, 1)).rank(0).ask("cmd=get_my_kvsname"), "a step's id may be used again")
	j.Exited(5, "exited with status 0")
	assert.Empty(t, j.failures)
}

func TestMappingThatIsTooLongIsLeftOut(t *testing.T) {
	ranks := make([]int, 200)
	for i := range ranks {
		ranks[i] = 1 + i%2
	}
	assert.Contains(t, newTestJob(t, layoutOf(0, ranks...)).rank(0).ask("cmd=get key=PMI_process_mapping"), "not_found")
}

func TestBadRequestFailsTheJob(t *testing.T) {
	for request, cause := range map[string]string{
		"hello":                                  `"hello" is not NAME=VALUE`,
		"cmd=dance":                              `"cmd=dance" is no command`,
		"cmd=init pmi_version=2":                 `PMI version "2"`,
		"mcmd=spawn":                             "MPI_Comm_spawn is not supported",
		"cmd=put value=v":                        "a key has 1 to 64 bytes, not 0",
		strings.Repeat("x", maxLine):             "a line is past the limit of 2048 bytes",
		"cmd=put key=" + strings.Repeat("k", 65): "a key has 1 to 64 bytes, not 65",
		"cmd=put key=k value=" + strings.Repeat("v", 1025): "a value of 1025 bytes is past the limit of 1024",
	} {
		j := newTestJob(t, layoutOf(0, 2))
		j.rank(1).send(request)
		failure := <-j.failures
		assert.Equal(t, 1, failure.Rank)
		assert.Contains(t, failure.Cause, cause)
	}
}

func TestStoreIsBounded(t *testing.T) {
	fill := func(key func(int) string, value string) (err error) {
		s := newStore(layoutOf(0, 1))
		for i := 0; err == nil && i <= maxKeys; i++ {
			err = s.put(key(i), value)
		}
		return err
	}
	each, large := func(i int) string { return fmt.Sprint(i) }, strings.Repeat("v", maxValue)
	assert.ErrorContains(t, fill(each, ""), "limit of 524288 keys")
	assert.ErrorIs(t, fill(each, large), ErrTooLarge)
	assert.ErrorIs(t, fill(func(int) string { return "same" }, large), ErrTooLarge)
}

func TestAbortIsReadBeforeTheExitIsJudged(t *testing.T) {
	for range 100 {
		j := newTestJob(t, layoutOf(0, 2))
		r := j.rank(1)
		r.ask(initRequest)
		r.send("cmd=get_maxes\ncmd=abort exitcode=7")
		j.Exited(1, "exited with status 7")
		require.Equal(t, Failure{1, "rank 1 aborted with code 7", true, 7}, <-j.failures)
	}
}

func TestRankThatOthersWaitForFailsTheJob(t *testing.T) {
	const cause = "rank 1 exited with status 3, and other ranks wait for it"
	j := newTestJob(t, layoutOf(0, 2))
	j.Exited(1, "exited with status 3")
	assert.Empty(t, j.failures, "the tasks may have no use for MPI")
	j.rank(0).send("cmd=barrier_in")
	assert.Equal(t, cause, (<-j.failures).Cause)

	j = newTestJob(t, layoutOf(0, 2))
	j.rank(0).send("cmd=barrier_in")
	j.Exited(1, "exited with status 3")
	assert.Equal(t, cause, (<-j.failures).Cause)
}

func TestRoundMayBeRepeated(t *testing.T) {
	j := newTestJob(t, layoutOf(1, 1, 1))
	r := j.rank(1)
	j.Deliver(1, [][]byte{[]byte("early x\n"), nil})
	for round := 1; round <= 2; round++ {
		r.ask(fmt.Sprint("cmd=put key=own value=", round))
		r.send("cmd=barrier_in")
		for range 2 {
			number, part, err := j.Await()
			require.NoError(t, err)
			assert.Equal(t, round, number)
			assert.Equal(t, fmt.Sprintf("own %d\n", round), string(part))
		}
		j.Deliver(round-1, [][]byte{[]byte("other stale\n"), nil})
		j.Deliver(round, [][]byte{fmt.Appendf(nil, "other %d\n", round), nil})
		j.Deliver(round, [][]byte{[]byte("other again\n"), nil})
		assert.Equal(t, "cmd=barrier_out", r.read())
		assert.Equal(t, fmt.Sprint("cmd=get_result rc=0 msg=success value=", round), r.ask("cmd=get key=other"))
	}
	assert.Contains(t, r.ask("cmd=get key=early"), "not_found")
	assert.Equal(t, 2, j.Rounds())
	assert.Empty(t, j.failures)
}

func goldenPMIx(t testing.TB) []string {
	text, err := os.ReadFile("testdata/golden/pmix-v1.txt")
	require.NoError(t, err)
	return strings.Split(strings.TrimSpace(string(text)), "\n")[1:]
}

func (j testJob) pmixServer() peer {
	socket, err := j.ConnectPMIx()
	require.NoError(j.t, err)
	return newPeer(j.t, socket)
}

func TestPMIxAsItWasReleased(t *testing.T) {
	j := newTestJob(t, layoutOf(1, 2, 1))
	server := j.pmixServer()
	go func() {
		envs, err := j.SetUpPMIx("/dev/shm/d")
		assert.NoError(t, err)
		assert.Equal(t, [][]string{{"A=1", "B=\xff"}}, envs)
		number, part, _ := j.Await()
		j.Deliver(number, [][]byte{[]byte("one"), part})
	}()
	for _, line := range goldenPMIx(t) {
		if line[0] == '<' {
			server.send(line[2:])
		} else {
			assert.JSONEq(t, line[2:], server.read())
		}
	}
	assert.Equal(t, Failure{2, `rank 2 aborted with code 7: "bad\ninput"`, true, 7}, <-j.failures)
}

func TestPMIxServerIsNotTrusted(t *testing.T) {
	for lines, cause := range map[string]string{
		`{"kind":"init","rank":0}`:                     "rank 0, which is not on this node",
		`{"kind":"dance","rank":1}`:                    `the kind "dance"`,
		`{"kind":"fence"}` + "\n" + `{"kind":"fence"}`: "before the last had ended",
		`{"kind":"init","rank":1}`:                     "the ranks have lost step-pmix: it has ended",
	} {
		j := newTestJob(t, layoutOf(1, 1, 1))
		server := j.pmixServer()
		server.send(`{"kind":"env","rank":1}` + "\n" + lines)
		require.NoError(t, server.Close())
		_, err := j.SetUpPMIx("/d")
		require.NoError(t, err)
		assert.Contains(t, (<-j.failures).Cause, cause)
	}
}

type recording struct {
	io.Reader
	io.Writer
}

func (recording) Close() error { return nil }

func FuzzRequests(f *testing.F) {
	f.Add(initRequest + "\ncmd=put key=k value=a b\ncmd=barrier_in\ncmd=get key=k\ncmd=finalize\n")
	f.Add("cmd=abort exitcode=7 message=a b\nmcmd=spawn\n")
	f.Fuzz(func(t *testing.T, requests string) {
		var replies bytes.Buffer
		j := NewJob(layoutOf(0, 1), func(failure Failure) { assert.Less(t, len(failure.Cause), 600) })
		j.serve(&j.ranks[0], recording{strings.NewReader(requests), &replies})
		assert.LessOrEqual(t, strings.Count(replies.String(), "\n"), strings.Count(requests, "\n")+1)
		for reply := range strings.Lines(replies.String()) {
			assert.True(t, strings.HasPrefix(reply, "cmd="), reply)
		}
		// Whatever a rank may put, another node can read.
		other := newStore(layoutOf(0, 1))
		assert.NoError(t, other.merge([][]byte{j.store.takePart()}))
	})
}

func FuzzParts(f *testing.F) {
	f.Add([]byte("k a b\nl \n"))
	f.Fuzz(func(t *testing.T, part []byte) {
		s := newStore(layoutOf(0, 1))
		_ = s.merge([][]byte{part})
		assert.LessOrEqual(t, s.size, len(part))
		for key, value := range s.values {
			assert.NotContains(t, key+value, "\n")
		}
	})
}

func FuzzPMIxMessages(f *testing.F) {
	var seed string
	for _, line := range goldenPMIx(f) {
		if line[0] == '<' {
			seed += line[2:] + "\n"
		}
	}
	f.Add(seed)
	f.Fuzz(func(t *testing.T, messages string) {
		ended := make(chan struct{})
		j := NewJob(layoutOf(1, 2, 1), func(failure Failure) {
			if failure.Rank == NoRank {
				close(ended)
			} else {
				assert.Equal(t, 2, failure.Rank)
			}
		})
		defer j.Close()
		j.server = NewPMIxConn(recording{strings.NewReader(messages), io.Discard})
		if envs, err := j.SetUpPMIx("/d"); err == nil {
			assert.Len(t, envs, 1)
			<-ended
		}
	})
}
