// A group's creation and end. Whatever fails on one rank is agreed on by all before they go on.
#include "group/recovery.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SHUTDOWN_TIMEOUT_NS EPF_NS_PER_SECOND

typedef struct version {
    char text[16];
} version;

typedef struct peer_info {
    epf_group_config config;
    uint64_t id;
    uint64_t first_step;
    int32_t device_sms;
    epf_host host;
    char gpu_uuid[EPF_GPU_UUID_BYTES];
} peer_info;

static epf_status open_device(epf_group *group) {
    EPF_TRY(epf_device_allocate(&group->device, EPF_MEMORY_MAPPED, sizeof *group->monitor,
                                "a group", (void **)&group->monitor));
    group->comm.monitor = group->monitor;
    group->device_sms = 1;
    if (EPF_IS_GPU(group->device.backend))
        EPF_TRY(epf_layer_gpu_preload());
    EPF_TRY(epf_exchange_init(group));
    if (!EPF_IS_GPU(group->device.backend))
        return EPF_OK;
    return epf_gpu_get_attribute(EPF_GPU_SMS, &group->device_sms);
}

static epf_status begin(epf_group **made, epf_device_scope *scope, const epf_bootstrap *bootstrap,
                        const epf_group_config *config, epf_group **result) {
    EPF_REQUIRE(result, "group is NULL");
    epf_group *group = *made = calloc(1, sizeof *group);
    if (!group)
        return epf_system_failure("allocating a group");
    EPF_TRY(
        epf_read_config(config, bootstrap->rank, bootstrap->ranks, &group->config, &group->comm));
    EPF_TRY(epf_require_backend(group->config.backend));
    EPF_TRY(epf_transport_load(group->config.transport));
    EPF_TRY(epf_random_id(&group->id));
    group->device = (epf_device){.backend = group->config.backend, .index = group->config.device};
    EPF_TRY(epf_require_device(&group->device));
    EPF_TRY(epf_device_enter(&group->device, scope));
    EPF_TRY(open_device(group));
    return epf_group_set_timeout(group, group->config.timeout_seconds);
}

// Comes before anything whose size could differ between versions.
static epf_status require_same_version(epf_bootstrap_session *session, epf_status status) {
    const version *versions = session->gathered;
    EPF_TRY(epf_gather(session, status, &(version){EPF_VERSION_TEXT}, sizeof(version)));
    for (int rank = 1; rank < session->bootstrap.ranks; rank++)
        if (memcmp(&versions[rank], versions, sizeof(version)) != 0)
            return EPF_FAIL(EPF_ERROR_MISMATCH, "epflow is %.16s on rank %d, but %.16s on rank 0",
                            versions[rank].text, rank, versions[0].text);
    return EPF_OK;
}

static bool share_a_node(const peer_info *one, const peer_info *other) {
    return one->config.node == other->config.node &&
           (one->config.node || epf_is_same_host(&one->host, &other->host));
}

static int32_t number_nodes(const peer_info *infos, int ranks, int32_t *nodes) {
    int32_t count = 0;
    for (int rank = 0; rank < ranks; rank++) {
        int lowest = 0;
        while (!share_a_node(&infos[lowest], &infos[rank]))
            lowest++;
        nodes[rank] = lowest == rank ? count++ : nodes[lowest];
    }
    return count;
}

static epf_transport choose_transport(const peer_info *infos, int ranks) {
    const epf_group_config *config = &infos[0].config;
    if (config->transport != EPF_TRANSPORT_AUTO)
        return config->transport;
    bool one_host = true, has_communicator = false;
    for (int rank = 0; rank < ranks; rank++) {
        one_host &= epf_is_same_host(&infos[0].host, &infos[rank].host);
        has_communicator |= infos[rank].config.communicator != NULL;
    }
    if (one_host)
        return EPF_TRANSPORT_PEER_MEMORY;
    if (config->backend != EPF_BACKEND_CUDA)
        return EPF_TRANSPORT_MPI;
    return has_communicator || EPF_WITH_HIP ? EPF_TRANSPORT_NCCL : EPF_TRANSPORT_NCCL_GIN;
}

static epf_status identify_place(const epf_group *group, peer_info *mine) {
    if (EPF_IS_GPU(group->device.backend)) {
        epf_gpu_info gpu;
        EPF_TRY(epf_gpu_describe(group->device.index, &gpu));
        memcpy(mine->gpu_uuid, gpu.uuid, sizeof gpu.uuid);
    }
    return epf_identify_host(&mine->host);
}

