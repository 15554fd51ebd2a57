package cgroupacct_test

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/systemd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

var withScope = cgroupacct.Config{SystemdScope: true}

const (
	aliceSlice   = "/user.slice/user-1000.slice"
	aliceManager = aliceSlice + "/user@1000.service"
)

func checkHost(t *testing.T, cfg cgroupacct.Config) cgroupacct.Findings {
	t.Helper()
	before := ownPlacement(t)
	findings, err := cgroupacct.Check(t.Context(), cfg, nil)
	require.NoError(t, err)
	assert.Equal(t, before, ownPlacement(t))
	assert.Equal(t, os.Getenv("SYSTEMD_LAB"), findings[0].Detail)
	return findings
}

func TestSystemdScope(t *testing.T) {
	for _, c := range []struct {
		name     string
		launcher []string
		slice    string
		layouts  []string
	}{
		{"root_login", slices.Concat(rootLogin, withParent), "/user.slice/user-0.slice", nil},
		{"root_service_in_a_slice", service("--slice=batch.slice"), "/batch.slice", []string{"v2", "hybrid"}},
		{"user_login", slices.Concat(userLogin, withParent), aliceManager + "/app.slice", []string{"v2"}},
		{"user_service_in_a_slice", userService("--slice=batch.slice"), aliceManager + "/batch.slice", []string{"v2"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			needSystemd(t, c.layouts...)
			serveReloads(t)
			within(t, c.launcher, func() {
				tasksMax := ownProperty(t, "TasksMax")
				findings := checkHost(t, withScope)
				plan, _, _ := strings.Cut(findings[1].Detail, "; disk I/O is not measured") // as on a hybrid host
				assert.Equal(t, "systemd will be asked for a scope in "+path.Base(c.slice), plan)

				var nodes [3]*cgroupacct.Node // which must agree on one scope
				var errs [3]error
				var opening sync.WaitGroup
				for i := range nodes {
					opening.Go(func() { nodes[i], errs[i] = cgroupacct.Open(withScope) })
				}
				opening.Wait()
				require.NoError(t, errors.Join(errs[:]...))
				require.NoError(t, errors.Join(nodes[1].Close(), nodes[2].Close()))
				assert.Regexp(t, "^"+c.slice+"/jobstep-"+strconv.Itoa(os.Getpid())+`-\d+\.scope$`, ownCgroup(t))
				assert.Equal(t, lacks(findings), lacks(checkHost(t, withScope)), "the forecast was wrong")
				if os.Getenv("SYSTEMD_LAB") == "v2" {
					assert.Equal(t, tasksMax, ownProperty(t, "TasksMax"))
					// systemd has no use for this one, so it would be our doing.
					assert.Contains(t, fileText(t, "/sys/fs/cgroup/cgroup.controllers"), "hugetlb")
					assert.NotContains(t, fileText(t, "/sys/fs/cgroup/cgroup.subtree_control"), "hugetlb")
				}
				accountThroughReload(t, closing(t, nodes[0]))
			})
			if !isInside() {
				waitUntilNoScopeIsLeft(t)
				assert.Empty(t, mustRun(t, "systemctl", "list-units", "--all", "--no-legend", "jobstep-*"))
			}
		})
	}
}

func TestSystemdDelegatedUnit(t *testing.T) {
	for _, c := range []struct {
		name     string
		launcher []string
		layouts  []string
	}{
		{"root", service("-pDelegate=yes"), []string{"v2", "v1"}},
		{"service_with_a_user", service("-pDelegate=yes", "--uid=alice"), []string{"v2"}},
		{"user_service", userService("-pDelegate=yes"), []string{"v2"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			needSystemd(t, c.layouts...)
			serveReloads(t)
			within(t, c.launcher, func() {
				assert.Contains(t, checkHost(t, withScope)[1].Detail, "delegated with probe.service")
				// As older systemd leaves it, so that Open has to ask.
				if err := unix.Removexattr("/sys/fs/cgroup"+ownCgroup(t), "user.delegate"); os.Getenv("SYSTEMD_LAB") == "v2" && !errors.Is(err, unix.ENODATA) {
					require.NoError(t, err)
				}
				node := openOnHost(t, withScope)
				assert.Equal(t, "probe.service", path.Base(ownCgroup(t)))
				accountThroughReload(t, node)
			})
		})
	}
}

func TestSystemdPrefixOutsideItsUnits(t *testing.T) {
	needSystemd(t)
	serveReloads(t)
	launcher := service()
	if os.Getenv("SYSTEMD_LAB") == "v1" {
		launcher = service("-pDelegate=yes")
	}
	within(t, launcher, func() {
		cfg := cgroupacct.Config{Prefix: "/slurm", SystemdScope: true}
		assert.Contains(t, checkHost(t, cfg)[1].Detail, "outside systemd's units")
		accountThroughReload(t, openOnHost(t, cfg))
		assert.Equal(t, "/system.slice/probe.service", ownCgroup(t))
	})
}

