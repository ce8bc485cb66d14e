// A rebalancer's creation and end. All ranks learn of one rank's failure before they go on.
#include "balance/migrate/channel.h"
#include "comm/loader.h"
#include "comm/peer_memory.h"

#include <epflow/planner.h>

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_CHANNEL_BYTES ((size_t)16 << 20)
#define MOST_CHANNEL_BYTES ((size_t)1 << 40)

_Static_assert(sizeof(epf_step_report) == EPF_REPORT_WORDS * sizeof(int32_t),
               "a report has no gaps");

static epf_status require_count(const char *name, int32_t *value, int32_t otherwise) {
    EPF_REQUIRE(*value >= 0, "%s is %d; it must not be negative", name, *value);
    *value = *value ? *value : otherwise;
    return EPF_OK;
}

static epf_status read_layout(epf_rebalancer *self, const epf_balancer_config *shape, int ranks) {
    epf_rebalancer_config *config = &self->config;
    int32_t serving = shape->slots ? shape->slots : shape->experts;
    self->layers = shape->layers ? shape->layers : 1;
    EPF_TRY(epf_require_range("layers", self->layers, 1, EPF_BALANCER_MAX_LAYERS));
    EPF_REQUIRE(shape->experts >= 1, "experts is %d; it must be positive", shape->experts);
    EPF_REQUIRE(serving >= shape->experts, "slots is %d; the %d experts need one each", serving,
                shape->experts);
    EPF_TRY(require_count("staging_slots", &config->staging_slots, 1));
    int64_t slots = serving + (int64_t)ranks * config->staging_slots;
    EPF_REQUIRE(slots <= EPF_MAX_EXPERTS,
                "%d slots and %d staging slots on each of %d ranks make %" PRId64
                "; there may be at most %d",
                serving, config->staging_slots, ranks, slots, EPF_MAX_EXPERTS);
    self->layout = (epf_slot_layout){.experts = shape->experts,
                                     .ranks = ranks,
                                     .serving = serving,
                                     .staging = config->staging_slots,
                                     .slots = (int32_t)slots,
                                     .dead = self->dead};
    return EPF_OK;
}

static epf_status read_policy(epf_rebalancer *self) {
    epf_rebalancer_config *config = &self->config;
    const epf_slot_layout *layout = &self->layout;
    EPF_REQUIRE((unsigned)config->source <= EPF_WEIGHTS_FROM_CALLER,
                "source is %d; it must be an epf_weight_source", (int)config->source);
    EPF_TRY(require_count("groups", &config->groups, 1));
    EPF_REQUIRE(layout->experts % config->groups == 0,
                "groups is %d; it must divide the %d experts", config->groups, layout->experts);
    EPF_TRY(require_count("interval", &config->interval, 0));
    EPF_TRY(require_count("layers_at_once", &config->layers_at_once, 4));
    config->layers_at_once = (int32_t)epf_min(config->layers_at_once, self->layers);
    EPF_TRY(require_count("max_moved", &config->max_moved,
                          (int32_t)epf_max(layout->serving / 10, layout->ranks)));
    EPF_TRY(require_count("handle_steps", &config->handle_steps, 0));
    EPF_REQUIRE(config->min_gain >= 0 && config->min_gain < 1,
                "min_gain is %g; it must not be negative, and must be below 1", config->min_gain);
    config->min_gain = config->min_gain > 0 ? config->min_gain : 0.02;
    EPF_REQUIRE(config->channel_bytes <= MOST_CHANNEL_BYTES,
                "channel_bytes is %zu; it may be at most %zu", config->channel_bytes,
                MOST_CHANNEL_BYTES);
    config->channel_bytes = config->channel_bytes ? config->channel_bytes : DEFAULT_CHANNEL_BYTES;
    int64_t timeout_ns = 0;
    EPF_TRY(epf_read_timeout("timeout_seconds", config->timeout_seconds, &timeout_ns));
    self->timeout_ns = (uint64_t)timeout_ns;
    return EPF_OK;
}