// Hosts are not compared, since containers that share a GPU look like different ones.
static bool any_share_a_gpu(const peer_info *infos, int ranks) {
    for (int rank = 1; rank < ranks && infos[0].config.backend != EPF_BACKEND_CPU; rank++)
        for (int other = 0; other < rank; other++)
            if (memcmp(infos[rank].gpu_uuid, infos[other].gpu_uuid, EPF_GPU_UUID_BYTES) == 0)
                return true;
    return false;
}

static epf_status compare_peer_infos(epf_bootstrap_session *session, epf_group *group,
                                     epf_topology *topology) {
    peer_info mine;
    memset(&mine, 0, sizeof mine);
    mine.config = group->config;
    mine.id = group->id;
    mine.first_step = topology->first_step;
    mine.device_sms = group->device_sms;
    EPF_TRY(epf_gather(session, identify_place(group, &mine), &mine, sizeof mine));

    // Ranks that rejoin have taken steps, and a replacement takes its id and step from them.
    const peer_info *infos = session->gathered, *latest = infos;
    for (int rank = 0; rank < group->comm.ranks; rank++) {
        EPF_TRY(epf_require_same_config(&infos[0].config, &infos[rank].config, rank));
        group->device_sms = (int32_t)epf_min(group->device_sms, infos[rank].device_sms);
        latest = infos[rank].first_step > latest->first_step ? &infos[rank] : latest;
    }
    group->id = latest->id;
    group->shares_gpu = any_share_a_gpu(infos, group->comm.ranks);
    topology->first_step = latest->first_step;
    group->comm.nodes = number_nodes(infos, group->comm.ranks, topology->nodes);
    topology->transport = choose_transport(infos, group->comm.ranks);
    return EPF_OK;
}

static epf_status init_segment(epf_group *group, const epf_topology *topology) {
    const int32_t *nodes = topology->nodes;
    epf_comm *comm = &group->comm;
    size_t ranks = (size_t)comm->ranks;
    char *peers[EPF_MAX_RANKS];
    for (size_t rank = 0; rank < ranks; rank++) {
        const epf_segment *segment = group->memory->segments[rank];
        peers[rank] = segment ? segment->base : group->dummy_buffer;
    }
    comm->segment = group->memory->segments[comm->rank]->base;
    EPF_TRY(epf_device_copy(&group->device, comm->segment + comm->offsets.nodes, nodes,
                            ranks * sizeof *nodes));
    EPF_TRY(epf_device_copy(&group->device, comm->segment + comm->offsets.peers, peers,
                            ranks * sizeof *peers));
    EPF_TRY(epf_group_start_at(group, topology->first_step));
    return epf_arena_create(comm->segment + comm->offsets.arena,
                            comm->offsets.end - comm->offsets.arena, &group->arena);
}

typedef struct connection {
    epf_bootstrap_session *session;
    epf_group *group;
    epf_topology *topology;
    const epf_exchange_backend *local; // the group's back end before a network wraps it
} connection;

static void disconnect_nodes(const connection *work) {
    epf_group *group = work->group;
    epf_network_destroy(group->network);
    epf_peer_memory_destroy(group->memory);
    group->network = NULL;
    group->memory = NULL;
    group->has_link = false;
    group->backend = work->local;
}

// Unless it was asked for, GIN gives way to send and receive, whatever it lacks. All ranks have
// agreed on its failure.
static epf_status connect_nodes(const connection *work) {
    epf_topology *topology = work->topology;
    epf_group *group = work->group;
    if (topology->transport == EPF_TRANSPORT_PEER_MEMORY || group->comm.nodes == 1)
        return EPF_OK;
    epf_status status =
        epf_network_create(work->session, group, topology->transport, topology->nodes);
    if (status == EPF_OK || work->session->broken ||
        topology->transport != EPF_TRANSPORT_NCCL_GIN ||
        group->config.transport != EPF_TRANSPORT_AUTO)
        return status;
    disconnect_nodes(work);
    work->session->transport_failed = false;
    topology->transport = EPF_TRANSPORT_NCCL;
    return epf_network_create(work->session, group, topology->transport, topology->nodes);
}

