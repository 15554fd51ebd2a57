package probes

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// Type is a type of file system.
type Type uint16

// The types that are counted.
const (
	Lustre Type = iota
	NFS
	TypeCount = 2
)

// String returns the type's name, which is also that of its kernel module.
func (t Type) String() string { return [TypeCount]string{"lustre", "nfs"}[t] }

func moduleDir(name string) string { return filepath.Join("/sys/module", name) }

// moduleID changes each time that the module is loaded, and is 0 while it is not.
func (t Type) moduleID() uint64 {
	var stat unix.Stat_t
	if err := unix.Stat(moduleDir(t.String()), &stat); err != nil {
		return 0
	}
	return stat.Ino
}

func isBuiltIn(module string) bool {
	_, dirErr := os.Stat(moduleDir(module))
	_, stateErr := os.Stat(filepath.Join(moduleDir(module), "initstate"))
	return dirErr == nil && stateErr != nil
}

// activity is what a call of a function is counted as.
type activity uint8

const (
	reading activity = iota
	writing
	waiting // for earlier writes to reach the server, or for a reply

	// The others are only counted. Timing them would take a return probe, which
	// more than doubles the cost of a call that the cache answers.
	opening
	statting
	removing
	changingName
	mapping
)

func (a activity) movesData() bool { return a == reading || a == writing }
func (a activity) isTimed() bool   { return a.movesData() || a == waiting }

// subject is the argument that leads from a call to its file system.
type subject uint8

const (
	kiocbFirst subject = iota
	fileFirst
	inodeFirst
	inodeSecond
	pathSecond
	areaFirst // a struct vm_area_desc
	noSubject // the call is booked under device 0
)

// function is a kernel function through which a file system serves a call.
type function struct {
	symbol   string
	fsType   Type
	activity activity
	subject  subject
	module   string // if it is not the type's own, but one that that needs
	optional bool   // some kernels do without it
	onlyNFS4 bool   // calls for other versions are passed over
	renamed  string // the function that later kernels have in its place
}

// functions are the file systems' own methods. Those of the VFS would miss
// asynchronous I/O, sendfile and splice, and would slow every file system.
var functions = []function{
	{symbol: "ll_file_read_iter", fsType: Lustre, activity: reading, subject: kiocbFirst},
	{symbol: "ll_file_write_iter", fsType: Lustre, activity: writing, subject: kiocbFirst},
	{symbol: "ll_fsync", fsType: Lustre, activity: waiting, subject: fileFirst},
	{symbol: "ll_file_open", fsType: Lustre, activity: opening, subject: inodeFirst},
	{symbol: "ll_getattr", fsType: Lustre, activity: statting, subject: pathSecond},
	{symbol: "ll_unlink", fsType: Lustre, activity: removing, subject: inodeFirst},
	{symbol: "ll_rmdir", fsType: Lustre, activity: removing, subject: inodeFirst},
	{symbol: "ll_mkdir", fsType: Lustre, activity: changingName, subject: inodeSecond},
	{symbol: "ll_rename", fsType: Lustre, activity: changingName, subject: inodeSecond},
	{symbol: "ll_link", fsType: Lustre, activity: changingName, subject: inodeSecond},
	{symbol: "ll_symlink", fsType: Lustre, activity: changingName, subject: inodeSecond},
	{symbol: "ll_file_mmap", fsType: Lustre, activity: mapping, subject: fileFirst},
	{symbol: "ptlrpc_queue_wait", module: "ptlrpc", fsType: Lustre, activity: waiting, subject: noSubject},

	{symbol: "nfs_file_read", fsType: NFS, activity: reading, subject: kiocbFirst},
	{symbol: "nfs_file_write", fsType: NFS, activity: writing, subject: kiocbFirst},
	{symbol: "nfs_file_splice_read", fsType: NFS, activity: reading, subject: fileFirst, optional: true},
	{symbol: "nfs_file_fsync", fsType: NFS, activity: waiting, subject: fileFirst},
	// Buffered writes wait here when their file is closed.
	{symbol: "nfs_wb_all", fsType: NFS, activity: waiting, subject: inodeFirst},
	{symbol: "nfs_file_open", fsType: NFS, activity: opening, subject: inodeFirst},
	// NFS 4's two open methods both end here, and one open can pass through both.
	// NFS 3 comes here too, unless the compiler has inlined the call.
	{symbol: "nfs_file_set_open_context", fsType: NFS, activity: opening, subject: fileFirst, onlyNFS4: true},
	{symbol: "nfs_getattr", fsType: NFS, activity: statting, subject: pathSecond},
	{symbol: "nfs_unlink", fsType: NFS, activity: removing, subject: inodeFirst},
	{symbol: "nfs_rmdir", fsType: NFS, activity: removing, subject: inodeFirst},
	{symbol: "nfs_mkdir", fsType: NFS, activity: changingName, subject: inodeSecond},
	{symbol: "nfs_rename", fsType: NFS, activity: changingName, subject: inodeSecond},
	{symbol: "nfs_link", fsType: NFS, activity: changingName, subject: inodeSecond},
	{symbol: "nfs_symlink", fsType: NFS, activity: changingName, subject: inodeSecond},
	{symbol: "nfs_file_mmap", fsType: NFS, activity: mapping, subject: fileFirst, renamed: "nfs_file_mmap_prepare"},
	{symbol: "nfs_file_mmap_prepare", fsType: NFS, activity: mapping, subject: areaFirst, optional: true},
	// Any call sleeps here for the server's reply, so this times what the cache cannot answer.
	{symbol: "rpc_wait_bit_killable", module: "sunrpc", fsType: NFS, activity: waiting, subject: noSubject},
}

