package spawn

import (
	"fmt"
	"math/bits"
	"os"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// Settings are what a step's tasks start with. The JSON form passes between releases.
type Settings struct {
	Rlimits []Rlimit `json:"rlimits,omitempty"` // the others are the caller's
	Umask   uint32   `json:"umask,omitempty"`
	Nice    int      `json:"nice,omitempty"`
	// OOMScore is as in a [Placement].
	OOMScore int `json:"oom_score,omitempty"`
}

// Rlimit is one resource limit.
type Rlimit struct {
	Name     string `json:"name"` // for an error
	Resource int    `json:"resource"`
	Soft     uint64 `json:"soft"`
	Hard     uint64 `json:"hard"`
}

// Binding is where one task runs. The JSON form passes between releases.
type Binding struct {
	CPUs []int `json:"cpus,omitempty"` // none means all that its cgroups allow
	// MemoryMode is one of the kernel's MPOL_ constants, of which 0 is the default.
	MemoryMode  int   `json:"memory_mode,omitempty"`
	MemoryNodes []int `json:"memory_nodes,omitempty"`
}

const (
	signalSetSize = 8 // the kernel's, for 64 signals
	lastSignal    = 64
)

// forgetParent sets back what fork and exec would pass on, and nobody can ask for. A
// host that forbids one of these calls means its choice to hold for tasks too.
func forgetParent(s *script) {
	zeros := address(s, new([8]uintptr))
	s.add(call{number: unix.SYS_RT_SIGACTION, optional: true, repeats: lastSignal - 1}, []uintptr{1, zeros, 0, signalSetSize})
	const ioPriorityOfProcess, defaultTimerSlack = 1, 50_000
	s.try(unix.SYS_SCHED_SETSCHEDULER, 0, unix.SCHED_NORMAL, zeros)
	s.try(unix.SYS_IOPRIO_SET, ioPriorityOfProcess, 0, 0)
	s.try(unix.SYS_PERSONALITY, 0)
	s.try(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, defaultTimerSlack)
	s.try(unix.SYS_PRCTL, unix.PR_SET_THP_DISABLE, 0)
	s.try(unix.SYS_PRCTL, unix.PR_MCE_KILL, unix.PR_MCE_KILL_CLEAR)
	s.write("/proc/self/coredump_filter", "0x33", true)
}

// apply comes before the change of user, since raising a limit or a priority takes privilege.
func (f *Forker) apply(s *script, settings Settings) {
	s.must("set the umask", unix.SYS_UMASK, uintptr(settings.Umask))
	f.setPriorities(s, settings)
	s.try(unix.SYS_PRLIMIT64, 0, unix.RLIMIT_NOFILE, address(s, &f.files), 0)
	if !slices.ContainsFunc(settings.Rlimits, func(limit Rlimit) bool { return limit.Resource == unix.RLIMIT_NPROC }) {
		s.try(unix.SYS_PRLIMIT64, 0, unix.RLIMIT_NPROC, address(s, &f.processes), 0)
	}
	for _, limit := range settings.Rlimits {
		setLimit(s, limit)
	}
}

func (f *Forker) setPriorities(s *script, settings Settings) {
	s.add(call{what: "set the nice value", number: unix.SYS_SETPRIORITY, optional: settings.Nice == 0},
		[]uintptr{unix.PRIO_PROCESS, 0, uintptr(settings.Nice)})
	score := taskScore(settings.OOMScore)(f.oomScore)
	s.write(oomScoreFile, strconv.Itoa(score), settings.OOMScore == 0 && !f.mustSetOOMScore)
}

func setLimit(s *script, limit Rlimit) {
	what := fmt.Sprint("set the limit on ", limit.Name, " (raising a hard one takes CAP_SYS_RESOURCE)")
	s.must(what, unix.SYS_PRLIMIT64, 0, uintptr(limit.Resource), address(s, &unix.Rlimit{Cur: limit.Soft, Max: limit.Hard}), 0)
}

func (f *Forker) bind(s *script, to Binding) {
	cpus := f.everyCPU
	if len(to.CPUs) > 0 {
		cpus = maskOf(to.CPUs)
	}
	s.add(call{what: "bind to its CPUs", number: unix.SYS_SCHED_SETAFFINITY, optional: len(to.CPUs) == 0},
		[]uintptr{0, uintptr(len(cpus) * bits.UintSize / 8), address(s, &cpus[0])})

	if to.MemoryMode == unix.MPOL_DEFAULT {
		s.try(unix.SYS_SET_MEMPOLICY, unix.MPOL_DEFAULT)
		return
	}
	nodes := maskOf(to.MemoryNodes)
	// The kernel reads one bit fewer than it is told.
	s.must("set the memory policy", unix.SYS_SET_MEMPOLICY, uintptr(to.MemoryMode), address(s, &nodes[0]), uintptr(len(nodes)*bits.UintSize))
}

// become comes after all that needs the caller's privileges, and ends those.
func become(s *script, user *syscall.Credential) {
	isOther := user != nil && int(user.Uid) != os.Geteuid()
	if isOther { // whoever has a keyring can read its keys
		s.try(unix.SYS_KEYCTL, unix.KEYCTL_JOIN_SESSION_KEYRING, 0)
	}
	if user != nil {
		setIDs(s, user, uintptr(user.Uid), uintptr(user.Gid))
	}
	if isOther { // as a login has it
		users, session := unix.KEY_SPEC_USER_KEYRING, unix.KEY_SPEC_SESSION_KEYRING
		s.try(unix.SYS_KEYCTL, unix.KEYCTL_LINK, uintptr(users), uintptr(session))
	}
	dropCapabilities(s, user)
}

// actAs changes only the effective ids, so the user can neither signal nor trace the child.
func actAs(s *script, user *syscall.Credential) {
	if user != nil {
		setIDs(s, user, uintptr(os.Getuid()), uintptr(os.Getgid()))
	}
	dropCapabilities(s, user)
}

func setIDs(s *script, user *syscall.Credential, realUID, realGID uintptr) {
	groups := append(slices.Clone(user.Groups), 0) // never empty, so that it has an address
	s.must("set the groups", sysSetGroups, uintptr(len(user.Groups)), address(s, &groups[0]))
	s.must("set the group", sysSetGID, realGID, uintptr(user.Gid), realGID)
	s.must("set the user", sysSetUID, realUID, uintptr(user.Uid), realUID)
}

// dropCapabilities is needed since the kernel does so only when the uid leaves 0.
func dropCapabilities(s *script, user *syscall.Credential) {
	s.try(unix.SYS_PRCTL, unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL)
	isRoot := (user == nil && os.Geteuid() == 0) || (user != nil && user.Uid == 0)
	if !isRoot {
		header := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		s.must("drop capabilities", unix.SYS_CAPSET, address(s, header), address(s, new([2]unix.CapUserData)))
	}
}
