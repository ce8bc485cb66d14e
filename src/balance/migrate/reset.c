// Brings the ranks back to one plan after a failure.
//
// A rank whose step or commit fails at a switch keeps the old plan, while its peers may have taken
// the new one. A switch needs every rank's vote, so that rank's staging slots are filled as the new
// plan says, and it can take it too.
#include "balance/migrate/rebalancer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct plan_version {
    int64_t present; // 1; a masked rank's part is zeros
    int64_t status;
    int64_t rounds, moved_slots;
    uint64_t placement_hash;
} plan_version;

// Fills the session's `gathered`, and fails on all ranks if `status` does on any.
static epf_status compare(epf_rebalancer *self, epf_bootstrap_session *session, epf_status status) {
    const plan_version *all = session->gathered;
    // No thread runs unless `status` is a failure, and peers then read nothing else.
    plan_version mine = {.present = 1, .status = status};
    if (status == EPF_OK)
        mine = (plan_version){1, status, self->state.rounds, self->state.moved_slots,
                              epf_hash_placement(self)};
    EPF_TRY(epf_allgather(session, &mine, session->gathered, sizeof mine));
    EPF_TRY(status);
    for (int rank = 0; rank < self->layout.ranks; rank++)
        if (all[rank].status != EPF_OK)
            return EPF_FAIL(EPF_ERROR_PEER, "rank %d failed to reset the rebalancer: %s", rank,
                            epf_status_name((epf_status)all[rank].status));
    return EPF_OK;
}

// The first rank with the latest plan. `*differs` tells whether any has another.
static epf_status find_latest(const epf_rebalancer *self, const plan_version *all, int *latest,
                              bool *differs) {
    *latest = 0;
    for (int rank = 0; rank < self->layout.ranks; rank++)
        if (!all[*latest].present || all[rank].rounds > all[*latest].rounds)
            *latest = rank;
    for (int rank = 0; rank < self->layout.ranks; rank++) {
        if (!all[rank].present || all[rank].placement_hash == all[*latest].placement_hash)
            continue;
        if (all[rank].rounds != all[*latest].rounds - 1)
            return EPF_FAIL(EPF_ERROR_MISMATCH,
                            "ranks %d and %d have different plans after %" PRId64 " and %" PRId64
                            " rounds; all must reset the same rebalancer",
                            *latest, rank, all[*latest].rounds, all[rank].rounds);
        *differs = true;
    }
    return EPF_OK;
}

// `room` holds a whole plan, and then a layer from each rank.
static epf_status fetch_plan(const epf_rebalancer *self, epf_bootstrap_session *session, int from,
                             int32_t *room) {
    size_t slots = (size_t)self->layout.slots, layers = (size_t)self->layers;
    int32_t *all = room + layers * slots;
    for (size_t layer = 0; layer < layers; layer++) {
        EPF_TRY(epf_allgather(session, self->placement + layer * slots, all, slots * sizeof *all));
        memcpy(room + layer * slots, all + (size_t)from * slots, slots * sizeof *all);
    }
    return EPF_OK;
}

static epf_status take_plan(epf_rebalancer *self, const int32_t *plan, plan_version latest,
                            epf_stream stream) {
    EPF_TRY(epf_balancer_stage(self->balancer, 0, self->layers, plan));
    EPF_TRY(epf_balancer_switch_now(self->balancer, stream));
    pthread_mutex_lock(&self->lock);
    memcpy(self->placement, plan, (size_t)self->layers * (size_t)self->layout.slots * sizeof *plan);
    self->state.rounds = latest.rounds;
    self->state.moved_slots = latest.moved_slots;
    pthread_mutex_unlock(&self->lock);
    return epf_device_wait(&self->device, stream, "epf_rebalancer_reset");
}

static epf_status reset(epf_rebalancer *self, epf_bootstrap_session *session, epf_stream stream) {
    __atomic_store_n(&self->aborted, 0, __ATOMIC_RELAXED);
    epf_status status = epf_rebalancer_stop(self, stream);
    size_t rows = (size_t)self->layers + (size_t)self->layout.ranks;
    int32_t *room = malloc(rows * (size_t)self->layout.slots * sizeof *room);
    if (!room && status == EPF_OK)
        status = epf_system_failure("allocating room for the ranks' plans");
    const plan_version *all = session->gathered;
    int latest = 0;
    bool differs = false;
    status = compare(self, session, status);
    if (status == EPF_OK)
        status = find_latest(self, all, &latest, &differs);
    if (status == EPF_OK && differs && room) {
        status = fetch_plan(self, session, latest, room);
        if (status == EPF_OK)
            status = take_plan(self, room, all[latest], stream);
        status = compare(self, session, status);
    }
    free(room);
    return status;
}

epf_status epf_rebalancer_reset(epf_rebalancer *rebalancer, const epf_bootstrap *bootstrap,
                                epf_stream stream) {
    EPF_REQUIRE(rebalancer, "rebalancer is NULL");
    epf_bootstrap_session session;
    EPF_TRY(epf_session_open(&session, bootstrap, "reset the rebalancer"));
    epf_device_scope scope;
    epf_status status = epf_require_rebalancer_bootstrap(rebalancer, &session.bootstrap);
    if (status == EPF_OK) {
        status = epf_device_enter_relaxed(&rebalancer->device, &scope);
        status = status == EPF_OK ? epf_device_leave(&scope, reset(rebalancer, &session, stream))
                                  : compare(rebalancer, &session, status);
    }
    epf_session_close(&session);
    return status;
}
