// What the low-latency kernels share: the four halves, and the two whole calls of whole.cuh.
//
// Each lasts a few microseconds, in which one warp runs only a few hundred instructions. So the
// warps of a block are specialised, and overlap:
// - The copy warps move rows.
// - The index warp works out where rows go.
// - The protocol warp advances the step counter, and handles progress flags and summaries.
//
// A kernel is one `run` function: phases from top to bottom, with a barrier between them. All warps
// go through that same text, and it is compiled once for each role, so that a warp fetches only its
// own instructions. What the host can work out, it does.
#ifndef EPF_EXCHANGE_GPU_LL_COMMON_CUH
#define EPF_EXCHANGE_GPU_LL_COMMON_CUH

#include "device/vector.cuh"
#include "exchange/gpu/handshake.cuh"

constexpr int COPY_WARPS = WARPS - 2;

// A receive half reaches its peers only to signal `finished`.
typedef mapped_link<true> send_link;
typedef mapped_link<false> receive_link;

enum warp_role {
    COPY,
    INDEX,
    PROTOCOL
};

// Unless it WAITS, the kernel runs beside the one before it.
template <bool WAITS = true, typename KERNEL>
EPF_DEVICE void run_roles(KERNEL &&kernel) {
    if (WAITS)
        grid_dependency_wait();
    int warp = uniform_warp_id();
    // This order puts the copy warps' code first, which measures fastest.
    if (warp == COPY_WARPS + 1)
        kernel.template run<PROTOCOL>(warp);
    else if (warp == COPY_WARPS)
        kernel.template run<INDEX>(warp);
    else
        kernel.template run<COPY>(warp);
}

// How own tokens are split among blocks: a range for each block, or with blocks to spare, one token
// for 2^sharing of them. An SM alone takes most of a microsecond over a token.
struct token_split {
    int block_tokens, sharing;
    int blocks;
};

static inline token_split split_tokens(const epf_step *step, int most_sharers) {
    int64_t tokens = step->route.tokens;
    token_split split = {(int)epf_max(epf_div_up(tokens, step->blocks), 1), 0, 0};
    while (tokens && 2 << split.sharing <= most_sharers &&
           tokens * 2 << split.sharing <= step->blocks)
        split.sharing++;
    split.blocks = (int)epf_div_up(tokens, split.block_tokens) << split.sharing;
    return split;
}

EPF_DEVICE int first_token(token_split split) {
    return (blockIdx.x >> split.sharing) * split.block_tokens;
}

EPF_DEVICE int end_token(const epf_route *route, token_split split) {
    return min(first_token(split) + split.block_tokens, route->tokens);
}

// Which of the token's blocks this is, or which of them takes the `nth` of something.
EPF_DEVICE int share_of(token_split split, int nth = blockIdx.x) {
    return nth & ((1 << split.sharing) - 1);
}

EPF_DEVICE epf_step_counter *call_counter_of(const epf_step *step) {
    return &epf_own_state(&step->comm)->call_counters[step->call_slot];
}

// In a WHOLE call no kernel has ended since the step began, so each block advances the counter.
static __shared__ epf_step_counter whole_call_counter;

template <bool WHOLE>
EPF_DEVICE const epf_step_counter *receive_counter(const epf_step *step) {
    return WHOLE ? &whole_call_counter : call_counter_of(step);
}

// There the first poll of a flag usually comes too early, and the path for late ones is slower.
template <bool WHOLE>
constexpr int EARLY_POLLS = WHOLE ? 32 : 1;

// Called by the protocol warp of each block of a send half. Block 0 stores the advanced step
// counter, for the next step and for this call's receive half.
template <typename LINK>
EPF_DEVICE bool begin_send_half(LINK link, handshake *own) {
    const epf_step *step = own->ctx.step;
    bool ready = begin_step(link, own, blockIdx.x == 0);
    if (blockIdx.x == 0 && lane_id() == 0)
        *call_counter_of(step) = *counter_cell(step, !step->counter_cell) = own->ctx.counter;
    return ready;
}

// Each small store costs a link a packet. So the warps that quantise a row leave its few scales
// each in shared memory, and after a barrier one warp sends them together. The whole warp calls
// this; a lane gives its row's scales as `from` and `to`, or a NULL `to`. Both have room for whole
// vectors.
EPF_DEVICE void send_gathered_scales(char *to, const char *gathered, int from, int bytes) {
    FOR_SET_LANES (lane, warp_ballot(to)) {
        char *target = warp_shuffle_pointer(to, lane);
        const char *source = gathered + warp_shuffle(from, lane);
        FOR_EVERY (at, lane_id() * VECTOR, bytes, WARP_VECTOR)
            store_once(target + at, *(const uint4 *)(source + at));
    }
    warp_sync();
}

// Dispatch's window in a step, from some slot on.
struct dispatch_window {
    uint64_t step_id; // what a flag holds once its row is complete
    uint64_t *flags;
    char *metadata, *rows;
};

EPF_DEVICE dispatch_window find_window(const epf_step *step, const epf_payload *payload,
                                       epf_step_counter counter, int slot) {
    const epf_comm *comm = &step->comm;
    int parity = epf_counter_parity(counter);
    return {counter.step, epf_dispatch_flags_of(comm, parity) + slot,
            epf_metadata_of(comm, parity) + slot * epf_meta_bytes(step->route.topk),
            epf_dispatch_rows_of(comm, parity) + (int64_t)slot * payload->wire_bytes};
}

// One warp of each block of a receive half calls it. Other work may have pushed the summaries,
// flags and counts out of the cache, and the half would then wait for memory three times in a row.
EPF_DEVICE void prefetch_flags(const epf_comm *comm) {
    int64_t offset =
        comm->offsets.summaries + (int64_t)(lane_id() * gridDim.x + blockIdx.x) * EPF_ROW_ALIGNMENT;
    if (offset < comm->offsets.statistics)
        prefetch_line_to_l2(comm->segment + offset);
}

// One warp of a receive half calls it, before that warp waits for anything.
template <typename LINK>
EPF_DEVICE void begin_receive_half(LINK link, const epf_step *step) {
    const epf_comm *comm = &step->comm;
    if (step->counter_cell && lane_id() == 0)
        *counter_cell(step, 0) = *counter_cell(step, 1);
    if (!step->finished_lag || epf_own_state(comm)->broken)
        return;
    FOR_LANES (rank, comm->ranks)
        signal_finished(link, step, rank, call_counter_of(step)->step);
}

#endif
