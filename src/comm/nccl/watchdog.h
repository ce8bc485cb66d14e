// NCCL's kernels have no deadline, so a thread keeps it for them, and ends them by aborting the
// communicator. It owns the communicator, since ending one can block: NCCL waits until every graph
// that holds one of its calls has been destroyed.
#ifndef EPF_COMM_NCCL_WATCHDOG_H
#define EPF_COMM_NCCL_WATCHDOG_H

#include "comm/plugin.h"

#include <nccl.h>
#include <pthread.h>

EPF_BEGIN_C

typedef struct epf_watchdog {
    // Guards all but `progress`. It is held across every call on the communicator, because NCCL
    // allows no call on one that another thread is aborting.
    pthread_mutex_t lock;
    pthread_cond_t changed;
    const epf_transport_ctx *ctx; // NULL once the transport has closed
    ncclComm_t communicator;      // NULL once it is being ended
    int device;
    bool ended;
    int users;
    bool awaited[EPF_MAX_RANKS]; // by the batch under way, or by any that a graph could hold
    // In host memory that the device maps. A kernel adds 1 before each batch and one after, so it
    // is odd while one runs, also in a graph. The thread reads it relaxed: it guards no data.
    uint64_t *progress;
} epf_watchdog;

// Takes the communicator, also if it fails and gives NULL.
epf_watchdog *epf_watchdog_start(const epf_transport_ctx *ctx, ncclComm_t communicator);
// Has the communicator ended, and waits a short while for that.
void epf_watchdog_stop(epf_watchdog *watchdog);

epf_status epf_add_progress(uint64_t *progress, epf_stream stream);

EPF_END_C
#endif
