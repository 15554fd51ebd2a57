// The MPI program of the tests. Its argument says what it does besides its collectives:
//
//	abort, crash, quit   the last rank does that while the others wait for it
//	init, run, finalize  each rank says "waiting" before that, until there is a file named go
//	hold                 each rank takes memory, and names its CPUs
//	nothing              it only initializes and finalizes
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *mode = "";

static int is(const char *name) { return strcmp(mode, name) == 0; }

static void write_whole_lines(void) {
	static char buffer[256];
	setvbuf(stdout, buffer, _IOLBF, sizeof buffer);
}

static void wait_before(const char *moment) {
	if (!is(moment)) return;
	puts("waiting");
	while (access("go", F_OK) != 0) usleep(20000);
}

int main(int argc, char **argv) {
	if (argc > 1) mode = argv[1];
	write_whole_lines();
	wait_before("init");
	MPI_Init(&argc, &argv);
	write_whole_lines(); // which MPICH has turned off
	if (is("nothing")) return MPI_Finalize();

	int rank, size, sum, neighbours;
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	MPI_Barrier(MPI_COMM_WORLD);
	wait_before("run");
	if (rank == size - 1 && is("abort")) MPI_Abort(MPI_COMM_WORLD, 7);
	if (rank == size - 1 && is("crash")) raise(SIGKILL);
	if (rank == size - 1 && is("quit")) _exit(0);
	// Some transports notice a dead peer, which would race with the launcher's own notice.
	if (is("abort") || is("crash") || is("quit")) for (;;) pause();

	MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	int *sent = calloc(size, sizeof(int)), *got = calloc(size, sizeof(int));
	for (int i = 0; i < size; i++) sent[i] = rank * size + i;
	MPI_Alltoall(sent, 1, MPI_INT, got, 1, MPI_INT, MPI_COMM_WORLD);
	for (int i = 0; i < size; i++)
		if (got[i] != i * size + rank) MPI_Abort(MPI_COMM_WORLD, 99);
	MPI_Comm node;
	MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
	MPI_Comm_size(node, &neighbours);
	MPI_Comm_free(&node);

	// Each rank's peak is its own: 16 MiB for each of its number.
	size_t bytes = (size_t)rank << 24;
	volatile char *held = malloc(bytes + 1);
	for (size_t i = 0; is("hold") && i < bytes; i += 4096) held[i] = 1;

	cpu_set_t cpus;
	sched_getaffinity(0, sizeof cpus, &cpus);
	wait_before("finalize");
	printf("rank %d of %d, sum %d, %d on its node", rank, size, sum, neighbours);
	for (int cpu = 0; is("hold") && cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &cpus)) printf(", CPU %d", cpu);
	puts("");
	return MPI_Finalize();
}
