//go:build pmix

#include "server.h"
#include "_cgo_export.h"

// libpmix makes these calls from its one thread. PMIX_OPERATION_SUCCEEDED says that
// the work is done already, and that no callback follows.

static pmix_status_t on_connect(const pmix_proc_t *proc, void *object, pmix_op_cbfunc_t done, void *context) {
	rankInitialized(proc->rank);
	return PMIX_OPERATION_SUCCEEDED;
}

static pmix_status_t on_finalize(const pmix_proc_t *proc, void *object, pmix_op_cbfunc_t done, void *context) {
	rankFinalized(proc->rank);
	return PMIX_OPERATION_SUCCEEDED;
}

static pmix_status_t on_abort(const pmix_proc_t *proc, void *object, int code, const char message[],
		pmix_proc_t targets[], size_t count, pmix_op_cbfunc_t done, void *context) {
	rankAborted(proc->rank, code, (char *)message);
	done(PMIX_SUCCESS, context);
	return PMIX_SUCCESS;
}

static pmix_status_t on_fence(const pmix_proc_t procs[], size_t count, const pmix_info_t info[], size_t infos,
		char *data, size_t size, pmix_modex_cbfunc_t done, void *context) {
	bool is_whole_job = count == 1 && procs[0].rank == PMIX_RANK_WILDCARD;
	return beginFence(is_whole_job, count, data, size, done, context);
}

pmix_status_t start_server(pmix_data_array_t *settings) {
	static pmix_server_module_t module = {
		.client_connected = on_connect, .client_finalized = on_finalize, .abort = on_abort, .fence_nb = on_fence,
	};
	return PMIx_server_init(&module, settings->array, settings->size);
}

void load_proc(pmix_proc_t *proc, const char *job, pmix_rank_t rank) { PMIX_LOAD_PROCID(proc, job, rank); }

void end_fence(pmix_modex_cbfunc_t done, void *context, char *data, size_t size) {
	done(PMIX_SUCCESS, data, size, context, free, data);
}
