// A network's life: its map of nodes, its memory and its transport.
#include "exchange/host_staged/network.h"

#include "comm/choice.h"
#include "group/parts.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

// A wait on the host spins, then yields its core to the rank that it may be waiting for, then naps.
#define SPINNING_NS 20000
#define YIELDING_NS (5 * EPF_NS_PER_MS)
#define NAP_NS 100000
#define ASKING_INTERVAL_NS (50 * EPF_NS_PER_MS)
// All ranks have just met when a transport opens or resets.
#define LEAST_MEETING_NS (10 * EPF_NS_PER_SECOND)

// ---- The site's callbacks ----

static epf_network *network_of(const epf_site *site) {
    return (epf_network *)site;
}

static epf_status gather(const epf_site *site, epf_status status, const void *mine, size_t bytes,
                         const void **all) {
    epf_network *network = network_of(site);
    epf_meeting *meeting = network->meeting;
    if (all)
        *all = meeting->gathered;
    status = bytes ? epf_gather(meeting, status, mine, bytes) : epf_agree(meeting, status);
    network->all_failed = status != EPF_OK;
    return status;
}

static bool is_aborted(epf_network *network, int64_t now) {
    const epf_group_config *config = &network->group->config;
    if (config->interrupted && now - network->asked_ns >= ASKING_INTERVAL_NS) {
        network->asked_ns = now;
        if (config->interrupted(config->interrupted_context))
            epf_group_abort(network->group);
    }
    return __atomic_load_n(network->site.aborted, __ATOMIC_RELAXED);
}

static epf_alarm_cause pause_between_looks(const epf_site *site, int64_t *began) {
    epf_network *network = network_of(site);
    int64_t now = network->paused_ns = epf_now_ns();
    if (!*began)
        *began = network->asked_ns = now;
    int64_t waited = now - *began;
    int64_t allowed = (int64_t)__atomic_load_n(site->timeout_ns, __ATOMIC_RELAXED);
    if (waited < SPINNING_NS)
        return EPF_ALARM_NONE;
    if (!network->meeting && is_aborted(network, now))
        return EPF_ALARM_ABORTED;
    if (waited >= (network->meeting ? epf_max(allowed, LEAST_MEETING_NS) : allowed))
        return EPF_ALARM_SILENCE;
    if (waited < YIELDING_NS)
        sched_yield();
    else
        epf_sleep_ns(NAP_NS);
    return EPF_ALARM_NONE;
}

static void count_wait(const epf_site *site, int peer, int64_t began) {
    const epf_network *network = network_of(site);
    if (network->meeting)
        return;
    epf_vigil *vigil = epf_vigil_of(&network->group->world, peer);
    int64_t uncounted = network->paused_ns - epf_max(began, (int64_t)vigil->counted_until);
    vigil->counted_until = (uint64_t)network->paused_ns;
    __atomic_fetch_add(&vigil->waited_ns, (uint64_t)uncounted, __ATOMIC_RELAXED);
}

// ---- Creation ----

static epf_node_map map_at(const int32_t *tables, int ranks, epf_node_map map) {
    map.node_of = tables;
    map.seat_of = map.node_of + ranks;
    map.seated = map.seat_of + ranks;
    map.first_seats = map.seated + ranks;
    return map;
}

static void draw_map(epf_network *network, const epf_world *world, const int32_t *nodes) {
    int ranks = world->ranks, seat = 0;
    int32_t *seat_of = network->tables + ranks, *seated = seat_of + ranks;
    int32_t *first_seats = seated + ranks;
    memcpy(network->tables, nodes, (size_t)ranks * sizeof *nodes);
    for (int node = 0; node < world->nodes; node++) {
        for (int rank = 0; rank < ranks; rank++) {
            if (nodes[rank] != node)
                continue;
            seat_of[rank] = seat;
            seated[seat++] = rank;
        }
        first_seats[node + 1] = seat;
        int size = seat - first_seats[node];
        int32_t slots = (int32_t)epf_div_up(ranks, size);
        network->most_slots = (int32_t)epf_max(network->most_slots, slots);
        if (size > 1)
            network->most_shared_slots = (int32_t)epf_max(network->most_shared_slots, slots);
    }
    epf_node_map *map = &network->map;
    *map = map_at(network->tables, ranks, *map);
    map->node = nodes[world->rank];
    map->node_size = epf_node_size(map, map->node);
    map->seat = seat_of[world->rank];
    map->slots = (int32_t)epf_div_up(ranks - map->seat % map->node_size, map->node_size);
}

// Offsets in the network's memory, which begins with the sink.
typedef struct layout {
    int64_t out_heads, outboxes, in_heads, inboxes, second_set;
    int64_t rounds, sizes, scratch, tables, end;
} layout;

static int64_t take(int64_t *used, int64_t bytes) {
    int64_t start = *used;
    *used += epf_round_up(bytes, EPF_ARENA_ALIGNMENT);
    return start;
}

static int64_t sizes_bytes(const epf_network *network, const epf_world *world) {
    return (int64_t)(world->nodes + network->most_slots) * EPF_BATCH_ROUNDS *
           (int64_t)sizeof(int32_t);
}

