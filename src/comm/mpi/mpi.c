// The MPI transport: nonblocking sends and receives, which the calling thread drives to their end.
//
// It relies on the MPI standard. Messages between two ranks with the same communicator and tag do
// not overtake each other, so the n-th send matches the n-th receive. A receive may be longer than
// its message. Once a send has completed its buffer may be overwritten, and once a receive has, its
// data is there. A cancelled receive either completes as usual or takes nothing.
//
// Nothing can withdraw a send, so after a failure messages may still be on their way. Each group,
// and each of its lives between resets, therefore has a tag of its own; and a communicator is never
// freed, because a later one could be given its place and hear those messages. Groups of the same
// processes share one.
#include "comm/plugin.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <limits.h>
#include <mpi.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

// MPI counts in ints, so a longer message is counted in units of this many bytes.
#define UNIT_BYTES 64
// Room for the version of any MPI, and not only this one. MPICH's limit is the largest known.
#define VERSION_BYTES (MPI_MAX_LIBRARY_VERSION_STRING + 8192)

typedef struct channel channel;
struct channel {
    MPI_Group members;
    MPI_Comm communicator;
    MPI_Datatype unit;
    int64_t tags_used;
    channel *next;
};

static pthread_mutex_t channels_lock = PTHREAD_MUTEX_INITIALIZER;
static channel *channels;

typedef struct transport {
    const epf_transport_ctx *ctx;
    channel *channel;
    int tag;
    int count, receives; // the receives come first
    MPI_Request *requests;
    int *peers, *indices;
    MPI_Status *statuses;
    bool cancelled;
    bool abandoned_sends; // a late peer may yet read their memory
} transport;

