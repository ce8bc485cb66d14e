#include "comm/nvshmem/job.h"

#include "comm/nvshmem/kernels.h"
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

typedef struct card {
    uint64_t process, job_name;
    bool started;
} card;

static epf_status write_card(const epf_site *site, card *mine) {
    TRY(epf_runtime_check_version(site));
    if (!job.process && getrandom(&job.process, sizeof job.process, 0) != sizeof job.process)
        return FAIL(site, EPF_ERROR_SYSTEM, "getrandom failed");
    if (job.attached && job.device != site->device)
        return FAIL(site, EPF_ERROR_ARGUMENT,
                    "device is %d, but this process uses NVSHMEM on device %d, and may on only one",
                    site->device, job.device);
    mine->process = job.process;
    mine->job_name = job.name;
    mine->started = epf_runtime_is_started();
    if (mine->started && epf_runtime_pes() != site->ranks)
        return FAIL(site, EPF_ERROR_ARGUMENT,
                    "the group has %d ranks, but this process is in an NVSHMEM job of %d; each of "
                    "its nvshmem groups must have just those processes",
                    site->ranks, epf_runtime_pes());
    return EPF_OK;
}

static epf_status compare_cards(const epf_site *site, const card *cards) {
    for (int rank = 1; rank < site->ranks; rank++) {
        for (int other = 0; other < rank; other++)
            if (cards[other].process == cards[rank].process)
                return FAIL(site, EPF_ERROR_ARGUMENT,
                            "ranks %d and %d are in one process; NVSHMEM needs one for each", other,
                            rank);
        if (cards[rank].started != cards[0].started || cards[rank].job_name != cards[0].job_name)
            return FAIL(site, EPF_ERROR_MISMATCH,
                        "ranks 0 and %d are not in the same NVSHMEM job, which a process cannot "
                        "leave",
                        rank);
    }
    return EPF_OK;
}

// ---- The rest runs under the lock ----

static epf_status start_job(const epf_site *site, uint64_t name) {
    epf_unique_id id = {0};
    const void *ids = NULL;
    epf_status made = site->rank == 0 ? epf_runtime_make_id(site, &id) : EPF_OK;
    TRY(site->gather(site, made, &id, sizeof id, &ids));
    job.name = name;
    return epf_runtime_start(site, ids);
}

static epf_status attach(const epf_site *site, epf_stream stream) {
    if (!job.attached)
        TRY(epf_runtime_attach(site));
    job.attached = true;
    job.device = site->device;
    TRY(CUDA(site, epf_load_kernels()));
    // A group that failed may have puts under way, into a block that is about to be freed.
    return epf_job_quiet(site, stream);
}

typedef struct standing {
    int32_t pe;
    bool left[MOST_BLOCKS];
} standing;

// Gives a free place in `blocks`, or -1.
static int free_left_blocks(const epf_site *site, const standing *all) {
    int place = -1;
    for (int at = MOST_BLOCKS - 1; at >= 0; at--) {
        bool left = true;
        for (int rank = 0; left && rank < site->ranks; rank++)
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

static epf_status take_block(const epf_site *site, card first, int64_t bytes, epf_stream stream,
                             int32_t *pes, char **block) {
    standing mine = {0};
    const void *all = NULL;
    epf_status status = first.started ? EPF_OK : start_job(site, first.process);
    if (status == EPF_OK)
        status = attach(site, stream);
    if (status == EPF_OK)
        mine.pe = epf_runtime_pe();
    memcpy(mine.left, job.left, sizeof mine.left);
    TRY(site->gather(site, status, &mine, sizeof mine, &all));
    for (int rank = 0; rank < site->ranks; rank++)
        pes[rank] = ((const standing *)all)[rank].pe;
    int place = free_left_blocks(site, all);
    if (place < 0)
        return FAIL(site, EPF_ERROR_MEMORY, "%d nvshmem groups exist, which is the most",
                    MOST_BLOCKS);
    *block = job.blocks[place] = epf_runtime_allocate(bytes);
    if (!*block)
        return FAIL(site, EPF_ERROR_MEMORY,
                    "NVSHMEM's heap has no room for %" PRId64 " bytes; see NVSHMEM_SYMMETRIC_SIZE",
                    bytes);
    return EPF_OK;
}

// ---- The interface ----

epf_status epf_job_join(const epf_site *site, epf_status status, int64_t bytes, epf_stream stream,
                        int32_t *pes, char **block) {
    card mine;
    const void *cards = NULL;
    memset(&mine, 0, sizeof mine);
    pthread_mutex_lock(&job.lock);
    if (status == EPF_OK)
        status = write_card(site, &mine);
    pthread_mutex_unlock(&job.lock);
    // Not under the lock, which two ranks might yet turn out to share.
    TRY(site->gather(site, status, &mine, sizeof mine, &cards));
    TRY(compare_cards(site, cards));
    pthread_mutex_lock(&job.lock);
    status = take_block(site, *(const card *)cards, bytes, stream, pes, block);
    pthread_mutex_unlock(&job.lock);
    return status;
}

void epf_job_leave(const char *block) {
    pthread_mutex_lock(&job.lock);
    for (int at = 0; block && at < MOST_BLOCKS; at++)
        job.left[at] |= job.blocks[at] == block;
    pthread_mutex_unlock(&job.lock);
}

epf_status epf_job_quiet(const epf_site *site, epf_stream stream) {
    TRY(CUDA(site, epf_launch_quiet(stream)));
    return CUDA(site, cudaStreamSynchronize(stream));
}
