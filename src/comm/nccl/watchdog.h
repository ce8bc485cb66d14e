// NCCL's kernels have no deadline, so a thread keeps it for them, and ends them by aborting the
// communicator. It owns the communicator, since ending one can block: NCCL waits until every graph
// that holds one of its calls has been destroyed.
#ifndef EPF_COMM_NCCL_WATCHDOG_H
#define EPF_COMM_NCCL_WATCHDOG_H

#include "comm/plugin.h"

#include <nccl.h>
#include <pthread.h>

EPF_BEGIN_C

// Batches that may be queued at once. A high-throughput step waits for sizes more often than that.
#define EPF_QUEUED_BATCHES 128

typedef struct epf_watchdog {
    // Guards all but `progress`. It is held across every call on the communicator, because NCCL
    // allows no call on one that another thread is aborting.
    pthread_mutex_t lock;
    pthread_cond_t changed;
    const epf_transport_ctx *ctx; // NULL once the transport has closed
    ncclComm_t communicator;      // NULL once it is being ended
    int device;
    bool gave_up, ended;
    int users;
    // The peers that each queued batch receives from, by its number. Graphs leave the numbering
    // behind, so after a capture every rank of another node counts as awaited.
    bool awaited[EPF_QUEUED_BATCHES][EPF_MAX_RANKS];
    bool captured;
    // In host memory that the device maps. A kernel adds 1 before each batch and one after, so it
    // is odd while one runs, also in a graph. The host reads it relaxed: it guards no data.
    uint64_t *progress;
} epf_watchdog;

// Gives NULL if it fails. It starts without a communicator.
epf_watchdog *epf_watchdog_start(const epf_transport_ctx *ctx);
// With the lock held. Has the communicator aborted, and tells the exchange of any `cause`.
void epf_watchdog_give_up(epf_watchdog *watchdog, epf_async_cause cause);
// Has the communicator ended, waits a short while for that, and gives whether it has.
bool epf_watchdog_stop(epf_watchdog *watchdog);

epf_status epf_add_progress(uint64_t *progress, epf_stream stream);

EPF_END_C
#endif
