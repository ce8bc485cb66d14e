// Numbering the choices of a large batch, as a single-pass scan. Each block numbers a range of
// tokens from 0 and publishes its histogram in the route's scratch; it then adds the histograms of
// the blocks before it to its numbers.
#include "exchange/gpu/choices.cuh"
#include "exchange/gpu/launch.h"

// The state's `numbering` has a bit for each block. Above those it counts the blocks that are done
// with it, and the last of them clears it.
constexpr int MOST_BLOCKS = 32;
constexpr uint64_t ONE_BLOCK_DONE = UINT64_C(1) << MOST_BLOCKS;

// The last block publishes none.
EPF_DEVICE int32_t *block_histogram(const epf_step *step, int block) {
    return (int32_t *)step->route.home_values + block * histogram_bins(&step->comm);
}

// A barrier must follow.
EPF_DEVICE void number_run(const epf_step *step, const epf_routing *routing, int first, int end,
                           int32_t *histogram) {
    const epf_route *route = &step->route;
    lane_map map = map_lanes(route->topk);
    int token = lane_token(map, first, warp_id(), end);
    raw_choice given = load_choice(routing, token, map.column, end);
    clear_histogram(&step->comm, histogram);
    while (first < end) {
        warp_choice in_warp = number_in_warp(step, routing, map, given, token);
        int numbered = token;
        first += min(WARPS * map.warp_tokens, end - first);
        token = lane_token(map, first, warp_id(), end);
        given = load_choice(routing, token, map.column, end);
        epf_choice choice = {};
        FOR_EVERY (warp, 0, WARPS, 1) {
            __syncthreads(); // The histogram holds all earlier warps' choices.
            if (warp == warp_id())
                choice = number_choice(&step->comm, in_warp, histogram);
        }
        if (numbered < end)
            write_choice(route->choices + numbered * route->topk + map.column, choice);
    }
}

// Every thread calls it, once the block has written its histogram. Blocks start in the order of
// their numbers, and the earlier ones wait for no peer, so this needs no deadline.
EPF_DEVICE void await_earlier_histograms(const epf_comm *comm) {
    unsigned long long *numbering = (unsigned long long *)&epf_own_state(comm)->numbering;
    uint64_t own = UINT64_C(1) << blockIdx.x;
    __syncthreads(); // The histogram is written, so its bit may follow it.
    if (threadIdx.x == 0) {
        __threadfence();
        atomicOr(numbering, own);
        while (~load_acquire((uint64_t *)numbering) & (own - 1)) {
        }
    }
    __syncthreads(); // The earlier ones are acquired.
    if (threadIdx.x == THREADS - 1 &&
        atomicAdd(numbering, ONE_BLOCK_DONE) / ONE_BLOCK_DONE == gridDim.x - 1)
        atomicExch(numbering, 0);
}

// Turns the block's histogram into that of all earlier tokens. The last block stores the totals.
EPF_DEVICE void sum_earlier_histograms(const epf_step *step, int32_t *histogram) {
    const epf_comm *comm = &step->comm;
    FOR_THREADS (cell, histogram_bins(comm)) {
        int32_t earlier = 0;
#pragma unroll 16
        for (int block = 0; block < blockIdx.x; block++)
            earlier += block_histogram(step, block)[cell];
        int32_t total = earlier + histogram[cell];
        histogram[cell] = earlier;
        if (!is_last_block())
            continue;
        (epf_histogram_of(comm))[cell] = total;
        if (cell >= comm->experts)
            step->route.send_counts[cell - comm->experts] = total;
    }
}

EPF_DEVICE void add_earlier(const epf_step *step, int first, int end, const int32_t *earlier) {
    constexpr int IN_FLIGHT = 4;
    const epf_comm *comm = &step->comm;
    epf_choice *choices = step->route.choices + (int64_t)first * step->route.topk;
    int count = (end - first) * step->route.topk;
    FOR_EVERY (begin, (int64_t)threadIdx.x, count, IN_FLIGHT * THREADS) {
        epf_choice held[IN_FLIGHT];
#pragma unroll
        for (int unrolled = 0; unrolled < IN_FLIGHT; unrolled++)
            held[unrolled] = begin + unrolled * THREADS < count
                                 ? read_choice(choices + begin + unrolled * THREADS)
                                 : no_choice();
#pragma unroll
        for (int unrolled = 0; unrolled < IN_FLIGHT; unrolled++) {
            int rank = epf_destination_of(comm, held[unrolled].expert);
            if (rank < 0)
                continue;
            held[unrolled].index += earlier[held[unrolled].expert];
            held[unrolled].position += earlier[comm->experts + rank];
            write_choice(choices + begin + unrolled * THREADS, held[unrolled]);
        }
    }
}

EPF_KERNEL number_tokens(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_routing routing,
                         int block_tokens) {
    grid_dependency_wait();
    int32_t *histogram = (int32_t *)dynamic_shared();
    int first = blockIdx.x * block_tokens;
    int end = (int)epf_min((int64_t)first + block_tokens, step.route.tokens);
    number_run(&step, &routing, first, end, histogram);
    __syncthreads(); // The histogram holds the whole range.
    FOR_THREADS (cell, is_last_block() ? 0 : histogram_bins(&step.comm))
        block_histogram(&step, blockIdx.x)[cell] = histogram[cell];
    await_earlier_histograms(&step.comm);
    sum_earlier_histograms(&step, histogram);
    __syncthreads(); // It holds the earlier ranges instead.
    if (blockIdx.x > 0)
        add_earlier(&step, first, end, histogram);
}

static const void *const kernels[] = {(const void *)number_tokens};
const epf_kernel_list epf_ht_number_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_number_choices(const epf_step *step, const epf_routing *given,
                                   epf_stream stream) {
    const epf_route *route = &step->route;
    epf_routing routing = *given;
    EPF_TRY(epf_cuda_list_map(step, &routing, stream));
    int64_t room = 1 + (int64_t)route->tokens * route->topk / histogram_bins(&step->comm);
    int64_t blocks = epf_min(epf_min(step->blocks, MOST_BLOCKS), room);
    int block_tokens = (int)epf_max(epf_div_up(route->tokens, blocks), 1);
    const void *arguments[] = {step, &routing, &block_tokens};
    return epf_launch_pdl((const void *)number_tokens, step,
                          epf_div_up(route->tokens, block_tokens), histogram_bytes(&step->comm),
                          arguments, stream);
}