static epf_status allocate_tables(epf_rebalancer *self) {
    size_t layers = (size_t)self->layers, batch_layers = (size_t)self->config.layers_at_once;
    size_t experts = (size_t)self->layout.experts, ranks = (size_t)self->layout.ranks;
    size_t serving = (size_t)self->layout.serving, slots = (size_t)self->layout.slots;
    epf_layer_batch *batch = &self->batch;
    if ((self->placement = calloc(layers * slots, sizeof *self->placement)) &&
        (self->requests.install = calloc(layers * serving, sizeof *self->requests.install)) &&
        (self->all_layers = calloc(layers * experts, sizeof *self->all_layers)) &&
        (self->gathered = calloc(ranks, EPF_GATHERED_BYTES)) &&
        (batch->own_loads = calloc(batch_layers * experts, sizeof *batch->own_loads)) &&
        (batch->all_loads = calloc(ranks * batch_layers * experts, sizeof *batch->all_loads)) &&
        (batch->loads = calloc(batch_layers * experts, sizeof *batch->loads)) &&
        (batch->targets = calloc(batch_layers * serving, sizeof *batch->targets)) &&
        (batch->candidate = calloc(serving, sizeof *batch->candidate)) &&
        (batch->next = calloc(batch_layers * slots, sizeof *batch->next)) &&
        (batch->moves = calloc(batch_layers * slots, sizeof *batch->moves)))
        return EPF_OK;
    return epf_system_failure("allocating a rebalancer's tables");
}

static void free_tables(const epf_rebalancer *self) {
    const epf_layer_batch *batch = &self->batch;
    void *tables[] = {self->placement,  self->requests.install,
                      self->all_layers, self->gathered,
                      batch->own_loads, batch->all_loads,
                      batch->loads,     batch->targets,
                      batch->candidate, batch->next,
                      batch->moves};
    for (size_t at = 0; at < EPF_COUNT_OF(tables); at++)
        free(tables[at]);
}

// Groups must start on their nodes, since gathering them would pass the limit on moves.
static epf_status make_default_plan(epf_rebalancer *self, int32_t nodes, int32_t *plan) {
    const epf_slot_layout *layout = &self->layout;
    for (int slot = 0; slot < layout->serving; slot++)
        plan[slot] = slot % layout->experts;
    if (self->config.groups == 1 || nodes <= 1)
        return EPF_OK;
    for (int expert = 0; expert < layout->experts; expert++)
        self->batch.loads[expert] = 1;
    return epf_plan(&(epf_plan_args){.size = sizeof(epf_plan_args),
                                     .layers = 1,
                                     .experts = layout->experts,
                                     .slots = layout->serving,
                                     .ranks = layout->ranks,
                                     .groups = self->config.groups,
                                     .nodes = nodes,
                                     .loads = self->batch.loads,
                                     .slot_to_expert = plan});
}

// The balancer checks a resumed plan.
static epf_status read_first_plan(epf_rebalancer *self, const epf_balancer_config *shape) {
    const epf_slot_layout *layout = &self->layout;
    const int32_t *given = shape->slot_to_expert;
    const int32_t *resumed = self->config.resumed_plan;
    int32_t *otherwise = self->batch.candidate;
    EPF_REQUIRE(!given || !resumed, "resumed_plan and slot_to_expert are both set; leave one NULL");
    if (resumed) {
        memcpy(self->placement, resumed,
               (size_t)self->layers * (size_t)layout->slots * sizeof *resumed);
        return EPF_OK;
    }
    if (given)
        EPF_TRY(epf_check_targets(layout, self->layers, given, "slot_to_expert"));
    else
        EPF_TRY(make_default_plan(self, shape->nodes, otherwise));
    for (size_t layer = 0; layer < (size_t)self->layers; layer++)
        epf_add_staging_slots(layout, given ? given + layer * (size_t)layout->serving : otherwise,
                              epf_plan_in_force(self, (int32_t)layer));
    return EPF_OK;
}

static epf_status make_balancer(epf_rebalancer *self, epf_balancer_config shape) {
    epf_slot_layout *layout = &self->layout;
    EPF_TRY(read_first_plan(self, &shape));
    shape.rank = self->rank;
    shape.ranks = layout->ranks;
    shape.slots = layout->slots;
    shape.slot_to_expert = self->placement;
    EPF_TRY(epf_balancer_create(&shape, &self->balancer));
    epf_rebalancer_config *config = &self->config;
    config->balancer = &self->balancer->config;
    config->interval = config->interval ? config->interval : config->balancer->window;
    self->requests.next_sweep = config->interval;
    layout->nodes = config->balancer->nodes;
    return EPF_OK;
}

static epf_status read_config(epf_rebalancer *self, const epf_rebalancer_config *config,
                              const epf_bootstrap *bootstrap) {
    epf_balancer_config shape;
    self->rank = bootstrap->rank;
    EPF_TRY(epf_read_struct(&self->config, sizeof self->config, config, "epf_rebalancer_config"));
    EPF_TRY(epf_read_struct(&shape, sizeof shape, self->config.balancer, "config.balancer"));
    EPF_TRY(read_layout(self, &shape, bootstrap->ranks));
    EPF_TRY(read_policy(self));
    EPF_TRY(epf_require_range("decode_rows", self->config.decode_rows, 0, INT32_MAX));
    EPF_TRY(allocate_tables(self));
    EPF_TRY(make_balancer(self, shape));
    epf_transport transport = self->config.transport;
    EPF_REQUIRE(transport != EPF_TRANSPORT_NVSHMEM && transport != EPF_TRANSPORT_NCCL_GIN,
                "transport is %s, which carries no weights; use nccl beside it",
                epf_transport_name(transport));
    return epf_require_transport(self->config.transport, shape.backend);
}

