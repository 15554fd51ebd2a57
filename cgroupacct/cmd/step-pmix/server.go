//go:build pmix

package main

// #cgo pkg-config: pmix
// #include "server.h"
import "C"

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"github.com/jobstep/jobstep/cgroupacct/internal/pmi"
)

// serve starts libpmix's server, and sends the keeper each rank's variables.
func (k *keeper) serve(layout pmi.Layout, dir string) error {
	served.keeper, served.layout = k, layout
	// The ranks may have another release of libpmix, and only this store works between all.
	if err := os.Setenv("PMIX_MCA_gds", "hash"); err != nil {
		return err
	}
	settings := newInfoList()
	settings.text(C.PMIX_SERVER_TMPDIR, dir)
	settings.text(C.PMIX_SYSTEM_TMPDIR, dir)
	settings.text(C.PMIX_HOSTNAME, layout.Nodes[layout.Node].Host)
	settings.text(C.PMIX_SERVER_NSPACE, "step-pmix")
	settings.rank(C.PMIX_SERVER_RANK, layout.Node)
	err := settings.use(func(array *C.pmix_data_array_t) error { return check("start a server", C.start_server(array)) })
	if err != nil {
		return err
	}

	first, ranks := layout.First(layout.Node), layout.Nodes[layout.Node].Ranks
	err = describeJob(layout, dir).use(func(array *C.pmix_data_array_t) error {
		var job C.pmix_proc_t
		C.load_proc(&job, cText(namespace(layout)), 0)
		return check("register the job", C.PMIx_server_register_nspace(&job.nspace[0], C.int(ranks), (*C.pmix_info_t)(array.array), array.size, nil, nil))
	})
	for rank := first; rank < first+ranks && err == nil; rank++ {
		var env []string
		if env, err = registerRank(layout, rank); err == nil {
			env = append(env, openMPISettings(layout, dir)...)
			err = k.Send(pmi.PMIxMessage{Kind: pmi.PMIxEnv, Rank: rank, Env: []byte(strings.Join(env, "\x00") + "\x00")})
		}
	}
	return err
}

func namespace(layout pmi.Layout) string { return "jobstep." + layout.Name }

// describeJob returns what a rank asks for in MPI_Init.
func describeJob(layout pmi.Layout, dir string) *infoList {
	job := newInfoList()
	first, size := layout.First(layout.Node), layout.Size()
	job.text(C.PMIX_JOBID, layout.Name)
	for _, key := range []string{C.PMIX_JOB_SIZE, C.PMIX_UNIV_SIZE, C.PMIX_MAX_PROCS} {
		job.uint32(key, size)
	}
	job.uint32(C.PMIX_JOB_NUM_APPS, 1)
	job.uint32(C.PMIX_APPNUM, 0)
	job.uint32(C.PMIX_NUM_NODES, len(layout.Nodes))
	job.text(C.PMIX_TMPDIR, dir)
	job.text(C.PMIX_NSDIR, dir)
	job.flag(C.PMIX_TDIR_RMCLEAN, true)

	var hosts, ranksByNode []string
	for next, i := 0, 0; i < len(layout.Nodes); i++ {
		hosts, ranksByNode = append(hosts, layout.Nodes[i].Host), append(ranksByNode, rankList(next, layout.Nodes[i].Ranks))
		next += layout.Nodes[i].Ranks
	}
	var nodeMap, rankMap *C.char
	err := errors.Join(
		check("list the nodes", C.PMIx_generate_regex(cText(strings.Join(hosts, ",")), &nodeMap)),
		check("list the ranks", C.PMIx_generate_ppn(cText(strings.Join(ranksByNode, ";")), &rankMap)))
	defer C.free(unsafe.Pointer(nodeMap))
	defer C.free(unsafe.Pointer(rankMap))
	job.err = errors.Join(job.err, err)
	job.add(C.PMIX_NODE_MAP, unsafe.Pointer(nodeMap), C.PMIX_REGEX)
	job.add(C.PMIX_PROC_MAP, unsafe.Pointer(rankMap), C.PMIX_REGEX)

	own := layout.Nodes[layout.Node]
	job.text(C.PMIX_LOCAL_PEERS, ranksByNode[layout.Node])
	job.rank(C.PMIX_LOCALLDR, first)
	job.uint32(C.PMIX_LOCAL_SIZE, own.Ranks)
	job.uint32(C.PMIX_NODE_SIZE, own.Ranks)
	rank := 0
	for index, node := range layout.Nodes {
		for local := range node.Ranks {
			job.nest(C.PMIX_PROC_DATA, describeRank(rank, local, index, node.Host))
			rank++
		}
	}
	return job
}

func describeRank(rank, local, node int, host string) *infoList {
	list := newInfoList()
	list.rank(C.PMIX_RANK, rank) // which must come first
	list.rank(C.PMIX_GLOBAL_RANK, rank)
	list.rank(C.PMIX_APP_RANK, rank)
	list.uint32(C.PMIX_APPNUM, 0)
	list.uint16(C.PMIX_LOCAL_RANK, local)
	list.uint16(C.PMIX_NODE_RANK, local)
	list.uint32(C.PMIX_NODEID, node)
	list.text(C.PMIX_HOSTNAME, host)
	return list
}

func rankList(first, count int) string {
	numbers := make([]string, count)
	for i := range numbers {
		numbers[i] = strconv.Itoa(first + i)
	}
	return strings.Join(numbers, ",")
}

// registerRank admits only the job's own user as that rank, and returns its variables.
func registerRank(layout pmi.Layout, rank int) (env []string, err error) {
	var proc C.pmix_proc_t
	C.load_proc(&proc, cText(namespace(layout)), C.pmix_rank_t(rank))
	if err := check("register a rank", C.PMIx_server_register_client(&proc, C.uid_t(os.Getuid()), C.gid_t(os.Getgid()), nil, nil, nil)); err != nil {
		return nil, err
	}
	var list **C.char
	if err := check("prepare a rank", C.PMIx_server_setup_fork(&proc, &list)); err != nil {
		return nil, err
	}
	defer C.free(unsafe.Pointer(list))
	for entry := list; *entry != nil; entry = (**C.char)(unsafe.Add(unsafe.Pointer(entry), unsafe.Sizeof(*entry))) {
		env = append(env, C.GoString(*entry))
		C.free(unsafe.Pointer(*entry))
	}
	return env, nil
}

// openMPISettings are what Open MPI's own launcher would give.
func openMPISettings(layout pmi.Layout, dir string) []string {
	key := sha256.Sum256([]byte(layout.Name))
	return []string{
		// Open MPI 4 runs each rank as a job of its own under a launcher that it does not know.
		"OMPI_MCA_ess=pmi", "OMPI_MCA_schizo=ompi",
		// Binding is the step's business.
		"OMPI_MCA_hwloc_base_binding_policy=none",
		// Omni-Path tells the jobs on a fabric apart by this.
		fmt.Sprintf("OMPI_MCA_orte_precondition_transports=%x-%x", key[:8], key[8:16]),
		// Shared memory in our directory goes with the step, however that ends.
		"OMPI_MCA_btl_vader_backing_directory=" + dir, "OMPI_MCA_btl_sm_backing_directory=" + dir,
	}
}
