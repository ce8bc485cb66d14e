// The MPI transport: nonblocking sends and receives, which the calling thread drives to their end.
//
// It relies on what the MPI standard promises. Messages between two ranks with the same
// communicator and tag do not overtake each other, so the n-th send meets the n-th receive. A
// receive may be longer than its message. Once a send has completed its buffer may be overwritten,
// and once a receive has, its data is there. A cancelled receive either completes as usual or
// takes nothing.
//
// Nothing can withdraw a send, so after a failure messages may still be on their way. Each group,
// and each of its lives between resets, therefore has a tag of its own; and a communicator is never
// freed, because a later one could be given its place and hear those messages. Groups of the same
// processes share one.
#include "comm/plugin.h"

#include <inttypes.h>
#include <limits.h>
#include <mpi.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

// MPI counts in ints, so a longer message is counted in units of this many bytes.
#define UNIT_BYTES 64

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
    const epf_site *site;
    channel *channel;
    int tag;
    int count, receives; // the receives come first
    MPI_Request *requests;
    int *peers, *indices;
    MPI_Status *statuses;
    bool cancelled;
    bool abandoned_sends; // a late peer may yet read their memory
} transport;

static epf_status check(const epf_site *site, int result, const char *what) {
    char text[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    if (result == MPI_SUCCESS)
        return EPF_OK;
    MPI_Error_string(result, text, &length);
    return FAIL(site, EPF_ERROR_SYSTEM, "%s failed: %s", what, text);
}

static bool is_running(void) {
    int begun = 0, ended = 0;
    MPI_Initialized(&begun);
    MPI_Finalized(&ended);
    return begun && !ended;
}

// ---- Shipments ----

static epf_status post(transport *self, const epf_message *message, bool sends) {
    MPI_Comm communicator = self->channel->communicator;
    MPI_Request *request = &self->requests[self->count];
    bool is_long = message->bytes > INT_MAX;
    int64_t count = is_long ? message->bytes / UNIT_BYTES : message->bytes;
    MPI_Datatype type = is_long ? self->channel->unit : MPI_BYTE;
    if (count > INT_MAX || (is_long && message->bytes % UNIT_BYTES))
        return FAIL(self->site, EPF_ERROR_SYSTEM, "MPI cannot count a message of %" PRId64 " bytes",
                    message->bytes);
    int result = sends ? MPI_Isend(message->data, (int)count, type, message->peer, self->tag,
                                   communicator, request)
                       : MPI_Irecv(message->data, (int)count, type, message->peer, self->tag,
                                   communicator, request);
    if (result != MPI_SUCCESS)
        return check(self->site, result, sends ? "MPI_Isend" : "MPI_Irecv");
    self->peers[self->count++] = message->peer;
    self->receives += !sends;
    return EPF_OK;
}

static epf_status start(void *state, const epf_shipment *shipment, epf_stream stream) {
    transport *self = state;
    epf_status status = EPF_OK;
    (void)stream;
    self->count = self->receives = 0;
    for (int at = 0; status == EPF_OK && at < shipment->receive_count; at++)
        status = post(self, &shipment->receives[at], false);
    for (int at = 0; status == EPF_OK && at < shipment->send_count; at++)
        status = post(self, &shipment->sends[at], true);
    return status;
}

// Gives EPF_ALARM_NONE once all requests have completed, and otherwise names those that have not.
static epf_alarm_cause await_requests(transport *self) {
    const epf_site *site = self->site;
    epf_alarm_cause cause = EPF_ALARM_NONE;
    for (int64_t began = 0;; cause = site->pause(site, &began)) {
        int completed = 0;
        int result =
            MPI_Testsome(self->count, self->requests, &completed, self->indices, self->statuses);
        for (int at = 0; result == MPI_ERR_IN_STATUS && at < completed; at++)
            if (self->statuses[at].MPI_ERROR != MPI_SUCCESS)
                site->alarm->silent[self->peers[self->indices[at]]] = 1;
        if (result == MPI_ERR_IN_STATUS)
            return EPF_ALARM_SILENCE;
        if (result != MPI_SUCCESS)
            cause = EPF_ALARM_SILENCE;
        bool all = true;
        for (int at = 0; at < self->count; at++) {
            all &= self->requests[at] == MPI_REQUEST_NULL;
            if (began && site->count_wait && self->requests[at] != MPI_REQUEST_NULL)
                site->count_wait(site, self->peers[at], began);
            if (cause && self->requests[at] != MPI_REQUEST_NULL)
                site->alarm->silent[self->peers[at]] = 1;
        }
        if (all || cause)
            return all && result == MPI_SUCCESS ? EPF_ALARM_NONE : cause;
    }
}

// Leaves only the receives that have already met their sends. Gives whether there are any.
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
    epf_alarm *alarm = self->site->alarm;
    (void)stream;
    epf_alarm_cause cause = __atomic_load_n(&alarm->cause, __ATOMIC_ACQUIRE);
    if (!cause)
        cause = await_requests(self);
    if (cause) {
        abandon(self);
        __atomic_store_n(&alarm->cause, cause, __ATOMIC_RELEASE);
    }
    return EPF_OK;
}

// ---- Opening ----