func TestSystemdRefusals(t *testing.T) {
	v2 := []string{"v2"}
	inSubgroup := []string{"sh", "-ec", `cd /sys/fs/cgroup/system.slice/probe.service; mkdir sub; echo 0 >sub/cgroup.procs; exec "$@"`, "sh"}
	for _, c := range []struct {
		name     string
		launcher []string
		cfg      cgroupacct.Config
		want     string
		layouts  []string
	}{
		{"root_alone_in_its_unit", service(), cgroupacct.Config{}, "in probe.service, which systemd has not delegated", nil},
		{"prefix_in_a_slice", nil, cgroupacct.Config{Prefix: "/system.slice/jobs"}, "inside system.slice, which systemd has not", nil},
		{"prefix_in_a_service", nil, cgroupacct.Config{Prefix: "/system.slice/lab.service/jobs"}, "inside lab.service, which systemd has not", nil},
		{"prefix_in_a_stopped_service", nil, cgroupacct.Config{Prefix: "/system.slice/gone.service/jobs"}, "not running", v2},
		{"absolute_prefix_on_v1", nil, cgroupacct.Config{Prefix: "/slurm"}, "would take its tasks out of /slurm", []string{"v1"}},
		{"recovery", nil, cgroupacct.Config{SystemdScope: true, KeepForRecovery: true}, "KeepForRecovery", v2},
		{"MemoryMax", service("-pMemoryMax=1G"), withScope, "would escape the memory.", nil},
		{"CPUQuota", service("-pCPUQuota=150%"), withScope, "would escape the cpu.", nil},
		{"AllowedCPUs", service("-pAllowedCPUs=0"), withScope, "would escape the cpuset.cpus of probe.service", v2},
		{"TasksMax", service("-pTasksMax=100"), withScope, "would escape the pids.max of probe.service", nil},
		{"RuntimeMaxSec_without_a_bus", append(service("-pRuntimeMaxSec=1h"), "env", "DBUS_SYSTEM_BUS_ADDRESS=unix:path=/tmp/no-bus"), withScope, "would escape the RuntimeMaxSec=", v2},
		{"DevicePolicy", service("-pDevicePolicy=closed"), withScope, "would escape the DevicePolicy=", nil},
		{"IPAddressDeny", service("-pIPAddressDeny=any"), withScope, "would escape the IPAddressDeny=", v2},
		{"RestrictNetworkInterfaces", service("-pRestrictNetworkInterfaces=lo"), withScope, "would escape the RestrictNetworkInterfaces=", v2},
		{"user_service_with_a_limit", userService("-pMemoryHigh=1G"), withScope, "would escape the memory.high of probe.service", v2},
		{"user_in_a_system_service", service("--uid=alice"), withScope, "would escape that unit", v2},
		{"user_without_a_bus", slices.Concat(userLogin, []string{"env", "-u", "DBUS_SESSION_BUS_ADDRESS", "-u", "XDG_RUNTIME_DIR"}), withScope, "dbus-user-session", v2},
		{"user_on_v1", userLogin, withScope, "delegates to root alone", []string{"v1", "hybrid"}},
		{"in_a_cgroup_of_anothers", slices.Concat(service(), inSubgroup), withScope, "would escape that unit", v2},
		{"delegated_but_shared", slices.Concat(service("-pDelegate=yes"), withParent), withScope, "holds other processes", v2},
		{"subgroup_of_another_name", slices.Concat(service("-pDelegate=yes"), inSubgroup), withScope, "DelegateSubgroup=jobstep.manager", v2},
	} {
		t.Run(c.name, func(t *testing.T) {
			needSystemd(t, c.layouts...)
			within(t, c.launcher, func() {
				before := ownPlacement(t)
				_, err := cgroupacct.Open(c.cfg)
				require.ErrorIs(t, err, errors.ErrUnsupported)
				assert.ErrorContains(t, err, c.want)
				assert.Equal(t, before, ownPlacement(t))

				findings := checkHost(t, c.cfg)
				assert.False(t, findings.Supports(cgroupacct.FeatureDelegation))
				assert.True(t, findings.Supports(cgroupacct.FeaturePeak), "%s", findings)
				assert.Contains(t, findings[1].String(), c.want)
			})
		})
	}
}

func TestSystemdIsNotAskedForAFakeTree(t *testing.T) {
	needSystemd(t)
	before := ownCgroup(t)
	// Both this unit and the one that the fake tree shows are not delegated.
	cfg := cgrouptest.NewV2(t).Config()
	cfg.SystemdScope = true
	create(t, openOnHost(t, cfg), stepID, cgroupacct.StepConfig{})
	findings, err := cgroupacct.Check(t.Context(), cfg, nil)
	require.NoError(t, err)
	assert.Empty(t, lacks(findings))
	assert.Equal(t, before, ownCgroup(t))
}

// That library has one connection for the process, and panics if it is asked
// for the other bus.
func TestSystemdBesideAnotherLibrary(t *testing.T) {
	needSystemd(t, "v2")
	within(t, nil, func() {
		_, err := systemd.NewUnifiedManager(&cgroups.Cgroup{Rootless: true}, "/sys/fs/cgroup")
		require.NoError(t, err)
		openOnHost(t, withScope)
		assert.Regexp(t, `/jobstep-\d+-\d+\.scope$`, ownCgroup(t))
	})
}

