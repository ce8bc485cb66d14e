// Gating, counting and replica choice in one kernel. Round robin goes in token order, so one block
// does all of it: the grid's last. It loads its tables while the others gate, one token per warp.
//
// A gating warp posts each id to a word of `posted_ids`, and the last block polls that word and
// sets it back to -1 for the next launch. The word is the whole message, so relaxed order is
// enough. The wait needs no deadline: it is for blocks of the same grid that wait for nothing.
#include "balance/route/gpu/launch.h"
#include "balance/route/gpu/tile.cuh"
#include "gate/gpu/launch.h"
#include "gate/gpu/variants.cuh"

// Beyond this, kernels that spread the tiles over blocks are quicker.
constexpr int MOST_TILES = EPF_MAX_POSTED_IDS / MOST_THREADS;

// Wider rows need more registers than a full block leaves a thread.
EPF_INLINE constexpr int most_threads(int per_lane) {
    return per_lane <= 16 ? MOST_THREADS : MOST_THREADS / 2;
}

EPF_DEVICE void route_posted_ids(const epf_balancer_call &call, const tiling &tile,
                                 int32_t *posted_ids) {
    thread_choice at = first_choice(call, tile, 0, (int)call.tokens);
    block_tables tables =
        open_tables(call, call.cursors ? call.cursors : call.pin, call.cursors ? call.pin : NULL);
    int32_t *word = posted_ids + threadIdx.x;
    for (int ahead = -1; at.tokens > 0; at = next_tile(at, tile)) {
        int id = ahead;
        __syncthreads();
        if (at.token < at.tokens) {
            while (id < 0)
                id = poll_word(word);
            *word = -1;
            // Stored here, the id cannot overtake a slot that takes its place.
            epf_store_id(at.id, call.ids_dtype, 0, id);
        }
        word += tile.tokens * call.topk;
        if (at.token + tile.tokens < at.tokens)
            ahead = poll_word(word);
        route_tile(call, tile, tables, at, id, call.cursors);
    }
}

template <int N, row_format FORMAT, rule_kind RULE>
static __global__ void __launch_bounds__(most_threads(N), 1)
    gate_and_route(const __grid_constant__ epf_gate_problem problem, int group_shift,
                   const __grid_constant__ epf_balancer_call call,
                   const __grid_constant__ tiling tile, int32_t *posted_ids) {
    if (blockIdx.x == gridDim.x - 1)
        route_posted_ids(call, tile, posted_ids);
    else if (warp_ballot(warp_id() < WARPS_PER_BLOCK))
        gate_rows<N, FORMAT, RULE, true>(problem, group_shift, {0, (int)call.tokens}, posted_ids);
}

// Rows that are not in aligned quads are rare enough to take two kernels.
#define KERNELS(N)                                                                                 \
    {(const void *)gate_and_route<N, QUADS_32, BIASED_SIGMOID>,                                    \
     (const void *)gate_and_route<N, QUADS_32, ANY_RULE>,                                          \
     (const void *)gate_and_route<N, QUADS_16, ANY_RULE>,                                          \
     (const void *)gate_and_route<N, QUADS_16, TAGGED_RULE>},

static const void *const kernels[][SORTED_SINGLES] = {FOR_EACH_WIDTH(KERNELS)};

epf_status epf_gate_and_route_cuda(const epf_gate_problem *gate, const epf_balancer_call *call,
                                   void *scratch, epf_stream stream) {
    if (!gate)
        return epf_route_cuda(call, scratch, stream);
    kernel_choice choice = choose_kernel(gate);
    tiling tile = tiling_of(call, WARPS_PER_BLOCK * WARP, most_threads(choice.per_lane));
    if (choice.row < 0 || choice.variant == SORTED_SINGLES ||
        call->tokens > MOST_TILES * tile.tokens) {
        EPF_TRY(epf_gate_cuda(gate, stream));
        return epf_route_cuda(call, scratch, stream);
    }
    int64_t blocks = epf_div_up(call->tokens, WARPS_PER_BLOCK) + 1;
    return launch_kernel(
        "gating with the replica choice", kernels[choice.row][choice.variant],
        {blocks, tile.threads, block_tables_bytes(call->experts, call->slot_count)}, stream, *gate,
        choice.group_shift, *call, tile, scratch);
}

epf_status epf_gate_and_route_cuda_preload(void) {
    EPF_TRY(epf_gate_cuda_preload());
    return epf_gpu_preload(EPF_KERNEL_LIST(kernels),
                           block_tables_bytes(MOST_REGISTER_EXPERTS, EPF_MAX_EXPERTS));
}
