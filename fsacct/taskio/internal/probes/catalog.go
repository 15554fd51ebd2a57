package probes

import (
	"os"
	"path/filepath"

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

// function is a kernel function through which a file system reads or writes.
type function struct {
	symbol    string
	fsType    Type
	writes    bool
	takesFile bool // its first argument is a file, not a kiocb
	optional  bool // some kernels do without it
}

// functions are the file systems' own methods. Those of the VFS would miss
// asynchronous I/O, sendfile and splice, and would slow every file system.
var functions = []function{
	{symbol: "ll_file_read_iter", fsType: Lustre},
	{symbol: "ll_file_write_iter", fsType: Lustre, writes: true},
	{symbol: "nfs_file_read", fsType: NFS},
	{symbol: "nfs_file_write", fsType: NFS, writes: true},
	{symbol: "nfs_file_splice_read", fsType: NFS, takesFile: true, optional: true},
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
	number int // of the function
}

func allProbes() []probe {
	var all []probe
	for i, f := range functions {
		// The return probe comes first, so that no entry is left without its return.
		all = append(all, probe{onReturn, f, i}, probe{onEntry, f, i})
	}
	for _, symbol := range []string{"aio_complete_rw", "io_complete_rw"} {
		all = append(all, probe{role: onCompletion, function: function{symbol: symbol, optional: true}})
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

// runTally is the tally that counts the runs of an entry or return program.
func (p probe) runTally() tally {
	if p.role == onReturn {
		return firstRunTally + tally(2*p.number+1)
	}
	return firstRunTally + tally(2*p.number)
}
