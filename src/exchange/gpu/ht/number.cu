// Numbering the choices of a large batch. Each block numbers a run of tokens from 0 and posts its
// tallies in the route's scratch; it then adds those of the blocks before it to its numbers.
#include "exchange/gpu/choices.cuh"
#include "exchange/gpu/launch.h"

// The state's `numbering` has a bit for each block. Above those it counts the blocks that are done
// with it, and the last of them clears it.
constexpr int MOST_BLOCKS = 32;
constexpr uint64_t ONE_BLOCK_DONE = UINT64_C(1) << MOST_BLOCKS;

// The last block posts nothing.
EPF_DEVICE int32_t *posted_tallies(const epf_step *step, int block) {
    return (int32_t *)step->route.home_values + block * tally_cells(&step->world);
}

// A barrier must follow.
EPF_DEVICE void number_run(const epf_step *step, const epf_routing *routing, int first, int end,
                           int32_t *tallies) {
    const epf_route *route = &step->route;
    seat at = take_seat(route->topk);
    int token = seated_token(at, first, warp_id(), end);
    given_choice given = load_choice(routing, token, at.column, end);
    clear_tallies(&step->world, tallies);
    while (first < end) {
        draft_choice drafted = draft(step, routing, at, given, token);
        int numbered = token;
        first += min(WARPS * at.warp_tokens, end - first);
        token = seated_token(at, first, warp_id(), end);
        given = load_choice(routing, token, at.column, end);
        epf_choice choice = {};
        FOR_EVERY (warp, 0, WARPS, 1) {
            __syncthreads();
            if (warp == warp_id())
                choice = number_choice(&step->world, drafted, tallies);
        }
        if (numbered < end)
            write_choice(route->choices + numbered * route->topk + at.column, choice);
    }
}

// Every thread calls it, once the block has posted. Blocks start in the order of their numbers, and
// the earlier ones wait for no peer, so this needs no deadline.
EPF_DEVICE void await_earlier_tallies(const epf_world *world) {
    unsigned long long *numbering = (unsigned long long *)&own_state(world)->numbering;
    uint64_t own = UINT64_C(1) << blockIdx.x;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        atomicOr(numbering, own);
        while (~load_acquire((uint64_t *)numbering) & (own - 1)) {
        }
    }
    __syncthreads();
    if (threadIdx.x == THREADS - 1 &&
        atomicAdd(numbering, ONE_BLOCK_DONE) / ONE_BLOCK_DONE == gridDim.x - 1)
        atomicExch(numbering, 0);
}

// Turns the block's own tallies into those of all earlier tokens. The last block gives the totals.
EPF_DEVICE void sum_earlier_tallies(const epf_step *step, int32_t *tallies) {
    const epf_world *world = &step->world;
    FOR_THREADS (cell, tally_cells(world)) {
        int32_t earlier = 0;
#pragma unroll 16
        for (int block = 0; block < blockIdx.x; block++)
            earlier += posted_tallies(step, block)[cell];
        int32_t total = earlier + tallies[cell];
        tallies[cell] = earlier;
        if (!is_last_block())
            continue;
        ((int32_t *)(world->segment + world->at.tallies))[cell] = total;
        if (cell >= world->experts)
            step->route.send_counts[cell - world->experts] = total;
    }
}

EPF_DEVICE void add_earlier(const epf_step *step, int first, int end, const int32_t *earlier) {
    constexpr int IN_FLIGHT = 4;
    const epf_world *world = &step->world;
    epf_choice *choices = step->route.choices + (int64_t)first * step->route.topk;
    int count = (end - first) * step->route.topk;
    FOR_EVERY (begin, (int64_t)threadIdx.x, count, IN_FLIGHT * THREADS) {
        epf_choice held[IN_FLIGHT];
#pragma unroll
        for (int turn = 0; turn < IN_FLIGHT; turn++)
            held[turn] = begin + turn * THREADS < count
                             ? read_choice(choices + begin + turn * THREADS)
                             : no_choice();
#pragma unroll
        for (int turn = 0; turn < IN_FLIGHT; turn++) {
            int rank = destination_of(world, held[turn].expert);
            if (rank < 0)
                continue;
            held[turn].index += earlier[held[turn].expert];
            held[turn].position += earlier[world->experts + rank];
            write_choice(choices + begin + turn * THREADS, held[turn]);
        }
    }
}

EPF_KERNEL number_tokens(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_routing routing,
                         int block_tokens) {
    await_earlier_kernel();
    int32_t *tallies = (int32_t *)dynamic_shared();
    int first = blockIdx.x * block_tokens;
    int end = (int)epf_min((int64_t)first + block_tokens, step.route.tokens);
    number_run(&step, &routing, first, end, tallies);
    __syncthreads();
    FOR_THREADS (cell, is_last_block() ? 0 : tally_cells(&step.world))
        posted_tallies(&step, blockIdx.x)[cell] = tallies[cell];
    await_earlier_tallies(&step.world);
    sum_earlier_tallies(&step, tallies);
    __syncthreads();
    if (blockIdx.x > 0)
        add_earlier(&step, first, end, tallies);
}

static const void *const kernels[] = {(const void *)number_tokens};
const epf_kernel_list epf_bulk_number_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_number_choices(const epf_step *step, const epf_routing *given,
                                   epf_stream stream) {
    const epf_route *route = &step->route;
    epf_routing routing = *given;
    EPF_TRY(epf_cuda_list_map(step, &routing, stream));
    int64_t room = 1 + (int64_t)route->tokens * route->topk / tally_cells(&step->world);
    int64_t blocks = epf_min(epf_min(step->blocks, MOST_BLOCKS), room);
    int block_tokens = (int)epf_max(epf_div_up(route->tokens, blocks), 1);
    const void *arguments[] = {step, &routing, &block_tokens};
    return epf_launch_early((const void *)number_tokens, step,
                            epf_div_up(route->tokens, block_tokens), tallies_bytes(&step->world),
                            arguments, stream);
}
