package probes

import (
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

func (t Type) moduleDir() string { return filepath.Join("/sys/module", t.String()) }

// moduleID changes each time that the module is loaded, and is 0 while it is not.
func (t Type) moduleID() uint64 {
	var stat unix.Stat_t
	if err := unix.Stat(t.moduleDir(), &stat); err != nil {
		return 0
	}
	return stat.Ino
}

func (t Type) isBuiltIn() bool {
	_, err := os.Stat(filepath.Join(t.moduleDir(), "initstate"))
	return err != nil && t.moduleID() != 0
}

// activity is what a call of a function is counted as.
type activity uint8

const (
	reading activity = iota
	writing
	flushing // waiting for earlier writes to reach the server

	// The others are only counted. Timing them would take a return probe, which
	// more than doubles the cost.
	opening
	statting
	removing
	changingName
	mapping
)

func (a activity) movesData() bool { return a == reading || a == writing }
func (a activity) isTimed() bool   { return a.movesData() || a == flushing }

// subject is the argument that leads from a call to its file system.
type subject uint8

const (
	kiocbFirst subject = iota
	fileFirst
	inodeFirst
	inodeSecond
	pathSecond
	areaFirst // a struct vm_area_desc
)

// function is a kernel function through which a file system serves a call.
type function struct {
	symbol   string
	fsType   Type
	activity activity
	subject  subject
	optional bool   // some kernels do without it
	onlyNFS4 bool   // calls for other versions are passed over
	renamed  string // the function that later kernels have in its place
}

// functions are the file systems' own methods. Those of the VFS would miss
// asynchronous I/O, sendfile and splice, and would slow every file system.
var functions = []function{
	{symbol: "ll_file_read_iter", fsType: Lustre, activity: reading, subject: kiocbFirst},
	{symbol: "ll_file_write_iter", fsType: Lustre, activity: writing, subject: kiocbFirst},
	{symbol: "ll_fsync", fsType: Lustre, activity: flushing, subject: fileFirst},
	{symbol: "ll_file_open", fsType: Lustre, activity: opening, subject: inodeFirst},
	{symbol: "ll_getattr", fsType: Lustre, activity: statting, subject: pathSecond},
	{symbol: "ll_unlink", fsType: Lustre, activity: removing, subject: inodeFirst},
	{symbol: "ll_rmdir", fsType: Lustre, activity: removing, subject: inodeFirst},
	{symbol: "ll_mkdir", fsType: Lustre, activity: changingName, subject: inodeSecond},
	{symbol: "ll_rename", fsType: Lustre, activity: changingName, subject: inodeSecond},
	{symbol: "ll_link", fsType: Lustre, activity: changingName, subject: inodeSecond},
	{symbol: "ll_symlink", fsType: Lustre, activity: changingName, subject: inodeSecond},
	{symbol: "ll_file_mmap", fsType: Lustre, activity: mapping, subject: fileFirst},

	{symbol: "nfs_file_read", fsType: NFS, activity: reading, subject: kiocbFirst},
	{symbol: "nfs_file_write", fsType: NFS, activity: writing, subject: kiocbFirst},
	{symbol: "nfs_file_splice_read", fsType: NFS, activity: reading, subject: fileFirst, optional: true},
	{symbol: "nfs_file_fsync", fsType: NFS, activity: flushing, subject: fileFirst},
	// Buffered writes wait here when their file is closed.
	{symbol: "nfs_wb_all", fsType: NFS, activity: flushing, subject: inodeFirst},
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
	if p.role == onCompletion || p.fsType.isBuiltIn() {
		return p.symbol
	}
	return p.fsType.String() + ":" + p.symbol
}