static epf_status check(const epf_transport_ctx *ctx, int result, const char *what) {
    char text[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    if (result == MPI_SUCCESS)
        return EPF_OK;
    MPI_Error_string(result, text, &length);
    return FAIL(ctx, EPF_ERROR_SYSTEM, "%s failed: %s", what, text);
}

static bool is_running(void) {
    int begun = 0, ended = 0;
    MPI_Initialized(&begun);
    MPI_Finalized(&ended);
    return begun && !ended;
}

// ---- Send batches ----

static epf_status post(transport *self, const epf_message *message, bool sends) {
    MPI_Comm communicator = self->channel->communicator;
    MPI_Request *request = &self->requests[self->count];
    bool is_long = message->bytes > INT_MAX;
    int64_t count = is_long ? message->bytes / UNIT_BYTES : message->bytes;
    MPI_Datatype type = is_long ? self->channel->unit : MPI_BYTE;
    if (count > INT_MAX || (is_long && message->bytes % UNIT_BYTES))
        return FAIL(self->ctx, EPF_ERROR_SYSTEM, "MPI cannot count a message of %" PRId64 " bytes",
                    message->bytes);
    int result = sends ? MPI_Isend(message->data, (int)count, type, message->peer, self->tag,
                                   communicator, request)
                       : MPI_Irecv(message->data, (int)count, type, message->peer, self->tag,
                                   communicator, request);
    if (result != MPI_SUCCESS)
        return check(self->ctx, result, sends ? "MPI_Isend" : "MPI_Irecv");
    self->peers[self->count++] = message->peer;
    self->receives += !sends;
    return EPF_OK;
}

static epf_status start(void *state, const epf_send_batch *batch, epf_stream stream) {
    transport *self = state;
    epf_status status = EPF_OK;
    (void)stream;
    self->count = self->receives = 0;
    for (int at = 0; status == EPF_OK && at < batch->receive_count; at++)
        status = post(self, &batch->receives[at], false);
    for (int at = 0; status == EPF_OK && at < batch->send_count; at++)
        status = post(self, &batch->sends[at], true);
    return status;
}

// Gives EPF_ASYNC_NONE once all requests have completed, and otherwise names those that have not.
static epf_async_cause await_requests(transport *self) {
    const epf_transport_ctx *ctx = self->ctx;
    epf_async_cause cause = EPF_ASYNC_NONE;
    for (int64_t began = 0;; cause = ctx->pause(ctx, &began)) {
        int completed = 0;
        int result =
            MPI_Testsome(self->count, self->requests, &completed, self->indices, self->statuses);
        for (int at = 0; result == MPI_ERR_IN_STATUS && at < completed; at++)
            if (self->statuses[at].MPI_ERROR != MPI_SUCCESS)
                ctx->async_error->silent[self->peers[self->indices[at]]] = 1;
        if (result == MPI_ERR_IN_STATUS)
            return EPF_ASYNC_TIMEOUT;
        if (result != MPI_SUCCESS)
            cause = EPF_ASYNC_TIMEOUT;
        bool all = true;
        for (int at = 0; at < self->count; at++) {
            all &= self->requests[at] == MPI_REQUEST_NULL;
            if (began && ctx->count_wait && self->requests[at] != MPI_REQUEST_NULL)
                ctx->count_wait(ctx, self->peers[at], began);
            if (cause && self->requests[at] != MPI_REQUEST_NULL)
                ctx->async_error->silent[self->peers[at]] = 1;
        }
        if (all || cause)
            return all && result == MPI_SUCCESS ? EPF_ASYNC_NONE : cause;
    }
}

// Leaves only the receives that have already matched their sends. Gives whether there are any.
static bool abandon(transport *self) {
    bool left = false;
    for (int at = 0; at < self->count; at++) {
        MPI_Request *request = &self->requests[at];
        int ended = 0;
        if (*request != MPI_REQUEST_NULL && at < self->receives && !self->cancelled)
            MPI_Cancel(request);
        MPI_Test(request, &ended, MPI_STATUS_IGNORE);
        if (!ended && at >= self->receives) {
            MPI_Request_free(request);
            self->abandoned_sends = true;
        }
        left |= *request != MPI_REQUEST_NULL;
    }
    self->cancelled = left;
    return left;
}

static epf_status finish(void *state, epf_stream stream) {
    transport *self = state;
    epf_async_error *async_error = self->ctx->async_error;
    (void)stream;
    epf_async_cause cause = __atomic_load_n(&async_error->cause, __ATOMIC_ACQUIRE);
    if (!cause)
        cause = await_requests(self);
    if (cause) {
        abandon(self);
        __atomic_store_n(&async_error->cause, cause, __ATOMIC_RELEASE);
    }
    return EPF_OK;
}

// ---- Opening ----

static epf_status await_peers(transport *self, const char *what) {
    return await_requests(self) ? FAIL(self->ctx, EPF_ERROR_TIMEOUT, "MPI did not %s in time", what)
                                : EPF_OK;
}

// Every rank of a channel opens and resets its groups in the same order, unless its threads race.
static epf_status take_tag(transport *self, epf_status status) {
    const epf_transport_ctx *ctx = self->ctx;
    int64_t mine = 0;
    const int64_t *all = NULL;
    pthread_mutex_lock(&channels_lock);
    if (status == EPF_OK)
        mine = self->channel->tags_used++;
    pthread_mutex_unlock(&channels_lock);
    status = ctx->gather(ctx, status, &mine, sizeof mine, (const void **)&all);
    if (status != EPF_OK)
        return status;
    int *bound = NULL, known = 0;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, (void *)&bound, &known);
    self->tag = (int)(all[0] % (known ? *bound : INT16_MAX));
    return EPF_OK;
}

