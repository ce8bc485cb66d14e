// The link's part of the segment. It lies there so that one registration covers all that the
// network reads and writes.
#include "exchange/gpu/launch.h"
#include "exchange/gpu_initiated/backend.h"
#include "group/parts.h"
#include "group/recovery.h"

#include <stdlib.h>

// Offsets in the segment. A reset zeroes all from `ended_blocks` up to `net`.
typedef struct layout {
    int64_t ended_blocks, peers, arrived, acquired;
    int64_t net, indices, tables, headers, send_rows[2][2], rounds, end;
    int32_t combine_tokens;
} layout;

// Every source could send all its tokens here, but a rank gets M x K on average. Twice that is sent
// without a wait, and any more in batches, of which each block must have room for one.
static int32_t combine_tokens(const epf_group *group) {
    const epf_comm *comm = &group->comm;
    int64_t sms =
        group->config.sms ? epf_min(group->config.sms, group->device_sms) : group->device_sms;
    int64_t usual = INT64_C(2) * comm->max_tokens * comm->max_topk;
    return (int32_t)epf_min(epf_max(usual, sms * EPF_BLOCK_WARPS), epf_dispatch_slots(comm));
}

static layout lay_out(const epf_group *group) {
    const epf_comm *comm = &group->comm;
    int64_t ranks = comm->ranks, used = comm->offsets.end;
    int64_t counts = comm->window_bytes ? INT64_C(2) * EPF_MAX_CHANNELS * ranks : 0;
    layout at = {.combine_tokens = combine_tokens(group)};
    at.ended_blocks = epf_take(&used, 1, sizeof(uint32_t));
    at.peers = epf_take(&used, ranks, sizeof(epf_link_peer));
    at.arrived = epf_take(&used, counts, sizeof(uint64_t));
    at.acquired = epf_take(&used, counts, sizeof(uint64_t));
    at.net = epf_take(&used, EPF_NET_BYTES + ranks * EPF_NET_RANK_BYTES, 1);
    at.indices = epf_take(&used, ranks, sizeof(int32_t));
    at.tables = epf_take(&used, 1, sizeof group->network->tables);
    at.headers = epf_take(&used, comm->offsets.dispatch_rows[0], 1);
    const int64_t slots[] = {[EPF_STEP_LL_DISPATCH] = (int64_t)comm->max_tokens * comm->max_topk,
                             [EPF_STEP_LL_COMBINE] =
                                 (int64_t)at.combine_tokens *
                                 (group->config.invariant ? comm->max_topk : 1)};
    for (int kind = 0; kind < 2; kind++)
        for (int parity = 0; parity < 2; parity++)
            at.send_rows[kind][parity] = epf_take(&used, slots[kind], comm->row_bytes);
    at.rounds = epf_take(&used, comm->window_bytes, 1);
    at.end = used;
    return at;
}

int64_t epf_link_segment_bytes(const epf_group *group) {
    return lay_out(group).end;
}

// ---- Segments that are the transport's own ----

static epf_status create_nothing(epf_segment *segment) {
    (void)segment;
    return EPF_OK;
}

static void destroy_nothing(epf_segment *segment) {
    (void)segment;
}

// A rank of this node that the transport has not mapped takes puts like any other.
static epf_status borrow_segments(epf_group *group) {
    static const epf_memory_kind borrowed = {.create = create_nothing, .destroy = destroy_nothing};
    const epf_network *network = group->network;
    int ranks = group->comm.ranks;
    epf_peer_memory *memory = calloc(1, sizeof *memory + (size_t)ranks * sizeof(epf_segment *));
    group->memory = memory;
    if (!memory)
        return epf_system_failure("allocating the table of peers");
    memory->ranks = ranks;
    for (int rank = 0; rank < ranks; rank++) {
        char *base = network->ops->link->segment_of(network->state, rank);
        if (!base || epf_is_internode(&network->map, rank))
            continue;
        EPF_TRY(epf_segment_create(&borrowed, (size_t)network->ctx.memory_bytes,
                                   &memory->segments[rank]));
        memory->segments[rank]->base = base;
    }
    return EPF_OK;
}

// ---- Connecting ----

static epf_status load_kernels(const epf_link_ops *ops) {
    epf_status status = ops->steps->preload();
    if (status == EPF_OK && ops->rounds)
        status = ops->rounds->preload();
    return status == EPF_OK ? EPF_OK
                            : EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                                       "the transport's kernels do not load; it must be built for "
                                       "this GPU's generation: %s",
                                       ops->steps->last_error());
}

static void place_link(epf_group *group, char *segment) {
    epf_network *network = group->network;
    const epf_comm *comm = &group->comm;
    layout at = lay_out(group);
    epf_link *link = &network->link;
    *link = (epf_link){.combine_tokens = at.combine_tokens,
                       .headers = segment + at.headers,
                       .net = segment + at.net,
                       .indices = (int32_t *)(segment + at.indices),
                       .peers = (epf_link_peer *)(segment + at.peers),
                       .ended_blocks = (uint32_t *)(segment + at.ended_blocks),
                       .arrived = (uint64_t *)(segment + at.arrived),
                       .acquired = (uint64_t *)(segment + at.acquired)};
    for (int kind = 0; kind < 2; kind++)
        for (int parity = 0; parity < 2; parity++)
            link->send_rows[kind][parity] = segment + at.send_rows[kind][parity];
    // The receive halves write only `finished` there, which the next send half tells again.
    group->dummy_buffer = link->headers;
    group->network_bytes = at.end - comm->offsets.end;
    network->base_args.layout =
        (epf_round_layout){.memory = segment + at.rounds, .size_rounds = 1, .channels = 1};
}

