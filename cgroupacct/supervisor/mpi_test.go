package supervisor_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The ranks here are shell scripts that speak PMI-1. examples/steprun runs real MPI.
const (
	pmiFunctions = `ask() { echo "cmd=$*" >&$PMI_FD; read -r reply <&$PMI_FD; }
		init() { ask init pmi_version=1 pmi_subversion=1; }
		forever() { while :; do sleep 1; done; }
		greet() {
			ask put key=$1$PMI_RANK value=$1 from $PMI_RANK
			ask barrier_in
			ask get key=$1$(((PMI_RANK + 1) % PMI_SIZE))
			echo "${reply#*value=}"
		}
	`
	wholeProgram = "init; greet hello; greet bye; ask finalize"
)

func (w *world) ranks(tasks int, script string) supervisor.Spec {
	spec := w.script(pmiFunctions + script)
	spec.Tasks, spec.MPI.Protocol = tasks, supervisor.PMI
	return spec
}

func greetingsFrom(rank int) string { return fmt.Sprintf("hello from %d\nbye from %[1]d\n", rank) }

func TestMPIOnOneNode(t *testing.T) {
	for on, keeping := range map[accounting]keeping{onProc: withoutState, onFake: inProcess, onOwn: inProcess} {
		t.Run(string(on), func(t *testing.T) {
			w := newWorld(t, on, keeping)
			w.open()
			record := w.run(w.ranks(3, wholeProgram))
			assert.Equal(t, jobstep.StepCompleted, record.State, record.Cause)
			for rank := range 3 {
				assert.Equal(t, greetingsFrom((rank+1)%3), w.file(fmt.Sprint(rank, ".out")))
			}
		})
	}
}

func TestMPIFailureEndsTheStep(t *testing.T) {
	for name, c := range map[string]struct {
		lastRank, cause string
		status          int
	}{
		"abort":       {"init; ask abort exitcode=7", "rank 1 aborted with code 7", 7},
		"crash":       {"init; kill -TERM $$", "rank 1 was killed by SIGTERM before MPI_Finalize", 143},
		"no finalize": {"init; exit 0", "rank 1 exited with status 0 before MPI_Finalize", 1},
		"no init":     {"exit 3", "rank 1 exited with status 3, and other ranks wait for it", 3},
		"bad request": {"echo cmd=dance >&3; forever", `rank 1 made a PMI request that cannot be served: "cmd=dance" is no command`, 137},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, onProc, withoutState)
			w.open()
			record := w.run(w.ranks(2, "if [ $PMI_RANK = 1 ]; then "+c.lastRank+"; fi; init; ask barrier_in; forever"))
			assert.Equal(t, jobstep.StepFailed, record.State)
			assert.Equal(t, c.cause, record.Cause)
			assert.Equal(t, c.status, record.Status())
		})
	}
}

func TestMPIRanksKeepTheirGrace(t *testing.T) {
	w := newWorld(t, onProc, withoutState)
	w.open()
	step := w.start(w.ranks(2, `init; [ $PMI_RANK = 0 ] || trap 'sleep 0.5; exit 5' TERM; echo ready; forever`))
	w.awaitFile("0.out", "ready")
	w.awaitFile("1.out", "ready")
	step.Cancel(syscall.SIGTERM, "by the user")
	record := w.wait(step)
	assert.Equal(t, jobstep.StepCancelled, record.State)
	assert.Equal(t, []int{143, 5}, statuses(record))
}

func TestBadMPIIsRefused(t *testing.T) {
	w := newWorld(t, onProc, withoutState)
	w.cfg.PMIx = filepath.Join(w.dir, "step-pmix")
	w.open()
	nodes := func(nodes ...supervisor.MPINode) func(*supervisor.Spec) {
		return func(s *supervisor.Spec) { s.MPI.Nodes = nodes }
	}
	type node = supervisor.MPINode
	for want, change := range map[string]func(*supervisor.Spec){
		`"pmi3" is no MPI protocol`:     func(s *supervisor.Spec) { s.MPI.Protocol = "pmi3" },
		"go install -tags pmix":         func(s *supervisor.Spec) { s.MPI.Protocol = supervisor.PMIx },
		"needs MPI.Nodes":               func(s *supervisor.Spec) { s.FirstTask = 2 },
		`"a,b" is no host name`:         nodes(node{"a,b", 2}),
		"has a twice":                   nodes(node{"a", 2}, node{"a", 2}),
		"b has 0 tasks":                 nodes(node{"a", 2}, node{"b", 0}),
		"none of MPI.Nodes has 2 tasks": nodes(node{"a", 1}, node{"b", 2}),
		"needs Config.Exchange":         nodes(node{"a", 2}, node{"b", 2}),
	} {
		spec := w.ranks(2, "true")
		change(&spec)
		_, err := w.sup.Start(t.Context(), spec)
		assert.ErrorContains(t, err, want)
	}
	assert.Empty(t, w.stored())
}

