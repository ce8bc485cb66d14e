// A sweep: the ranks agree on what is to be done, and then take the layers a batch at a time. For
// each they sum their loads, plan alike, and move to the new plans in rounds.
//
// All that outlasts a sweep is the plan in force, so one may be dropped at any point.
#include "balance/migrate/rebalancer.h"

#include <epflow/planner.h>

#include <string.h>

typedef struct intent {
    uint64_t due;
    uint64_t installs_asked, installs_ended;
    uint64_t dead_hash, placement_hash, tensors_hash;
} intent;
_Static_assert(sizeof(intent) <= EPF_CARD_BYTES, "an intent must fit the room for cards");

typedef struct agenda {
    bool plans;
    uint64_t install; // its number, or 0
    double found, planned;
    int64_t kept_layers;
} agenda;

static int32_t *placement_of(const epf_rebalancer *self, int32_t layer) {
    return self->placement + (size_t)layer * (size_t)self->floor.slots;
}

static intent read_orders(epf_rebalancer *self) {
    const epf_orders *orders = &self->orders;
    pthread_mutex_lock(&self->lock);
    memcpy(self->dead, orders->dead, sizeof self->dead);
    self->deaths = orders->deaths;
    intent mine = {.due = epf_sweep_is_due(self),
                   .installs_asked = orders->installs_asked,
                   .installs_ended = orders->installs_ended};
    pthread_mutex_unlock(&self->lock);
    mine.dead_hash = epf_hash(0, self->dead, (size_t)self->floor.ranks * sizeof *self->dead);
    mine.placement_hash = epf_hash_placement(self);
    mine.tensors_hash = self->tensors.hash;
    return mine;
}

// What only some ranks have been asked for so far waits for a later sweep.
static epf_status agree_on_agenda(epf_rebalancer *self, agenda *work, bool *hopeless) {
    intent mine = read_orders(self);
    const intent *all = self->cards;
    EPF_TRY(epf_share(self, EPF_TOPIC_INTENT, &mine, self->cards, sizeof mine));
    for (int rank = 0; rank < self->floor.ranks; rank++)
        if (!self->dead[rank] && all[rank].dead_hash != mine.dead_hash)
            return EPF_ERROR_ABORTED;
    bool due = true, asked = true;
    uint64_t ended = 0;
    int stranger = -1;
    for (int rank = 0; rank < self->floor.ranks; rank++) {
        if (self->dead[rank])
            continue;
        *hopeless = all[rank].placement_hash != mine.placement_hash;
        if (*hopeless)
            return EPF_FAIL(EPF_ERROR_MISMATCH,
                            "ranks %d and %d have different plans in force, so no weight can move "
                            "safely; reset the rebalancer",
                            self->rank, rank);
        due = due && all[rank].due;
        asked = asked && all[rank].installs_asked == mine.installs_asked;
        ended = all[rank].installs_ended > ended ? all[rank].installs_ended : ended;
        stranger = all[rank].tensors_hash != mine.tensors_hash ? rank : stranger;
    }
    pthread_mutex_lock(&self->lock);
    self->orders.installs_ended = ended;
    pthread_mutex_unlock(&self->lock);
    work->install = asked && mine.installs_asked > ended ? mine.installs_asked : 0;
    work->plans = due && !work->install;
    if (stranger >= 0)
        return EPF_FAIL(EPF_ERROR_MISMATCH,
                        "ranks %d and %d list different tensors; their layers and bytes must be "
                        "the same, in the same order",
                        self->rank, stranger);
    return EPF_OK;
}

