// How the ranks' workers agree: over the control plane, or in a commit over the bootstrap.
//
// A rank's death can leave workers at different points of a sweep. So each message has a header
// with its tag, and workers whose headers differ all begin again.
#include "balance/migrate/rebalancer.h"

#include <string.h>

#define PAYLOAD_BYTES ((EPF_CONTROL_WORDS - 1) * sizeof(uint32_t))

static bool is_delivered(const epf_rebalancer *self, int64_t number) {
    return epf_control_acquire(&self->plane.shared->delivered) == (uint64_t)number;
}

static bool is_acknowledged(const epf_rebalancer *self, int64_t number) {
    return epf_control_acquire(&self->plane.shared->acknowledged) == (uint64_t)number;
}

// A posted message cannot be taken back, so only a stop ends the wait for its delivery.
static epf_status exchange_messages(epf_rebalancer *self, uint32_t header, bool votes_to_switch,
                                    const char *mine, char *all, size_t bytes, size_t stride) {
    epf_control_shared *shared = self->plane.shared;
    uint64_t number = shared->posted + 1;
    shared->message.votes_to_switch = votes_to_switch;
    shared->message.words[0] = header;
    memcpy(shared->message.words + 1, mine, bytes);
    epf_control_release(&shared->posted, number);
    EPF_TRY(epf_sleep_until(self, is_delivered, (int64_t)number));
    const epf_control_message *received = (const epf_control_message *)(shared + 1);
    for (int rank = 0; rank < self->layout.ranks; rank++) {
        if (!self->dead[rank] && received[rank].words[0] != header)
            return EPF_ERROR_ABORTED;
        memcpy(all + (size_t)rank * stride, received[rank].words + 1, bytes);
    }
    return epf_is_cancelled(self) ? EPF_ERROR_ABORTED : EPF_OK;
}

static epf_status allgather_by_bootstrap(epf_bootstrap_session *session, const void *mine,
                                         void *all, size_t bytes) {
    const epf_bootstrap *bootstrap = &session->bootstrap;
    if (bootstrap->ranks == 1) {
        memcpy(all, mine, bytes);
        return EPF_OK;
    }
    int result = bootstrap->allgather(bootstrap->context, mine, all, bytes);
    if (result != 0)
        session->broken =
            EPF_FAIL(EPF_ERROR_SYSTEM, "could not %s: the bootstrap's allgather gave %d on rank %d",
                     session->purpose, result, bootstrap->rank);
    return session->broken;
}

static uint32_t header_of(const epf_rebalancer *self, epf_control_tag tag, size_t offset) {
    uint32_t layer = tag == EPF_CONTROL_PROPOSAL ? 0 : (uint32_t)self->batch.first_layer;
    return tag | layer << 3 | (uint32_t)(offset / PAYLOAD_BYTES) << 15;
}

epf_status epf_workers_allgather(epf_rebalancer *self, epf_control_tag tag, const void *mine,
                                 void *all, size_t bytes) {
    if (self->session)
        return allgather_by_bootstrap(self->session, mine, all, bytes);
    for (size_t done = 0; done < bytes; done += PAYLOAD_BYTES)
        EPF_TRY(exchange_messages(
            self, header_of(self, tag, done), false, (const char *)mine + done, (char *)all + done,
            bytes - done < PAYLOAD_BYTES ? bytes - done : PAYLOAD_BYTES, bytes));
    return EPF_OK;
}

typedef struct rank_status {
    uint64_t hash, last_chunk;
    int64_t status;
} rank_status;
_Static_assert(sizeof(rank_status) <= EPF_GATHERED_BYTES, "a status must fit `gathered`");

// Gives this rank's own failure, or else names a peer that has one.
static epf_status first_failure(const epf_rebalancer *self, epf_status own) {
    const rank_status *all = self->gathered;
    if (own != EPF_OK && own != EPF_ERROR_ABORTED)
        return own;
    for (int rank = 0; rank < self->layout.ranks; rank++) {
        epf_status status = self->dead[rank] ? EPF_OK : (epf_status)all[rank].status;
        if (status != EPF_OK && status != EPF_ERROR_ABORTED)
            return EPF_FAIL(EPF_ERROR_PEER, "rank %d failed to rebalance: %s", rank,
                            epf_status_name(status));
        own = own == EPF_OK ? status : own;
    }
    return own;
}

