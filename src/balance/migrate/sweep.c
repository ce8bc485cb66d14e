// A sweep: the ranks agree on what is to be done, and then take the layers a batch at a time. For
// each they sum their loads, plan alike, and move to the new plans in rounds.
//
// All that outlasts a sweep is the plan in force, so one may be dropped at any point.
#include "balance/migrate/rebalancer.h"

#include <epflow/planner.h>

#include <string.h>

typedef struct proposal {
    uint64_t due;
    uint64_t installs_asked, installs_ended;
    uint64_t dead_hash, placement_hash, tensors_hash;
} proposal;
_Static_assert(sizeof(proposal) <= EPF_GATHERED_BYTES, "a proposal must fit `gathered`");

typedef struct sweep_state {
    bool plans;
    uint64_t install; // its number, or 0
    double found, planned;
    int64_t kept_layers;
} sweep_state;

static proposal read_requests(epf_rebalancer *self) {
    const epf_requests *requests = &self->requests;
    pthread_mutex_lock(&self->lock);
    memcpy(self->dead, requests->dead, sizeof self->dead);
    self->dead_count = requests->dead_count;
    proposal mine = {.due = epf_sweep_is_due(self),
                     .installs_asked = requests->installs_asked,
                     .installs_ended = requests->installs_ended};
    pthread_mutex_unlock(&self->lock);
    mine.dead_hash = epf_hash_bytes(0, self->dead, (size_t)self->layout.ranks * sizeof *self->dead);
    mine.placement_hash = epf_hash_placement(self);
    mine.tensors_hash = self->tensors.hash;
    return mine;
}

// What only some ranks have been asked for so far waits for a later sweep.
static epf_status agree_on_work(epf_rebalancer *self, sweep_state *work) {
    proposal mine = read_requests(self);
    const proposal *all = self->gathered;
    EPF_TRY(epf_workers_allgather(self, EPF_CONTROL_PROPOSAL, &mine, self->gathered, sizeof mine));
    for (int rank = 0; rank < self->layout.ranks; rank++)
        if (!self->dead[rank] && all[rank].dead_hash != mine.dead_hash)
            return EPF_ERROR_ABORTED;
    bool due = true, asked = true;
    uint64_t ended = 0;
    int mismatched = -1;
    for (int rank = 0; rank < self->layout.ranks; rank++) {
        if (self->dead[rank])
            continue;
        self->fatal = all[rank].placement_hash != mine.placement_hash;
        if (self->fatal)
            return EPF_FAIL(EPF_ERROR_MISMATCH,
                            "ranks %d and %d have different plans in force, so no weight can move "
                            "safely; reset the rebalancer",
                            self->rank, rank);
        due = due && all[rank].due;
        asked = asked && all[rank].installs_asked == mine.installs_asked;
        ended = all[rank].installs_ended > ended ? all[rank].installs_ended : ended;
        mismatched = all[rank].tensors_hash != mine.tensors_hash ? rank : mismatched;
    }
    pthread_mutex_lock(&self->lock);
    self->requests.installs_ended = ended;
    pthread_mutex_unlock(&self->lock);
    work->install = asked && mine.installs_asked > ended ? mine.installs_asked : 0;
    work->plans = due && !work->install;
    if (mismatched >= 0)
        return EPF_FAIL(EPF_ERROR_MISMATCH,
                        "ranks %d and %d list different tensors; their layers and bytes must be "
                        "the same, in the same order",
                        self->rank, mismatched);
    return EPF_OK;
}

// A failure to read this rank's loads goes to `*read`, since peers still await its messages.
static epf_status sum_loads(epf_rebalancer *self, epf_status *read) {
    epf_layer_batch *batch = &self->batch;
    size_t experts = (size_t)self->layout.experts, count = (size_t)batch->layers * experts;
    epf_balancer_loads request = {.size = sizeof request};
    *(self->config.decayed ? &request.decayed : &request.window) = self->all_layers;
    *read = epf_balancer_get_loads(self->balancer, &request);
    for (size_t at = 0; at < count; at++)
        batch->own_loads[at] = (float)self->all_layers[(size_t)batch->first_layer * experts + at];
    EPF_TRY(epf_workers_allgather(self, EPF_CONTROL_LOADS, batch->own_loads, batch->all_loads,
                                  count * sizeof(float)));
    memset(batch->loads, 0, count * sizeof *batch->loads);
    for (size_t rank = 0; rank < (size_t)self->layout.ranks; rank++)
        for (size_t at = 0; at < count && !self->dead[rank]; at++)
            batch->loads[at] += batch->all_loads[rank * count + at];
    return EPF_OK;
}

