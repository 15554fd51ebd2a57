package slurmwire

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/attach/internal/munge"
)

var captureTo = flag.String("capture", "", "write the lab's messages to this `file`, for testdata/golden")

type labAuth struct{ munge.Client }

func (labAuth) Plugin() uint32 { return PluginMUNGE }

// TestLabTranscript holds a fresh transcript to the checks of the golden ones.
func TestLabTranscript(t *testing.T) {
	if os.Getenv("SLURM_LAB") == "" {
		t.Skip("needs internal/lab/slurm-test")
	}
	c := capture{t: t, auth: labAuth{munge.Client{Socket: os.Getenv("MUNGE_SOCKET")}}, got: transcript{}}
	c.run()
	checkTranscript(t, c.got)
	if *captureTo != "" {
		require.NoError(t, os.WriteFile(*captureTo, c.got.marshal(), 0o644))
	}
}

type capture struct {
	t    *testing.T
	auth labAuth
	got  transcript
}

const captureScript = `[ $SLURM_PROCID = 2 ] || exec sleep 60; echo $SLURM_JOB_ID; read -r line; echo "$line" >&2; exit 7`

func (c *capture) run() {
	t := c.t
	release, err := exec.Command("srun", "-V").Output()
	require.NoError(t, err)
	c.got["release"] = bytes.Fields(release)[1]
	v := versionOf(string(c.got["release"]))

	srun := exec.Command("srun", "--nodelist=n[1-2]", "--ntasks=3", "/bin/sh", "-c", captureScript)
	_, err = srun.StdinPipe()
	require.NoError(t, err)
	out, err := srun.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, srun.Start())
	var step StepID
	_, err = fmt.Fscanln(out, &step.Job)
	require.NoError(t, err)
	c.got["job"] = []byte(strconv.Itoa(int(step.Job)))
	defer func() {
		_ = exec.Command("scancel", string(c.got["job"])).Run()
		_ = srun.Wait()
	}()

	const controller, n2 = "ctl:6817", "n2:17002"
	c.call("ping", controller, Message{Version: v, Type: TypePing})
	c.call("layout", controller, LayoutRequest(v, step))
	c.call("steps", controller, StepsRequest(v, step.Job, 0))
	if v.HasJobStates() {
		c.call("job-states", controller, JobStateRequest(v, step.Job, Unset, Unset))
	} else {
		c.call("components", controller, ComponentsRequest(v, step.Job))
	}
	c.call("unknown-job", controller, LayoutRequest(v, StepID{Job: 999999}))
	if v.HasNodeAddresses() {
		token, err := ParseAddressReply(c.call("addresses", controller, AddressRequest(v, []string{"n2", "n1"})))
		require.NoError(t, err)
		_, c.got["addresses.token-payload"], err = c.auth.Decode(t.Context(), token)
		require.NoError(t, err)
	}

	messages, streams := c.listen(goldenReattach.MessagePort), c.listen(goldenReattach.IOPort)
	request := goldenReattach
	request.Step = step
	c.call("reattach", n2, request.Message(v))
	stream := c.accept(streams)
	_, err = stream.Write(AppendInput(nil, 2, []byte("typed\n")))
	require.NoError(t, err)

	callback := c.accept(messages)
	ack := CodeReply(c.read("exit", callback).Version, CodeOK)
	require.NoError(t, ack.Sign(t.Context(), c.auth))
	_, err = callback.Write(ack.Marshal())
	require.NoError(t, err)
	c.got["stream"], err = io.ReadAll(stream)
	require.NoError(t, err)
}

func versionOf(release string) Version {
	for _, d := range dialects {
		if strings.Compare(release, d.release) >= 0 {
			return d.version
		}
	}
	return 0
}

func (c *capture) listen(port uint16) net.Listener {
	listener, err := net.Listen("tcp", fmt.Sprintf(":%d", port))
	require.NoError(c.t, err)
	require.NoError(c.t, listener.(*net.TCPListener).SetDeadline(time.Now().Add(time.Minute)))
	c.t.Cleanup(func() { listener.Close() })
	return listener
}

func (c *capture) accept(listener net.Listener) net.Conn {
	conn, err := listener.Accept()
	require.NoError(c.t, err)
	require.NoError(c.t, conn.SetDeadline(time.Now().Add(time.Minute)))
	c.t.Cleanup(func() { conn.Close() })
	return conn
}

func (c *capture) call(name, address string, request Message) Message {
	c.got[name+".request-body"] = request.Body
	require.NoError(c.t, request.Sign(c.t.Context(), c.auth))
	conn, err := net.Dial("tcp", address)
	require.NoError(c.t, err)
	defer conn.Close()
	_, err = conn.Write(request.Marshal())
	require.NoError(c.t, err)
	return c.read(name, conn)
}

// read records a message and what its credential holds, which only the lab's
// own munged can tell.
func (c *capture) read(name string, from io.Reader) Message {
	var raw bytes.Buffer
	m, err := ReadMessage(io.TeeReader(from, &raw), MaxReply)
	require.NoError(c.t, err, name)
	c.got[name] = raw.Bytes()
	if m.Credential != "" {
		_, c.got[name+".credential-payload"], err = c.auth.Decode(c.t.Context(), m.Credential)
		require.NoError(c.t, err, name)
	}
	return m
}
