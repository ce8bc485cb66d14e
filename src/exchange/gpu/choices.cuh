// Numbering a rank's own choices. A warp holds as many whole tokens as fit, a choice to a lane.
//
// A block numbers a run of tokens. In low latency it counts all the choices before that run itself,
// which costs less than waiting for the other blocks' counts. `tallies` is [experts + R] in shared
// memory: choices by expert, then tokens by rank.
#ifndef EPF_EXCHANGE_GPU_CHOICES_CUH
#define EPF_EXCHANGE_GPU_CHOICES_CUH

#include "exchange/gpu/turn.cuh"

struct seat {
    int warp_tokens;
    int token;  // within the warp; `warp_tokens` in a lane that is left over
    int column; // k
};

EPF_DEVICE seat take_seat(int topk) {
    // Exact for numbers up to 32, and far shorter than an integer division.
    float reciprocal = fast_reciprocal((float)topk);
    int token = (int)(((float)lane_id() + 0.5f) * reciprocal);
    return {(int)((WARP + 0.5f) * reciprocal), token, lane_id() - token * topk};
}

// The lanes that hold this lane's token.
EPF_DEVICE unsigned token_lanes(seat at, int topk) {
    return ALL_LANES >> (WARP - topk) << (lane_id() - at.column);
}

// The lane's token when `warp` of a block's warps start at `first`; `end` if it has none.
EPF_DEVICE int seated_token(seat at, int first, int warp, int end) {
    unsigned token = (unsigned)first + warp * at.warp_tokens + at.token;
    return at.token < at.warp_tokens ? (int)min(token, (unsigned)end) : end;
}

EPF_INLINE int tally_cells(const epf_world *world) {
    return world->experts + world->ranks;
}

EPF_INLINE size_t tallies_bytes(const epf_world *world) {
    return (size_t)tally_cells(world) * sizeof(int32_t);
}

// A barrier must follow.
EPF_DEVICE void clear_tallies(const epf_world *world, int32_t *tallies) {
    FOR_THREADS (at, tally_cells(world))
        tallies[at] = 0;
}

// An id in its two halves, so that nothing waits for the load. A 32-bit id's `high` is 0.
struct given_id {
    int32_t low, high;
};

EPF_DEVICE const int32_t *id_address(const epf_routing *routing, int token, int column) {
    int64_t at = token * routing->ids_stride + column;
    return (const int32_t *)routing->ids + (routing->ids_dtype == EPF_INT64 ? 2 * at : at);
}

EPF_DEVICE given_id load_id(const epf_routing *routing, const int32_t *address, bool exists) {
    given_id id = {EPF_NO_EXPERT, 0};
    if (exists)
        id.low = address[0];
    if (routing->ids_dtype == EPF_INT64)
        id.high = exists ? address[1] : EPF_NO_EXPERT;
    return id;
}

struct given_choice {
    given_id id;
    float weight;
};

EPF_DEVICE given_choice load_choice(const epf_routing *routing, int token, int column, int end) {
    given_choice given = {load_id(routing, id_address(routing, token, column), token < end), 1.0f};
    if (routing->weights && token < end)
        given.weight = routing->weights[token * routing->weights_stride + column];
    return given;
}

// -1 for an id that is not sent.
EPF_DEVICE int destination_of(const epf_world *world, int id) {
    int rank = epf_rank_of(world, id);
    return (unsigned)id < (unsigned)world->experts ? rank : -1;
}

// The id as a choice holds it; one out of range is reported.
EPF_DEVICE int checked_id(const epf_step *step, const epf_routing *routing, given_id id,
                          int token) {
    const epf_world *world = &step->world;
    if (id.high == 0 && (unsigned)id.low < (unsigned)(world->experts + world->identity_experts))
        return id.low;
    int64_t whole = routing->ids_dtype == EPF_INT64
                        ? (int64_t)((uint64_t)id.high << 32 | (uint32_t)id.low)
                        : id.low;
    if (whole != EPF_NO_EXPERT)
        report_fault(world, coming_step(step), EPF_FAULT_EXPERT_ID, world->rank, whole, token);
    return EPF_NO_EXPERT;
}

// The lanes whose destination is the same as this lane's, and those where it is lower.
struct lanes_by_rank {
    unsigned same, lower;
};

// `rank` is below `ranks`. A lane where it is -1 gets no lanes, and is among no other's.
EPF_DEVICE lanes_by_rank compare_ranks(int rank, int ranks) {
    unsigned differing = 0, lower = 0;
#pragma unroll 1
    for (int bit = 1; bit < ranks; bit *= 2) {
        unsigned own = rank & bit ? ALL_LANES : 0, differs = warp_ballot(own) ^ own;
        lower = (lower & ~differs) | (own & differs);
        differing |= differs;
    }
    unsigned sent = warp_ballot(rank >= 0) & (rank >= 0 ? ALL_LANES : 0);
    return {sent & ~differing, sent & lower};
}

// Whether the lane is its token's first with that destination.
EPF_DEVICE bool leads_token(seat at, int topk, lanes_by_rank lanes) {
    return (lanes.same & token_lanes(at, topk)) << (WARP - 1 - lane_id()) == 1u << (WARP - 1);
}

