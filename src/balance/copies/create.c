// Creates and destroys a copier, and measures the link.
#include "balance/copies/copier.h"
#include "comm/bootstrap.h"
#include "comm/system.h"

#include <epflow/recovery.h>

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_SPARE_SLOTS 2
#define MOST_EXPERT_BYTES ((size_t)1 << 36)
#define TIMED_COPIES 5

static epf_status read_config(const epf_copier_config *theirs, epf_copier_config *config) {
    EPF_TRY(epf_read_struct(config, sizeof *config, theirs, "epf_copier_config"));
    config->spare_slots = config->spare_slots ? config->spare_slots : DEFAULT_SPARE_SLOTS;
    EPF_TRY(epf_require_range("spare_slots", config->spare_slots, 1, EPF_MAX_SPARE_SLOTS));
    EPF_REQUIRE(config->expert_bytes >= 1 && config->expert_bytes <= MOST_EXPERT_BYTES,
                "expert_bytes is %zu; it must be from 1 to %zu", config->expert_bytes,
                MOST_EXPERT_BYTES);
    return epf_require_range("copy_cost", config->copy_cost, 0, INT32_MAX);
}

// Each tensor's spare slots are aligned.
static int64_t buffer_bytes(const epf_copier_config *config) {
    int64_t bytes = epf_copier_flag_bytes(config->spare_slots) +
                    config->spare_slots * (int64_t)config->expert_bytes;
    return epf_round_up(bytes, EPF_COPIER_ALIGNMENT) +
           (int64_t)EPF_COPIER_MAX_TENSORS * EPF_COPIER_ALIGNMENT;
}

epf_status epf_copier_bytes(const epf_copier_config *config, size_t *arena_bytes) {
    epf_copier_config ours;
    EPF_REQUIRE(arena_bytes, "arena_bytes is NULL");
    EPF_TRY(read_config(config, &ours));
    *arena_bytes = (size_t)buffer_bytes(&ours);
    return EPF_OK;
}

static epf_status check_group(const epf_copier *self, const epf_bootstrap *bootstrap) {
    const epf_group *group = self->group;
    const epf_comm *comm = &group->comm;
    EPF_REQUIRE(bootstrap->rank == comm->rank && bootstrap->ranks == comm->ranks,
                "the bootstrap is rank %d of %d; it must be the group's rank %d of %d",
                bootstrap->rank, bootstrap->ranks, comm->rank, comm->ranks);
    if (group->network)
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                        "the group spans %d nodes over %s; experts are copied within a step only "
                        "over peer memory, so use a rebalancer across nodes",
                        comm->nodes, epf_transport_name(group->network_transport));
    EPF_REQUIRE(comm->ranks <= EPF_COPIER_MAX_RANKS && comm->experts <= EPF_COPIER_MAX_SLOTS,
                "the group has %d ranks and %d experts; a copier takes at most %d and %d",
                comm->ranks, comm->experts, EPF_COPIER_MAX_RANKS, EPF_COPIER_MAX_SLOTS);
    EPF_REQUIRE(epf_copier_slots(self) >= comm->ranks,
                "the group has %d experts; each of its %d ranks needs %d spare slots and at least "
                "one of its own",
                comm->experts, comm->ranks, self->config.spare_slots);
    EPF_REQUIRE(comm->window_bytes > 0,
                "the group's window_bytes is 0; copies are for high throughput, which needs it");
    int32_t statistics = (int32_t)epf_max(comm->experts, sizeof(epf_copy_announcement) / 4);
    EPF_REQUIRE(comm->max_statistics >= statistics,
                "the group's max_statistics is %d; a copier needs %d", comm->max_statistics,
                statistics);
    bool masked[EPF_MAX_RANKS];
    EPF_TRY(epf_group_get_masked_ranks(group, masked));
    for (int rank = 0; rank < comm->ranks; rank++)
        EPF_REQUIRE(!masked[rank], "rank %d is masked; creating a copier needs all ranks", rank);
    double seconds = self->config.row_seconds;
    EPF_REQUIRE(self->config.copy_cost || (seconds > 0 && isfinite(seconds)),
                "row_seconds is %g; without copy_cost it must be positive", seconds);
    return EPF_OK;
}

// Also lists the spare slots' ids, which its mapping takes.
static epf_status make_balancer(epf_copier *self) {
    const epf_comm *comm = &self->group->comm;
    int32_t plan[EPF_COPIER_MAX_SLOTS], spare_ids[EPF_COPIER_MAX_SLOTS], own = 0, spares = 0;
    for (int slot = 0; slot < comm->experts; slot++) {
        int end = epf_first_expert(comm, epf_rank_of(comm, slot) + 1);
        bool is_spare = slot >= end - self->config.spare_slots;
        plan[slot] = is_spare ? EPF_NO_EXPERT : own++;
        if (is_spare)
            spare_ids[spares++] = slot;
    }
    EPF_TRY(epf_device_copy_pageable(&self->device, EPF_TO_DEVICE, self->state->spare_ids,
                                     spare_ids, (size_t)spares * sizeof *spare_ids));
    epf_balancer_config config = {.size = sizeof config,
                                  .backend = self->device.backend,
                                  .device = self->device.index,
                                  .experts = own,
                                  .identity_experts = comm->identity_experts,
                                  .slots = comm->experts,
                                  .rank = comm->rank,
                                  .ranks = comm->ranks,
                                  .window = 1,
                                  .slot_to_expert = plan};
    return epf_balancer_create(&config, &self->balancer);
}

