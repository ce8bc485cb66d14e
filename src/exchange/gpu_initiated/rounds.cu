// The rounds of a high-throughput step over a network, in one kernel. They are made of the stages
// that the host would otherwise launch one by one (round_stages.h), so a token crosses once to each
// of its nodes, and sums have the same bits.
//
// A block is a channel, with buffers of its own: it talks to the same block of other ranks and no
// other. A message is a put of just the bytes in use, and a strong signal. Each channel has two
// sets of buffers, so the network carries one round while the node works on another. A set is used
// again once the peer has answered a later message, which also proves that its source has been
// read. Every signal is awaited within its step, and no rank begins its rounds before all have
// opened the step, so nothing is left over for the next.
#include "exchange/gpu_initiated/put_link.cuh"
#include "exchange/host_staged/gpu_stages.cuh"

enum direction {
    OUTWARD, // from a token's home to its relay; also token metadata
    HOMEWARD
};

static __shared__ epf_stage_args args;

struct channel {
    const epf_link *link;
    epf_stage_ctx ctx;
    int rounds;
};

// Every thread of the block calls the functions of this file, unless they take a `rank`.

// All channels do it alike. `opened` must last until each has read it, or one would leave its peers
// waiting.
EPF_DEVICE void fail_step(const channel *own) {
    if (ends_last(own->link) && threadIdx.x == 0)
        own->ctx.state->opened = false;
}

// False if the step has failed. A round's sizes lie in dynamic shared memory.
EPF_DEVICE bool join_channel(channel *own, const epf_step *step, const epf_link *link,
                             const epf_stage_args *given) {
    grid_dependency_wait();
    if (threadIdx.x == 0)
        args = *given;
    __syncthreads();
    *own = {link, epf_make_stage_ctx(step, &args), 0};
    if (!__syncthreads_and(own->ctx.live))
        return false;
    // A graph from before a mask has other relays, and sizes to match.
    if (given->map.members != given->map.node_starts[step->comm.nodes]) {
        epf_stage_report(&own->ctx, EPF_FAULT_UNROUTED, step->comm.rank);
        fail_step(own);
        return false;
    }
    epf_rounds rounds =
        epf_plan_rounds(epf_most_tokens_of(&own->ctx), gridDim.x, given->layout.tokens);
    own->rounds = rounds.count;
    if (threadIdx.x == 0) {
        args.layout.tokens = rounds.tokens;
        args.layout.sizes = (int32_t *)dynamic_shared();
    }
    return true;
}

// Ends the stage before, whose writes the whole block then sees. Stages number the rounds of all
// channels together.
EPF_DEVICE void begin_stage(epf_stage stage, int round) {
    __syncthreads();
    if (threadIdx.x == 0) {
        args.stage = stage;
        args.round = round * gridDim.x + blockIdx.x;
    }
    __syncthreads();
}

// ---- Messages ----

EPF_DEVICE int count_index(const epf_comm *comm, direction way, int source) {
    return (way * EPF_MAX_CHANNELS + blockIdx.x) * comm->ranks + source;
}

// After a barrier that follows the writes of `from`.
EPF_COLD void send_message(const channel *own, direction way, int rank, const char *to,
                           const char *from, int64_t bytes, int rows) {
    const epf_step *step = own->ctx.step;
    const epf_comm *comm = &step->comm;
    net_peer peer = peer_of(comm, own->link, rank, blockIdx.x);
    release_fence();
    if (bytes)
        net_put(peer, offset_of(comm, to), offset_of(comm, from), bytes, 0, 0);
    add_signal(own->link, peer, own->link->arrived + count_index(comm, way, comm->rank), 1);
    count_network(step, bytes, rows);
    if (step->counts_traffic && step->kind != EPF_STEP_HT_PREPARE)
        add_traffic(comm, rank, (int)bytes, rows, 0);
}

