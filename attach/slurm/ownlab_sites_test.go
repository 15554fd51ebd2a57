package slurm

import (
	"encoding/binary"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

// patient keeps a loaded machine from outlasting a client's patience.
const patient = `$a MessageTimeout=600`

func TestOwnLabRestarts(t *testing.T) {
	inOwnLab(t, labSetup{}, func(l *ownLab) {
		l.launch()
		conf := l.confWith(patient)

		l.stop("slurmctld", syscall.SIGTERM)
		const notice = "stepattach: waiting for the controller: cannot connect to ctl:6817: connection refused\n"
		interrupted, p := l.view(conf).sees(notice, 1), l.view(conf).sees(notice, 1)
		require.NoError(t, interrupted.cmd.Process.Signal(syscall.SIGINT))
		assert.Equal(t, 130, interrupted.wait())
		l.sh("slurmctld")
		assert.Equal(t, notice, p.sees("up\n", 2).stderr.String())

		l.stop("slurmd-n2", syscall.SIGKILL)
		p = l.view(conf).sees("waiting for slurmd on n2", 1)
		l.sh("slurmd -N n2")
		p.sees("up\n", 2)

		l.stop("munged", syscall.SIGKILL)
		p = l.view(conf).sees("waiting for munged", 1)
		l.sh(`cd $SLURM_LAB; munged --force --socket $MUNGE_SOCKET --key-file $PWD/munge.key --pid-file $PWD/munged.pid \
			--log-file $PWD/munged.log --seed-file $PWD/munged.seed`)
		p.sees("up\n", 2)
	})
}

func TestOwnLabWaitOnANewCluster(t *testing.T) {
	inOwnLab(t, labSetup{}, func(l *ownLab) {
		// With no jobs at all, the controller does not call any id unknown.
		for _, id := range []string{"1", "1.0", "1_1.0", "1+1.0", "s0000000000010.0"} {
			refuses(t, "no such step", "--wait", id)
		}

		l.sh(`printf '#!/bin/sh\nuntil [ $SLURMD_NODENAME = n1 ] || [ -e /run/go ]; do sleep 0.1; done\n' | install /dev/stdin /run/prolog`)
		conf := l.confWith("$a Prolog=/run/prolog")
		for _, node := range []string{"n1", "n2"} {
			l.stop("slurmd-"+node, syscall.SIGTERM)
			l.sh("%s slurmd -N %s", conf, node)
		}
		l.alice("srun", "-N2", "sh", "-c", "echo up; exec sleep 600").sees("up", 1)
		p := l.alice(viewer("stepattach").Path, "--wait", "1").sees("waiting for the step's tasks to start on n2", 1)
		l.sh("touch /run/go")
		assert.NotContains(t, p.sees("up\n", 2).stderr.String(), "error")
	})
}

func TestOwnLabOutOfDescriptors(t *testing.T) {
	inOwnLab(t, labSetup{}, func(l *ownLab) {
		l.launch()
		// Each limit runs out at another point of the attach. Go's runtime needs six.
		conf := l.confWith("$a MessageTimeout=4")
		var viewers []*process
		for limit := 6; limit <= 12; limit++ {
			viewers = append(viewers, l.view(conf, "prlimit", "--nofile="+strconv.Itoa(limit)))
		}
		var messages string
		for _, p := range viewers {
			await(t, "an error or output", func() bool { return p.endsWithin(0) || p.stdout.String() != "" })
			messages += p.stderr.String()
		}
		assert.Contains(t, messages, "cannot call munged: too many open files; "+descriptorHint+"\n")
		assert.NotRegexp(t, "start munged|waiting for munged|firewall", messages)
	})
}

func TestOwnLabSilentControllerAndStandby(t *testing.T) {
	conf := []string{"SlurmctldHost=backup(127.0.2.1)", "SlurmctldTimeout=5", "CommunicationParameters=NoCtldInAddrAny"}
	inOwnLab(t, labSetup{conf: conf}, func(l *ownLab) {
		l.launch()
		l.addSilentHost()
		l.view(l.confWith("s/^SlurmctldHost=ctl/SlurmctldHost="+silentHost+",ctl/; "+patient)).sees("up\n", 2)

		await(t, "the step to be saved", func() bool {
			state, _ := os.ReadFile(filepath.Join(l.dir, "state/job_state"))
			return strings.Contains(string(state), "n[1-2]")
		})
		l.stop("slurmctld", syscall.SIGTERM)
		l.sh(`echo 127.0.2.1 backup >>$SLURM_LAB/hosts; unshare --uts sh -c 'hostname backup; slurmctld'`)
		p := l.view(l.confWith("s/^SlurmctldTimeout=.*/SlurmctldTimeout=600/; " + patient))
		assert.Contains(t, p.sees("up\n", 2).stderr.String(), "waiting for a controller to take over")
	})
}

func TestOwnLabRateLimit(t *testing.T) {
	if suiteUnderTest(t) == "bookworm" {
		t.Skip("rate limits came with Slurm 23.02")
	}
	conf := []string{"SlurmctldParameters=rl_enable,rl_bucket_size=1,rl_refill_rate=1,rl_refill_period=6"}
	inOwnLab(t, labSetup{conf: conf}, func(l *ownLab) {
		// Root is not limited, and alice may see the layout of its step.
		start(t, exec.Command("srun", "-N2", "sh", "-c", "echo up; exec sleep 600")).sees("up", 2)
		layout := func() (messages string) {
			p := l.alice(viewer("stepattach").Path, "--layout", "1.0")
			require.Zero(t, p.wait())
			return p.stderr.String()
		}
		assert.Empty(t, layout(), "one request must be enough")
		await(t, "the limit to be reached and outlasted", func() bool { return strings.Contains(layout(), "waiting for our turn") })
	})
}

func TestOwnLabWrongAddresses(t *testing.T) {
	inOwnLab(t, labSetup{}, func(l *ownLab) {
		l.launch()
		l.addSilentHost()
		works := func(variables ...string) {
			assert.Empty(t, l.view(variables...).sees("up\n", 2).stderr.String())
		}
		controllerTells := release(t) >= "23.11"
		if controllerTells {
			works(l.confWith("s/NodeAddr=127.0.1.1/NodeAddr=" + silentHost + "/"))
			// As on a login host whose own slurmd answers at the address.
			l.alice("srun", "-wn1", "sh", "-c", "echo alone; exec sleep 600").sees("alone", 1)
			l.alice(l.confWith("s/Port=17001/Port=17002/"), viewer("stepattach").Path, "2.0").sees("alone", 1)
		}
		l.sh("scontrol update NodeName=n1 NodeAddr=%s", silentHost)
		works()
		if controllerTells {
			works(l.confWith("/^NodeName/d"))
		}
	})
}

func TestOwnLabConfigless(t *testing.T) {
	inOwnLab(t, labSetup{conf: []string{"SlurmctldParameters=enable_configless"}}, func(l *ownLab) {
		l.launch()
		l.sh(`mkdir /run/munge; ln -s $MUNGE_SOCKET /run/munge/munge.socket.2`)
		if release(t) >= "23.02" { // which began to send included files
			l.stop("slurmctld", syscall.SIGTERM)
			l.sh(`cd $SLURM_LAB; grep ^SlurmctldHost slurm.conf >hosts.conf; sed -i 's/^SlurmctldHost.*/Include hosts.conf/' slurm.conf; slurmctld`)
		}
		const noFile = "--unset=SLURM_CONF"
		l.view(noFile).fails("no DNS record _slurmctld._tcp.*set SLURM_CONF")
		l.view(noFile, "SLURM_CONF_SERVER=ctl:1,ctl").sees("up\n", 2)
		serveControllerRecord(t)
		l.view(noFile).sees("up\n", 2)
	})
}

// serveControllerRecord is the lab's name server. It has one SRV record, in the
// lab's search domain.
func serveControllerRecord(t *testing.T) {
	const (
		headerSize = 12
		name       = "\x0a_slurmctld\x04_tcp\x03lab\x04test\x00"
		srvInIN    = "\x00\x21\x00\x01"
		found      = 0x8580 // an authoritative answer
		noSuchName = found | 3
	)
	conn, err := net.ListenPacket("udp", "127.0.0.1:53")
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	go func() {
		query := make([]byte, 1500)
		for {
			n, client, err := conn.ReadFrom(query)
			if err != nil {
				return
			}
			asked, _, _ := strings.Cut(string(query[headerSize:n]), "\x00")
			question := query[headerSize : headerSize+len(asked)+1+len(srvInIN)]
			reply := pack.Buffer(nil).U16(binary.BigEndian.Uint16(query))
			if string(question) == name+srvInIN {
				record := pack.Buffer(nil).U16(10).U16(0).U16(6817).Raw([]byte("\x03ctl\x00")) // priority, weight, port, host
				reply = reply.U16(found).U16(1).U16(1).U32(0).Raw(question)
				reply = reply.Raw(question).U32(60).U16(uint16(len(record))).Raw(record)
			} else {
				reply = reply.U16(noSuchName).U16(1).U16(0).U32(0).Raw(question)
			}
			_, _ = conn.WriteTo(reply, client)
		}
	}()
}

// The daemons go from 24.11 to sid's release, and the step's slurmstepd stays.
func TestOwnLabRollingUpgrade(t *testing.T) {
	if suiteUnderTest(t) != "sid" {
		t.Skip("only from Slurm 26.05.1 on is an old slurmstepd given a newer version")
	}
	newRoot := "."
	if os.Getenv("SLURM_LAB") == "" {
		require.NoError(t, exec.Command(os.Getenv("JOBSTEP_TEST_SLURM_LAB"), "--suite", "sid", "--", "true").Run())
		cache, err := os.UserCacheDir()
		require.NoError(t, err)
		newRoot = filepath.Join(cache, "slurm-lab/sid")
	}
	inOwnLab(t, labSetup{suite: "trixie", dir: newRoot}, func(l *ownLab) {
		l.sh(`mount -t proc proc proc; for d in dev sys run; do mount --rbind /$d $d; done
			for f in passwd group hosts; do mount --bind /etc/$f etc/$f; done`)
		srun := l.alice("srun", "-wn1", "-n2", "sh", "-c", "echo up; until [ -e /run/end.$SLURM_PROCID ]; do sleep 0.1; done; exit 3").sees("up", 2)
		l.stop("slurmctld", syscall.SIGTERM)
		l.stop("slurmd-n1", syscall.SIGTERM)
		l.sh(`chroot . slurmctld; chroot . slurmd -N n1`)
		p := l.alice(l.confWith(patient), viewer("stepattach").Path, "-vv", "1.0").sees("up\n", 2)
		l.sh("touch /run/end.0")
		p.sees(`msg="task exit"`, 1)
		// The complaints would come while task 1 keeps the streams open.
		assert.False(t, srun.endsWithin(hangTime))
		l.sh("touch /run/end.1")
		assert.Equal(t, 3, p.wait())
		srun.wait()
		assert.NotRegexp(t, "slurmstepd|protocol|Failed", srun.stderr.String())
	})
}