static epf_status allocate(epf_copier *self) {
    epf_device *device = &self->device;
    EPF_TRY(epf_device_drain(device));
    EPF_TRY(epf_device_open(device));
    self->buffer_bytes = buffer_bytes(&self->config);
    EPF_TRY(epf_group_alloc(self->group, (size_t)self->buffer_bytes, (void **)&self->buffer));
    EPF_TRY(epf_device_copy(device, self->buffer, NULL, (size_t)self->buffer_bytes));
    EPF_TRY(epf_device_allocate(device, EPF_MEMORY_DEVICE, sizeof *self->state, "a copier",
                                (void **)&self->state));
    self->handle = (epf_handle){.size = sizeof self->handle,
                                .regime = EPF_HIGH_THROUGHPUT,
                                .layout = EPF_LAYOUT_PACKED,
                                .topk = 1,
                                .sms = 1};
    EPF_TRY(epf_handle_bytes(self->group, &self->handle, &self->handle.memory_bytes));
    EPF_TRY(epf_device_allocate(device, EPF_MEMORY_DEVICE, self->handle.memory_bytes, "a copier",
                                &self->handle.memory));
    if (EPF_IS_GPU(device->backend)) {
        EPF_TRY(epf_gpu_create_event(&self->fork));
        EPF_TRY(epf_gpu_create_event(&self->join));
        EPF_TRY(self->backend->preload());
    }
    return make_balancer(self);
}

static epf_status require_same_config(const epf_copier *self, epf_bootstrap_session *session,
                                      epf_status status) {
    static const char *const names[] = {"expert_bytes", "spare_slots", "copy_cost", "the group"};
    const uint64_t mine[] = {self->config.expert_bytes, (uint64_t)self->config.spare_slots,
                             (uint64_t)self->config.copy_cost, self->group->id};
    EPF_TRY(epf_gather(session, status, mine, sizeof mine));
    const uint64_t(*all)[EPF_COUNT_OF(mine)] = session->gathered;
    for (int rank = 1; rank < session->bootstrap.ranks; rank++)
        for (size_t at = 0; at < EPF_COUNT_OF(mine); at++)
            if (all[rank][at] != all[0][at])
                return EPF_FAIL(EPF_ERROR_MISMATCH,
                                "%s is %" PRIu64 " on rank %d, but %" PRIu64 " on rank 0",
                                names[at], all[rank][at], rank, all[0][at]);
    return EPF_OK;
}

// The least time of a send and its wait, in which each rank copies `bytes` to the next.
static epf_status time_copies(epf_copier *self, int64_t bytes, int64_t *least_ns) {
    int ranks = self->group->comm.ranks, spare_slots = self->config.spare_slots;
    int32_t copies[EPF_COPIER_MAX_SLOTS];
    memset(copies, -1, sizeof copies);
    for (int64_t rank = 0; rank < ranks; rank++)
        copies[(rank + 1) % ranks * spare_slots] =
            epf_run_start(epf_copier_slots(self), ranks, (int)rank);
    EPF_TRY(epf_device_copy_pageable(&self->device, EPF_TO_DEVICE, self->state->copy_rows, copies,
                                     sizeof copies));
    // The copies fill at most the first half of the spare slots, and come from the second.
    int64_t offset = epf_copier_flag_bytes(spare_slots) +
                     epf_round_up(spare_slots * bytes, EPF_COPIER_ALIGNMENT);
    epf_expert_tensor tensor = {
        .size = sizeof tensor, .bytes = (size_t)bytes, .slots = self->buffer + offset};
    void *spares = NULL;
    epf_copier_transfer_args args = {sizeof args, 0, self->state->copy_rows, &tensor, 1, &spares};
    epf_stream stream = self->device.stream;
    *least_ns = INT64_MAX;
    for (int repeat = 0; repeat < TIMED_COPIES; repeat++) {
        int64_t start = epf_now_ns();
        EPF_TRY(epf_copier_send(self, &args, stream));
        EPF_TRY(epf_copier_wait(self, stream));
        EPF_TRY(epf_group_wait_for_stream(self->group, stream));
        *least_ns = epf_min(*least_ns, epf_now_ns() - start);
        EPF_TRY(epf_group_take_failure(self->group));
    }
    return EPF_OK;
}