static epf_status await_peers(transport *self, const char *what) {
    return await_requests(self)
               ? FAIL(self->site, EPF_ERROR_TIMEOUT, "MPI did not %s in time", what)
               : EPF_OK;
}

// Every rank of a channel opens and resets its groups in the same order, unless its threads race.
static epf_status take_tag(transport *self, epf_status status) {
    const epf_site *site = self->site;
    int64_t mine = 0;
    const int64_t *all = NULL;
    pthread_mutex_lock(&channels_lock);
    if (status == EPF_OK)
        mine = self->channel->tags_used++;
    pthread_mutex_unlock(&channels_lock);
    status = site->gather(site, status, &mine, sizeof mine, (const void **)&all);
    if (status != EPF_OK)
        return status;
    int *bound = NULL, known = 0;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, (void *)&bound, &known);
    self->tag = (int)(all[0] % (known ? *bound : INT16_MAX));
    return EPF_OK;
}

static epf_status find_channel(transport *self, MPI_Comm parent, const int *members) {
    const epf_site *site = self->site;
    MPI_Group everyone = MPI_GROUP_NULL, group = MPI_GROUP_NULL;
    MPI_Comm_group(parent, &everyone);
    MPI_Group_incl(everyone, site->ranks, members, &group);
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
        return result == MPI_SUCCESS ? FAIL(site, EPF_ERROR_MEMORY, "no memory for a communicator")
                                     : check(site, result, "MPI_Comm_create_group");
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

static MPI_Comm parent_of(const epf_site *site) {
    return site->communicator ? *(MPI_Comm *)site->communicator : MPI_COMM_WORLD;
}

static epf_status begin(const epf_site *site, void **state, int *parent_rank) {
    if (!is_running())
        return FAIL(site, EPF_ERROR_UNAVAILABLE,
                    "the mpi transport needs MPI to be running: start the ranks with mpirun, and "
                    "call MPI_Init (in Python, import mpi4py.MPI) before creating the group");
    if (parent_of(site) == MPI_COMM_NULL)
        return FAIL(site, EPF_ERROR_ARGUMENT, "communicator points to MPI_COMM_NULL");
    transport *self = *state = calloc(1, sizeof *self);
    if (self) {
        self->site = site;
        size_t room = 4 * (size_t)site->ranks;
        self->requests = calloc(room, sizeof(MPI_Request));
        self->peers = calloc(room, sizeof *self->peers);
        self->indices = calloc(room, sizeof *self->indices);
        self->statuses = calloc(room, sizeof *self->statuses);
    }
    if (!self || !self->requests || !self->peers || !self->indices || !self->statuses)
        return FAIL(site, EPF_ERROR_MEMORY, "no memory for MPI's requests");
    return check(site, MPI_Comm_rank(parent_of(site), parent_rank), "MPI_Comm_rank");
}

static epf_status require_own_processes(const epf_site *site, const int *members) {
    for (int rank = 0; rank < site->ranks; rank++)
        for (int other = 0; other < rank; other++)
            if (members[other] == members[rank])
                return FAIL(site, EPF_ERROR_ARGUMENT,
                            "ranks %d and %d are both rank %d of the MPI communicator; each must "
                            "be a process of its own, started by one mpirun",
                            other, rank, members[rank]);
    return EPF_OK;
}

// MPI may connect two ranks only at their first message, and only while both are inside it.
static epf_status greet_peers(transport *self) {
    const epf_site *site = self->site;
    static char greetings[EPF_MAX_RANKS + 1];
    epf_status status = EPF_OK;
    for (int sends = 0; sends < 2; sends++)
        for (int peer = 0; status == EPF_OK && peer < site->ranks; peer++)
            if (site->nodes[peer] != site->nodes[site->rank])
                status = post(self,
                              &(epf_message){.peer = peer,
                                             .data = greetings + (sends ? EPF_MAX_RANKS : peer),
                                             .bytes = 1},
                              sends);
    return status == EPF_OK ? await_peers(self, "connect the ranks") : status;
}

static epf_status open_transport(const epf_site *site, void **state) {
    int parent_rank = 0, members[EPF_MAX_RANKS];
    const void *all = NULL;
    epf_status begun = begin(site, state, &parent_rank);
    epf_status status = site->gather(site, begun, &parent_rank, sizeof parent_rank, &all);
    if (status != EPF_OK || begun != EPF_OK)
        return status;
    memcpy(members, all, (size_t)site->ranks * sizeof *members);
    status = require_own_processes(site, members);
    if (status != EPF_OK)
        return status;
    epf_status found = find_channel(*state, parent_of(site), members);
    status = take_tag(*state, found);
    return status == EPF_OK && found == EPF_OK ? greet_peers(*state) : status;
}

// Receives that had met their sends end while all ranks are inside MPI, which the barrier sees to.
static epf_status reset(void *state) {
    transport *self = state;
    abandon(self);
    epf_status status = await_peers(self, "end the receives that were under way");
    if (status == EPF_OK) {
        self->cancelled = false;
        self->count = self->receives = 0;
        status = check(self->site, MPI_Ibarrier(self->channel->communicator, self->requests),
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
    .takes_less = true,
    .open = open_transport,
    .reset = reset,
    .close = close_transport,
    .start = start,
    .finish = finish,
};
