// Numbering a rank's own choices (top-k entries): each gets its token's `position` among the tokens
// for its rank, and its `index` among the choices of its expert, with no atomic deciding an order.
// Each warp handles WARP / K tokens, one lane for each top-k entry.
//
// A block numbers a range of tokens. In low latency it counts all the choices before that range
// itself, which costs less than waiting for the other blocks' counts. `histogram` is [experts + R]
// in shared memory: choices by expert, then tokens by rank.
#ifndef EPF_EXCHANGE_GPU_CHOICES_CUH
#define EPF_EXCHANGE_GPU_CHOICES_CUH

#include "exchange/gpu/handshake.cuh"

struct lane_map {
    int warp_tokens;
    int token;  // within the warp; `warp_tokens` in a lane that is left over
    int column; // k
};

EPF_DEVICE lane_map map_lanes(int topk) {
    // Exact for numbers up to 64, and far shorter than an integer division.
    float reciprocal = fast_reciprocal((float)topk);
    int token = (int)(((float)lane_id() + 0.5f) * reciprocal);
    return {(int)((WARP + 0.5f) * reciprocal), token, lane_id() - token * topk};
}

// The lanes that hold this lane's token.
EPF_DEVICE lane_mask token_lanes(lane_map map, int topk) {
    return ALL_LANES >> (WARP - topk) << (lane_id() - map.column);
}

// The lane's token when `warp` of a block's warps start at `first`; `end` if it has none.
EPF_DEVICE int lane_token(lane_map map, int first, int warp, int end) {
    unsigned token = (unsigned)first + warp * map.warp_tokens + map.token;
    return map.token < map.warp_tokens ? (int)min(token, (unsigned)end) : end;
}

EPF_INLINE int histogram_bins(const epf_comm *comm) {
    return comm->experts + comm->ranks;
}

EPF_INLINE size_t histogram_bytes(const epf_comm *comm) {
    return (size_t)histogram_bins(comm) * sizeof(int32_t);
}

// A barrier must follow.
EPF_DEVICE void clear_histogram(const epf_comm *comm, int32_t *histogram) {
    FOR_THREADS (at, histogram_bins(comm))
        histogram[at] = 0;
}

// An id as two 32-bit words, so that nothing waits for the load. A 32-bit id's `high` is 0.
struct raw_id {
    int32_t low, high;
};

EPF_DEVICE const int32_t *id_address(const epf_routing *routing, int token, int column) {
    int64_t at = token * routing->ids_stride + column;
    return (const int32_t *)routing->ids + (routing->ids_dtype == EPF_INT64 ? 2 * at : at);
}

EPF_DEVICE raw_id load_id(const epf_routing *routing, const int32_t *address, bool exists) {
    raw_id id = {EPF_NO_EXPERT, 0};
    if (exists)
        id.low = address[0];
    if (routing->ids_dtype == EPF_INT64)
        id.high = exists ? address[1] : EPF_NO_EXPERT;
    return id;
}

struct raw_choice {
    raw_id id;
    float weight;
};

EPF_DEVICE raw_choice load_choice(const epf_routing *routing, int token, int column, int end) {
    raw_choice given = {load_id(routing, id_address(routing, token, column), token < end), 1.0f};
    if (routing->weights && token < end)
        given.weight = routing->weights[token * routing->weights_stride + column];
    return given;
}

// The id as a choice holds it; one out of range is reported.
EPF_DEVICE int checked_id(const epf_step *step, const epf_routing *routing, raw_id id, int token) {
    const epf_comm *comm = &step->comm;
    if (id.high == 0 && (unsigned)id.low < (unsigned)(comm->experts + comm->identity_experts))
        return id.low;
    int64_t wide_id = routing->ids_dtype == EPF_INT64
                          ? (int64_t)((uint64_t)id.high << 32 | (uint32_t)id.low)
                          : id.low;
    if (wide_id != EPF_NO_EXPERT)
        report_fault(comm, coming_step(step), EPF_FAULT_EXPERT_ID, comm->rank, wide_id, token);
    return EPF_NO_EXPERT;
}

// The lanes whose destination is the same as this lane's, and those where it is lower.
struct lanes_by_rank {
    lane_mask same, lower;
};

// `rank` is below `ranks`. A lane where it is -1 gets no lanes, and is among no other's.
EPF_DEVICE lanes_by_rank compare_ranks(int rank, int ranks) {
    lane_mask differing = 0, lower = 0;
#pragma unroll 1
    for (int bit = 1; bit < ranks; bit *= 2) {
        lane_mask own = rank & bit ? ALL_LANES : 0, differs = warp_ballot(own) ^ own;
        lower = (lower & ~differs) | (own & differs);
        differing |= differs;
    }
    lane_mask sent = warp_ballot(rank >= 0) & (rank >= 0 ? ALL_LANES : 0);
    return {sent & ~differing, sent & lower};
}

// Whether the lane is its token's first with that destination.
EPF_DEVICE bool is_first_on_rank(lane_map map, int topk, lanes_by_rank lanes) {
    return (lanes.same & token_lanes(map, topk)) << (WARP - 1 - lane_id()) == lane_mask(1)
                                                                                  << (WARP - 1);
}

