#include "fake_nccl.h"

#include "check.h"
#include "comm/nccl/watchdog.h"
#include "comm/system.h"

#include <stdlib.h>

// So many polls find a call in progress.
#define POLLS 3

fake_nccl fake;

static struct ncclComm {
    bool blocking, ended;
    int polls_left; // negative: without end
    ncclResult_t result;
} own;

// Guards all below, and `own`.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool stream_is_stuck;
static uint64_t *held_counter; // of the progress kernels behind the stuck one
static int held_kernels;

void fake_nccl_reset(void) {
    fake = (fake_nccl){0};
    own = (struct ncclComm){0};
}

static bool is_stuck(void) {
    pthread_mutex_lock(&lock);
    bool stuck = stream_is_stuck;
    pthread_mutex_unlock(&lock);
    return stuck;
}

// ---- NCCL ----

static ncclResult_t begin_work(bool hangs, ncclResult_t result) {
    CHECK_THAT(!hangs || !own.blocking, "a blocking call would never return");
    own.polls_left = own.blocking ? 0 : hangs ? -1 : POLLS;
    own.result = result;
    return own.blocking ? result : ncclInProgress;
}

static ncclResult_t require_idle(ncclComm_t communicator) {
    pthread_mutex_lock(&lock);
    CHECK(communicator == &own && !own.ended && own.polls_left == 0);
    pthread_mutex_unlock(&lock);
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    *uniqueId = (ncclUniqueId){"id"};
    return ncclSuccess;
}

// The caller's communicator is the address of its number of ranks, and takes no other call.
ncclResult_t ncclCommCount(ncclComm_t comm, int *count) {
    *count = *(int *)comm;
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    CHECK(rank < nranks && commId.internal[0] == 'i');
    *comm = &own;
    own.blocking = fake.blocks || config->blocking != 0;
    return begin_work(fake.creation_hangs, fake.creation_end);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    pthread_mutex_lock(&lock);
    CHECK(comm == &own && !own.ended);
    own.polls_left -= own.polls_left > 0;
    *asyncError = own.polls_left ? ncclInProgress : own.result;
    pthread_mutex_unlock(&lock);
    return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) {
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    (void)sendbuff, (void)count, (void)datatype, (void)peer, (void)stream;
    return require_idle(comm);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return ncclSend(recvbuff, count, datatype, peer, comm, stream);
}

ncclResult_t ncclGroupEnd(void) {
    pthread_mutex_lock(&lock);
    int group = ++fake.groups;
    CHECK_THAT(!own.blocking || !stream_is_stuck, "a blocking call may hang behind a stuck kernel");
    stream_is_stuck |= group == fake.hanging_kernel;
    ncclResult_t result = begin_work(group == fake.hanging_launch,
                                     group == fake.failing_group ? fake.failure : ncclSuccess);
    pthread_mutex_unlock(&lock);
    return result;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    pthread_mutex_lock(&lock);
    CHECK(comm == &own && !own.ended);
    own = (struct ncclComm){.ended = true};
    if (held_kernels)
        __atomic_fetch_add(held_counter, held_kernels, __ATOMIC_RELAXED);
    held_kernels = 0;
    stream_is_stuck = false;
    fake.aborts++;
    pthread_mutex_unlock(&lock);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    require_idle(comm);
    CHECK(!is_stuck());
    own.ended = true;
    fake.destroys++;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    (void)result;
    return "NCCL's words";
}

const char *ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return "its details";
}

// ---- The GPU: kernels run at once, unless one before them is stuck ----

epf_status epf_add_progress(uint64_t *progress, epf_stream stream) {
    (void)stream;
    pthread_mutex_lock(&lock);
    CHECK_THAT(own.polls_left <= 0, "work follows a group that is not on the stream yet");
    held_counter = progress;
    if (stream_is_stuck)
        held_kernels++;
    else
        __atomic_fetch_add(progress, 1, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&lock);
    return EPF_OK;
}

bool __wrap_epf_gpu_is_busy(epf_stream stream) {
    (void)stream;
    return is_stuck();
}

epf_status __wrap_epf_gpu_synchronize(epf_stream stream) {
    (void)stream;
    fake.host_waits++;
    for (int64_t end = epf_now_ns() + 20 * EPF_NS_PER_SECOND; is_stuck(); epf_sleep_ns(100000))
        CHECK_THAT(epf_now_ns() < end, "the host waits for a kernel that nothing ends");
    return EPF_OK;
}

epf_status __wrap_epf_gpu_is_capturing(epf_stream stream, bool *capturing) {
    (void)stream;
    *capturing = false;
    return EPF_OK;
}

epf_status __wrap_epf_gpu_allocate(epf_memory_space space, size_t bytes, void **memory) {
    (void)space;
    *memory = calloc(1, bytes);
    return *memory ? EPF_OK : EPF_ERROR_MEMORY;
}

void __wrap_epf_gpu_free(epf_memory_space space, void *memory) {
    (void)space;
    free(memory);
}

// No test looks at what the rest do.
#define SUCCEEDS(name, ...)                                                                        \
    epf_status __wrap_epf_gpu_##name(__VA_ARGS__) {                                                \
        return EPF_OK;                                                                             \
    }
#define UNUSED __attribute__((unused))
SUCCEEDS(enter, int device UNUSED, int *previous UNUSED)
SUCCEEDS(create_stream, bool high_priority UNUSED, epf_stream *stream UNUSED)
SUCCEEDS(create_event, epf_event *event UNUSED)
SUCCEEDS(record_event, epf_event event UNUSED, epf_stream stream UNUSED)
SUCCEEDS(wait_event, epf_event event UNUSED, epf_stream stream UNUSED)

int __wrap_epf_gpu_relax_capture_mode(void) {
    return 0;
}

void __wrap_epf_gpu_restore_capture_mode(int mode) {
    (void)mode;
}
