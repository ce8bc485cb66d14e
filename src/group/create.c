// A group's creation and end. Whatever fails on one rank is agreed on by all before they go on.
#include "core/backend.h"
#include "group/recovery.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PARTING_TIMEOUT_NS EPF_NS_PER_SECOND

typedef struct version {
    char text[16];
} version;

typedef struct card {
    epf_group_config config;
    uint64_t id;
    uint64_t first_step;
    int32_t device_sms;
    epf_host host;
} card;

// A group in the making.
typedef struct draft {
    epf_group *group;
    bool entered;
    int previous_device;
} draft;

static epf_status begin(draft *work, const epf_bootstrap *bootstrap, const epf_group_config *config,
                        epf_group **result) {
    EPF_REQUIRE(result, "group is NULL");
    epf_group *group = calloc(1, sizeof *group);
    if (!group)
        return epf_system_failure("allocating a group");
    work->group = group;
    EPF_TRY(
        epf_read_config(config, bootstrap->rank, bootstrap->ranks, &group->config, &group->world));
    EPF_TRY(epf_require_backend(group->config.backend));
    EPF_TRY(epf_transport_load(group->config.transport));
    EPF_TRY(epf_random_id(&group->id));
    const epf_platform *platform = epf_platform_of(group);
    group->backend = platform->exchange;
    EPF_TRY(platform->enter(group, &work->previous_device));
    work->entered = true;
    EPF_TRY(platform->open(group));
    return epf_group_set_timeout(group, group->config.timeout_seconds);
}

// Comes before anything whose size could differ between versions.
static epf_status require_same_version(epf_meeting *meeting, epf_status status) {
    const version *versions = meeting->gathered;
    EPF_TRY(epf_gather(meeting, status, &(version){EPF_VERSION_TEXT}, sizeof(version)));
    for (int rank = 1; rank < meeting->bootstrap.ranks; rank++)
        if (memcmp(&versions[rank], versions, sizeof(version)) != 0)
            return EPF_FAIL(EPF_ERROR_MISMATCH, "epflow is %.16s on rank %d, but %.16s on rank 0",
                            versions[rank].text, rank, versions[0].text);
    return EPF_OK;
}

static bool share_a_node(const card *one, const card *other) {
    return one->config.node == other->config.node &&
           (one->config.node || epf_is_same_host(&one->host, &other->host));
}

static int32_t number_nodes(const card *cards, int ranks, int32_t *nodes) {
    int32_t count = 0;
    for (int rank = 0; rank < ranks; rank++) {
        int lowest = 0;
        while (!share_a_node(&cards[lowest], &cards[rank]))
            lowest++;
        nodes[rank] = lowest == rank ? count++ : nodes[lowest];
    }
    return count;
}

static epf_transport choose_transport(const card *cards, int ranks) {
    const epf_group_config *config = &cards[0].config;
    if (config->transport != EPF_TRANSPORT_AUTO)
        return config->transport;
    for (int rank = 1; rank < ranks; rank++)
        if (!epf_is_same_host(&cards[0].host, &cards[rank].host))
            return config->backend == EPF_BACKEND_CUDA ? EPF_TRANSPORT_NCCL : EPF_TRANSPORT_MPI;
    return EPF_TRANSPORT_PEER_MEMORY;
}

static epf_status compare_cards(epf_meeting *meeting, epf_group *group, epf_cluster *where) {
    card mine;
    memset(&mine, 0, sizeof mine);
    mine.config = group->config;
    mine.id = group->id;
    mine.first_step = where->first_step;
    mine.device_sms = group->device_sms;
    EPF_TRY(epf_gather(meeting, epf_identify_host(&mine.host), &mine, sizeof mine));

    // Ranks that rejoin have taken steps, and a replacement takes its id and step from them.
    const card *cards = meeting->gathered, *eldest = cards;
    for (int rank = 0; rank < group->world.ranks; rank++) {
        EPF_TRY(epf_require_same_config(&cards[0].config, &cards[rank].config, rank));
        group->device_sms = (int32_t)epf_min(group->device_sms, cards[rank].device_sms);
        eldest = cards[rank].first_step > eldest->first_step ? &cards[rank] : eldest;
    }
    group->id = eldest->id;
    where->first_step = eldest->first_step;
    group->world.nodes = number_nodes(cards, group->world.ranks, where->nodes);
    where->transport = choose_transport(cards, group->world.ranks);
    return EPF_OK;
}

static epf_status furnish(epf_group *group, const epf_cluster *where) {
    const int32_t *nodes = where->nodes;
    const epf_platform *platform = epf_platform_of(group);
    epf_world *world = &group->world;
    size_t ranks = (size_t)world->ranks;
    char *peers[EPF_MAX_RANKS];
    for (size_t rank = 0; rank < ranks; rank++) {
        const epf_segment *segment = group->memory->segments[rank];
        peers[rank] = segment ? segment->base : group->network->sink;
    }
    world->segment = group->memory->segments[world->rank]->base;
    EPF_TRY(platform->copy(world->segment + world->at.nodes, nodes, ranks * sizeof *nodes));
    EPF_TRY(platform->copy(world->segment + world->at.peers, peers, ranks * sizeof *peers));
    EPF_TRY(epf_group_start_at(group, where->first_step));
    return epf_arena_create(world->segment + world->at.arena, world->at.end - world->at.arena,
                            &group->arena);
}