static epf_status upload_tables(epf_group *group, char *segment) {
    epf_network *network = group->network;
    int ranks = group->comm.ranks;
    layout at = lay_out(group);
    int32_t indices[EPF_MAX_RANKS];
    for (int rank = 0, index = 0; rank < ranks; rank++)
        indices[rank] = network->map.node_of[rank] < 0 ? -1 : index++;
    network->base_args.map = epf_node_map_at((int32_t *)(segment + at.tables), ranks, network->map);
    EPF_TRY(epf_device_copy(&group->device, segment + at.indices, indices,
                            (size_t)ranks * sizeof *indices));
    return epf_device_copy(&group->device, segment + at.tables, network->tables,
                           sizeof network->tables);
}

// After a call of the transport's during which it could gather.
static epf_status agree_after(epf_network *network, epf_status status) {
    epf_bootstrap_session *session = network->ctx.session;
    network->ctx.session = NULL;
    return session->transport_failed ? status : epf_agree(session, status);
}

epf_status epf_link_attach(epf_bootstrap_session *session, epf_group *group, char *segment) {
    epf_network *network = group->network;
    epf_link *link = &network->link;
    EPF_TRY(epf_agree(session, upload_tables(group, segment)));
    if (!network->state)
        return EPF_OK;
    network->ctx.session = session;
    return agree_after(
        network, network->ops->link->attach(network->state, segment, link->net, &link->traits));
}

epf_status epf_link_connect(epf_bootstrap_session *session, epf_group *group) {
    epf_network *network = group->network;
    const epf_link_ops *ops = network->ops->link;
    EPF_TRY(epf_agree(session, load_kernels(ops)));
    if (ops->segment_of)
        EPF_TRY(epf_agree(session, borrow_segments(group)));
    else
        EPF_TRY(epf_peer_memory_create(session, epf_memory_kind_of(&group->device),
                                       network->ctx.nodes, (size_t)network->ctx.memory_bytes,
                                       (int64_t)group->monitor->timeout_ns, &group->memory));
    char *segment = group->memory->segments[group->comm.rank]->base;
    place_link(group, segment);
    return epf_link_attach(session, group, segment);
}

// Finding a segment takes a reference.
void epf_link_keep_segment(const epf_group *group) {
    const epf_segment *own = group->memory ? group->memory->segments[group->comm.rank] : NULL;
    if (own)
        (void)epf_segment_find(own->name.key);
    // After a mask, the transport knows the segment by the first one's address.
    if (group->recovery && group->recovery->first_segment)
        (void)epf_segment_find(group->recovery->first_segment->name.key);
}

// ---- Masking. The link keeps its addresses, which graphs hold. ----

// A masked rank could still write to memory that the transport owns.
bool epf_link_can_shrink(const epf_group *group) {
    return !group->network->ops->link->segment_of;
}

bool epf_link_has_member(const epf_group *group, int rank) {
    return group->network->map.node_of[rank] >= 0;
}

epf_status epf_link_shrink(epf_bootstrap_session *session, epf_group *group, const bool *absent,
                           const int32_t **nodes, int64_t *segment_bytes) {
    epf_network *network = group->network;
    epf_transport_ctx *ctx = &network->ctx;
    epf_close_transport(network);
    int32_t by_rank[EPF_MAX_RANKS];
    for (int rank = 0, member = 0; rank < group->comm.ranks; rank++) {
        by_rank[rank] = absent[rank] ? -1 : network->map.node_of[rank];
        if (!absent[rank])
            network->member_nodes[member++] = by_rank[rank];
    }
    epf_build_node_map(network, &group->comm, by_rank);
    ctx->rank = session->bootstrap.rank;
    ctx->ranks = session->bootstrap.ranks;
    *nodes = ctx->nodes = network->member_nodes;
    *segment_bytes = ctx->memory_bytes;
    if (network->map.node_size == network->map.members)
        return EPF_OK; // Nothing is put any more.
    // The rank's work has been cut short, and the transport's own waits must not be.
    __atomic_store_n(&group->monitor->aborted, 0, __ATOMIC_RELAXED);
    ctx->session = session;
    return agree_after(network, network->ops->open(ctx, &network->state));
}

epf_status epf_link_start(epf_group *group) {
    epf_network *network = group->network;
    const epf_link *link = &network->link;
    network->refused_steps = 0;
    EPF_TRY(epf_device_copy(&group->device, &epf_own_state(&group->comm)->put_headers,
                            &link->headers, sizeof link->headers));
    return epf_device_copy(&group->device, link->ended_blocks, NULL,
                           (size_t)((char *)link->net - (char *)link->ended_blocks));
}