EPF_DEVICE void count_choice(const epf_comm *comm, lane_map map, int topk, int id,
                             int32_t *histogram) {
    int rank = epf_destination_of(comm, id);
    bool first_on_rank = is_first_on_rank(map, topk, compare_ranks(rank, comm->ranks));
    if (rank >= 0)
        atomicAdd(&histogram[id], 1);
    if (first_on_rank)
        atomicAdd(&histogram[comm->experts + rank], 1);
}

// The ids that a warp counts next, when `warps` of them count the tokens before some `end`.
struct earlier_ids {
    static constexpr int IN_FLIGHT = 3;
    raw_id ids[IN_FLIGHT];
};

EPF_DEVICE earlier_ids load_earlier(const epf_routing *routing, lane_map map, int warps, int first,
                                    int end) {
    earlier_ids loaded;
    int stride = warps * map.warp_tokens;
    int left = map.token < map.warp_tokens ? end - first - map.token : 0;
    const int32_t *address = id_address(routing, first + map.token, map.column);
    int64_t words = id_address(routing, stride, 0) - id_address(routing, 0, 0);
#pragma unroll
    for (int unrolled = 0; unrolled < earlier_ids::IN_FLIGHT; unrolled++)
        loaded.ids[unrolled] =
            load_id(routing, address + unrolled * words, unrolled * stride < left);
    return loaded;
}

// Adds the tokens from `first` up to `end` to the histogram; `loaded` has the first of them. A
// barrier must follow.
EPF_DEVICE void count_earlier(const epf_step *step, const epf_routing *routing, lane_map map,
                              int warps, int first, int end, earlier_ids loaded,
                              int32_t *histogram) {
    int stride = warps * map.warp_tokens;
#pragma unroll 1
    for (int left = end - first; left > 0;) {
        earlier_ids counted = loaded;
        if (left > earlier_ids::IN_FLIGHT * stride)
            loaded = load_earlier(routing, map, warps, end - left + earlier_ids::IN_FLIGHT * stride,
                                  end);
#pragma unroll
        for (int unrolled = 0; unrolled < earlier_ids::IN_FLIGHT; unrolled++, left -= stride)
            if (left > 0)
                count_choice(&step->comm, map, step->route.topk,
                             counted.ids[unrolled].high ? EPF_NO_EXPERT : counted.ids[unrolled].low,
                             histogram);
    }
}

// A choice numbered within its warp alone.
struct warp_choice {
    epf_choice choice;
    int rank;
    bool last_of_expert, last_of_rank;
};

EPF_DEVICE warp_choice number_in_warp(const epf_step *step, const epf_routing *routing,
                                      lane_map map, raw_choice given, int token) {
    int topk = step->route.topk;
    int expert = checked_id(step, routing, given.id, token);
    int rank = epf_destination_of(&step->comm, expert);
    lane_mask same_expert = warp_match(expert);
    lanes_by_rank lanes = compare_ranks(rank, step->comm.ranks);
    bool first_on_rank = is_first_on_rank(map, topk, lanes);
    lane_mask firsts = warp_ballot(first_on_rank), same_rank = lanes.same & firsts;
    lane_mask columns = token_lanes(map, topk);
    lane_mask earlier_tokens = lanes_below(lane_id() - map.column);
    epf_choice choice = {(int16_t)expert,
                         (uint8_t)count_lanes(lanes.lower & firsts & columns),
                         first_on_rank,
                         count_lanes(same_rank & earlier_tokens),
                         count_lanes(same_expert & lanes_below()),
                         given.weight};
    return {choice, rank, rank >= 0 && same_expert >> lane_id() == 1,
            first_on_rank && same_rank >> lane_id() == 1};
}

// Offsets the warp's numbers by the histogram, then adds the warp's choices to it. Warps must call
// it one after another, in token order.
EPF_DEVICE epf_choice number_choice(const epf_comm *comm, warp_choice mine, int32_t *histogram) {
    epf_choice choice = mine.choice;
    if (mine.rank >= 0) {
        choice.index += histogram[choice.expert];
        choice.position += histogram[comm->experts + mine.rank];
    }
    warp_sync();
    if (mine.last_of_expert)
        histogram[choice.expert] = choice.index + 1;
    if (mine.last_of_rank)
        histogram[comm->experts + mine.rank] = choice.position + 1;
    return choice;
}

// What a lane without a choice holds.
EPF_DEVICE epf_choice no_choice() {
    return {EPF_NO_EXPERT, 0, 0, 0, 0, 0.0f};
}

// These two move a choice as one 16-byte vector, where the compiler would go field by field.

EPF_DEVICE epf_choice read_choice(const epf_choice *from) {
    uint4 words = *(const uint4 *)from;
    return {(int16_t)words.x, (uint8_t)(words.x >> 16), (uint8_t)(words.x >> 24),
            (int32_t)words.y, (int32_t)words.z,         __uint_as_float(words.w)};
}

EPF_DEVICE void write_choice(epf_choice *to, epf_choice choice) {
    *(uint4 *)to = {(uint16_t)choice.expert | (uint32_t)choice.ordinal << 16 |
                        (uint32_t)choice.first_on_rank << 24,
                    (uint32_t)choice.position, (uint32_t)choice.index,
                    __float_as_uint(choice.weight)};
}

// Lane k gets the token's k-th choice.
EPF_DEVICE epf_choice stored_choice(const epf_route *route, int token) {
    return lane_id() < route->topk ? route->choices[token * route->topk + lane_id()] : no_choice();
}

#endif
