// Command step-pmix serves PMIx, which Open MPI needs, to one step's tasks on one
// node. The step's keeper starts it, as the job's user. It links the system's libpmix,
// and so takes cgo and a build tag:
//
//	go install -tags pmix github.com/jobstep/jobstep/cgroupacct/cmd/step-pmix
package main