// A failure to read this rank's loads goes to `*read`, since peers still await its letters.
static epf_status sum_loads(epf_rebalancer *self, epf_status *read) {
    epf_batch *batch = &self->batch;
    size_t experts = (size_t)self->floor.experts, count = (size_t)batch->layers * experts;
    epf_balancer_loads request = {.size = sizeof request};
    *(self->config.decayed ? &request.decayed : &request.window) = self->all_layers;
    *read = epf_balancer_get_loads(self->balancer, &request);
    for (size_t at = 0; at < count; at++)
        batch->own_loads[at] = (float)self->all_layers[(size_t)batch->first_layer * experts + at];
    EPF_TRY(epf_share(self, EPF_TOPIC_LOADS, batch->own_loads, batch->all_loads,
                      count * sizeof(float)));
    memset(batch->loads, 0, count * sizeof *batch->loads);
    for (size_t rank = 0; rank < (size_t)self->floor.ranks; rank++)
        for (size_t at = 0; at < count && !self->dead[rank]; at++)
            batch->loads[at] += batch->all_loads[rank * count + at];
    return EPF_OK;
}

static epf_status plan_layer(epf_rebalancer *self, agenda *work, int32_t at) {
    const epf_floor *floor = &self->floor;
    epf_batch *batch = &self->batch;
    const double *loads = batch->loads + (size_t)at * (size_t)floor->experts;
    int32_t *target = batch->targets + (size_t)at * (size_t)floor->serving;
    bool whole = epf_squeeze_placement(floor, placement_of(self, batch->first_layer + at), target);
    double found = 0, planned = 0;
    int32_t moved = 0;
    EPF_TRY(epf_plan_measure(&(epf_plan_measure_args){.size = sizeof(epf_plan_measure_args),
                                                      .layers = 1,
                                                      .experts = floor->experts,
                                                      .slots = floor->serving,
                                                      .ranks = floor->ranks,
                                                      .loads = loads,
                                                      .dead_ranks = self->dead,
                                                      .slot_to_expert = target,
                                                      .balance = &found}));
    EPF_TRY(epf_plan(&(epf_plan_args){.size = sizeof(epf_plan_args),
                                      .layers = 1,
                                      .experts = floor->experts,
                                      .slots = floor->serving,
                                      .ranks = floor->ranks,
                                      .groups = self->config.groups,
                                      .nodes = floor->nodes,
                                      .loads = loads,
                                      .dead_ranks = self->dead,
                                      .previous = target,
                                      .max_moved = self->config.max_moved,
                                      .limit_moves = true,
                                      .slot_to_expert = batch->candidate,
                                      .balance = &planned,
                                      .moved = &moved}));
    bool keeps = whole && planned > found * (1 - self->config.min_gain);
    if (!keeps)
        memcpy(target, batch->candidate, (size_t)floor->serving * sizeof *target);
    work->kept_layers += keeps && moved > 0;
    work->found += found / self->layers;
    work->planned += (keeps ? found : planned) / self->layers;
    return EPF_OK;
}

static epf_status choose_targets(epf_rebalancer *self, agenda *work) {
    epf_batch *batch = &self->batch;
    size_t serving = (size_t)self->floor.serving;
    size_t bytes = (size_t)batch->layers * serving * sizeof *batch->targets;
    epf_status status = EPF_OK;
    if (work->plans) {
        EPF_TRY(sum_loads(self, &status));
        for (int32_t at = 0; at < batch->layers && status == EPF_OK; at++)
            status = plan_layer(self, work, at);
        return epf_concur(self, status, epf_hash(0, batch->targets, bytes),
                          "the plan that they made from the same loads");
    }
    const int32_t *install = self->orders.install;
    memcpy(batch->targets, install + (size_t)batch->first_layer * serving, bytes);
    if (batch->first_layer > 0)
        return epf_concur(self, EPF_OK, 0, "nothing");
    // A rank may have died since the call. No layer moves unless all can.
    status = epf_check_targets(&self->floor, self->layers, install, "the installed plan");
    return epf_concur(self, status,
                      epf_hash(0, install, (size_t)self->layers * serving * sizeof *install),
                      "the plan that they were asked to install");
}

