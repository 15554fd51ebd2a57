package filemon_test

import (
	"context"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/filemon"
)

// An nfsJob appends to a file on a mount of its own, and is watched.
type nfsJob struct {
	name, path string
	refresh    bool

	mu     sync.Mutex
	alerts []filemon.Alert
}

// write opens the file each time, as a shell does. On NFS 4 it then waits for
// the end of the restarted server's grace period, though stat answers.
func (j *nfsJob) write(ctx context.Context) {
	for ctx.Err() == nil {
		file, err := os.OpenFile(j.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
		if err == nil {
			_, _ = file.WriteString("step\n")
			_ = file.Close() // on a soft mount, these fail during an outage
		}
		time.Sleep(500 * time.Millisecond)
	}
}

func (j *nfsJob) linesOnServer() int {
	text, _ := os.ReadFile("/export/" + j.name)
	return strings.Count(string(text), "\n")
}

func (j *nfsJob) record(alert filemon.Alert) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.alerts = append(j.alerts, alert)
}

func (j *nfsJob) history() []filemon.Alert {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.alerts)
}

func (j *nfsJob) lastReason() filemon.Reason {
	alerts := j.history()
	if len(alerts) == 0 {
		return ""
	}
	return alerts[len(alerts)-1].Reason
}

func runInGuest(t *testing.T, command ...string) {
	out, err := exec.Command(command[0], command[1:]...).CombinedOutput()
	require.NoError(t, err, "%s: %s", command, out)
}

func mountNFSJobs(t *testing.T) []*nfsJob {
	var jobs []*nfsJob
	for version, source := range map[string]string{"3,nolock": "127.0.0.1:/export", "4.2": "127.0.0.1:/"} {
		for _, mode := range []string{"hard", "soft", "softerr"} {
			name := mode + "-" + strings.TrimSuffix(version, ",nolock")
			point := "/mnt/" + name
			require.NoError(t, os.MkdirAll(point, 0o755))
			runInGuest(t, "mount.nfs", source, point, "-o", "nosharecache,retry=0,timeo=20,retrans=1,"+mode+",vers="+version)
			jobs = append(jobs,
				&nfsJob{name: name, path: point + "/" + name, refresh: true},
				&nfsJob{name: name + "-cached", path: point + "/" + name + "-cached"})
		}
	}
	return jobs
}

func needNFS(t *testing.T) {
	if os.Getenv("KERNEL_LAB_NFS") == "" {
		t.Skip("needs kernel-lab --nfs")
	}
}

// The jobs write in /export, as those on another node would, and this node's caches
// last for an hour.
func TestKernelNFSCachesBlameNobody(t *testing.T) {
	needNFS(t)
	sensor := openSensor(t, filemon.Config{})
	var jobs []*nfsJob
	writing, stall := context.WithCancel(t.Context())
	defer stall()
	for version, source := range map[string]string{"3,nolock": "127.0.0.1:/export", "4.2": "127.0.0.1:/"} {
		name := "cached-" + version[:1]
		dir := "/export/" + name + "/job"
		runInGuest(t, "mkdir", "-p", "/mnt/"+name, dir+"/old")
		runInGuest(t, "mount.nfs", source, "/mnt/"+name, "-o", "nosharecache,actimeo=3600,vers="+version)
		runInGuest(t, "sh", "-ec", "cd "+dir+"; touch grows rotated old/log; ln -s old link")
		var these []*nfsJob
		for _, file := range []string{"grows", "rotated", "created", "new/log", "link/log"} {
			job := &nfsJob{name: "/mnt/" + name + "/" + name + "/job/" + file, path: dir + "/" + file}
			_, _ = os.Stat(job.name) // which fills the caches, also with what is missing
			these = append(these, job)
		}
		runInGuest(t, "sh", "-ec", "cd "+dir+"; mv rotated rotated.1; mkdir new newer; ln -sfn newer link")
		for _, job := range these {
			go job.write(writing)
			require.NoError(t, sensor.Start(filemon.Request{
				ID: job.name, Path: job.name, Signs: filemon.Size, Interval: time.Second, Misses: 3, Handler: job.record,
			}))
		}
		jobs = append(jobs, these...)
	}
	eventually(t, func() bool { return sensor.Stats().Checks > uint64(7*len(jobs)) || sensor.Stats().Watches < len(jobs) })
	for _, job := range jobs {
		require.Empty(t, job.history())
	}
	stall()
	for _, job := range jobs {
		eventually(t, func() bool { return job.lastReason() == filemon.Stalled })
	}
}