static epf_status share_memory(const connection *work) {
    epf_group *group = work->group;
    if (group->has_link)
        return EPF_OK;
    return epf_peer_memory_create(work->session, epf_memory_kind_of(&group->device),
                                  group->network ? work->topology->nodes : NULL,
                                  (size_t)group->comm.offsets.end,
                                  (int64_t)group->monitor->timeout_ns, &group->memory);
}

static bool can_fall_back(const epf_group *group) {
    const epf_group_config *config = &group->config;
    bool shares = group->network ? group->comm.nodes < group->comm.ranks : group->comm.ranks > 1;
    return shares && config->backend == EPF_BACKEND_CUDA &&
           (config->transport == EPF_TRANSPORT_AUTO || config->transport == EPF_TRANSPORT_NCCL);
}

// If GPUs of any node turn out to have no access to each other, every rank becomes a node.
static epf_status fall_back(void *context) {
    const connection *work = context;
    epf_group *group = work->group;
    disconnect_nodes(work);
    group->comm.nodes = group->comm.ranks;
    for (int rank = 0; rank < group->comm.ranks; rank++)
        work->topology->nodes[rank] = rank;
    work->topology->transport = EPF_TRANSPORT_NCCL;
    EPF_TRY(connect_nodes(work));
    return share_memory(work);
}

epf_status epf_group_connect(epf_bootstrap_session *session, epf_status status, epf_group *group,
                             epf_topology *topology) {
    epf_status agreed = require_same_version(session, status);
    if (status != EPF_OK || agreed != EPF_OK)
        return agreed != EPF_OK ? agreed : status;
    connection work = {session, group, topology, group->backend};
    EPF_TRY(compare_peer_infos(session, group, topology));
    EPF_TRY(connect_nodes(&work));
    status = share_memory(&work);
    if (status != EPF_OK && can_fall_back(group))
        status = epf_peer_memory_replace(session, status, fall_back, &work);
    EPF_TRY(status);
    group->node = topology->nodes[group->comm.rank];
    return epf_recovery_create(session, group, topology->nodes);
}

void epf_group_disconnect(epf_group *group) {
    epf_network_destroy(group->network);
    epf_recovery_destroy(group->recovery);
    epf_peer_memory_destroy(group->memory);
}

static void release(epf_group *group) {
    epf_group_disconnect(group);
    epf_arena_destroy(group->arena);
    free(group->calls);
    epf_device_free(&group->device, EPF_MEMORY_MAPPED, group->monitor);
}

epf_status epf_group_create(const epf_group_config *config, const epf_bootstrap *bootstrap,
                            epf_group **group) {
    epf_bootstrap_session session;
    epf_group *made = NULL;
    epf_device_scope scope = {0};
    if (group)
        *group = NULL;
    EPF_TRY(epf_session_open(&session, bootstrap, "create the group"));
    epf_status begun = begin(&made, &scope, &session.bootstrap, config, group);
    epf_topology topology = {.first_step = EPF_STEP_MARGIN};
    epf_status status = epf_group_connect(&session, begun, made, &topology);
    // No rank returns, and starts to write flags, before all have cleared theirs.
    if (status == EPF_OK)
        status = epf_agree(&session, init_segment(made, &topology));
    epf_session_close(&session);

    if (scope.device && status != EPF_OK)
        release(made);
    if (scope.device)
        epf_device_leave(&scope, EPF_OK);
    if (status == EPF_OK)
        made->process = getpid();
    if (group && status == EPF_OK)
        *group = made;
    else
        free(made);
    return status;
}

void epf_group_destroy(epf_group *group) {
    // A forked child has neither the parent's threads nor its CUDA context, and shares its sockets.
    if (!group || group->process != getpid())
        return;
    // Cleaning up after a failure must not replace that failure's message.
    char message[EPF_MESSAGE_BYTES];
    memcpy(message, epf_last_error(), sizeof message);

    uint64_t *timeout_ns = &group->monitor->timeout_ns;
    if (__atomic_load_n(timeout_ns, __ATOMIC_RELAXED) > SHUTDOWN_TIMEOUT_NS)
        __atomic_store_n(timeout_ns, SHUTDOWN_TIMEOUT_NS, __ATOMIC_RELAXED);
    epf_device_scope scope;
    bool entered = epf_device_enter(&group->device, &scope) == EPF_OK;
    if (entered)
        (void)epf_device_drain(&group->device);
    release(group);
    if (entered)
        epf_device_leave(&scope, EPF_OK);
    free(group);
    epf_set_message("%s", message);
}
