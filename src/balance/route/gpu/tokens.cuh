// A block's passes over a span of tokens, for the rules that share counts: one counts each expert's
// tokens, and the other gives them their slots. As in tile.cuh, a token sets its bit in its
// experts' bitmaps, and the bits below its own number it, so no atomic decides an order.
#ifndef EPF_BALANCE_ROUTE_GPU_TOKENS_CUH
#define EPF_BALANCE_ROUTE_GPU_TOKENS_CUH

#include "balance/route/rule_call.h"
#include "balance/solve/phases.h"
#include "core/dtype.h"

constexpr int TILE_TOKENS = 128; // the bits of a uint4

struct token_span {
    int first, end;
    int real_end;        // padding begins here
    unsigned reciprocal; // of K
    int64_t first_id;    // of the thread's first choice, loaded early
};

struct tile_choice {
    int token, k; // the token counts from the tile's start
};

// 2^20 / K, rounded up, divides a tile's choices exactly.
EPF_INLINE unsigned reciprocal_of_topk(int topk) {
    return ((1u << 20) + topk - 1) / topk;
}

EPF_DEVICE tile_choice choice_at(const epf_balancer_call &ids, const token_span &span, int at) {
    int token = (int)(at * span.reciprocal >> 20);
    return {token, at - token * ids.topk};
}

EPF_DEVICE int64_t load_choice(const epf_balancer_call &ids, int tile, tile_choice choice) {
    return epf_load_id(ids.ids, ids.ids_dtype, (tile + choice.token) * ids.ids_stride + choice.k);
}

EPF_DEVICE token_span open_span(const epf_balancer_call &ids, int first, int end,
                                unsigned reciprocal) {
    token_span span = {first, end, 0, reciprocal, EPF_NO_EXPERT};
    tile_choice choice = choice_at(ids, span, threadIdx.x);
    if (first + choice.token < end)
        span.first_id = load_choice(ids, first, choice);
    span.real_end = (int)epf_min(epf_real_tokens(&ids), end);
    return span;
}

// Calls `visit` with each of a tile's choices and its id, which is EPF_NO_EXPERT in padding.
template <typename VISIT>
EPF_DEVICE void for_choices(const epf_balancer_call &ids, const token_span &span, int tile,
                            VISIT visit) {
    EPF_FOR_EACH (at, min(span.end - tile, TILE_TOKENS) * ids.topk) {
        tile_choice choice = choice_at(ids, span, at);
        bool loaded = tile == span.first && at == (int)threadIdx.x;
        int64_t id = loaded ? span.first_id : load_choice(ids, tile, choice);
        visit(choice, tile + choice.token < span.real_end ? id : EPF_NO_EXPERT);
    }
}

EPF_DEVICE bool is_expert(const epf_balancer_call &ids, int64_t id) {
    return (uint64_t)id < (uint64_t)ids.experts;
}

// Tells whether the token had set it already.
EPF_DEVICE bool set_bit(uint4 *map, int token) {
    unsigned bit = 1u << (token & 31);
    return atomicOr((unsigned *)map + token / 32, bit) & bit;
}

EPF_DEVICE int bits_under(unsigned word, int bit) {
    return __popc(bit >= 32 ? word : word & ((1u << max(bit, 0)) - 1));
}

EPF_DEVICE int tokens_before(uint4 map, int token) {
    return bits_under(map.x, token) + bits_under(map.y, token - 32) +
           bits_under(map.z, token - 64) + bits_under(map.w, token - 96);
}

// Adds each expert's bits to its total, and clears them.
EPF_DEVICE void drain_maps(int experts, uint4 *maps, int32_t *totals) {
    EPF_FOR_EACH (expert, experts) {
        totals[expert] += tokens_before(maps[expert], TILE_TOKENS);
        maps[expert] = {};
    }
}

// Both passes need `maps` [E] cleared before a barrier.

// `totals` [E] start as zeros. Each is complete for the thread that EPF_FOR_EACH gives its expert.
EPF_DEVICE void count_span(const epf_balancer_call &ids, const token_span &span, uint4 *maps,
                           int32_t *totals) {
#pragma unroll 1
    for (int tile = span.first; tile < span.real_end; tile += TILE_TOKENS) {
        if (tile > span.first)
            epf_barrier();
        for_choices(ids, span, tile, [&](tile_choice choice, int64_t id) {
            // A repeated id is load, though its token counts once.
            if (is_expert(ids, id) && set_bit(&maps[id], choice.token) && ids.counts)
                atomicAdd(&ids.counts[id], 1);
        });
        epf_barrier();
        drain_maps(ids.experts, maps, totals);
    }
}

EPF_DEVICE void add_load(const epf_balancer_call &ids, int expert, int32_t tokens) {
    if (ids.counts && tokens)
        atomicAdd(&ids.counts[expert], (uint32_t)tokens);
}

// `slot_of` takes an expert, and the token's number within the tile.
template <typename SLOT_OF>
EPF_DEVICE void store_tile(const epf_balancer_call &ids, const token_span &span, int tile,
                           SLOT_OF slot_of) {
    for_choices(ids, span, tile, [&](tile_choice choice, int64_t id) {
        epf_store_id(ids.slots, ids.ids_dtype, (tile + choice.token) * ids.slots_stride + choice.k,
                     is_expert(ids, id) ? slot_of((int)id, choice.token)
                                        : epf_slot_of_other_id(&ids, id));
    });
}

// `positions` [E] are those of the span's first token of each expert.
EPF_DEVICE void map_span(const epf_rule_call &call, const token_span &span, uint4 *maps,
                         int32_t *positions, const int32_t *slot_rows) {
#pragma unroll 1
    for (int tile = span.first; tile < span.end; tile += TILE_TOKENS) {
        if (tile > span.first) {
            epf_barrier();
            drain_maps(call.ids.experts, maps, positions);
            epf_barrier();
        }
        for_choices(call.ids, span, tile, [&](tile_choice choice, int64_t id) {
            if (is_expert(call.ids, id))
                set_bit(&maps[id], choice.token);
        });
        epf_barrier();
        store_tile(call.ids, span, tile, [&](int expert, int token) {
            return epf_slot_at(&call, slot_rows, expert,
                               positions[expert] + tokens_before(maps[expert], token));
        });
    }
}

#endif