static epf_status find_channel(transport *self, MPI_Comm parent, const int *members) {
    const epf_transport_ctx *ctx = self->ctx;
    MPI_Group everyone = MPI_GROUP_NULL, group = MPI_GROUP_NULL;
    MPI_Comm_group(parent, &everyone);
    MPI_Group_incl(everyone, ctx->ranks, members, &group);
    MPI_Group_free(&everyone);
    pthread_mutex_lock(&channels_lock);
    for (channel *known = channels; known; known = known->next) {
        int likeness = MPI_UNEQUAL;
        MPI_Group_compare(group, known->members, &likeness);
        if (likeness == MPI_IDENT)
            self->channel = known;
    }
    pthread_mutex_unlock(&channels_lock);
    if (self->channel) {
        MPI_Group_free(&group);
        return EPF_OK;
    }

    MPI_Comm communicator = MPI_COMM_NULL;
    int result = MPI_Comm_create_group(parent, group, 0, &communicator);
    self->channel = result == MPI_SUCCESS ? malloc(sizeof *self->channel) : NULL;
    if (!self->channel) {
        MPI_Group_free(&group);
        return result == MPI_SUCCESS ? FAIL(ctx, EPF_ERROR_MEMORY, "no memory for a communicator")
                                     : check(ctx, result, "MPI_Comm_create_group");
    }
    MPI_Datatype unit = MPI_DATATYPE_NULL;
    MPI_Type_contiguous(UNIT_BYTES, MPI_BYTE, &unit);
    MPI_Type_commit(&unit);
    MPI_Comm_set_errhandler(communicator, MPI_ERRORS_RETURN);
    pthread_mutex_lock(&channels_lock);
    *self->channel = (channel){group, communicator, unit, 0, channels};
    channels = self->channel;
    pthread_mutex_unlock(&channels_lock);
    return EPF_OK;
}

static MPI_Comm parent_of(const epf_transport_ctx *ctx) {
    return ctx->communicator ? *(MPI_Comm *)ctx->communicator : MPI_COMM_WORLD;
}

typedef int version_function(char *text, int *length);

// That of the library which the plug-in is linked to. Its calls go to the program's MPI instead, if
// the program has one.
static version_function *linked_version_function(void) {
    Dl_info own;
    void *plugin = dladdr(&channels, &own) ? dlopen(own.dli_fname, RTLD_NOW | RTLD_NOLOAD) : NULL;
    void *function = plugin ? dlsym(plugin, "MPI_Get_library_version") : NULL;
    if (plugin)
        dlclose(plugin);
    return function ? (version_function *)function : MPI_Get_library_version;
}

// Gives whether it is Open MPI, and leaves the words that name the library and its release.
static bool read_version(version_function *function, char text[VERSION_BYTES]) {
    int length = 0;
    text[0] = 0;
    function(text, &length);
    bool is_open_mpi = strstr(text, "Open MPI");
    text[strcspn(text, ",\n")] = 0;
    return is_open_mpi;
}

// Open MPI's handles are pointers, and those of MPICH and its relatives are ints, so each crashes
// on the other's. The calls here take no handle, and are allowed before MPI_Init.
static epf_status require_usable_mpi(const epf_transport_ctx *ctx) {
    char linked[VERSION_BYTES], called[VERSION_BYTES];
    if (read_version(linked_version_function(), linked) !=
        read_version(MPI_Get_library_version, called))
        return FAIL(ctx, EPF_ERROR_UNAVAILABLE,
                    "this program uses another MPI (%.60s) than the mpi transport was built with "
                    "(%.60s): build epflow again with MPI_HOME set to the program's",
                    called, linked);
    if (!is_running())
        return FAIL(ctx, EPF_ERROR_UNAVAILABLE,
                    "the mpi transport needs MPI to be running: start the ranks with mpirun, and "
                    "call MPI_Init (in Python, import mpi4py.MPI) before creating the group; it "
                    "must be the MPI that epflow was built with (%.60s)",
                    linked);
    return EPF_OK;
}