func TestStepPMIxThatFailsIsQuoted(t *testing.T) {
	w := newWorld(t, onProc, withoutState)
	w.cfg.PMIx = filepath.Join(w.dir, "step-pmix")
	require.NoError(t, os.Symlink("/bin/sh", w.cfg.PMIx)) // which complains of its argument
	spec := w.ranks(1, "true")
	spec.MPI.Protocol = supervisor.PMIx
	record, err := w.open().Run(t.Context(), spec)
	assert.ErrorContains(t, err, `it ended before it served the ranks; it printed "step-pmix`)
	assert.Equal(t, jobstep.StepFailed, record.State)
	assert.Empty(t, record.Tasks)
}

func TestParseMPIProtocol(t *testing.T) {
	for name, want := range map[string]supervisor.MPIProtocol{
		"": supervisor.NoMPI, "none": supervisor.NoMPI, "pmi": supervisor.PMI, "PMI2": supervisor.PMI, "pmix": supervisor.PMIx, "mpi/pmix_v4": supervisor.PMIx,
	} {
		got, err := supervisor.ParseMPIProtocol(name)
		assert.NoError(t, err)
		assert.Equal(t, want, got)
	}
	_, err := supervisor.ParseMPIProtocol("cray_shasta")
	assert.ErrorContains(t, err, "want none, pmi or pmix")
}

// cluster is three nodes, of two ranks, one and two.
type cluster struct {
	nodes []*world
	steps []*supervisor.Step
}

var clusterLayout = []supervisor.MPINode{{Host: "n1", Tasks: 2}, {Host: "n2", Tasks: 1}, {Host: "n3", Tasks: 2}}

// startCluster gives the nodes one directory. The second has rank 2.
func startCluster(t *testing.T, exchange supervisor.Exchange, script string) *cluster {
	t.Parallel()
	c, dir, first := new(cluster), t.TempDir(), 0
	for _, node := range clusterLayout {
		w := &world{T: t, accounting: onProc, dir: dir}
		w.cfg = supervisor.Config{Host: node.Host, StateDir: filepath.Join(t.TempDir(), "state"), Exchange: exchange}
		t.Cleanup(w.checkClean)
		w.open()
		spec := w.ranks(node.Tasks, script)
		spec.FirstTask, spec.MPI.Nodes = first, clusterLayout
		c.nodes, c.steps, first = append(c.nodes, w), append(c.steps, w.start(spec)), first+node.Tasks
	}
	return c
}

func (c *cluster) wait() (merged supervisor.Record, each []supervisor.Record) {
	for i, w := range c.nodes {
		each = append(each, w.wait(c.steps[i]))
	}
	merged, err := supervisor.Merge(each...)
	require.NoError(c.nodes[0], err)
	return merged, each
}

func (c *cluster) requireGreetings() {
	w := c.nodes[0]
	merged, _ := c.wait()
	require.Equal(w, jobstep.StepCompleted, merged.State, merged.Cause)
	assert.Equal(w, 5, merged.TotalTasks)
	for rank := range 5 {
		assert.Equal(w, greetingsFrom((rank+1)%5), w.file(fmt.Sprint(rank, ".out")))
	}
}

func TestMPIOutlastsAnOutageOfTheExchange(t *testing.T) {
	var hub supervisor.Hub
	var failed sync.Map
	startCluster(t, func(ctx context.Context, round supervisor.Round) ([][]byte, error) {
		parts, err := hub.Exchange(ctx, round)
		if _, hasFailed := failed.LoadOrStore([2]int{round.Node, round.Number}, true); !hasFailed {
			return nil, errors.New("the reply was lost")
		}
		return parts, err
	}, wholeProgram).requireGreetings()
}

