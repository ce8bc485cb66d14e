// A network's life: its map of nodes, its memory and its transport.
#include "exchange/host_staged/network.h"

#include "comm/loader.h"
#include "exchange/gpu_initiated/backend.h"
#include "group/parts.h"

#include <stdlib.h>
#include <string.h>

#define SPINNING_NS 20000 // before a wait on the host first pauses

// ---- The transport context's callbacks ----

static epf_network *network_of(const epf_transport_ctx *ctx) {
    return (epf_network *)ctx;
}

static epf_async_cause pause_between_polls(const epf_transport_ctx *ctx, int64_t *began) {
    epf_network *network = network_of(ctx);
    int64_t now = network->paused_ns = epf_now_ns();
    if (!*began)
        *began = network->asked_ns = now;
    if (now - *began < SPINNING_NS)
        return EPF_ASYNC_NONE;
    if (epf_group_poll_abort(network->group, now, &network->asked_ns))
        return EPF_ASYNC_ABORTED;
    return epf_transport_pause(ctx, now - *began);
}

static void count_wait(const epf_transport_ctx *ctx, int peer, int64_t began) {
    const epf_network *network = network_of(ctx);
    if (ctx->session)
        return;
    epf_peer_health *health = epf_peer_health_of(&network->group->comm, peer);
    int64_t uncounted = network->paused_ns - epf_max(began, (int64_t)health->counted_until);
    health->counted_until = (uint64_t)network->paused_ns;
    __atomic_fetch_add(&health->waited_ns, (uint64_t)uncounted, __ATOMIC_RELAXED);
}

// ---- Creation ----

epf_node_map epf_node_map_at(const int32_t *tables, int ranks, epf_node_map map) {
    map.node_of = tables;
    map.index_of = map.node_of + ranks;
    map.ranks_by_node = map.index_of + ranks;
    map.node_starts = map.ranks_by_node + ranks;
    return map;
}

void epf_build_node_map(epf_network *network, const epf_comm *comm, const int32_t *nodes) {
    int ranks = comm->ranks, index = 0, members = 0;
    int32_t *index_of = network->tables + ranks, *ranks_by_node = index_of + ranks;
    int32_t *node_starts = ranks_by_node + ranks;
    memset(network->tables, 0, sizeof network->tables);
    memcpy(network->tables, nodes, (size_t)ranks * sizeof *nodes);
    for (int rank = 0; rank < ranks; rank++)
        members += nodes[rank] >= 0;
    network->most_relay_slots = network->most_shared_relay_slots = 0;
    for (int node = 0; node < comm->nodes; node++) {
        for (int rank = 0; rank < ranks; rank++) {
            if (nodes[rank] != node)
                continue;
            index_of[rank] = index;
            ranks_by_node[index++] = rank;
        }
        node_starts[node + 1] = index;
        int size = index - node_starts[node];
        int32_t relay_slots = size ? (int32_t)epf_div_up(members, size) : 0;
        network->most_relay_slots = (int32_t)epf_max(network->most_relay_slots, relay_slots);
        if (size > 1)
            network->most_shared_relay_slots =
                (int32_t)epf_max(network->most_shared_relay_slots, relay_slots);
    }
    epf_node_map *map = &network->map;
    *map = epf_node_map_at(network->tables, ranks, *map);
    map->node = nodes[comm->rank];
    map->node_size = epf_node_size(map, map->node);
    map->index = index_of[comm->rank];
    map->members = members;
    map->relay_slots = (int32_t)epf_div_up(members - map->index % map->node_size, map->node_size);
}

// Offsets in the network's memory, which begins with the dummy buffer.
typedef struct layout {
    int64_t out_headers, send_bodies, in_headers, recv_bodies;
    int64_t rounds, sizes, scratch, tables, end;
} layout;

static int64_t sizes_bytes(const epf_network *network, const epf_comm *comm) {
    return (int64_t)(comm->nodes + network->most_relay_slots) * EPF_BATCH_ROUNDS *
           (int64_t)sizeof(int32_t);
}

// The dummy buffer takes metadata and rows only during a low-latency send half, when no message is
// under way; and rounds run when their step's messages have been read. So the three share their
// memory.
static layout lay_out(const epf_network *network, const epf_comm *comm) {
    int64_t body_bytes = network->base_args.buffers.body_stride;
    int64_t used = comm->offsets.metadata[0];
    layout at = {.rounds = used};
    at.out_headers = epf_take(&used, comm->ranks, sizeof(epf_message_header));
    at.send_bodies = epf_take(&used, comm->ranks, body_bytes);
    at.in_headers = epf_take(&used, comm->ranks, sizeof(epf_message_header));
    at.recv_bodies = epf_take(&used, comm->ranks, body_bytes);
    used = epf_max(used, epf_max(comm->offsets.window,
                                 at.rounds + comm->offsets.arena - comm->offsets.window));
    at.sizes = epf_take(&used, 1, sizes_bytes(network, comm));
    at.scratch = epf_take(&used, 1, comm->row_bytes);
    at.tables = epf_take(&used, 1, sizeof network->tables);
    at.end = used;
    return at;
}

