// How the ranks' workers keep in step: by mail in the background, and by the bootstrap in a commit.
//
// A death can leave workers at different points of a sweep. So each letter names its topic, and
// workers whose letters differ in that all begin again.
#include "balance/migrate/rebalancer.h"

#include <string.h>

#define PAYLOAD_BYTES ((EPF_LETTER_WORDS - 1) * sizeof(uint32_t))

static bool is_delivered(const epf_rebalancer *self, int64_t number) {
    return epf_mail_acquire(&self->device.box->delivered) == (uint64_t)number;
}

static bool is_settled(const epf_rebalancer *self, int64_t number) {
    return epf_mail_acquire(&self->device.box->settled) == (uint64_t)number;
}

// A posted letter cannot be taken back, so only a stop ends the wait for its delivery.
static epf_status trade_letters(epf_rebalancer *self, uint32_t heading, bool votes_to_switch,
                                const char *mine, char *all, size_t bytes, size_t stride) {
    epf_mailbox *box = self->device.box;
    uint64_t number = box->posted + 1;
    box->letter.votes_to_switch = votes_to_switch;
    box->letter.words[0] = heading;
    memcpy(box->letter.words + 1, mine, bytes);
    epf_mail_release(&box->posted, number);
    EPF_TRY(epf_sleep_until(self, is_delivered, (int64_t)number));
    const epf_letter *inbox = (const epf_letter *)(box + 1);
    for (int rank = 0; rank < self->floor.ranks; rank++) {
        if (!self->dead[rank] && inbox[rank].words[0] != heading)
            return EPF_ERROR_ABORTED;
        memcpy(all + (size_t)rank * stride, inbox[rank].words + 1, bytes);
    }
    return epf_is_outdated(self) ? EPF_ERROR_ABORTED : EPF_OK;
}

static epf_status share_by_bootstrap(epf_meeting *meeting, const void *mine, void *all,
                                     size_t bytes) {
    const epf_bootstrap *bootstrap = &meeting->bootstrap;
    if (bootstrap->ranks == 1) {
        memcpy(all, mine, bytes);
        return EPF_OK;
    }
    int result = bootstrap->allgather(bootstrap->context, mine, all, bytes);
    if (result != 0)
        meeting->broken =
            EPF_FAIL(EPF_ERROR_SYSTEM, "could not %s: the bootstrap's allgather gave %d on rank %d",
                     meeting->purpose, result, bootstrap->rank);
    return meeting->broken;
}

static uint32_t heading_of(const epf_rebalancer *self, epf_topic topic, size_t offset) {
    uint32_t layer = topic == EPF_TOPIC_INTENT ? 0 : (uint32_t)self->batch.first_layer;
    return topic | layer << 3 | (uint32_t)(offset / PAYLOAD_BYTES) << 15;
}

epf_status epf_share(epf_rebalancer *self, epf_topic topic, const void *mine, void *all,
                     size_t bytes) {
    if (self->meeting)
        return share_by_bootstrap(self->meeting, mine, all, bytes);
    for (size_t done = 0; done < bytes; done += PAYLOAD_BYTES)
        EPF_TRY(trade_letters(self, heading_of(self, topic, done), false, (const char *)mine + done,
                              (char *)all + done,
                              bytes - done < PAYLOAD_BYTES ? bytes - done : PAYLOAD_BYTES, bytes));
    return EPF_OK;
}

typedef struct verdict {
    uint64_t hash, last_piece;
    int64_t status;
} verdict;
_Static_assert(sizeof(verdict) <= EPF_CARD_BYTES, "a verdict must fit the room for cards");

// Gives this rank's own failure, or else names a peer that has one.
static epf_status judge(const epf_rebalancer *self, epf_status own) {
    const verdict *all = self->cards;
    if (own != EPF_OK && own != EPF_ERROR_ABORTED)
        return own;
    for (int rank = 0; rank < self->floor.ranks; rank++) {
        epf_status status = self->dead[rank] ? EPF_OK : (epf_status)all[rank].status;
        if (status != EPF_OK && status != EPF_ERROR_ABORTED)
            return EPF_FAIL(EPF_ERROR_PEER, "rank %d failed to rebalance: %s", rank,
                            epf_status_name(status));
        own = own == EPF_OK ? status : own;
    }
    return own;
}

