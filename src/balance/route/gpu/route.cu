// Counting and replica choice alone. One block takes a small batch. A large one is cut into spans,
// a block each, and takes two kernels: the first finds how far each span advances each cursor, and
// the second starts each span where those before it end.
#include "balance/route/gpu/launch.h"
#include "balance/route/gpu/tile.cuh"
#include "device/gpu.h"

// Beyond this, a second launch costs less than more tiles in one block.
constexpr int MOST_TILES_IN_ONE_BLOCK = 5;

enum route_pass {
    WHOLE, // or counting only, in any number of blocks
    FIRST,
    SECOND
};

// Adds the earlier spans' advances to this block's cursors, with `threads_each` for each expert.
EPF_DEVICE void skip_earlier_spans(int experts, const block_tables &tables,
                                   const uint32_t *advances) {
    int threads_each = max(1u, blockDim.x / experts);
    __syncthreads();
#pragma unroll 1
    for (int at = threadIdx.x; at < threads_each * experts; at += blockDim.x) {
        int expert = small_remainder(at, experts);
        if (tables.runs[expert].count == 1)
            continue;
        constexpr int IN_FLIGHT = 16;
        int end = blockIdx.x * experts;
        unsigned sum = 0;
        for (int first = at; first < end; first += IN_FLIGHT * threads_each * experts) {
#pragma unroll
            for (int load = 0, from = first; load < IN_FLIGHT;
                 load++, from += threads_each * experts)
                sum += from < end ? __ldg(advances + from) : 0;
        }
        atomicAdd(&tables.maps[expert].x, sum);
    }
    __syncthreads();
#pragma unroll 1
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
        tables.cursors[expert] = (uint16_t)small_remainder(
            tables.cursors[expert] + tables.maps[expert].x, tables.runs[expert].count);
        tables.maps[expert].x = 0;
    }
}

// Both words of an id, which are not looked at until its tile, so that nothing waits for them.
EPF_DEVICE int2 load_id(const epf_balancer_call &call, thread_choice at) {
    int2 words = {};
    if (at.token < at.tokens)
        words.x = *(const int *)at.id;
    if (at.token < at.tokens && call.ids_dtype == EPF_INT64)
        words.y = ((const int *)at.id)[1];
    return words;
}

EPF_DEVICE int narrow_id(const epf_balancer_call &call, int2 words) {
    return call.ids_dtype == EPF_INT64 && words.y != words.x >> 31 ? INT32_MAX : words.x;
}

// A step's rows have pushed the layer's tables out of the cache, so they are asked for while the
// previous kernel ends. The next kernel's launch then overlaps this one, which waits for nothing.
EPF_DEVICE void begin_dependent_launch(const epf_balancer_call &call, const tiling &tile) {
    if (threadIdx.x < tile.tokens)
        prefetch_line_to_l2((const char *)call.ids + threadIdx.x * tile.ids_row_bytes);
    if (threadIdx.x < call.experts) {
        prefetch_line_to_l2(call.runs + threadIdx.x);
        prefetch_line_to_l2(call.replicas + threadIdx.x);
        prefetch_line_to_l2((call.cursors ? call.cursors : call.pin) + threadIdx.x);
    }
    grid_dependency_wait();
    launch_dependents();
}

// `span` is a whole number of tiles.
template <route_pass PASS>
static __global__ void __launch_bounds__(MOST_THREADS, 1)
    route_spans(const __grid_constant__ epf_balancer_call call, const __grid_constant__ tiling tile,
                int span, uint32_t *advances) {
    if (PASS == WHOLE)
        begin_dependent_launch(call, tile);
    int64_t first = (int64_t)blockIdx.x * span;
    thread_choice at = first_choice(call, tile, first, (int)epf_min(span, call.tokens - first));
    int2 ahead = load_id(call, at);

    block_tables tables;
    uint32_t *final_cursors = call.cursors;
    if (PASS == WHOLE) {
        tables = open_tables(call, call.cursors ? call.cursors : call.pin,
                             call.cursors ? call.pin : NULL);
    } else if (PASS == FIRST) {
        // The second kernel's last block changes the cursors, so its blocks start from the pin.
        for (int expert = threadIdx.x; blockIdx.x == 0 && call.cursors && expert < call.experts;
             expert += blockDim.x)
            call.pin[expert] = call.cursors[expert];
        tables = open_tables(call, NULL, NULL);
        final_cursors = advances + blockIdx.x * call.experts;
    } else {
        tables = open_tables(call, call.pin, NULL);
        skip_earlier_spans(call.experts, tables, advances);
        final_cursors = blockIdx.x == gridDim.x - 1 ? call.cursors : NULL;
    }

    for (;; at = next_tile(at, tile)) {
        int id = narrow_id(call, ahead);
        bool more = at.tokens > tile.tokens;
        if (more)
            ahead = load_id(call, next_tile(at, tile));
        __syncthreads();
        route_tile(call, tile, tables, at, id, final_cursors);
        if (!more)
            return;
    }
}

static const void *const kernels[] = {(const void *)route_spans<WHOLE>,
                                      (const void *)route_spans<FIRST>,
                                      (const void *)route_spans<SECOND>};

static epf_status launch_pass(route_pass pass, epf_balancer_call call, tiling tile, int span,
                              void *scratch, epf_stream stream) {
    if (pass == FIRST)
        call.slots = NULL;
    if (pass == SECOND)
        call.counts = NULL;
    uint32_t *advances = (uint32_t *)scratch + EPF_MAX_POSTED_IDS;
    epf_launch_config config = {epf_div_up(call.tokens, span), tile.threads,
                                block_tables_bytes(call.experts, call.slot_count)};
    config.pdl = call.pdl && pass == WHOLE;
    return launch_kernel("the replica choice", kernels[pass], config, stream, call, tile, span,
                         advances);
}

epf_status epf_route_cuda(const epf_balancer_call *call, void *scratch, epf_stream stream) {
    tiling tile = tiling_of(call, WARP, MOST_THREADS);
    int64_t tiles = epf_div_up(call->tokens, tile.tokens);
    int span = (int)epf_div_up(tiles, EPF_ROUTE_MAX_BLOCKS) * tile.tokens;
    if (!call->slots)
        return launch_pass(WHOLE, *call, tile, span, scratch, stream);
    if (tiles <= MOST_TILES_IN_ONE_BLOCK)
        return launch_pass(WHOLE, *call, tile, (int)tiles * tile.tokens, scratch, stream);
    EPF_TRY(launch_pass(FIRST, *call, tile, span, scratch, stream));
    return launch_pass(SECOND, *call, tile, span, scratch, stream);
}

epf_status epf_route_cuda_preload(void) {
    return epf_gpu_preload(EPF_KERNEL_LIST(kernels),
                           block_tables_bytes(EPF_MAX_EXPERTS, EPF_MAX_EXPERTS));
}
