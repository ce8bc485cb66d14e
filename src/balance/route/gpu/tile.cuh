// Counting and replica choice by one block, a tile of tokens at a time, with a thread for each
// choice. A token sets its bit in a bitmap for each of its experts. The bits below its own then
// give its index among that expert's tokens, so no atomic decides an order, and the popcount is the
// expert's load. One SM issues all of a tile's instructions, so they are kept few.
#ifndef EPF_BALANCE_ROUTE_GPU_TILE_CUH
#define EPF_BALANCE_ROUTE_GPU_TILE_CUH

#include "balance/route/state.h"
#include "core/dtype.h"
#include "device/ptx.cuh"

constexpr int MOST_THREADS = 1024;
constexpr int MAP_BITS = 128;
constexpr int WORD_BITS = 32; // of a map
constexpr int RECIPROCAL_BITS = 20;

struct tiling {
    int threads;
    int tokens;     // of a whole tile
    int reciprocal; // of K: exact for the choices of a tile
    int id_bytes;
    int64_t ids_row_bytes, slots_row_bytes;
};

// Idle warps cost time too, so a block has only what its choices or its tables can use.
static tiling tiling_of(const epf_balancer_call *call, int least_threads, int most_threads) {
    int tokens = (int)epf_min(epf_min(MAP_BITS, most_threads / call->topk), call->tokens);
    int64_t wanted = epf_max(epf_max(tokens * call->topk, call->slot_count), least_threads);
    int id_bytes = epf_dtype_bytes(call->ids_dtype);
    return {(int)epf_min(epf_round_up(wanted, WARP), most_threads),
            tokens,
            (int)epf_div_up(1 << RECIPROCAL_BITS, call->topk),
            id_bytes,
            call->ids_stride * id_bytes,
            call->slots ? call->slots_stride * id_bytes : 0};
}

// In dynamic shared memory. Only thread e % threads writes expert e's cursor, or clears its map.
struct block_tables {
    uint4 *maps;
    epf_replica_run *runs;
    uint16_t *cursors;
    uint16_t *replicas;
};

static constexpr int block_tables_bytes(int experts, int slots) {
    return experts * (sizeof(uint4) + sizeof(epf_replica_run) + sizeof(uint16_t)) +
           slots * sizeof(uint16_t);
}

// Cursors start from `start`, or from 0 without one, and are noted in `pin` if there is one.
EPF_DEVICE block_tables open_tables(const epf_balancer_call &call, const uint32_t *start,
                                    uint32_t *pin) {
    extern __shared__ uint4 shared_maps[];
    epf_replica_run *runs = (epf_replica_run *)(shared_maps + call.experts);
    uint16_t *cursors = (uint16_t *)(runs + call.experts);
    block_tables tables = {shared_maps, runs, cursors, cursors + call.experts};
    int at = threadIdx.x;
#pragma unroll 1
    for (; at < call.experts; at += blockDim.x) {
        uint32_t cursor = start ? start[at] : 0;
        epf_replica_run run = call.runs[at];
        uint16_t replica = call.replicas[at]; // here, so that it shares their trip to memory
        tables.maps[at] = {};
        tables.runs[at] = run;
        tables.cursors[at] = (uint16_t)cursor;
        tables.replicas[at] = replica;
        if (pin)
            pin[at] = cursor;
    }
#pragma unroll 1
    for (; at < call.slot_count; at += blockDim.x)
        tables.replicas[at] = call.replicas[at];
    return tables;
}

// Exact for values below 2^20, at a third of the instructions of `%`.
EPF_DEVICE unsigned small_remainder(unsigned value, unsigned divisor) {
    return value - (unsigned)(((float)value + 0.5f) * fast_reciprocal((float)divisor)) * divisor;
}

// A thread's choice, which moves on by a tile at a time through its block's span of tokens.
struct thread_choice {
    int token;       // within the tile; beyond any span, for a thread without a choice
    int tokens;      // from the tile's start to the span's end
    int real_tokens; // the same, without padding
    char *id;
    char *slot;
};

EPF_DEVICE thread_choice first_choice(const epf_balancer_call &call, const tiling &tile,
                                      int64_t first, int tokens) {
    int token = threadIdx.x * tile.reciprocal >> RECIPROCAL_BITS;
    int column_bytes = (threadIdx.x - token * call.topk) * tile.id_bytes;
    return {token < tile.tokens ? token : INT32_MAX / 2, tokens,
            (int)epf_min(epf_max(epf_real_tokens(&call) - first, 0), tokens),
            (char *)call.ids + (first + token) * tile.ids_row_bytes + column_bytes,
            (char *)call.slots + (first + token) * tile.slots_row_bytes + column_bytes};
}

EPF_DEVICE thread_choice next_tile(thread_choice at, const tiling &tile) {
    return {at.token, at.tokens - tile.tokens, at.real_tokens - tile.tokens,
            at.id + tile.tokens * tile.ids_row_bytes, at.slot + tile.tokens * tile.slots_row_bytes};
}

EPF_DEVICE unsigned bits_below(unsigned word, int bit) {
    return __popc(word & __funnelshift_lc(~0u, 0, max(bit, 0)));
}

EPF_DEVICE int slot_of_expert(const block_tables &tables, int expert, int token) {
    epf_replica_run run = tables.runs[expert];
    unsigned cursor = tables.cursors[expert];
    // Lanes that need no map all read the same one, which spares the banks.
    uint4 map = tables.maps[run.count > 1 ? expert : 0];
    cursor += bits_below(map.x, token) + bits_below(map.y, token - 32) +
              bits_below(map.z, token - 64) + bits_below(map.w, token - 96);
    return tables.replicas[run.first + small_remainder(cursor, run.count)];
}

// The whole block calls this, with a barrier since it last wrote the tables. After the span's last
// tile the cursors go to `final_cursors`, if there is one.
EPF_DEVICE void route_tile(const epf_balancer_call &call, const tiling &tile,
                           const block_tables &tables, thread_choice at, int id,
                           uint32_t *final_cursors) {
    id = at.token < at.real_tokens ? id : EPF_NO_EXPERT;
    bool is_expert = (unsigned)id < (unsigned)call.experts;
    unsigned bit = 1u << (at.token & (WORD_BITS - 1));
    unsigned earlier = 0;
    if (is_expert)
        earlier = atomicOr((unsigned *)&tables.maps[id] + (unsigned)at.token / WORD_BITS, bit);
    __syncthreads();

    if (call.slots && at.token < at.tokens)
        epf_store_id(at.slot, call.ids_dtype, 0,
                     is_expert ? slot_of_expert(tables, id, at.token)
                               : epf_slot_of_other_id(&call, id));
    if ((earlier & bit) && call.counts) // The token has repeated an id.
        atomicAdd(&call.counts[id], 1);

    bool last = at.tokens <= tile.tokens;
    if (!last)
        __syncthreads();
#pragma unroll 1
    for (int expert = threadIdx.x; expert < call.experts; expert += blockDim.x) {
        uint4 map = tables.maps[expert];
        unsigned tokens = __popc(map.x) + __popc(map.y) + __popc(map.z) + __popc(map.w);
        unsigned cursor =
            small_remainder(tables.cursors[expert] + tokens, tables.runs[expert].count);
        if (call.counts)
            atomicAdd(&call.counts[expert], tokens);
        if (last && final_cursors)
            final_cursors[expert] = cursor;
        if (!last) {
            tables.cursors[expert] = (uint16_t)cursor;
            tables.maps[expert] = {};
        }
    }
}

#endif
