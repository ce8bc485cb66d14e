// What any thread may ask of a rebalancer, and how the worker learns of it.
#include "balance/migrate/rebalancer.h"

#include <string.h>

// A step tells the thread nothing, since on a GPU it could not. So the thread polls, and sleeps
// for a time that grows with the wait.
#define SHORTEST_SLEEP_NS 100000
#define LONGEST_SLEEP_NS (20 * EPF_NS_PER_MS)
#define INTERRUPTION_NS (50 * EPF_NS_PER_MS)

// Sets `status` to `work`, done under the lock, and lets the worker see what changed.
#define LOCKED(status, self, work)                                                                 \
    do {                                                                                           \
        pthread_mutex_lock(&(self)->lock);                                                         \
        (status) = (work);                                                                         \
        pthread_cond_signal(&(self)->wake);                                                        \
        pthread_mutex_unlock(&(self)->lock);                                                       \
    } while (0)

epf_status epf_check_targets(const epf_slot_layout *layout, int32_t layers, const int32_t *targets,
                             const char *name) {
    for (int32_t layer = 0; layer < layers; layer++, targets += layout->serving) {
        bool held[EPF_MAX_EXPERTS] = {0};
        for (int slot = 0, rank = 0; slot < layout->serving; slot++) {
            while (slot >= epf_first_serving(layout, rank + 1))
                rank++;
            EPF_REQUIRE(targets[slot] >= EPF_NO_EXPERT && targets[slot] < layout->experts,
                        "%s is %d in layer %d, slot %d; it must be -1 or one of the %d experts",
                        name, targets[slot], layer, slot, layout->experts);
            if (targets[slot] != EPF_NO_EXPERT && !layout->dead[rank])
                held[targets[slot]] = true;
        }
        for (int expert = 0; expert < layout->experts; expert++)
            EPF_REQUIRE(held[expert],
                        "%s gives expert %d no slot on a live rank in layer %d; each needs one",
                        name, expert, layer);
    }
    return EPF_OK;
}

epf_status epf_rebalancer_get_info(const epf_rebalancer *rebalancer, epf_rebalancer_info *info) {
    EPF_REQUIRE(rebalancer, "rebalancer is NULL");
    const epf_slot_layout *layout = &rebalancer->layout;
    int first = epf_first_slot(layout, rebalancer->rank);
    epf_rebalancer_info ours = {
        .size = sizeof ours,
        .balancer = rebalancer->balancer,
        .slots = layout->slots,
        .first_slot = first,
        .local_slots = epf_first_slot(layout, rebalancer->rank + 1) - first,
        .report_count = EPF_REPORT_WORDS,
        .report = (const int32_t *)&rebalancer->plane.state->report,
    };
    return epf_write_struct(info, &ours, sizeof ours, "epf_rebalancer_info");
}

epf_status epf_rebalancer_get_plan(epf_rebalancer *rebalancer, int32_t *slot_to_expert) {
    EPF_REQUIRE(rebalancer, "rebalancer is NULL");
    EPF_REQUIRE(slot_to_expert, "slot_to_expert is NULL; it must hold [layers, slots]");
    const epf_layer_batch *batch = &rebalancer->batch;
    size_t slots = (size_t)rebalancer->layout.slots;
    pthread_mutex_lock(&rebalancer->lock);
    memcpy(slot_to_expert, rebalancer->placement,
           (size_t)rebalancer->layers * slots * sizeof *slot_to_expert);
    // The thread may not have woken since the switch.
    if (rebalancer->vote &&
        epf_control_acquire(&rebalancer->plane.shared->switched) == rebalancer->vote)
        memcpy(slot_to_expert + (size_t)batch->first_layer * slots, batch->next,
               (size_t)batch->layers * slots * sizeof *slot_to_expert);
    pthread_mutex_unlock(&rebalancer->lock);
    return EPF_OK;
}

