//go:build pmix

package main

// #include "server.h"
import "C"

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/jobstep/jobstep/cgroupacct/internal/pmi"
)

// served is what libpmix's calls need. They carry no pointer of ours, and a process
// has only one server.
var served struct {
	keeper *keeper
	layout pmi.Layout

	telling   sync.Mutex
	isFencing atomic.Bool
}

// tell returns once the keeper knows. If that has gone, we are about to exit.
func tell(news pmi.PMIxMessage) {
	served.telling.Lock()
	defer served.telling.Unlock()
	if err := served.keeper.Send(news); err == nil {
		<-served.keeper.noted
	}
}

//export rankInitialized
func rankInitialized(rank C.pmix_rank_t) { tell(pmi.PMIxMessage{Kind: pmi.PMIxInit, Rank: int(rank)}) }

//export rankFinalized
func rankFinalized(rank C.pmix_rank_t) {
	tell(pmi.PMIxMessage{Kind: pmi.PMIxFinalize, Rank: int(rank)})
}

//export rankAborted
func rankAborted(rank C.pmix_rank_t, code C.int, message *C.char) {
	news := pmi.PMIxMessage{Kind: pmi.PMIxAbort, Rank: int(rank), Code: int(code), Text: C.GoString(message)}
	if news.Text == "N/A" { // Open MPI's way to give no message
		news.Text = ""
	}
	tell(news)
}

// beginFence refuses a fence of some ranks only, or a second at once, since every node
// must come to the same rounds in the same order.
//
//export beginFence
func beginFence(isWholeJob C.bool, ranks C.size_t, data *C.char, size C.size_t, done C.pmix_modex_cbfunc_t, context unsafe.Pointer) C.pmix_status_t {
	if !isWholeJob && int(ranks) != served.layout.Size() {
		return C.PMIX_ERR_NOT_SUPPORTED
	}
	if size > pmi.MaxExchanged {
		return C.PMIX_ERR_OUT_OF_RESOURCE
	}
	if wasFencing := served.isFencing.Swap(true); wasFencing {
		return C.PMIX_ERR_NOT_SUPPORTED
	}
	part := C.GoBytes(unsafe.Pointer(data), C.int(size))
	go func() {
		_ = served.keeper.Send(pmi.PMIxMessage{Kind: pmi.PMIxFence, Data: part}) // without a keeper we are about to exit
		all := <-served.keeper.fenced
		served.isFencing.Store(false)
		C.end_fence(done, context, (*C.char)(C.CBytes(all)), C.size_t(len(all)))
	}()
	return C.PMIX_SUCCESS
}
