// The way of test_exchange_mpi, whose workers are the processes that mpirun has started.
#include "harness.h"

#include <mpi.h>
#include <stdlib.h>
#include <unistd.h>

static MPI_Comm reversed;

// Groups of odd sizes derive from a communicator that numbers its ranks otherwise.
static void choose_communicator(epf_group_config *config, int rank) {
    (void)rank;
    config->communicator = me.ranks % 2 ? (void *)&reversed : NULL;
}

static void finalize(void) {
    MPI_Comm_free(&reversed);
    MPI_Finalize();
}

static launched_worker join_launch(void) {
    launched_worker worker = {.leader = getpid(), .leave = finalize};
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &worker.number);
    MPI_Comm_size(MPI_COMM_WORLD, &worker.workers);
    MPI_Bcast(&worker.leader, 1, MPI_INT, 0, MPI_COMM_WORLD);
    MPI_Comm_split(MPI_COMM_WORLD, 0, worker.workers - worker.number, &reversed);
    return worker;
}

const test_way ways[] = {
    {"mpi", EPF_BACKEND_CPU, .processes = MOST_TEST_RANKS, .effort = 30, .deadline = 20,
     .open_bootstrap = epf_bootstrap_open_local, .close_bootstrap = epf_bootstrap_close_local,
     .configure = choose_communicator, .transport = EPF_TRANSPORT_MPI, .join_launch = join_launch},
};

const size_t way_count = EPF_COUNT_OF(ways);