// The fixed rule is to favour steps of `decode_rows`, or else the mean step.
static epf_status expect_loads(epf_rebalancer *self, int32_t layer, const double *loads) {
    const epf_rebalancer_config *config = &self->config;
    double total = 0, *rows = self->all_layers;
    for (int expert = 0; expert < self->layout.experts; expert++)
        total += loads[expert];
    double factor = config->decayed ? 1 - config->balancer->decay : 1.0 / config->balancer->window;
    if (config->decode_rows && total > 0)
        factor = (double)config->decode_rows / total;
    for (int expert = 0; expert < self->layout.experts; expert++)
        rows[expert] = loads[expert] * factor;
    return epf_balancer_expect(self->balancer, layer, 1, rows);
}

static epf_status plan_layer(epf_rebalancer *self, sweep_state *work, int32_t at) {
    const epf_slot_layout *layout = &self->layout;
    epf_layer_batch *batch = &self->batch;
    const double *loads = batch->loads + (size_t)at * (size_t)layout->experts;
    int32_t *target = batch->targets + (size_t)at * (size_t)layout->serving;
    bool whole =
        epf_remove_staging_slots(layout, epf_plan_in_force(self, batch->first_layer + at), target);
    double found = 0, planned = 0;
    int32_t moved = 0, decode_rows = (int32_t)self->config.decode_rows;
    int32_t weight_rows = (int32_t)self->config.balancer->weight_rows;
    EPF_TRY(expect_loads(self, batch->first_layer + at, loads));
    EPF_TRY(epf_plan_measure(&(epf_plan_measure_args){.size = sizeof(epf_plan_measure_args),
                                                      .layers = 1,
                                                      .experts = layout->experts,
                                                      .slots = layout->serving,
                                                      .ranks = layout->ranks,
                                                      .loads = loads,
                                                      .dead_ranks = self->dead,
                                                      .slot_to_expert = target,
                                                      .balance = &found,
                                                      .decode_rows = decode_rows,
                                                      .weight_rows = weight_rows}));
    EPF_TRY(epf_plan(&(epf_plan_args){.size = sizeof(epf_plan_args),
                                      .layers = 1,
                                      .experts = layout->experts,
                                      .slots = layout->serving,
                                      .ranks = layout->ranks,
                                      .groups = self->config.groups,
                                      .nodes = layout->nodes,
                                      .loads = loads,
                                      .dead_ranks = self->dead,
                                      .previous = target,
                                      .max_moved = self->config.max_moved,
                                      .limit_moves = true,
                                      .slot_to_expert = batch->candidate,
                                      .balance = &planned,
                                      .moved = &moved,
                                      .decode_rows = decode_rows,
                                      .weight_rows = weight_rows}));
    bool keeps = whole && planned > found * (1 - self->config.min_gain);
    if (!keeps)
        memcpy(target, batch->candidate, (size_t)layout->serving * sizeof *target);
    work->kept_layers += keeps && moved > 0;
    work->found += found / self->layers;
    work->planned += (keeps ? found : planned) / self->layers;
    return EPF_OK;
}

static epf_status choose_targets(epf_rebalancer *self, sweep_state *work) {
    epf_layer_batch *batch = &self->batch;
    size_t serving = (size_t)self->layout.serving;
    size_t bytes = (size_t)batch->layers * serving * sizeof *batch->targets;
    epf_status status = EPF_OK;
    if (work->plans) {
        EPF_TRY(sum_loads(self, &status));
        for (int32_t at = 0; at < batch->layers && status == EPF_OK; at++)
            status = plan_layer(self, work, at);
        return epf_workers_agree(self, status, epf_hash_bytes(0, batch->targets, bytes),
                                 "the plan that they made from the same loads");
    }
    const int32_t *install = self->requests.install;
    memcpy(batch->targets, install + (size_t)batch->first_layer * serving, bytes);
    if (batch->first_layer > 0)
        return epf_workers_agree(self, EPF_OK, 0, "nothing");
    // A rank may have died since the call. No layer moves unless all can.
    status = epf_check_targets(&self->layout, self->layers, install, "the installed plan");
    return epf_workers_agree(
        self, status, epf_hash_bytes(0, install, (size_t)self->layers * serving * sizeof *install),
        "the plan that they were asked to install");
}