// Signals may overtake each other, but each follows the puts of all earlier messages too.
EPF_COLD bool await_message(const channel *own, direction way, int rank) {
    const epf_comm *comm = own->ctx.comm;
    int index = count_index(comm, way, rank);
    uint64_t wanted = ++own->link->acquired[index];
    spin_state wait = {};
    while (load_acquire(own->link->arrived + index) < wanted)
        if (!keep_waiting(&wait, comm, own->ctx.counter.step, rank))
            return false;
    return true;
}

// The next message from each home that this rank relays for, or from each of its own relays.
EPF_COLD bool await_messages(const channel *own, direction way) {
    const epf_comm *comm = own->ctx.comm;
    const epf_node_map *map = own->ctx.map;
    bool came = true;
    FOR_THREADS (at, way == OUTWARD ? map->relay_slots : comm->nodes) {
        if (way == HOMEWARD && epf_node_size(map, at) == 0)
            continue;
        int rank = way == OUTWARD ? epf_source_in(map, at) : epf_relay_of(map, comm->rank, at);
        if (rank != comm->rank)
            came &= await_message(own, way, rank);
    }
    return __syncthreads_and(came);
}

// The ranks of the node wait for each other's writes and reads of the round.
EPF_COLD bool node_barrier(const channel *own, int round) {
    __syncthreads();
    return own->ctx.map->node_size == 1 ||
           __syncthreads_and(await_node(&own->ctx, blockIdx.x, round));
}

// Numbers the forwarding headers of the round's own tokens.
EPF_COLD void count_forwards(const channel *own, int round) {
    begin_stage(EPF_STAGE_COUNT, round);
    FOR_THREADS (node, own->ctx.comm->nodes)
        args.layout.sizes[node] = 0;
    __syncthreads();
    epf_items tokens = epf_own_tokens(&own->ctx, 1);
    FOR_EVERY (token, tokens.begin + threadIdx.x, tokens.end, THREADS)
        epf_count_forwards(&own->ctx, token);
}

// Sends the records that the stage under way has written.
EPF_COLD void send_outward(const channel *own) {
    const epf_comm *comm = own->ctx.comm;
    const epf_node_map *map = own->ctx.map;
    __syncthreads();
    FOR_THREADS (node, comm->nodes) {
        char *buffer = epf_buffer_to_relay(&own->ctx, args.round, node);
        int32_t records = ((epf_round_header *)buffer)->records = args.layout.sizes[node];
        if (node == map->node || epf_node_size(map, node) == 0)
            continue;
        int relay_slot = map->index / epf_node_size(map, node);
        send_message(own, OUTWARD, epf_relay_of(map, comm->rank, node),
                     epf_buffer_from_home(&own->ctx, args.round, relay_slot), buffer,
                     args.prefix_bytes + (int64_t)records * args.record_bytes,
                     args.payload.data_bytes ? records : 0);
    }
}

// Answers the round's outward messages, with `row_bytes` for each of their records.
EPF_COLD void send_homeward(const channel *own, int row_bytes) {
    const epf_node_map *map = own->ctx.map;
    __syncthreads();
    FOR_THREADS (relay_slot, map->relay_slots) {
        if (relay_slot == epf_own_relay_slot(map))
            continue;
        char *to = epf_homeward_buffer(&args.layout, args.round, map->node);
        char *from = epf_buffer_to_home(&own->ctx, args.round, relay_slot);
        send_message(own, HOMEWARD, epf_source_in(map, relay_slot), to + args.prefix_bytes,
                     from + args.prefix_bytes,
                     epf_forward_items(&own->ctx, relay_slot).end * row_bytes, 0);
    }
}

// ---- Prepare: every pair of ranks trades a message in each round ----