static epf_status open_control_plane(epf_rebalancer *self) {
    epf_device *device = &self->device;
    epf_control_plane *plane = &self->plane;
    size_t shared_bytes =
        sizeof *plane->shared + (size_t)self->layout.ranks * sizeof *plane->received;
    EPF_TRY(epf_device_open(device));
    EPF_TRY(epf_device_allocate(device, EPF_MEMORY_MAPPED, shared_bytes, "a rebalancer",
                                (void **)&plane->shared));
    EPF_TRY(epf_device_allocate(device, EPF_MEMORY_DEVICE, sizeof *plane->state, "a rebalancer",
                                (void **)&plane->state));
    if (EPF_IS_GPU(device->backend))
        EPF_TRY(epf_migrate_cuda_preload());
    plane->rank = self->rank;
    plane->ranks = self->layout.ranks;
    plane->received = (epf_control_message *)(plane->shared + 1);
    plane->balancer = self->balancer->memory.control;
    return epf_device_copy_pageable(device, EPF_TO_DEVICE, &plane->state->report.present,
                                    &(uint32_t){1}, sizeof(uint32_t));
}

typedef struct setting {
    const char *name;
    double value;
} setting;

static epf_status require_same_config(const epf_rebalancer *self, epf_bootstrap_session *session) {
    const epf_rebalancer_config *config = &self->config;
    const epf_balancer_config *shape = config->balancer;
    const setting settings[] = {
        {"backend", shape->backend},
        {"layers", shape->layers},
        {"experts", shape->experts},
        {"identity_experts", shape->identity_experts},
        {"slots", self->layout.serving},
        {"nodes", shape->nodes},
        {"window", shape->window},
        {"decay", shape->decay},
        {"weight_rows", (double)shape->weight_rows},
        {"decode_rows", (double)config->decode_rows},
        {"staging_slots", config->staging_slots},
        {"groups", config->groups},
        {"source", config->source},
        {"interval", config->interval},
        {"layers_at_once", config->layers_at_once},
        {"max_moved", config->max_moved},
        {"min_gain", config->min_gain},
        {"decayed", config->decayed},
        {"installs_only", config->installs_only},
        {"handle_steps", config->handle_steps},
        {"transport", config->transport},
        {"channel_bytes", (double)config->channel_bytes},
        {"the hash of slot_to_expert", (double)(epf_hash_placement(self) >> 16)},
    };
    double mine[EPF_COUNT_OF(settings)];
    for (size_t at = 0; at < EPF_COUNT_OF(settings); at++)
        mine[at] = settings[at].value;
    EPF_TRY(epf_gather(session, EPF_OK, mine, sizeof mine));
    const double(*all)[EPF_COUNT_OF(settings)] = session->gathered;
    for (int rank = 1; rank < self->layout.ranks; rank++)
        for (size_t at = 0; at < EPF_COUNT_OF(settings); at++)
            if (all[rank][at] != all[0][at])
                return EPF_FAIL(EPF_ERROR_MISMATCH, "%s is %.15g on rank %d, but %.15g on rank 0",
                                settings[at].name, all[rank][at], rank, all[0][at]);
    return EPF_OK;
}

static epf_status choose_transport(const epf_rebalancer *self, epf_bootstrap_session *session,
                                   epf_transport *transport) {
    *transport = self->config.transport;
    if (*transport != EPF_TRANSPORT_AUTO)
        return EPF_OK;
    epf_host mine = {0};
    const epf_host *hosts = session->gathered;
    EPF_TRY(epf_gather(session, epf_identify_host(&mine), &mine, sizeof mine));
    *transport = EPF_TRANSPORT_PEER_MEMORY;
    for (int rank = 1; rank < self->layout.ranks; rank++)
        if (!epf_is_same_host(&hosts[0], &hosts[rank]))
            *transport = self->config.balancer->backend == EPF_BACKEND_CUDA ? EPF_TRANSPORT_NCCL
                                                                            : EPF_TRANSPORT_MPI;
    return EPF_OK;
}

typedef struct opening {
    epf_rebalancer *self;
    epf_bootstrap_session *session;
} opening;