epf_status epf_rebalancer_get_moves(epf_rebalancer *rebalancer, const epf_move **moves,
                                    int32_t *count) {
    EPF_REQUIRE(rebalancer, "rebalancer is NULL");
    EPF_REQUIRE(moves && count, "moves or count is NULL; they must point to where the results go");
    EPF_REQUIRE(rebalancer->config.source == EPF_WEIGHTS_FROM_CALLER,
                "the rebalancer moves the weights itself, since its source is not the caller");
    pthread_mutex_lock(&rebalancer->lock);
    *moves = rebalancer->batch.moves;
    *count = rebalancer->caller_copy == EPF_CALLER_COPY_OPEN ? rebalancer->batch.move_count : 0;
    pthread_mutex_unlock(&rebalancer->lock);
    return EPF_OK;
}

static epf_status finish_moves(epf_rebalancer *self, bool succeeded) {
    EPF_REQUIRE(self->caller_copy == EPF_CALLER_COPY_OPEN,
                "no round waits for the caller; epf_rebalancer_get_moves tells when one does");
    self->caller_copy = succeeded ? EPF_CALLER_COPY_DONE : EPF_CALLER_COPY_FAILED;
    return EPF_OK;
}

epf_status epf_rebalancer_finish_moves(epf_rebalancer *rebalancer, bool succeeded) {
    EPF_REQUIRE(rebalancer, "rebalancer is NULL");
    epf_status status = EPF_OK;
    LOCKED(status, rebalancer, finish_moves(rebalancer, succeeded));
    return status;
}

static epf_status install(epf_rebalancer *self, const int32_t *targets) {
    epf_requests *requests = &self->requests;
    EPF_REQUIRE(requests->installs_asked <= requests->installs_ended,
                "an install is pending; it must end first, which epf_rebalancer_get_state tells");
    epf_slot_layout layout = self->layout;
    layout.dead = requests->dead;
    EPF_TRY(epf_check_targets(&layout, self->layers, targets, "slot_to_expert"));
    memcpy(requests->install, targets,
           (size_t)self->layers * (size_t)layout.serving * sizeof *targets);
    requests->installs_asked++;
    return EPF_OK;
}

epf_status epf_rebalancer_install(epf_rebalancer *rebalancer, const int32_t *slot_to_expert) {
    EPF_REQUIRE(rebalancer, "rebalancer is NULL");
    EPF_REQUIRE(slot_to_expert, "slot_to_expert is NULL");
    epf_status status = EPF_OK;
    LOCKED(status, rebalancer, install(rebalancer, slot_to_expert));
    return status;
}

static epf_status drop_ranks(epf_rebalancer *self, const bool *dead) {
    const epf_slot_layout *layout = &self->layout;
    epf_requests *requests = &self->requests;
    EPF_REQUIRE(!dead[self->rank], "dead_ranks names this rank, %d; it must not", self->rank);
    int live_slots = 0;
    for (int rank = 0; rank < layout->ranks; rank++)
        if (!dead[rank] && !requests->dead[rank])
            live_slots += epf_first_serving(layout, rank + 1) - epf_first_serving(layout, rank);
    EPF_REQUIRE(live_slots >= layout->experts,
                "dead_ranks leaves %d slots to serve from; the %d experts need one each",
                live_slots, layout->experts);
    for (int rank = 0; rank < layout->ranks; rank++) {
        if (!dead[rank] || requests->dead[rank])
            continue;
        requests->dead[rank] = requests->repairing = true;
        requests->dead_count++;
        requests->next_sweep = 0;
        uint64_t *word = &self->plane.shared->dead[rank / 64];
        epf_control_release(word, *word | UINT64_C(1) << rank % 64);
    }
    return EPF_OK;
}

epf_status epf_rebalancer_drop_ranks(epf_rebalancer *rebalancer, const bool *dead_ranks) {
    EPF_REQUIRE(rebalancer, "rebalancer is NULL");
    EPF_REQUIRE(dead_ranks, "dead_ranks is NULL");
    epf_status status = EPF_OK;
    LOCKED(status, rebalancer, drop_ranks(rebalancer, dead_ranks));
    return status;
}