// The first round's replies tell every channel whether all ranks have room.
EPF_DEVICE bool read_replies(const channel *own, bool fits) {
    const epf_comm *comm = own->ctx.comm;
    const epf_route *route = own->ctx.route;
    // Nothing is sent to a masked rank, so any reply will do for it.
    auto header_from = [&](int rank) {
        int source = epf_is_masked(comm, rank) ? comm->rank : rank;
        return (const epf_round_header *)epf_metadata_from(comm, &args, source);
    };
    bool all_fit = true;
    FOR_THREADS (rank, comm->ranks) {
        all_fit &= !header_from(rank)->overflowed;
        if (fits && header_from(rank)->overflowed)
            epf_stage_report(&own->ctx, EPF_FAULT_PEER_CAPACITY, rank);
        if (blockIdx.x == 0)
            route->remote_tokens[rank] = header_from(rank)->first_recv_token;
    }
    FOR_THREADS (expert, blockIdx.x == 0 ? comm->experts : 0) {
        int rank = epf_rank_of(comm, expert);
        route->remote_rows[expert] =
            ((const int32_t *)(header_from(rank) + 1))[expert - epf_first_expert(comm, rank)];
    }
    return __syncthreads_and(all_fit);
}

EPF_DEVICE bool trade_metadata(const channel *own, int round) {
    const epf_comm *comm = own->ctx.comm;
    const int32_t *tokens = epf_histogram_of(comm) + comm->experts;
    __syncthreads();
    FOR_THREADS (rank, comm->ranks)
        if (takes_puts(comm, own->link, rank))
            send_message(own, OUTWARD, rank,
                         epf_homeward_buffer(&args.layout, args.round, comm->rank),
                         epf_metadata_to(comm, &args, rank),
                         args.prefix_bytes + (int64_t)epf_metadata_in_round(&args, tokens[rank]) *
                                                 args.record_bytes,
                         0);
    bool came = node_barrier(own, round);
    FOR_THREADS (rank, comm->ranks)
        if (came && takes_puts(comm, own->link, rank))
            came = await_message(own, OUTWARD, rank);
    return __syncthreads_and(came);
}

EPF_KERNEL put_metadata(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_link link,
                        EPF_ARGUMENT epf_stage_args given, EPF_ARGUMENT epf_receipt receipt) {
    recv_tables tables = shared_tables(&step.comm);
    channel own;
    if (!join_channel(&own, &step, &link, &given))
        return;
    bool fits = fill_tables(&own.ctx, tables);
    for (int round = 0; round < own.rounds; round++) {
        begin_stage(EPF_STAGE_WRITE_METADATA, round);
        if (round == 0)
            write_replies(&own.ctx, tables, fits);
        FOR_THREADS (token, step.route.tokens)
            epf_write_metadata(&own.ctx, token);
        if (!trade_metadata(&own, round))
            return;
        if (round == 0 && !read_replies(&own, fits))
            return fail_step(&own);
        record_metadata(&own.ctx, &receipt, tables, warp_id(), WARPS);
    }
}

// ---- Dispatch. A homeward message is empty, and only frees a set of buffers. ----

template <epf_dtype FORM, bool ALIGNED>
EPF_COLD void copy_as(const channel *own) {
    copy_items<FORM, ALIGNED>(&own->ctx, warp_id(), WARPS);
}

template <epf_dtype FORM>
EPF_DEVICE void copy_as(const channel *own) {
    return args.payload.aligned ? copy_as<FORM, true>(own) : copy_as<FORM, false>(own);
}

EPF_COLD void run_copies(const channel *own, epf_stage stage, int round) {
    begin_stage(stage, round);
    if (stage != EPF_STAGE_SEND_OUT || !args.payload.quantization)
        return copy_as<EPF_BYTE>(own);
    if (args.payload.dtype == EPF_FLOAT32)
        return copy_as<EPF_FLOAT32>(own);
    return args.payload.dtype == EPF_FLOAT16 ? copy_as<EPF_FLOAT16>(own)
                                             : copy_as<EPF_BFLOAT16>(own);
}

EPF_DEVICE void send_rows(const channel *own, int round) {
    count_forwards(own, round);
    run_copies(own, EPF_STAGE_SEND_OUT, round);
    send_outward(own);
}