// The sink takes labels and rows only during a fast send half, when no letter is under way; and
// rounds run when their step's letters have been read. So the three share their memory, apart from
// inboxes that peers write unasked.
static layout lay_out(const epf_network *network, const epf_world *world) {
    int64_t heads = world->ranks * (int64_t)sizeof(epf_head);
    int64_t boxes = world->ranks * network->blank.post.box_bytes;
    int64_t used = world->at.labels[0];
    layout at = {.rounds = used};
    at.out_heads = take(&used, heads);
    at.outboxes = take(&used, boxes);
    if (network->ops->one_sided)
        used = epf_max(used, world->at.window);
    at.in_heads = take(&used, heads);
    at.inboxes = take(&used, boxes);
    if (network->ops->one_sided) {
        at.second_set = used - at.in_heads;
        used += at.second_set;
    }
    used = epf_max(used, epf_max(world->at.window, at.rounds + world->at.arena - world->at.window));
    at.sizes = take(&used, sizes_bytes(network, world));
    at.scratch = take(&used, world->row_bytes);
    at.tables = take(&used, sizeof network->tables);
    at.end = used;
    return at;
}

static epf_status furnish(epf_network *network, layout at) {
    const epf_group *group = network->group;
    const epf_platform *platform = epf_platform_of(group);
    if (!network->ops->memory)
        EPF_TRY(epf_segment_create(platform->memory, (size_t)at.end, &network->segment));
    if (network->segment)
        EPF_TRY(epf_segment_reach(network->segment));
    char *memory = network->segment ? network->segment->base : network->ops->memory(network->state);
    network->sink = memory;
    epf_job *job = &network->blank;
    job->map = map_at((int32_t *)(memory + at.tables), group->world.ranks, network->map);
    job->alarm = &network->desk->alarm;
    job->verdict = &network->desk->verdict;
    job->scratch = memory + at.scratch;
    job->post = (epf_post){(epf_head *)(memory + at.out_heads),
                           (epf_head *)(memory + at.in_heads),
                           memory + at.outboxes,
                           memory + at.inboxes,
                           job->post.box_bytes,
                           at.second_set};
    job->way.memory = memory + at.rounds;
    job->way.sizes = (int32_t *)(memory + at.sizes);
    job->outward = job->homeward = -1;
    EPF_TRY(platform->copy(memory, NULL, sizeof(epf_state)));
    return platform->copy(memory + at.tables, network->tables, sizeof network->tables);
}

static epf_status begin(epf_group *group, epf_transport transport, const int32_t *nodes) {
    epf_world *world = &group->world;
    epf_network *network = group->network = calloc(1, sizeof *network);
    if (!network)
        return epf_system_failure("allocating a group's network");
    network->group = group;
    network->transport = transport;
    network->local = group->backend;
    network->backend = epf_platform_of(group)->network;
    EPF_TRY(epf_find_transport(transport, &network->ops));
    EPF_REQUIRE(!network->ops->one_sided || world->window_bytes == 0,
                "window_bytes is %zu; the %s transport is for low latency, so it must be 0",
                group->config.window_bytes, epf_transport_name(transport));
    draw_map(network, world, nodes);
    if (world->window_bytes)
        epf_widen_window(world, epf_least_network_window(network, world));
    network->blank.post.box_bytes = epf_letter_bytes(world, group->config.invariant);
    EPF_TRY(network->backend->share(sizeof(epf_desk) + (size_t)sizes_bytes(network, world),
                                    (void **)&network->desk));
    network->site = (epf_site){
        .rank = world->rank,
        .ranks = world->ranks,
        .device = group->config.device,
        .nodes = network->tables,
        .communicator = group->config.communicator,
        .memory_bytes = lay_out(network, world).end,
        .timeout_ns = &group->watch->timeout_ns,
        .aborted = &group->watch->aborted,
        .alarm = &network->desk->alarm,
        .set_message = epf_set_message,
        .gather = gather,
        .pause = pause_between_looks,
        .count_wait = group->config.backend == EPF_BACKEND_CPU ? count_wait : NULL,
    };
    return EPF_OK;
}

epf_status epf_network_create(epf_meeting *meeting, epf_group *group, epf_transport transport,
                              const int32_t *nodes) {
    epf_status begun = begin(group, transport, nodes);
    EPF_TRY(epf_agree(meeting, begun));
    EPF_TRY(begun);
    epf_network *network = group->network;
    network->meeting = meeting;
    epf_status status = network->ops->open(&network->site, &network->state);
    network->meeting = NULL;
    if (status == EPF_OK)
        status = furnish(network, lay_out(network, &group->world));
    group->backend = &epf_network_exchange;
    return network->all_failed ? status : epf_agree(meeting, status);
}

// ---- Reset and end ----

static void close_transport(epf_network *network) {
    if (network->state && !network->ops->close(network->state))
        network->segment_in_use = true;
    network->state = NULL;
}

epf_status epf_network_reset(epf_meeting *meeting, epf_network *network) {
    epf_alarm *alarm = &network->desk->alarm;
    network->posting.open = network->under_way = network->all_failed = false;
    network->shipment = (epf_shipment){0};
    if (!network->ops->reset)
        close_transport(network);
    memset(alarm, 0, sizeof *alarm);
    network->meeting = meeting;
    epf_status status = network->state ? network->ops->reset(network->state)
                                       : network->ops->open(&network->site, &network->state);
    network->meeting = NULL;
    status = network->all_failed ? status : epf_agree(meeting, status);
    if (status != EPF_OK)
        __atomic_store_n(&alarm->cause, EPF_ALARM_ABORTED, __ATOMIC_RELEASE);
    return status;
}

void epf_network_destroy(epf_network *network) {
    if (!network)
        return;
    close_transport(network);
    if (!network->segment_in_use)
        epf_segment_release(network->segment);
    if (network->desk)
        network->backend->unshare(network->desk);
    free(network);
}