static epf_status init_memory(epf_network *network, layout at) {
    epf_group *group = network->group;
    EPF_TRY(
        epf_segment_create(epf_memory_kind_of(&group->device), (size_t)at.end, &network->segment));
    EPF_TRY(epf_segment_enable_access(network->segment));
    char *memory = network->segment->base;
    group->dummy_buffer = memory;
    group->network_bytes = at.end;
    epf_stage_args *args = &network->base_args;
    args->map = epf_node_map_at((int32_t *)(memory + at.tables), group->comm.ranks, network->map);
    args->async_error = &network->mirror->async_error;
    args->open_result = &network->mirror->open_result;
    args->scratch = memory + at.scratch;
    args->buffers = (epf_message_buffers){(epf_message_header *)(memory + at.out_headers),
                                          (epf_message_header *)(memory + at.in_headers),
                                          memory + at.send_bodies, memory + at.recv_bodies,
                                          args->buffers.body_stride};
    args->layout.memory = memory + at.rounds;
    args->layout.sizes = (int32_t *)(memory + at.sizes);
    args->layout.size_rounds = EPF_BATCH_ROUNDS;
    args->layout.channels = 1;
    args->outward = args->homeward = -1;
    EPF_TRY(epf_device_copy(&group->device, memory, NULL, sizeof(epf_state)));
    return epf_device_copy(&group->device, memory + at.tables, network->tables,
                           sizeof network->tables);
}

static epf_status begin(epf_group *group, epf_transport transport, const int32_t *nodes) {
    epf_comm *comm = &group->comm;
    epf_network *network = group->network = calloc(1, sizeof *network);
    if (!network)
        return epf_system_failure("allocating a group's network");
    network->group = group;
    group->network_transport = transport;
    network->local = group->backend;
    network->backend = EPF_IS_GPU(group->device.backend) ? &epf_cuda_network : &epf_cpu_network;
    EPF_TRY(epf_find_transport(transport, &network->ops));
    const epf_link_ops *link = network->ops->link;
    group->has_link = link;
    EPF_REQUIRE(!link || link->rounds || comm->window_bytes == 0,
                "window_bytes is %zu; the %s transport is for low latency, so it must be 0",
                group->config.window_bytes, epf_transport_name(transport));
    epf_build_node_map(network, comm, nodes);
    if (comm->window_bytes)
        epf_widen_window(comm, epf_least_network_window(network, comm));
    network->base_args.buffers.body_stride = epf_max_body_bytes(comm, group->config.invariant);
    EPF_TRY(epf_device_allocate(&group->device, EPF_MEMORY_MAPPED,
                                sizeof(epf_host_mirror) + (size_t)sizes_bytes(network, comm),
                                "a network", (void **)&network->mirror));
    network->ctx = (epf_transport_ctx){
        .rank = comm->rank,
        .ranks = comm->ranks,
        .device = group->config.device,
        .nodes = network->tables,
        .communicator = group->config.communicator,
        .memory_bytes =
            EPF_HAS_LINK(group) ? epf_link_segment_bytes(group) : lay_out(network, comm).end,
        .timeout_ns = &group->monitor->timeout_ns,
        .aborted = &group->monitor->aborted,
        .async_error = &network->mirror->async_error,
        .set_message = epf_set_message,
        .gather = epf_transport_gather,
        .pause = pause_between_polls,
        .count_wait = group->config.backend == EPF_BACKEND_CPU ? count_wait : NULL,
    };
    return EPF_OK;
}

epf_status epf_network_create(epf_bootstrap_session *session, epf_group *group,
                              epf_transport transport, const int32_t *nodes) {
    epf_status begun = begin(group, transport, nodes);
    EPF_TRY(epf_agree(session, begun));
    EPF_TRY(begun);
    epf_network *network = group->network;
    network->ctx.session = session;
    epf_status status = network->ops->open(&network->ctx, &network->state);
    network->ctx.session = NULL;
    network->exchange = *network->local;
    group->backend = &network->exchange;
    if (EPF_HAS_LINK(group)) {
        epf_link_set_steps(&network->exchange);
        EPF_TRY(session->transport_failed ? status : epf_agree(session, status));
        return epf_link_connect(session, group);
    }
    if (status == EPF_OK)
        status = init_memory(network, lay_out(network, &group->comm));
    epf_network_set_ll_steps(&network->exchange);
    epf_network_set_ht_steps(&network->exchange);
    return session->transport_failed ? status : epf_agree(session, status);
}

epf_status epf_network_start(epf_group *group) {
    return EPF_HAS_LINK(group) ? epf_link_start(group) : EPF_OK;
}

// ---- Reset and end ----

void epf_close_transport(epf_network *network) {
    if (network->state && !network->ops->close(network->state)) {
        network->segment_in_use = true;
        if (EPF_HAS_LINK(network->group))
            epf_link_keep_segment(network->group);
    }
    network->state = NULL;
}

epf_status epf_network_reset(epf_bootstrap_session *session, epf_network *network) {
    epf_async_error *async_error = &network->mirror->async_error;
    network->pending.open = network->under_way = false;
    network->batch = (epf_send_batch){0};
    if (!network->ops->reset)
        epf_close_transport(network);
    memset(async_error, 0, sizeof *async_error);
    network->ctx.session = session;
    epf_status status = network->state ? network->ops->reset(network->state)
                                       : network->ops->open(&network->ctx, &network->state);
    network->ctx.session = NULL;
    status = session->transport_failed ? status : epf_agree(session, status);
    if (status != EPF_OK)
        __atomic_store_n(&async_error->cause, EPF_ASYNC_ABORTED, __ATOMIC_RELEASE);
    return status;
}

void epf_network_destroy(epf_network *network) {
    if (!network)
        return;
    epf_close_transport(network);
    if (!network->segment_in_use)
        epf_segment_release(network->segment);
    epf_device_free(&network->group->device, EPF_MEMORY_MAPPED, network->mirror);
    free(network);
}