epf_status epf_rebalancer_get_state(epf_rebalancer *rebalancer, epf_rebalancer_state *state) {
    EPF_REQUIRE(rebalancer, "rebalancer is NULL");
    const epf_control_shared *shared = rebalancer->plane.shared;
    pthread_mutex_lock(&rebalancer->lock);
    epf_rebalancer_state ours = rebalancer->state;
    ours.install_pending =
        rebalancer->requests.installs_asked > rebalancer->requests.installs_ended;
    pthread_mutex_unlock(&rebalancer->lock);
    ours.steps = (int64_t)epf_control_acquire(&shared->steps);
    ours.reported_steps = (int64_t)epf_control_acquire(&shared->reported_steps);
    return epf_write_struct(state, &ours, sizeof ours, "epf_rebalancer_state");
}

epf_status epf_rebalancer_check(epf_rebalancer *rebalancer) {
    EPF_REQUIRE(rebalancer, "rebalancer is NULL");
    pthread_mutex_lock(&rebalancer->lock);
    epf_status status = rebalancer->error;
    if (status != EPF_OK)
        epf_set_message("%s", rebalancer->error_text);
    rebalancer->error = EPF_OK;
    pthread_mutex_unlock(&rebalancer->lock);
    return status;
}

epf_status epf_rebalancer_set_timeout(epf_rebalancer *rebalancer, double seconds) {
    int64_t ns = 0;
    EPF_REQUIRE(rebalancer, "rebalancer is NULL");
    EPF_TRY(epf_read_timeout("seconds", seconds, &ns));
    __atomic_store_n(&rebalancer->timeout_ns, (uint64_t)ns, __ATOMIC_RELAXED);
    return EPF_OK;
}

void epf_rebalancer_abort(epf_rebalancer *rebalancer) {
    if (rebalancer)
        __atomic_store_n(&rebalancer->aborted, 1, __ATOMIC_RELAXED);
}

void epf_set_flag(epf_rebalancer *self, bool *flag, bool value) {
    LOCKED(*flag, self, value);
}

epf_status epf_sleep_until(epf_rebalancer *self, epf_condition *condition, int64_t value) {
    int64_t start = epf_now_ns();
    pthread_mutex_lock(&self->lock);
    bool met = condition(self, value);
    while (!met && !self->requests.stopping) {
        int64_t now = epf_now_ns();
        int64_t sleep_ns = epf_min(SHORTEST_SLEEP_NS + (now - start) / 4, LONGEST_SLEEP_NS);
        epf_cond_wait_until(&self->wake, &self->lock, now + sleep_ns);
        met = condition(self, value);
    }
    pthread_mutex_unlock(&self->lock);
    return met ? EPF_OK : EPF_ERROR_ABORTED;
}

bool epf_is_aborted(epf_rebalancer *self) {
    const epf_rebalancer_config *config = &self->config;
    if (!self->session)
        return false;
    if (config->interrupted && epf_now_ns() - self->polled_ns >= INTERRUPTION_NS) {
        self->polled_ns = epf_now_ns();
        if (config->interrupted(config->interrupted_context))
            epf_rebalancer_abort(self);
    }
    return __atomic_load_n(&self->aborted, __ATOMIC_RELAXED);
}

bool epf_is_cancelled(epf_rebalancer *self) {
    pthread_mutex_lock(&self->lock);
    bool cancelled = self->requests.stopping || self->requests.dead_count != self->dead_count;
    pthread_mutex_unlock(&self->lock);
    return cancelled || epf_is_aborted(self);
}

bool epf_sweep_is_due(const epf_rebalancer *self) {
    return (!self->config.installs_only || self->requests.repairing) &&
           (int64_t)epf_control_acquire(&self->plane.shared->counted_steps) >=
               self->requests.next_sweep;
}