static epf_status connect_ranks(epf_meeting *meeting, epf_group *group, const epf_cluster *where) {
    if (where->transport != EPF_TRANSPORT_PEER_MEMORY && group->world.nodes > 1)
        EPF_TRY(epf_network_create(meeting, group, where->transport, where->nodes));
    return epf_node_memory_create(meeting, epf_platform_of(group)->memory,
                                  group->network ? where->nodes : NULL, (size_t)group->world.at.end,
                                  (int64_t)group->watch->timeout_ns, &group->memory);
}

// GPUs of one host that turn out to have no access to each other become a node each.
static epf_status fall_back(epf_meeting *meeting, epf_group *group, epf_cluster *where,
                            epf_status failure) {
    char reason[EPF_MESSAGE_BYTES];
    memcpy(reason, epf_last_error(), sizeof reason);
    bool lacking = false;
    EPF_TRY(epf_gather(meeting, EPF_OK, &failure, sizeof failure));
    for (int rank = 0; rank < group->world.ranks; rank++) {
        lacking |= ((const epf_status *)meeting->gathered)[rank] == EPF_ERROR_UNAVAILABLE;
        where->nodes[rank] = rank;
    }
    if (!lacking)
        return EPF_FAIL(failure, "%s", reason);
    epf_peer_memory_destroy(group->memory);
    group->memory = NULL;
    group->world.nodes = group->world.ranks;
    where->transport = EPF_TRANSPORT_NCCL;
    epf_status status = connect_ranks(meeting, group, where);
    return status == EPF_OK ? status : EPF_FAIL(status, "%.200s; and %s", reason, epf_last_error());
}

epf_status epf_group_meet(epf_meeting *meeting, epf_status status, epf_group *group,
                          epf_cluster *where) {
    epf_status agreed = require_same_version(meeting, status);
    if (status != EPF_OK || agreed != EPF_OK)
        return agreed != EPF_OK ? agreed : status;
    const epf_group_config *config = &group->config;
    EPF_TRY(compare_cards(meeting, group, where));
    status = connect_ranks(meeting, group, where);
    if (status != EPF_OK && !meeting->broken && config->backend == EPF_BACKEND_CUDA &&
        config->transport == EPF_TRANSPORT_AUTO && where->transport == EPF_TRANSPORT_PEER_MEMORY &&
        group->world.ranks > 1)
        status = fall_back(meeting, group, where, status);
    EPF_TRY(status);
    group->node = where->nodes[group->world.rank];
    return epf_recovery_create(meeting, group);
}

void epf_group_part(epf_group *group) {
    epf_network_destroy(group->network);
    epf_recovery_destroy(group->recovery);
    epf_peer_memory_destroy(group->memory);
}

static void release(epf_group *group) {
    epf_group_part(group);
    epf_arena_destroy(group->arena);
    epf_platform_of(group)->close(group);
}

epf_status epf_group_create(const epf_group_config *config, const epf_bootstrap *bootstrap,
                            epf_group **group) {
    epf_meeting meeting;
    draft work = {0};
    if (group)
        *group = NULL;
    EPF_TRY(epf_meeting_open(&meeting, bootstrap, "create the group"));
    epf_status begun = begin(&work, &meeting.bootstrap, config, group);
    epf_cluster where = {.first_step = EPF_STEP_MARGIN};
    epf_status status = epf_group_meet(&meeting, begun, work.group, &where);
    // No rank returns, and starts to write flags, before all have cleared theirs.
    if (status == EPF_OK)
        status = epf_agree(&meeting, furnish(work.group, &where));
    epf_meeting_close(&meeting);

    if (work.entered && status != EPF_OK)
        release(work.group);
    if (work.entered)
        epf_platform_of(work.group)->leave(work.group, work.previous_device);
    if (status == EPF_OK)
        work.group->process = getpid();
    if (group && status == EPF_OK)
        *group = work.group;
    else
        free(work.group);
    return status;
}

void epf_group_destroy(epf_group *group) {
    // A forked child has neither the parent's threads nor its CUDA context, and shares its sockets.
    if (!group || group->process != getpid())
        return;
    // Cleaning up after a failure must not replace that failure's message.
    char message[EPF_MESSAGE_BYTES];
    memcpy(message, epf_last_error(), sizeof message);

    const epf_platform *platform = epf_platform_of(group);
    uint64_t *timeout_ns = &group->watch->timeout_ns;
    if (__atomic_load_n(timeout_ns, __ATOMIC_RELAXED) > PARTING_TIMEOUT_NS)
        __atomic_store_n(timeout_ns, PARTING_TIMEOUT_NS, __ATOMIC_RELAXED);
    int previous_device = 0;
    bool entered = platform->enter(group, &previous_device) == EPF_OK;
    if (entered)
        (void)platform->drain();
    release(group);
    if (entered)
        platform->leave(group, previous_device);
    free(group);
    epf_set_message("%s", message);
}
