// The rounds of a high-throughput step. A block is a channel: it talks to the same block of every
// other rank and no other, so the blocks of a grid never wait for each other.
//
// Rows go straight into the peers' memory, so these kernels need a link with peer pointers.
#ifndef EPF_EXCHANGE_GPU_HT_ROUNDS_CUH
#define EPF_EXCHANGE_GPU_HT_ROUNDS_CUH

#include "exchange/gpu/recv_tokens.cuh"

struct channel {
    uint64_t step_id;
    epf_rounds rounds;
    int64_t buffer_bytes;
};

// Every thread calls it. A rank can be masked between the kernel that opened the step and this one.
EPF_DEVICE bool is_open(const epf_comm *comm) {
    return __syncthreads_and(epf_own_state(comm)->opened && !epf_own_state(comm)->broken);
}

// What the kernel that opened the step has left; `rounds` is not planned yet.
EPF_DEVICE channel join_channel(const epf_step *step) {
    return {counter_cell(step, step->counter_cell)->step,
            {},
            epf_round_buffer_bytes(&step->comm, gridDim.x)};
}

EPF_DEVICE const epf_summary *summary_from(const epf_comm *comm, const channel *own, int rank) {
    return epf_summary_of(comm, own->step_id, rank);
}

// Plans rounds of as many tokens as a buffer holds at `token_bytes` each, or one round if every
// rank uses zero-copy. Returns whether any does.
EPF_DEVICE bool plan_row_rounds(const epf_step *step, int64_t token_bytes, channel *own) {
    bool all = true, any = false;
    FOR_THREADS (rank, step->comm.ranks) {
        bool is_zero_copy = summary_from(&step->comm, own, rank)->zero_copy.rows != 0;
        all &= is_zero_copy;
        any |= is_zero_copy;
    }
    own->rounds =
        epf_plan_rounds(step->route.header->most_tokens, gridDim.x,
                        __syncthreads_and(all) ? INT32_MAX : own->buffer_bytes / token_bytes);
    return __syncthreads_or(any);
}

EPF_DEVICE char *round_buffer(const epf_comm *comm, const channel *own, int round) {
    return comm->segment + comm->offsets.window +
           (blockIdx.x * EPF_ROUND_BUFFERS + round % EPF_ROUND_BUFFERS) * own->buffer_bytes;
}

struct token_range {
    int first, end;
};

// The round's tokens of a rank that has `tokens`.
EPF_DEVICE token_range round_tokens(const channel *own, int round, int tokens) {
    int64_t first = ((int64_t)round * gridDim.x + blockIdx.x) * own->rounds.tokens;
    return {(int)epf_min(first, tokens), (int)epf_min(first + own->rounds.tokens, tokens)};
}

// Every thread calls the next three.

template <typename LINK>
EPF_DEVICE void signal_round(LINK link, const epf_comm *comm, const channel *own, int round) {
    __syncthreads(); // The round is written, and all earlier ones that were received are read.
    if (!is_last_warp())
        return;
    release_fence();
    FOR_LANES (rank, comm->ranks)
        link.signal(rank, epf_round_flag(comm, blockIdx.x, comm->rank),
                    epf_round_word(own->step_id, round));
}

EPF_DEVICE bool await_round(const epf_comm *comm, const channel *own, int round) {
    bool came = true;
    spin_state wait = {};
    FOR_THREADS (rank, comm->ranks) {
        const uint64_t *flag = epf_round_flag(comm, blockIdx.x, rank);
        bool waiting = true, masked = epf_is_masked(comm, rank);
        while (waiting && !masked && !epf_round_reached(load_acquire(flag), own->step_id, round))
            waiting = keep_waiting(&wait, comm, own->step_id, rank);
        came &= waiting;
    }
    return __syncthreads_and(came); // Every peer's round is acquired.
}

// Sends round i and then receives round i - 1, so each peer has a round's time to catch up. False
// if a wait has failed, or `receive` says so.
template <typename LINK, typename SEND, typename RECEIVE>
EPF_DEVICE bool run_rounds(LINK link, const epf_comm *comm, const channel *own, SEND send,
                           RECEIVE receive) {
    for (int round = 0; round <= own->rounds.count; round++) {
        if (round < own->rounds.count) {
            send(round);
            signal_round(link, comm, own, round);
        }
        if (round > 0 && !(await_round(comm, own, round - 1) && receive(round - 1)))
            return false;
    }
    return true;
}

// ---- The received tokens of a round, numbered from 0 across the sources ----

struct round_recv_tokens {
    int32_t *starts; // [R + 1]
    int32_t *firsts; // [R]: each source's first one, among all received tokens
};

EPF_INLINE size_t round_recv_tokens_bytes(const epf_comm *comm) {
    return (size_t)(2 * comm->ranks + 1) * sizeof(int32_t);
}

// The warp finds the first of a source's received tokens whose token is not below `token`.
EPF_DEVICE int first_recv_token_from(const epf_route *route, int source, int token) {
    int low = route->source_starts[source], high = route->source_starts[source + 1];
    while (low < high) {
        int stride = (high - low + WARP - 1u) / WARP;
        int64_t probe = low + (int64_t)lane_id() * stride;
        int below =
            count_lanes(warp_ballot(probe < high && route->recv_tokens[probe].token < token));
        high = (int)epf_min(low + (int64_t)below * stride, high);
        low = below ? low + (below - 1) * stride + 1 : high;
    }
    return low;
}

// Every thread calls it, and no warp may still be using the previous round's.
EPF_DEVICE round_recv_tokens find_round_recv_tokens(const epf_step *step, const channel *own,
                                                    int round, bool with_own_rank) {
    const epf_comm *comm = &step->comm;
    int32_t *starts = (int32_t *)dynamic_shared(), *firsts = starts + comm->ranks + 1;
    token_range range = round_tokens(own, round, INT32_MAX);
    for (int bound = warp_id(); bound < 2 * comm->ranks; bound += WARPS) {
        int source = bound / 2;
        int found =
            with_own_rank || source != comm->rank
                ? first_recv_token_from(&step->route, source, bound % 2 ? range.end : range.first)
                : 0;
        if (lane_id() == 0)
            (bound % 2 ? starts : firsts)[source] = found;
    }
    __syncthreads(); // Each source's bounds are found.
    if (warp_id() == 0) {
        FOR_LANES (source, comm->ranks)
            starts[source] -= firsts[source];
        warp_prefix_sum(starts, comm->ranks);
    }
    __syncthreads(); // They are summed.
    return {starts, firsts};
}

EPF_DEVICE int nth_recv_token(const epf_comm *comm, round_recv_tokens found, int nth) {
    int source = find_range(found.starts, comm->ranks, nth);
    return found.firsts[source] + nth - found.starts[source];
}

#endif
