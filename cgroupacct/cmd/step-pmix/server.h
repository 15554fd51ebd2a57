#include <pmix.h>
#include <pmix_server.h>
#include <stdlib.h>

// What Go cannot do itself: fill a table of functions, call through a pointer, use a macro.
pmix_status_t start_server(pmix_data_array_t *settings);
void load_proc(pmix_proc_t *proc, const char *job, pmix_rank_t rank);
void end_fence(pmix_modex_cbfunc_t done, void *context, char *data, size_t size);