epf_status epf_concur(epf_rebalancer *self, epf_status status, uint64_t hash, const char *what) {
    verdict mine = {hash, self->last_piece, status};
    const verdict *all = self->cards;
    if (self->meeting && status != EPF_OK && self->meeting->broken != EPF_OK)
        return status;
    EPF_TRY(epf_share(self, EPF_TOPIC_TARGETS, &mine, self->cards, sizeof mine));
    EPF_TRY(judge(self, status));
    for (int rank = 0; rank < self->floor.ranks; rank++) {
        if (self->dead[rank])
            continue;
        if (all[rank].hash != hash)
            return EPF_FAIL(EPF_ERROR_MISMATCH, "ranks %d and %d differ in %s", self->rank, rank,
                            what);
        if (all[rank].last_piece > self->last_piece)
            self->last_piece = all[rank].last_piece;
    }
    return EPF_OK;
}

static void end_vote(epf_rebalancer *self, bool switched) {
    const epf_batch *batch = &self->batch;
    size_t slots = (size_t)self->floor.slots;
    pthread_mutex_lock(&self->lock);
    self->vote = 0;
    if (switched) {
        memcpy(self->placement + (size_t)batch->first_layer * slots, batch->next,
               (size_t)batch->layers * slots * sizeof *batch->next);
        self->state.rounds++;
        self->state.moved_slots += batch->move_count;
    }
    pthread_mutex_unlock(&self->lock);
}

static epf_status vote_by_mail(epf_rebalancer *self, epf_status status, bool *switched) {
    const epf_mailbox *box = self->device.box;
    uint64_t number = box->posted + 1;
    pthread_mutex_lock(&self->lock);
    self->vote = number;
    pthread_mutex_unlock(&self->lock);
    verdict mine = {.status = status};
    epf_status traded = trade_letters(self, heading_of(self, EPF_TOPIC_VOTE, 0), status == EPF_OK,
                                      (const char *)&mine, self->cards, sizeof mine, sizeof mine);
    *switched = epf_mail_acquire(&box->switched) == number;
    end_vote(self, *switched);
    if (!*switched)
        return traded == EPF_OK ? judge(self, status) : traded;
    // Only then has every rank switched, and this one ended the last step that used the old slots.
    epf_status settled = epf_sleep_until(self, is_settled, (int64_t)number);
    self->free_from = (int64_t)epf_mail_acquire(&box->steps) + self->config.handle_steps;
    return traded == EPF_OK ? settled : traded;
}

static epf_status vote_by_bootstrap(epf_rebalancer *self, epf_status status, bool *switched) {
    EPF_TRY(epf_concur(self, status, 0, "nothing"));
    status = epf_balancer_switch_now(self->balancer, self->stream);
    *switched = status == EPF_OK;
    end_vote(self, *switched);
    if (status == EPF_OK)
        status = self->device.platform->wait(self->stream, "a commit");
    return epf_concur(self, status, 0, "nothing");
}

epf_status epf_vote_to_switch(epf_rebalancer *self, epf_status status) {
    const epf_batch *batch = &self->batch;
    if (status == EPF_OK)
        status = epf_balancer_stage(self->balancer, batch->first_layer, batch->layers, batch->next);
    bool staged = status == EPF_OK, switched = false;
    status = self->meeting ? vote_by_bootstrap(self, status, &switched)
                           : vote_by_mail(self, status, &switched);
    // Plans stay staged until the next switch, which must not take these.
    if (staged && !switched)
        EPF_TRY(epf_balancer_stage(self->balancer, batch->first_layer, batch->layers,
                                   self->placement +
                                       (size_t)batch->first_layer * (size_t)self->floor.slots));
    return status;
}