// functionsOf returns the functions of one type that a set's format has probes for.
func (f format) functionsOf(t Type) []function {
	return slices.DeleteFunc(slices.Clone(functions), func(fn function) bool {
		return fn.fsType != t || (f == trafficOnlyFormat && !fn.activity.movesData())
	})
}

// spliceFunctions matter on a kernel with filemap_splice_read, which serves
// sendfile and splice from the page cache without a file system's read function.
// A Lustre that has the function below still calls ll_file_read_iter, so a probe
// on it would count twice. One that lacks it may read unseen.
var spliceFunctions = map[Type]string{Lustre: "pcc_file_splice_read"}

// role is the moment at which a probe fires.
type role string

const (
	onEntry      role = "enter"
	onReturn     role = "return"
	onCompletion role = "complete" // of a libaio or io_uring request
)

// probe is one kprobe and its program. They are kprobes because fexit loses
// calls under preemption, and needs BTF that Lustre's modules may lack.
type probe struct {
	role role
	function
}

// probesOf returns the entry and return probes of one type.
func (f format) probesOf(t Type) []probe {
	var probes []probe
	for _, fn := range f.functionsOf(t) {
		// The return probe comes first, so that no entry is left without its return.
		if fn.activity.isTimed() {
			probes = append(probes, probe{onReturn, fn})
		}
		probes = append(probes, probe{onEntry, fn})
	}
	return probes
}

func (f format) allProbes() []probe {
	all := slices.Concat(f.probesOf(Lustre), f.probesOf(NFS))
	for _, symbol := range []string{"aio_complete_rw", "io_complete_rw"} {
		all = append(all, probe{onCompletion, function{symbol: symbol, optional: true}})
	}
	return all
}

func (p probe) name() string { return string(p.role) + "_" + p.symbol }

// target names the function for tracefs. Given the module's name, the kernel
// places the probe whenever the module is loaded, even while no manager runs.
func (p probe) target() string {
	module := cmp.Or(p.module, p.fsType.String())
	if p.role == onCompletion || isBuiltIn(module) {
		return p.symbol
	}
	return module + ":" + p.symbol
}