static epf_status begin(const epf_transport_ctx *ctx, void **state, int *parent_rank) {
    TRY(require_usable_mpi(ctx));
    if (parent_of(ctx) == MPI_COMM_NULL)
        return FAIL(ctx, EPF_ERROR_ARGUMENT, "communicator points to MPI_COMM_NULL");
    transport *self = *state = calloc(1, sizeof *self);
    if (self) {
        self->ctx = ctx;
        size_t room = 4 * (size_t)ctx->ranks;
        self->requests = calloc(room, sizeof(MPI_Request));
        self->peers = calloc(room, sizeof *self->peers);
        self->indices = calloc(room, sizeof *self->indices);
        self->statuses = calloc(room, sizeof *self->statuses);
    }
    if (!self || !self->requests || !self->peers || !self->indices || !self->statuses)
        return FAIL(ctx, EPF_ERROR_MEMORY, "no memory for MPI's requests");
    return check(ctx, MPI_Comm_rank(parent_of(ctx), parent_rank), "MPI_Comm_rank");
}

static epf_status require_own_processes(const epf_transport_ctx *ctx, const int *members) {
    for (int rank = 0; rank < ctx->ranks; rank++)
        for (int other = 0; other < rank; other++)
            if (members[other] == members[rank])
                return FAIL(ctx, EPF_ERROR_ARGUMENT,
                            "ranks %d and %d are both rank %d of the MPI communicator; each must "
                            "be a process of its own, started by one mpirun",
                            other, rank, members[rank]);
    return EPF_OK;
}

// MPI may connect two ranks only at their first message, and only while both are inside it.
static epf_status connect_peers(transport *self) {
    const epf_transport_ctx *ctx = self->ctx;
    static char warmup_bytes[EPF_MAX_RANKS + 1];
    epf_status status = EPF_OK;
    for (int sends = 0; sends < 2; sends++)
        for (int peer = 0; status == EPF_OK && peer < ctx->ranks; peer++)
            if (ctx->nodes[peer] != ctx->nodes[ctx->rank])
                status = post(self,
                              &(epf_message){.peer = peer,
                                             .data = warmup_bytes + (sends ? EPF_MAX_RANKS : peer),
                                             .bytes = 1},
                              sends);
    return status == EPF_OK ? await_peers(self, "connect the ranks") : status;
}

static epf_status open_transport(const epf_transport_ctx *ctx, void **state) {
    int parent_rank = 0, members[EPF_MAX_RANKS];
    const void *all = NULL;
    epf_status begun = begin(ctx, state, &parent_rank);
    epf_status status = ctx->gather(ctx, begun, &parent_rank, sizeof parent_rank, &all);
    if (status != EPF_OK || begun != EPF_OK)
        return status;
    memcpy(members, all, (size_t)ctx->ranks * sizeof *members);
    status = require_own_processes(ctx, members);
    if (status != EPF_OK)
        return status;
    epf_status found = find_channel(*state, parent_of(ctx), members);
    status = take_tag(*state, found);
    return status == EPF_OK && found == EPF_OK ? connect_peers(*state) : status;
}

// Receives that had matched their sends end while all ranks are inside MPI, as the barrier ensures.
static epf_status reset(void *state) {
    transport *self = state;
    abandon(self);
    epf_status status = await_peers(self, "end the receives that were under way");
    if (status == EPF_OK) {
        self->cancelled = false;
        self->count = self->receives = 0;
        status = check(self->ctx, MPI_Ibarrier(self->channel->communicator, self->requests),
                       "MPI_Ibarrier");
    }
    if (status == EPF_OK) {
        self->count = 1;
        status = await_peers(self, "bring the ranks together");
        self->count = 0; // a barrier can be neither cancelled nor freed
    }
    status = take_tag(self, status);
    // No receive will ever have the old tag again.
    self->abandoned_sends &= status != EPF_OK;
    return status;
}

static bool close_transport(void *state) {
    transport *self = state;
    bool released = !is_running() || (!abandon(self) && !self->abandoned_sends);
    free(self->requests);
    free(self->peers);
    free(self->indices);
    free(self->statuses);
    free(self);
    return released;
}

EPF_API const epf_transport_ops epf_transport_plugin = {
    .version = EPF_VERSION_TEXT,
    .allows_short_sends = true,
    .open = open_transport,
    .reset = reset,
    .close = close_transport,
    .start = start,
    .finish = finish,
};