// For GPUs of one host that turn out to have no access to each other.
static epf_status fall_back(void *context) {
    const opening *work = context;
    epf_rebalancer *self = work->self;
    if (self->channel)
        self->channel->destroy(self->channel);
    return epf_network_channel_create(work->session, self, EPF_TRANSPORT_NCCL, &self->channel);
}

static epf_status open_channel(epf_rebalancer *self, epf_bootstrap_session *session) {
    epf_transport transport = EPF_TRANSPORT_AUTO;
    if (self->config.source != EPF_WEIGHTS_FROM_PEERS)
        return EPF_OK;
    EPF_TRY(choose_transport(self, session, &transport));
    epf_status status = transport == EPF_TRANSPORT_PEER_MEMORY
                            ? epf_peer_channel_create(session, self, &self->channel)
                            : epf_network_channel_create(session, self, transport, &self->channel);
    if (status != EPF_OK && transport == EPF_TRANSPORT_PEER_MEMORY &&
        self->config.transport == EPF_TRANSPORT_AUTO && EPF_IS_GPU(self->device.backend))
        status = epf_peer_memory_replace(session, status, fall_back, &(opening){self, session});
    if (status != EPF_ERROR_UNAVAILABLE)
        return status;
    return EPF_FAIL(status,
                    "weights cannot come from peers, so take them from the host copy or the "
                    "caller: %s",
                    epf_last_error());
}

static epf_status join(epf_rebalancer *self, epf_bootstrap_session *session) {
    const epf_balancer_config *shape = self->config.balancer;
    self->device = (epf_device){.backend = shape->backend, .index = shape->device};
    epf_device_scope scope;
    epf_status status = epf_device_enter_relaxed(&self->device, &scope);
    if (status != EPF_OK)
        return epf_agree(session, status);
    status = epf_agree(session, open_control_plane(self));
    if (status == EPF_OK)
        status = require_same_config(self, session);
    self->session = session; // so that `interrupted` can end NCCL's creation
    if (status == EPF_OK)
        status = open_channel(self, session);
    self->session = NULL;
    return epf_device_leave(&scope, status);
}

static epf_status begin(epf_rebalancer **made, epf_rebalancer **result) {
    EPF_REQUIRE(result, "rebalancer is NULL; it must point to where the result goes");
    *result = NULL;
    epf_rebalancer *self = *made = calloc(1, sizeof *self);
    if (!self)
        return epf_system_failure("allocating a rebalancer");
    epf_cond_init(&self->wake);
    pthread_mutex_init(&self->lock, NULL);
    return EPF_OK;
}

epf_status epf_rebalancer_create(const epf_rebalancer_config *config,
                                 const epf_bootstrap *bootstrap, epf_rebalancer **rebalancer) {
    epf_bootstrap_session session;
    epf_rebalancer *self = NULL;
    epf_status begun = begin(&self, rebalancer);
    epf_status status = epf_session_open(&session, bootstrap, "create the rebalancer");
    if (status == EPF_OK) {
        if (begun == EPF_OK)
            begun = read_config(self, config, &session.bootstrap);
        status = begun == EPF_OK ? join(self, &session) : epf_agree(&session, begun);
        epf_session_close(&session);
    }
    if (begun == EPF_OK && status == EPF_OK)
        *rebalancer = self;
    else
        epf_rebalancer_destroy(self);
    return status;
}

void epf_rebalancer_destroy(epf_rebalancer *rebalancer) {
    if (!rebalancer || (rebalancer->balancer && epf_balancer_is_inherited(rebalancer->balancer)))
        return;
    // Cleaning up after a failure must not replace that failure's message.
    char message[EPF_MESSAGE_BYTES];
    memcpy(message, epf_last_error(), sizeof message);
    epf_end_thread(rebalancer);
    epf_device *device = &rebalancer->device;
    epf_device_scope scope;
    if (epf_device_enter_relaxed(device, &scope) == EPF_OK) {
        epf_device_close(device);
        epf_device_free(device, EPF_MEMORY_DEVICE, rebalancer->plane.state);
        epf_device_free(device, EPF_MEMORY_MAPPED, rebalancer->plane.shared);
        if (rebalancer->channel)
            rebalancer->channel->destroy(rebalancer->channel);
        epf_device_leave(&scope, EPF_OK);
    }
    epf_balancer_destroy(rebalancer->balancer);
    free_tables(rebalancer);
    pthread_cond_destroy(&rebalancer->wake);
    pthread_mutex_destroy(&rebalancer->lock);
    free(rebalancer);
    epf_set_message("%s", message);
}