EPF_KERNEL relay_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_link link,
                      EPF_ARGUMENT epf_stage_args given) {
    channel own;
    if (!join_channel(&own, &step, &link, &given))
        return;
    send_rows(&own, 0);
    for (int round = 0; round < own.rounds; round++) {
        if (round + 1 < own.rounds) {
            if (round > 0 && !await_messages(&own, HOMEWARD))
                return;
            send_rows(&own, round + 1);
        }
        if (!await_messages(&own, OUTWARD))
            return;
        run_copies(&own, EPF_STAGE_FAN_OUT, round);
        if (round + 2 < own.rounds)
            send_homeward(&own, 0);
        if (!node_barrier(&own, round))
            return;
        if (own.ctx.map->node_size > 1)
            run_copies(&own, EPF_STAGE_RECEIVE, round);
    }
}

// ---- Combine. Forwarding headers go out, and each node's sums come home. ----

template <epf_dtype DTYPE, bool ALIGNED>
EPF_COLD void sum_as(const channel *own) {
    sum_items<DTYPE, ALIGNED>(&own->ctx, warp_id(), WARPS);
}

template <epf_dtype DTYPE>
EPF_DEVICE void sum_as(const channel *own) {
    return args.sum.aligned ? sum_as<DTYPE, true>(own) : sum_as<DTYPE, false>(own);
}

EPF_COLD void run_sums(const channel *own, epf_stage stage, int round) {
    begin_stage(stage, round);
    if (args.sum.dtype == EPF_FLOAT32)
        return sum_as<EPF_FLOAT32>(own);
    return args.sum.dtype == EPF_FLOAT16 ? sum_as<EPF_FLOAT16>(own) : sum_as<EPF_BFLOAT16>(own);
}

EPF_COLD void send_forwards(const channel *own, int round) {
    if (round >= own->rounds)
        return;
    count_forwards(own, round);
    // A thread has the same tokens as in counting.
    epf_items tokens = epf_own_tokens(&own->ctx, 1);
    FOR_EVERY (token, tokens.begin + threadIdx.x, tokens.end, THREADS)
        epf_write_forwards(&own->ctx, token);
    send_outward(own);
}

// The forwarding headers that follow tell the relays that this round's sums have been read.
EPF_DEVICE bool sum_at_home(const channel *own, int round) {
    if (!await_messages(own, HOMEWARD))
        return false;
    run_sums(own, EPF_STAGE_SUM_AT_HOME, round);
    send_forwards(own, round + 2);
    return true;
}

EPF_KERNEL relay_sums(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_link link,
                      EPF_ARGUMENT epf_stage_args given) {
    channel own;
    if (!join_channel(&own, &step, &link, &given))
        return;
    send_forwards(&own, 0);
    send_forwards(&own, 1);
    for (int round = 0; round < own.rounds; round++) {
        if (own.ctx.map->node_size > 1)
            run_sums(&own, EPF_STAGE_SUM_FOR_RELAY, round);
        if (!node_barrier(&own, round) || !await_messages(&own, OUTWARD))
            return;
        run_sums(&own, EPF_STAGE_SUM_NODE, round);
        send_homeward(&own, given.sum.wire_bytes);
        if (round > 0 && !sum_at_home(&own, round - 1))
            return;
    }
    // A zero-copy input returns to the caller only when every relay has finished reading it.
    if (sum_at_home(&own, own.rounds - 1) && given.sum.verbatim)
        node_barrier(&own, own.rounds);
}

// ---- The table ----

static const void *const kernels[] = {(const void *)put_metadata, (const void *)relay_rows,
                                      (const void *)relay_sums};

static epf_status preload(void) {
    return epf_gpu_preload(EPF_KERNEL_LIST(kernels), EPF_ALL_SHARED_BYTES);
}

static epf_status run(const epf_step *step, const epf_link *link, const epf_stage_args *given,
                      const epf_receipt *receipt, epf_stream stream) {
    const void *arguments[] = {step, link, given, receipt};
    size_t shared_bytes = step->kind == EPF_STEP_HT_PREPARE ? recv_tables_bytes(&step->comm)
                                                            : step->comm.nodes * sizeof(int32_t);
    return epf_launch_pdl(kernels[step->kind - EPF_STEP_HT_PREPARE], step, given->layout.channels,
                          shared_bytes, arguments, stream);
}

const epf_link_rounds epf_put_rounds = {preload, run};