// False if the batch has reached its targets.
static bool prepare_round(epf_rebalancer *self) {
    const epf_floor *floor = &self->floor;
    epf_batch *batch = &self->batch;
    batch->move_count = 0;
    for (int32_t at = 0; at < batch->layers; at++) {
        int32_t layer = batch->first_layer + at;
        batch->move_count += epf_next_round(floor, layer, placement_of(self, layer),
                                            batch->targets + (size_t)at * (size_t)floor->serving,
                                            batch->next + (size_t)at * (size_t)floor->slots,
                                            batch->moves + batch->move_count);
    }
    return memcmp(batch->next, placement_of(self, batch->first_layer),
                  (size_t)batch->layers * (size_t)floor->slots * sizeof *batch->next) != 0;
}

static bool has_reached(const epf_rebalancer *self, int64_t step) {
    return (int64_t)epf_mail_acquire(&self->device.box->steps) >= step;
}

static bool is_handed_back(const epf_rebalancer *self, int64_t unused) {
    (void)unused;
    return self->handover != EPF_HANDOVER_OPEN;
}

static epf_handover set_handover(epf_rebalancer *self, epf_handover handover) {
    pthread_mutex_lock(&self->lock);
    epf_handover before = self->handover;
    self->handover = handover;
    pthread_mutex_unlock(&self->lock);
    return before;
}

// Not even a death ends this wait, since the caller may be writing to the staging slots.
static epf_status let_caller_move(epf_rebalancer *self) {
    set_handover(self, EPF_HANDOVER_OPEN);
    epf_status status = epf_sleep_until(self, is_handed_back, 0);
    if (set_handover(self, EPF_HANDOVER_NONE) == EPF_HANDOVER_FAILED)
        return EPF_FAIL(EPF_ERROR_SYSTEM, "the caller failed to copy the weights of a round");
    return status;
}

static epf_status fill_staging_slots(epf_rebalancer *self) {
    const epf_batch *batch = &self->batch;
    if (batch->move_count == 0)
        return EPF_OK;
    if (!self->meeting)
        EPF_TRY(epf_sleep_until(self, has_reached, self->free_from));
    if (self->config.source == EPF_WEIGHTS_FROM_CALLER)
        return let_caller_move(self);
    return epf_make_moves(self, batch->moves, batch->move_count, false);
}

static void set_migrating(epf_rebalancer *self, bool migrating) {
    pthread_mutex_lock(&self->lock);
    self->state.migrating = migrating;
    pthread_mutex_unlock(&self->lock);
}

static epf_status visit_layers(epf_rebalancer *self, agenda *work) {
    epf_batch *batch = &self->batch;
    epf_status status = EPF_OK;
    for (int32_t first = 0; first < self->layers && status == EPF_OK; first += batch->layers) {
        batch->first_layer = first;
        batch->layers = (int32_t)epf_min(self->config.layers_at_once, self->layers - first);
        status = choose_targets(self, work);
        while (status == EPF_OK && prepare_round(self)) {
            set_migrating(self, true);
            status = epf_vote_to_switch(self, fill_staging_slots(self));
        }
        set_migrating(self, false);
    }
    return status;
}

static void conclude(epf_rebalancer *self, const agenda *work, epf_status status) {
    epf_orders *orders = &self->orders;
    pthread_mutex_lock(&self->lock);
    if (orders->deaths == self->deaths) {
        orders->next_sweep =
            (int64_t)epf_mail_acquire(&self->device.box->counted_steps) + self->config.interval;
        orders->repairing = orders->repairing && status != EPF_OK;
    }
    if (work->install)
        orders->installs_ended = work->install;
    self->state.sweeps += status == EPF_OK;
    if (status == EPF_OK && work->plans) {
        self->state.balance_found = work->found;
        self->state.balance_planned = work->planned;
        self->state.kept_layers += work->kept_layers;
    }
    pthread_mutex_unlock(&self->lock);
}

epf_status epf_sweep(epf_rebalancer *self, bool *hopeless) {
    agenda work = {0};
    *hopeless = false;
    epf_status status = agree_on_agenda(self, &work, hopeless);
    if (status == EPF_OK && !work.plans && !work.install)
        return EPF_OK;
    if (status == EPF_OK)
        status = visit_layers(self, &work);
    if (status != EPF_ERROR_ABORTED)
        conclude(self, &work, status);
    return status;
}