// Launches and the group's step take their time with or without copies, so that is left out.
static epf_status time_link(epf_copier *self, double *seconds_per_byte) {
    int64_t half = (int64_t)self->config.expert_bytes / 2, full_ns = 0, empty_ns = 0;
    int64_t bytes = half >= EPF_VECTOR_BYTES ? half - half % EPF_VECTOR_BYTES : 1;
    EPF_TRY(time_copies(self, 1, &empty_ns));
    EPF_TRY(time_copies(self, bytes, &full_ns));
    // The difference of a small expert's times is mostly noise.
    int64_t ns = epf_max(full_ns - empty_ns, full_ns / 16 + 1);
    *seconds_per_byte = (double)ns / EPF_NS_PER_SECOND / (double)bytes;
    return EPF_OK;
}

// The slowest link and the quickest experts set the cost.
static epf_status measure_cost(epf_copier *self, epf_bootstrap_session *session) {
    double mine[2] = {0, self->config.row_seconds}, seconds_per_byte = 0, row_seconds = INFINITY;
    EPF_TRY(epf_gather(session, time_link(self, &mine[0]), mine, sizeof mine));
    const double(*all)[2] = session->gathered;
    for (int rank = 0; rank < session->bootstrap.ranks; rank++) {
        seconds_per_byte = fmax(seconds_per_byte, all[rank][0]);
        row_seconds = fmin(row_seconds, all[rank][1]);
    }
    double rows = ceil((double)self->config.expert_bytes * seconds_per_byte / row_seconds);
    self->config.copy_cost = (int32_t)fmin(fmax(rows, 1), INT32_MAX);
    self->link_bytes_per_second = 1 / seconds_per_byte;
    return EPF_OK;
}

static epf_status join(epf_copier *self, epf_bootstrap_session *session) {
    epf_device_scope scope;
    epf_status status = epf_device_enter_relaxed(&self->device, &scope);
    if (status != EPF_OK)
        return epf_agree(session, status);
    status = require_same_config(self, session, allocate(self));
    if (status == EPF_OK && !self->config.copy_cost)
        status = measure_cost(self, session);
    // The solver's sums must not overflow. No step has rows enough to pay so high a cost.
    int32_t most =
        EPF_COPIER_MOST_ROWS / (session->bootstrap.ranks * (self->config.spare_slots + 1));
    self->config.copy_cost = (int32_t)epf_min(self->config.copy_cost, most);
    return epf_device_leave(&scope, status);
}

static epf_status begin(epf_group *group, const epf_copier_config *config,
                        const epf_bootstrap *bootstrap, epf_copier **made) {
    EPF_REQUIRE(group, "group is NULL");
    epf_copier *self = *made = calloc(1, sizeof *self);
    if (!self)
        return epf_system_failure("allocating a copier");
    self->group = group;
    self->device = (epf_device){.backend = group->device.backend, .index = group->device.index};
    self->backend = EPF_IS_GPU(self->device.backend) ? &epf_copier_cuda : &epf_copier_cpu;
    EPF_TRY(read_config(config, &self->config));
    return check_group(self, bootstrap);
}

epf_status epf_copier_create(epf_group *group, const epf_copier_config *config,
                             const epf_bootstrap *bootstrap, epf_copier **copier) {
    epf_bootstrap_session session;
    epf_copier *self = NULL;
    if (copier)
        *copier = NULL;
    EPF_TRY(epf_session_open(&session, bootstrap, "create the copier"));
    epf_status begun = copier ? begin(group, config, &session.bootstrap, &self)
                              : EPF_FAIL(EPF_ERROR_ARGUMENT,
                                         "copier is NULL; it must point to where the result goes");
    epf_status status = begun == EPF_OK ? join(self, &session) : epf_agree(&session, begun);
    epf_session_close(&session);
    if (begun == EPF_OK && status == EPF_OK)
        *copier = self;
    else
        epf_copier_destroy(self);
    return status;
}

void epf_copier_destroy(epf_copier *copier) {
    // A forked child has no CUDA context, and shares the arena with its parent.
    if (!copier || copier->group->process != getpid())
        return;
    // Cleaning up after a failure must not replace that failure's message.
    char message[EPF_MESSAGE_BYTES];
    memcpy(message, epf_last_error(), sizeof message);
    epf_device *device = &copier->device;
    epf_device_scope scope;
    if (epf_device_enter_relaxed(device, &scope) == EPF_OK) {
        epf_device_close(device);
        if (EPF_IS_GPU(device->backend)) {
            epf_gpu_destroy_event(copier->fork);
            epf_gpu_destroy_event(copier->join);
        }
        epf_device_free(device, EPF_MEMORY_DEVICE, copier->state);
        epf_device_free(device, EPF_MEMORY_DEVICE, copier->handle.memory);
        epf_device_leave(&scope, EPF_OK);
    }
    epf_balancer_destroy(copier->balancer);
    (void)epf_group_free(copier->group, copier->buffer);
    free(copier);
    epf_set_message("%s", message);
}

epf_status epf_copier_get_info(const epf_copier *copier, epf_copier_info *info) {
    EPF_REQUIRE(copier, "copier is NULL");
    epf_copier_info ours = {sizeof ours, copier->config.spare_slots, copier->config.copy_cost,
                            copier->link_bytes_per_second};
    return epf_write_struct(info, &ours, sizeof ours, "epf_copier_info");
}