// The second node's manager dies in each barrier: before it gives its part, or once it has all.
func TestMPIBarrierWaitsThroughACrash(t *testing.T) {
	for _, moment := range []string{"before", "after"} {
		t.Run(moment, func(t *testing.T) {
			var hub supervisor.Hub
			var struck atomic.Int64
			crash := make(chan struct{})
			c := startCluster(t, func(ctx context.Context, round supervisor.Round) ([][]byte, error) {
				if round.Node != 1 || round.Need != round.Nodes || int64(round.Number) <= struck.Load() {
					return hub.Exchange(ctx, round)
				}
				struck.Store(int64(round.Number))
				if moment == "after" {
					_, _ = hub.Exchange(ctx, round)
				}
				crash <- struct{}{}
				<-ctx.Done()
				return nil, ctx.Err()
			}, wholeProgram)
			for range 2 {
				<-crash
				c.nodes[1].crash()
				c.steps[1] = c.nodes[1].takeOver()
			}
			c.requireGreetings()
		})
	}
}

func TestMPIFailureEndsTheOtherNodes(t *testing.T) {
	const running = "init; greet hello; "
	abort := running + "if [ $PMI_RANK = 2 ]; then echo $$ >pid; " + untilGo + "ask abort exitcode=7; fi; forever"
	for name, c := range map[string]struct {
		script string
		strike func(*cluster)
		state  jobstep.StepState
		cause  string // of the others
	}{
		"abort": {abort, func(c *cluster) { c.nodes[1].proceed() },
			jobstep.StepFailed, "the MPI job was ended by n2: rank 2 aborted with code 7"},
		"abort without a manager": {abort, func(c *cluster) {
			w := c.nodes[1]
			w.crash()
			w.proceed()
			pid := w.pidIn("pid")
			w.eventually("the keeper should kill the rank", func() bool { return !isRunning(pid) })
			c.steps[1] = w.takeOver()
		}, jobstep.StepFailed, "the MPI job was ended by n2: rank 2 aborted with code 7"},
		"cancellation": {running + "forever", func(c *cluster) { c.steps[1].Cancel(syscall.SIGTERM, "by the user") },
			jobstep.StepCancelled, "the MPI job was ended by n2: by the user"},
		"dead keeper": {running + "forever", func(c *cluster) {
			assert.NoError(t, syscall.Kill(c.nodes[1].keepers()[0], syscall.SIGKILL))
		}, jobstep.StepLost, "the MPI job was ended by n2: its part was lost"},
	} {
		t.Run(name, func(t *testing.T) {
			var hub supervisor.Hub
			exchange := func(ctx context.Context, round supervisor.Round) ([][]byte, error) {
				// A node that hears late may be given any of these.
				if round.Number == 0 && round.Part != nil {
					assert.Equal(t, c.cause, "the MPI job was ended by "+string(round.Part))
				}
				return hub.Exchange(ctx, round)
			}
			cluster := startCluster(t, exchange, c.script)
			for rank := range 5 {
				cluster.nodes[0].awaitFile(fmt.Sprint(rank, ".out"), "hello")
			}
			c.strike(cluster)
			merged, each := cluster.wait()
			assert.Equal(t, c.state, merged.State)
			for _, other := range []supervisor.Record{each[0], each[2]} {
				assert.Equal(t, jobstep.StepCancelled, other.State)
				assert.Equal(t, c.cause, other.Cause)
			}
		})
	}
}

func TestMPILostNodeFailsTheOthers(t *testing.T) {
	var hub supervisor.Hub
	c := startCluster(t, hub.Exchange, "init; [ $PMI_RANK = 2 ] || ask barrier_in; forever")
	hub.Lose(stepID, "n4 does not answer")
	_, each := c.wait()
	for _, record := range each {
		assert.Equal(t, jobstep.StepFailed, record.State)
		assert.Equal(t, "n4 does not answer", record.Cause)
	}
}