EPF_DEVICE void tally_choice(const epf_world *world, seat at, int topk, int id, int32_t *tallies) {
    int rank = destination_of(world, id);
    bool leads = leads_token(at, topk, compare_ranks(rank, world->ranks));
    if (rank >= 0)
        atomicAdd(&tallies[id], 1);
    if (leads)
        atomicAdd(&tallies[world->experts + rank], 1);
}

// The ids that a warp counts next, when `warps` of them count the tokens before some `end`.
struct earlier_ids {
    static constexpr int IN_FLIGHT = 3;
    given_id ids[IN_FLIGHT];
};

EPF_DEVICE earlier_ids load_earlier(const epf_routing *routing, seat at, int warps, int first,
                                    int end) {
    earlier_ids loaded;
    int stride = warps * at.warp_tokens;
    int left = at.token < at.warp_tokens ? end - first - at.token : 0;
    const int32_t *address = id_address(routing, first + at.token, at.column);
    int64_t words = id_address(routing, stride, 0) - id_address(routing, 0, 0);
#pragma unroll
    for (int turn = 0; turn < earlier_ids::IN_FLIGHT; turn++)
        loaded.ids[turn] = load_id(routing, address + turn * words, turn * stride < left);
    return loaded;
}

// `loaded` is from the warp's `first` token on. A barrier must follow.
EPF_DEVICE void tally_earlier(const epf_step *step, const epf_routing *routing, seat at, int warps,
                              int first, int end, earlier_ids loaded, int32_t *tallies) {
    int stride = warps * at.warp_tokens;
#pragma unroll 1
    for (int left = end - first; left > 0;) {
        earlier_ids counted = loaded;
        if (left > earlier_ids::IN_FLIGHT * stride)
            loaded =
                load_earlier(routing, at, warps, end - left + earlier_ids::IN_FLIGHT * stride, end);
#pragma unroll
        for (int turn = 0; turn < earlier_ids::IN_FLIGHT; turn++, left -= stride)
            if (left > 0)
                tally_choice(&step->world, at, step->route.topk,
                             counted.ids[turn].high ? EPF_NO_EXPERT : counted.ids[turn].low,
                             tallies);
    }
}

// A choice numbered within its warp alone.
struct draft_choice {
    epf_choice choice;
    int rank;
    bool last_of_expert, last_of_rank;
};

EPF_DEVICE draft_choice draft(const epf_step *step, const epf_routing *routing, seat at,
                              given_choice given, int token) {
    int topk = step->route.topk;
    int expert = checked_id(step, routing, given.id, token);
    int rank = destination_of(&step->world, expert);
    unsigned same_expert = warp_match(expert);
    lanes_by_rank lanes = compare_ranks(rank, step->world.ranks);
    bool leads = leads_token(at, topk, lanes);
    unsigned leaders = warp_ballot(leads), same_rank = lanes.same & leaders;
    unsigned columns = token_lanes(at, topk);
    unsigned earlier_tokens = (1u << (lane_id() - at.column)) - 1;
    epf_choice choice = {(int16_t)expert,
                         (uint8_t)__popc(lanes.lower & leaders & columns),
                         leads,
                         __popc(same_rank & earlier_tokens),
                         __popc(same_expert & lanes_below()),
                         given.weight};
    return {choice, rank, rank >= 0 && same_expert >> lane_id() == 1,
            leads && same_rank >> lane_id() == 1};
}

// Adds the tallies to the warp's drafts, and the drafts to the tallies. Warps must take turns.
EPF_DEVICE epf_choice number_choice(const epf_world *world, draft_choice mine, int32_t *tallies) {
    epf_choice choice = mine.choice;
    if (mine.rank >= 0) {
        choice.index += tallies[choice.expert];
        choice.position += tallies[world->experts + mine.rank];
    }
    warp_sync();
    if (mine.last_of_expert)
        tallies[choice.expert] = choice.index + 1;
    if (mine.last_of_rank)
        tallies[world->experts + mine.rank] = choice.position + 1;
    return choice;
}

// What a lane without a choice holds.
EPF_DEVICE epf_choice no_choice() {
    return {EPF_NO_EXPERT, 0, 0, 0, 0, 0.0f};
}

// These two move a choice in one piece, where the compiler would take it field by field.

EPF_DEVICE epf_choice read_choice(const epf_choice *from) {
    uint4 words = *(const uint4 *)from;
    return {(int16_t)words.x, (uint8_t)(words.x >> 16), (uint8_t)(words.x >> 24),
            (int32_t)words.y, (int32_t)words.z,         __uint_as_float(words.w)};
}

EPF_DEVICE void write_choice(epf_choice *to, epf_choice choice) {
    *(uint4 *)to = {
        (uint16_t)choice.expert | (uint32_t)choice.ordinal << 16 | (uint32_t)choice.leads << 24,
        (uint32_t)choice.position, (uint32_t)choice.index, __float_as_uint(choice.weight)};
}

// Lane k gets the token's k-th choice.
EPF_DEVICE epf_choice stored_choice(const epf_route *route, int token) {
    return lane_id() < route->topk ? route->choices[token * route->topk + lane_id()] : no_choice();
}

#endif
