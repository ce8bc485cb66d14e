// The matching of solve/matching.c, by one warp. Lane r has rank r's time, and each of the first 32
// lanes four of the movable experts, so a search touches no memory and needs no barrier.
#ifndef EPF_BALANCE_ROUTE_GPU_MATCHING_CUH
#define EPF_BALANCE_ROUTE_GPU_MATCHING_CUH

#include "balance/route/gpu/solver.cuh"
#include "balance/solve/matching.h"

constexpr int MOVABLE_PER_LANE = EPF_MATCHING_EXPERTS / EPF_MATCHING_RANKS;
static_assert(EPF_MATCHING_RANKS <= WARP, "a lane for each rank");

#define FOR_MOVABLE(at) _Pragma("unroll") for (int at = 0; at < MOVABLE_PER_LANE; at++)

struct lane_experts {
    epf_movable listed[MOVABLE_PER_LANE];
};

// Ranks are sets of one bit here.
struct lane_matching {
    uint32_t holders[MOVABLE_PER_LANE], place[MOVABLE_PER_LANE];
    int32_t time;
};

EPF_DEVICE lane_experts load_movable(const epf_rule_table *table) {
    lane_experts own = {};
    FOR_MOVABLE(at)
    if (lane_id() < EPF_MATCHING_RANKS)
        own.listed[at] = table->movable[lane_id() * MOVABLE_PER_LANE + at];
    return own;
}

EPF_DEVICE uint32_t lowest_rank(bool vote) {
    uint32_t ranks = (uint32_t)warp_ballot(vote);
    return ranks & -ranks;
}

// This lane's rank, as a set.
EPF_DEVICE uint32_t own_rank() {
    return lane_id() < EPF_MATCHING_RANKS ? 1u << lane_id() : 0;
}

// Most paths have one edge, so this loop is kept short. `open_time` is the most with which this
// lane's rank can take an expert.
EPF_DEVICE void move_straight(lane_matching *own, int32_t weight_rows, int32_t limit,
                              int32_t open_time) {
#pragma unroll 1
    for (;;) {
        uint32_t over = (uint32_t)warp_ballot(own->time > limit);
        uint32_t under = (uint32_t)warp_ballot(own->time <= open_time), from = 0, to = 0;
        if (!over)
            return;
        int32_t change = own->time > limit ? -weight_rows : weight_rows, moved = 0;
#pragma unroll
        for (int at = MOVABLE_PER_LANE - 1; at >= 0; at--) {
            uint32_t takers = own->place[at] & over ? own->holders[at] & under : 0;
            from = takers ? own->place[at] : from;
            moved = takers ? at : moved;
            to = takers ? takers : to;
        }
        lane_mask movers = warp_ballot(to);
        to = movers & lanes_below() ? 0 : to & -to;
        uint32_t pair = warp_or(to ? from | to : 0);
        FOR_MOVABLE(at)
        own->place[at] = to && at == moved ? to : own->place[at];
        own->time += pair & own_rank() ? change : 0;
        if (!movers)
            return;
    }
}

// Moves one expert from a rank among `senders` to the rank `to`, and gives the rank that it left.
EPF_DEVICE uint32_t move_one(lane_matching *own, uint32_t senders, uint32_t to) {
    uint32_t from = 0;
    bool takes[MOVABLE_PER_LANE];
    FOR_MOVABLE(at) {
        takes[at] = !from && (own->holders[at] & to) && (own->place[at] & senders);
        from = takes[at] ? own->place[at] : from;
    }
    int winner = lowest_lane(warp_ballot(from));
    FOR_MOVABLE(at)
    own->place[at] = takes[at] && lane_id() == winner ? to : own->place[at];
    return warp_shuffle(from, winner);
}

EPF_DEVICE bool augment(lane_matching *own, int32_t weight_rows, int32_t limit) {
    const uint32_t lane = own_rank();
    int32_t busiest = (int32_t)warp_max(own->time);
    if (busiest <= limit)
        return false;
    uint32_t source = lowest_rank(own->time == busiest), reached = source, to = 0;
    int level = lane & source ? 0 : -1, length = 0;
    unsigned room = own->time + weight_rows < busiest ? busiest - own->time : 0;
#pragma unroll 1
    while (!to) {
        uint32_t next = 0;
        FOR_MOVABLE(at)
        next |= own->place[at] & reached ? own->holders[at] : 0;
        next = warp_or(next) & ~reached;
        if (!next)
            return false;
        reached |= next;
        length++;
        level = lane & next ? length : level;
        unsigned offer = lane & next ? room : 0, most = warp_max(offer);
        to = lowest_rank(offer && offer == most);
    }
    own->time += lane & to ? weight_rows : lane & source ? -weight_rows : 0;
#pragma unroll 1
    while (length-- > 0)
        to = move_one(own, (uint32_t)warp_ballot(level == length), to);
    return true;
}

// `times` [2][R] are those of the fixed choice's pinned experts, and of its others. `chosen` [E]
// has its slots, some of which change.
EPF_DEVICE void match_experts(const lane_experts &experts, const epf_replica_table *table,
                              const int32_t *rows, const int32_t *times, int32_t weight_rows,
                              int32_t *chosen) {
    lane_matching own;
    bool is_rank = lane_id() < table->ranks;
    int32_t pinned = is_rank ? times[lane_id()] : 0;
    own.time = is_rank ? pinned + times[table->ranks + lane_id()] : 0;
    FOR_MOVABLE(at) {
        int32_t count = rows[experts.listed[at].expert];
        own.holders[at] = count > 0 && count <= weight_rows ? experts.listed[at].holders : 0;
        own.place[at] = 1u << experts.listed[at].rank;
    }
    int32_t limit =
        epf_time_limit(warp_max(pinned), warp_total(own.time), table->ranks, weight_rows);
    move_straight(&own, weight_rows, limit, is_rank ? limit - weight_rows : -1);
#pragma unroll 1
    for (int path = 0; path < EPF_MATCHING_PATHS; path++)
        if (!augment(&own, weight_rows, limit))
            break;
    // An expert's replicas are listed by rank.
    FOR_MOVABLE(at) {
        int expert = experts.listed[at].expert;
        int replica = table->first[expert] + __popc(own.holders[at] & (own.place[at] - 1));
        if (own.holders[at])
            chosen[expert] = table->slot[replica];
    }
}

#endif