func TestMPINodeThatEndsEarly(t *testing.T) {
	t.Run("fails a later barrier", func(t *testing.T) {
		merged, _ := startCluster(t, new(supervisor.Hub).Exchange, "init; greet hello; [ $PMI_RANK = 2 ] || greet bye; ask finalize").wait()
		assert.Equal(t, jobstep.StepFailed, merged.State)
		assert.Contains(t, merged.Cause, "the tasks of n2 have ended, and other ranks wait for them in MPI barrier 2")
	})
	t.Run("harms no other tasks", func(t *testing.T) {
		c := startCluster(t, new(supervisor.Hub).Exchange, "[ $PMI_RANK != 2 ] || exit 3; "+untilGo)
		c.nodes[1].wait(c.steps[1])
		c.nodes[1].proceed()
		merged, _ := c.wait()
		assert.Equal(t, []int{0, 0, 3, 0, 0}, statuses(merged))
	})
}

func TestHubKeepsOnlyWhatMayBeRepeated(t *testing.T) {
	var hub supervisor.Hub
	give := func(number, node, need int, part string) ([][]byte, error) {
		return hub.Exchange(t.Context(), supervisor.Round{Step: stepID, Number: number, Node: node, Nodes: 2, Need: need, Part: []byte(part)})
	}
	for number := 1; number <= 2; number++ {
		_, err := give(number, 1, 0, "b")
		require.NoError(t, err)
		for _, part := range []string{"a", "repeated"} {
			parts, err := give(number, 0, 2, part)
			require.NoError(t, err)
			assert.Equal(t, [][]byte{[]byte("a"), []byte("b")}, parts)
		}
	}
	_, err := give(1, 0, 0, "a")
	assert.ErrorContains(t, err, "Hub.Forget")
	_, err = give(3, 2, 0, "a")
	assert.ErrorContains(t, err, "node 2 of 2")
	hub.Forget(stepID)
	_, err = give(1, 0, 0, strings.Repeat("x", 64<<20+1))
	assert.ErrorIs(t, err, supervisor.ErrNodeLost)
	assert.ErrorContains(t, err, "limit of 64 MiB")
}

// BenchmarkExchange takes one barrier through a Hub. One node is real, with a keeper and a rank.
// Each of the others is a goroutine that gives 16 keys of 100 bytes. The hub alone is beside it.
func BenchmarkExchange(b *testing.B) {
	for _, nodes := range []int{100, 1000} {
		simulate := func(b *testing.B, hub *supervisor.Hub, from int) *sync.WaitGroup {
			var all sync.WaitGroup
			for node := from; node < nodes; node++ {
				part := []byte("B")
				for key := range 16 {
					part = fmt.Appendf(part, "key-%d-%d %0100d\n", node, key, 0)
				}
				all.Go(func() {
					for i := range b.N {
						_, err := hub.Exchange(b.Context(), supervisor.Round{Step: stepID, Number: i + 1, Node: node, Nodes: nodes, Need: nodes, Part: part})
						assert.NoError(b, err)
					}
				})
			}
			return &all
		}
		b.Run(fmt.Sprint(nodes, "/hub"), func(b *testing.B) { simulate(b, new(supervisor.Hub), 0).Wait() })
		b.Run(fmt.Sprint(nodes, "/jobstep"), func(b *testing.B) {
			var hub supervisor.Hub
			node, err := cgroupacct.OpenLinux(cgroupacct.Config{})
			require.NoError(b, err)
			defer node.Close()
			sup, err := supervisor.Open(b.Context(), supervisor.Config{Node: node, Exchange: hub.Exchange})
			require.NoError(b, err)
			defer sup.Close()
			script := fmt.Sprintf("%s i=0; while [ $((i += 1)) -le %d ]; do ask barrier_in; done", pmiFunctions, b.N)
			spec := supervisor.Spec{ID: stepID, User: supervisor.CurrentUser(), Command: []string{"sh", "-c", script}, MPI: supervisor.MPI{Protocol: supervisor.PMI}}
			for i := range nodes {
				spec.MPI.Nodes = append(spec.MPI.Nodes, supervisor.MPINode{Host: fmt.Sprint("n", i), Tasks: 1})
			}
			step, err := sup.Start(b.Context(), spec)
			require.NoError(b, err)
			b.ResetTimer()
			simulate(b, &hub, 1).Wait()
			record, err := step.Wait(b.Context())
			require.NoError(b, err)
			require.Equal(b, jobstep.StepCompleted, record.State, record.Cause)
		})
	}
}
