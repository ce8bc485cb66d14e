#include "comm/nvshmem/job.h"

#include "comm/nvshmem/net.h"
#include "comm/nvshmem/runtime.h"

#include <inttypes.h>
#include <pthread.h>
#include <string.h>
#include <sys/random.h>

#define MOST_BLOCKS 256

// `lock` guards the rest, and NVSHMEM's host calls. All ranks' `blocks` change together.
static struct {
    pthread_mutex_t lock;
    uint64_t process; // random
    uint64_t name;    // that of the process that made the unique id; 0 if the program started it
    bool attached;
    int32_t device;
    char *blocks[MOST_BLOCKS];
    bool left[MOST_BLOCKS];
} job = {.lock = PTHREAD_MUTEX_INITIALIZER};

// ---- Who the ranks are ----

typedef struct peer_info {
    uint64_t process, job_name;
    bool started;
} peer_info;

static epf_status fill_peer_info(const epf_transport_ctx *ctx, peer_info *mine) {
    TRY(epf_runtime_check_version(ctx));
    if (!job.process && getrandom(&job.process, sizeof job.process, 0) != sizeof job.process)
        return FAIL(ctx, EPF_ERROR_SYSTEM, "getrandom failed");
    if (job.attached && job.device != ctx->device)
        return FAIL(ctx, EPF_ERROR_ARGUMENT,
                    "device is %d, but this process uses NVSHMEM on device %d, and may on only one",
                    ctx->device, job.device);
    mine->process = job.process;
    mine->job_name = job.name;
    mine->started = epf_runtime_is_started();
    if (mine->started && epf_runtime_pes() != ctx->ranks)
        return FAIL(ctx, EPF_ERROR_ARGUMENT,
                    "the group has %d ranks, but this process is in an NVSHMEM job of %d; each of "
                    "its nvshmem groups must have just those processes",
                    ctx->ranks, epf_runtime_pes());
    return EPF_OK;
}

static epf_status compare_peer_infos(const epf_transport_ctx *ctx, const peer_info *infos) {
    for (int rank = 1; rank < ctx->ranks; rank++) {
        for (int other = 0; other < rank; other++)
            if (infos[other].process == infos[rank].process)
                return FAIL(ctx, EPF_ERROR_ARGUMENT,
                            "ranks %d and %d are in one process; NVSHMEM needs one for each", other,
                            rank);
        if (infos[rank].started != infos[0].started || infos[rank].job_name != infos[0].job_name)
            return FAIL(ctx, EPF_ERROR_MISMATCH,
                        "ranks 0 and %d are not in the same NVSHMEM job, which a process cannot "
                        "leave",
                        rank);
    }
    return EPF_OK;
}

// ---- The rest runs under the lock ----

static epf_status start_job(const epf_transport_ctx *ctx, uint64_t name) {
    epf_unique_id id = {0};
    const void *ids = NULL;
    epf_status made = ctx->rank == 0 ? epf_runtime_make_id(ctx, &id) : EPF_OK;
    TRY(ctx->gather(ctx, made, &id, sizeof id, &ids));
    job.name = name;
    return epf_runtime_start(ctx, ids);
}

static epf_status attach(const epf_transport_ctx *ctx, epf_stream stream) {
    if (!job.attached)
        TRY(epf_runtime_attach(ctx));
    job.attached = true;
    job.device = ctx->device;
    // A group that failed may have puts under way, into a block that is about to be freed.
    return epf_job_quiet(ctx, stream);
}

typedef struct heap_state {
    int32_t pe;
    bool left[MOST_BLOCKS];
} heap_state;

// Gives a free place in `blocks`, or -1.
static int free_left_blocks(const epf_transport_ctx *ctx, const heap_state *all) {
    int place = -1;
    for (int at = MOST_BLOCKS - 1; at >= 0; at--) {
        bool left = true;
        for (int rank = 0; left && rank < ctx->ranks; rank++)
            left = all[rank].left[at];
        if (left) {
            epf_runtime_free(job.blocks[at]);
            job.blocks[at] = NULL;
            job.left[at] = false;
        }
        place = job.blocks[at] ? place : at;
    }
    return place;
}

static epf_status take_block(const epf_transport_ctx *ctx, peer_info first, int64_t bytes,
                             epf_stream stream, int32_t *pes, char **block) {
    heap_state mine = {0};
    const void *all = NULL;
    epf_status status = first.started ? EPF_OK : start_job(ctx, first.process);
    if (status == EPF_OK)
        status = attach(ctx, stream);
    if (status == EPF_OK)
        mine.pe = epf_runtime_pe();
    memcpy(mine.left, job.left, sizeof mine.left);
    TRY(ctx->gather(ctx, status, &mine, sizeof mine, &all));
    for (int rank = 0; rank < ctx->ranks; rank++)
        pes[rank] = ((const heap_state *)all)[rank].pe;
    int place = free_left_blocks(ctx, all);
    if (place < 0)
        return FAIL(ctx, EPF_ERROR_MEMORY, "%d nvshmem groups exist, which is the most",
                    MOST_BLOCKS);
    *block = job.blocks[place] = epf_runtime_allocate(bytes);
    if (!*block)
        return FAIL(ctx, EPF_ERROR_MEMORY,
                    "NVSHMEM's heap has no room for %" PRId64 " bytes; see NVSHMEM_SYMMETRIC_SIZE",
                    bytes);
    return EPF_OK;
}

// ---- The interface ----

epf_status epf_job_join(const epf_transport_ctx *ctx, epf_status status, int64_t bytes,
                        epf_stream stream, int32_t *pes, char **block) {
    peer_info mine;
    const void *infos = NULL;
    memset(&mine, 0, sizeof mine);
    pthread_mutex_lock(&job.lock);
    if (status == EPF_OK)
        status = fill_peer_info(ctx, &mine);
    pthread_mutex_unlock(&job.lock);
    // Not under the lock, which two ranks might yet turn out to share.
    TRY(ctx->gather(ctx, status, &mine, sizeof mine, &infos));
    TRY(compare_peer_infos(ctx, infos));
    pthread_mutex_lock(&job.lock);
    status = take_block(ctx, *(const peer_info *)infos, bytes, stream, pes, block);
    pthread_mutex_unlock(&job.lock);
    return status;
}

char *epf_job_map(const char *block, int pe) {
    pthread_mutex_lock(&job.lock);
    char *mapped = epf_runtime_map(block, pe);
    pthread_mutex_unlock(&job.lock);
    return mapped;
}

void epf_job_leave(const char *block) {
    pthread_mutex_lock(&job.lock);
    for (int at = 0; block && at < MOST_BLOCKS; at++)
        job.left[at] |= job.blocks[at] == block;
    pthread_mutex_unlock(&job.lock);
}

epf_status epf_job_quiet(const epf_transport_ctx *ctx, epf_stream stream) {
    TRY(GPU(ctx, epf_launch_quiet(stream)));
    return GPU(ctx, epf_gpu_synchronize(stream));
}