func TestSystemdThatDoesNotAnswer(t *testing.T) {
	needSystemd(t, "v2")
	within(t, userLogin, func() {
		mustRun(t, "systemctl", "--user", "start", "dbus.service")
		manager, err := strconv.Atoi(mustRun(t, "systemctl", "show", "--value", "--property=MainPID", "user@1000.service"))
		require.NoError(t, err)
		require.Greater(t, manager, 1)
		require.NoError(t, syscall.Kill(manager, syscall.SIGSTOP))
		defer func() { assert.NoError(t, syscall.Kill(manager, syscall.SIGCONT)) }()

		// The short ones end while it connects, which must leave no goroutine.
		for limit := 2 * time.Second; limit > time.Millisecond; limit /= 2 {
			ctx, cancel := context.WithTimeout(t.Context(), limit)
			_, err = cgroupacct.Check(ctx, withScope, nil)
			cancel()
			assert.ErrorIs(t, err, context.DeadlineExceeded)
		}
	})
}

func TestSystemdStopsTheScopeWithItsService(t *testing.T) {
	needSystemd(t, "v2")
	const ready = "/tmp/scope-is-ready"
	if isInside() {
		step := create(t, openOnHost(t, withScope), stepID, cgroupacct.StepConfig{})
		run(t, step, 0, "daemon=sleep")
		require.NoError(t, os.WriteFile(ready, nil, 0o600))
		time.Sleep(time.Hour)
	}
	mustRun(t, slices.Concat([]string{"systemd-run", "--collect", "--unit=probe"}, thisTest(t))...)
	waitFor(t, "the manager", func() bool { return isThere(ready) })
	mustRun(t, "systemctl", "stop", "probe")
	waitUntilNoScopeIsLeft(t)
}

func TestSystemdSteprun(t *testing.T) {
	needSystemd(t, "v2")
	steprun := func(launcher []string, args ...string) (string, error) {
		return tryRun(slices.Concat(launcher, withParent, []string{"/lab/steprun"}, args)...)
	}
	const reportFile = "/tmp/steprun.json"
	takeReport := func(t *testing.T, file string) (report cgroupacct.Report) {
		require.NoError(t, json.Unmarshal([]byte(fileText(t, file)), &report))
		require.NoError(t, os.Remove(file))
		return report
	}

	t.Run("login", func(t *testing.T) {
		output, err := steprun(userLogin, "-n", "2", "-mem", "200M", "-json", reportFile, "--", "dd", "if=/dev/zero", "of=/dev/null", "bs=32M", "count=1")
		require.NoError(t, err, output)
		report := takeReport(t, reportFile)
		assert.Equal(t, "jobacct_gather/cgroup", report.Accounting)
		peak, _ := report.Tasks[1].Usage.Get(cgroupacct.MemoryPeak)
		assert.InDelta(t, 40*mib, peak, 8*mib)
		waitUntilNoScopeIsLeft(t)

		output, err = steprun(userLogin, "-check")
		require.NoError(t, err, output)
		assert.Regexp(t, `delegation +yes`, output)
		assert.Contains(t, output, "systemctl edit user@.service", "users lack cpuset")
	})

	t.Run("falls_back_under_a_limit", func(t *testing.T) {
		limited := userService("-pMemoryMax=1G")
		output, err := steprun(limited, "-json", reportFile, "--", "true")
		require.NoError(t, err, output)
		assert.Equal(t, "jobacct_gather/linux", takeReport(t, reportFile).Accounting)
		assert.Contains(t, output, "would escape the memory.max of probe.service")
		output, err = steprun(limited, "-check")
		assert.EqualError(t, err, "exit status 1")
		assert.Regexp(t, `delegation +no .*memory.max`, output)
	})

	t.Run("outlives_the_logout", func(t *testing.T) {
		users := []string{"root", "alice"}
		for _, user := range users {
			// The login hangs up once the task runs, and the task ends when it is
			// told to. The trap stands for nohup, which the guest lacks.
			mustRun(t, "as-user", user, "sh", "-c", `
				trap '' HUP
				steprun -json $0.json -- sh -c 'touch $0.running; until [ -e /tmp/enough ]; do sleep 1; done' $0 >$0.out 2>&1 &
				until [ -e $0.running ]; do
					grep -qs '^State:.[^Z]' /proc/$!/status || { cat $0.out; exit 1; }
					sleep 1
				done
				kill -HUP $!`, "/tmp/"+user)
		}
		// logind would stop the user manager 10 seconds after the last session.
		require.Never(t, func() bool { return !isThere("/sys/fs/cgroup" + aliceManager) }, 15*time.Second, time.Second)
		require.NoError(t, os.WriteFile("/tmp/enough", nil, 0o600))
		waitUntilNoScopeIsLeft(t)
		for _, user := range users {
			report := takeReport(t, "/tmp/"+user+".json")
			output := fileText(t, "/tmp/"+user+".out")
			assert.Equal(t, "jobacct_gather/cgroup", report.Accounting, output)
			assert.Zero(t, report.Status(), output)
		}
	})
}