// False if the batch has reached its targets.
static bool prepare_round(epf_rebalancer *self) {
    const epf_slot_layout *layout = &self->layout;
    epf_layer_batch *batch = &self->batch;
    batch->move_count = 0;
    for (int32_t at = 0; at < batch->layers; at++) {
        int32_t layer = batch->first_layer + at;
        batch->move_count += epf_next_round(layout, layer, epf_plan_in_force(self, layer),
                                            batch->targets + (size_t)at * (size_t)layout->serving,
                                            batch->next + (size_t)at * (size_t)layout->slots,
                                            batch->moves + batch->move_count);
    }
    return memcmp(batch->next, epf_plan_in_force(self, batch->first_layer),
                  (size_t)batch->layers * (size_t)layout->slots * sizeof *batch->next) != 0;
}

static bool has_reached(const epf_rebalancer *self, int64_t step) {
    return (int64_t)epf_control_acquire(&self->plane.shared->steps) >= step;
}

static bool caller_has_copied(const epf_rebalancer *self, int64_t unused) {
    (void)unused;
    return self->caller_copy != EPF_CALLER_COPY_OPEN;
}

static epf_caller_copy set_caller_copy(epf_rebalancer *self, epf_caller_copy caller_copy) {
    pthread_mutex_lock(&self->lock);
    epf_caller_copy before = self->caller_copy;
    self->caller_copy = caller_copy;
    pthread_mutex_unlock(&self->lock);
    return before;
}

// Not even a death ends this wait, since the caller may be writing to the staging slots.
static epf_status let_caller_move(epf_rebalancer *self) {
    set_caller_copy(self, EPF_CALLER_COPY_OPEN);
    epf_status status = epf_sleep_until(self, caller_has_copied, 0);
    if (set_caller_copy(self, EPF_CALLER_COPY_NONE) == EPF_CALLER_COPY_FAILED)
        return EPF_FAIL(EPF_ERROR_SYSTEM, "the caller failed to copy the weights of a round");
    return status;
}

static epf_status fill_staging_slots(epf_rebalancer *self) {
    const epf_layer_batch *batch = &self->batch;
    if (batch->move_count == 0)
        return EPF_OK;
    if (!self->session)
        EPF_TRY(epf_sleep_until(self, has_reached, self->free_from));
    if (self->config.source == EPF_WEIGHTS_FROM_CALLER)
        return let_caller_move(self);
    return epf_make_moves(self, batch->moves, batch->move_count, false);
}

static epf_status visit_layers(epf_rebalancer *self, sweep_state *work) {
    epf_layer_batch *batch = &self->batch;
    epf_status status = EPF_OK;
    for (int32_t first = 0; first < self->layers && status == EPF_OK; first += batch->layers) {
        batch->first_layer = first;
        batch->layers = (int32_t)epf_min(self->config.layers_at_once, self->layers - first);
        status = choose_targets(self, work);
        while (status == EPF_OK && prepare_round(self)) {
            epf_set_flag(self, &self->state.migrating, true);
            status = epf_vote_to_switch(self, fill_staging_slots(self));
        }
        epf_set_flag(self, &self->state.migrating, false);
    }
    return status;
}

static void finish_sweep(epf_rebalancer *self, const sweep_state *work, epf_status status) {
    epf_requests *requests = &self->requests;
    pthread_mutex_lock(&self->lock);
    if (requests->dead_count == self->dead_count) {
        requests->next_sweep = (int64_t)epf_control_acquire(&self->plane.shared->counted_steps) +
                               self->config.interval;
        requests->repairing = requests->repairing && status != EPF_OK;
    }
    if (work->install)
        requests->installs_ended = work->install;
    self->state.sweeps += status == EPF_OK;
    if (status == EPF_OK && work->plans) {
        self->state.balance_found = work->found;
        self->state.balance_planned = work->planned;
        self->state.kept_layers += work->kept_layers;
    }
    pthread_mutex_unlock(&self->lock);
}

epf_status epf_sweep(epf_rebalancer *self) {
    sweep_state work = {0};
    epf_status status = agree_on_work(self, &work);
    if (status == EPF_OK && !work.plans && !work.install)
        return EPF_OK;
    if (status == EPF_OK)
        status = visit_layers(self, &work);
    if (status != EPF_ERROR_ABORTED)
        finish_sweep(self, &work, status);
    return status;
}