epf_status epf_workers_agree(epf_rebalancer *self, epf_status status, uint64_t hash,
                             const char *what) {
    rank_status mine = {hash, self->last_chunk, status};
    const rank_status *all = self->gathered;
    if (self->session && status != EPF_OK && self->session->broken != EPF_OK)
        return status;
    EPF_TRY(epf_workers_allgather(self, EPF_CONTROL_TARGETS, &mine, self->gathered, sizeof mine));
    EPF_TRY(first_failure(self, status));
    for (int rank = 0; rank < self->layout.ranks; rank++) {
        if (self->dead[rank])
            continue;
        if (all[rank].hash != hash)
            return EPF_FAIL(EPF_ERROR_MISMATCH, "ranks %d and %d differ in %s", self->rank, rank,
                            what);
        if (all[rank].last_chunk > self->last_chunk)
            self->last_chunk = all[rank].last_chunk;
    }
    return EPF_OK;
}

static void end_vote(epf_rebalancer *self, bool switched) {
    const epf_layer_batch *batch = &self->batch;
    size_t slots = (size_t)self->layout.slots;
    pthread_mutex_lock(&self->lock);
    self->vote = 0;
    if (switched) {
        memcpy(epf_plan_in_force(self, batch->first_layer), batch->next,
               (size_t)batch->layers * slots * sizeof *batch->next);
        self->state.rounds++;
        self->state.moved_slots += batch->move_count;
    }
    pthread_mutex_unlock(&self->lock);
}

static epf_status vote_by_reports(epf_rebalancer *self, epf_status status, bool *switched) {
    const epf_control_shared *shared = self->plane.shared;
    uint64_t number = shared->posted + 1;
    pthread_mutex_lock(&self->lock);
    self->vote = number;
    pthread_mutex_unlock(&self->lock);
    rank_status mine = {.status = status};
    epf_status exchanged =
        exchange_messages(self, header_of(self, EPF_CONTROL_VOTE, 0), status == EPF_OK,
                          (const char *)&mine, self->gathered, sizeof mine, sizeof mine);
    *switched = epf_control_acquire(&shared->switched) == number;
    end_vote(self, *switched);
    if (!*switched)
        return exchanged == EPF_OK ? first_failure(self, status) : exchanged;
    // Only then has every rank switched, and this one ended the last step that used the old slots.
    epf_status acknowledged = epf_sleep_until(self, is_acknowledged, (int64_t)number);
    self->free_from = (int64_t)epf_control_acquire(&shared->steps) + self->config.handle_steps;
    return exchanged == EPF_OK ? acknowledged : exchanged;
}

static epf_status vote_by_bootstrap(epf_rebalancer *self, epf_status status, bool *switched) {
    EPF_TRY(epf_workers_agree(self, status, 0, "nothing"));
    status = epf_balancer_switch_now(self->balancer, self->stream);
    *switched = status == EPF_OK;
    end_vote(self, *switched);
    if (status == EPF_OK)
        status = epf_device_wait(&self->device, self->stream, "a commit");
    return epf_workers_agree(self, status, 0, "nothing");
}

epf_status epf_vote_to_switch(epf_rebalancer *self, epf_status status) {
    const epf_layer_batch *batch = &self->batch;
    if (status == EPF_OK)
        status = epf_balancer_stage(self->balancer, batch->first_layer, batch->layers, batch->next);
    bool staged = status == EPF_OK, switched = false;
    status = self->session ? vote_by_bootstrap(self, status, &switched)
                           : vote_by_reports(self, status, &switched);
    // Plans stay staged until the next switch, which must not take these.
    if (staged && !switched)
        EPF_TRY(epf_balancer_stage(self->balancer, batch->first_layer, batch->layers,
                                   epf_plan_in_force(self, batch->first_layer)));
    return status;
}