// A server that is up before its exports are refuses every request.
func TestKernelRefusedMountBlamesNobody(t *testing.T) {
	needNFS(t)
	sensor := openSensor(t, filemon.Config{})
	runInGuest(t, "sh", "-ec", "mkdir -m 700 /export/private; touch /export/refused")
	var jobs []*nfsJob
	for _, point := range []string{"/mnt/v3", "/mnt/v4"} {
		request := filemon.Request{
			Path: point + "/private/log", Signs: filemon.Size, Interval: 500 * time.Millisecond, Timeout: 3 * time.Second,
			User: &filemon.User{UID: 1000, GID: 1000},
		}
		alert, err := sensor.WaitForStall(t.Context(), request)
		require.NoError(t, err)
		require.Equal(t, filemon.Unreadable, alert.Reason, "a path that is refused is still the job's fault")
		jobs = append(jobs, &nfsJob{path: point + "/refused"})
	}
	const exportCommand = "exportfs" //nolint:misspell // that is its name
	runInGuest(t, exportCommand, "-ua")
	defer runInGuest(t, exportCommand, "-i", "-o", "rw,no_root_squash,insecure,no_subtree_check,fsid=0", "127.0.0.1:/export")
	for _, job := range jobs {
		require.NoError(t, sensor.Start(filemon.Request{
			ID: job.path, Path: job.path, Signs: filemon.Size, Interval: 500 * time.Millisecond, Timeout: 2 * time.Second, Handler: job.record,
		}))
	}
	for _, job := range jobs {
		eventually(t, func() bool { return job.lastReason() != "" })
		t.Log(job.history())
		require.Equal(t, filemon.NotAnswering, job.lastReason())
	}
}

func TestKernelJobsOutliveAnNFSOutage(t *testing.T) {
	needNFS(t)
	jobs := mountNFSJobs(t)
	sensor := openSensor(t, filemon.Config{})
	writing, stall := context.WithCancel(t.Context())
	defer stall()
	for _, job := range jobs {
		go job.write(writing)
		require.NoError(t, sensor.Start(filemon.Request{
			ID: job.name, Path: job.path, Signs: filemon.Size | filemon.ModTime, Refresh: job.refresh,
			Interval: 2 * time.Second, Misses: 3, Grace: 10 * time.Second, Repeat: true,
			User: &filemon.User{UID: 1000, GID: 1000}, Handler: job.record,
		}))
	}
	defer func() {
		for _, job := range jobs {
			for _, alert := range job.history() {
				t.Log(alert.Time.Format(time.TimeOnly), alert)
			}
		}
	}()
	untilAll := func(what string, condition func(*nfsJob) bool) {
		t.Helper()
		lags := func(job *nfsJob) bool { return !condition(job) }
		require.Eventually(t, func() bool { return !slices.ContainsFunc(jobs, lags) }, 2*patience, 200*time.Millisecond, what)
	}
	allWrite := func() {
		before := make(map[*nfsJob]int)
		for _, job := range jobs {
			before[job] = job.linesOnServer()
		}
		untilAll("the jobs write", func(job *nfsJob) bool { return job.linesOnServer() >= before[job]+8 })
	}

	allWrite()
	runInGuest(t, "lab-nfs", "stop")
	time.Sleep(35 * time.Second) // the length of the outage
	untilAll("the outage is reported", func(job *nfsJob) bool { return job.lastReason() == filemon.NotAnswering })
	t.Log(time.Now().Format(time.TimeOnly), "the server starts again")
	runInGuest(t, "lab-nfs", "start")
	allWrite()
	for _, job := range jobs {
		for _, alert := range job.history() {
			require.False(t, alert.Reason.BlamesJob(), alert)
		}
	}
	untilAll("the recovery is reported", func(job *nfsJob) bool { return job.lastReason() == filemon.Recovered })

	stall()
	untilAll("the stall is reported", func(job *nfsJob) bool { return job.lastReason() == filemon.Stalled })
}
