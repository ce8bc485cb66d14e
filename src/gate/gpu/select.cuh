// The top K of a row that a warp holds in registers, N consecutive experts a lane. Each way takes
// one warp-wide maximum for each of the K, costs the same whatever the data, and leaves the k-th
// id in lane k.
#ifndef EPF_GATE_GPU_SELECT_CUH
#define EPF_GATE_GPU_SELECT_CUH

#include "gate/gpu/lane_values.cuh"

// ---- Tagged: for 16-bit logits, which as floats have room for the id in their low bits ----

constexpr unsigned TAG_MASK = 1023;
// Above +inf with any tag, and below NaN.
constexpr unsigned TAGGED_START = 0xff800000u + TAG_MASK + 1;

// Tags make the ranks distinct. Seen from the last winner in wrapping arithmetic, the ranks below
// it are the largest numbers, so no winner has to be removed, and NaN comes after -inf. Padding
// holds NaN and the highest ids, so it ranks last by itself.
template <int N>
EPF_DEVICE choice select_tagged(const float (&logits)[N], int first, int topk) {
    unsigned ranks[N];
#pragma unroll
    for (int place = 0; place < N; place++)
        ranks[place] = (order_of(logits[place] + 0.0f) | TAG_MASK) - (first + place);

    unsigned minus_winner = -TAGGED_START;
    unsigned mine = 0;
    int k = 0;
#pragma unroll 1
    do {
#pragma unroll
        for (int round = 0; round < 2; round++, k++) {
            unsigned next = ranks[0] + minus_winner;
#pragma unroll
            for (int place = 1; place < N; place++)
                next = add_then_max(ranks[place], minus_winner, next);
            minus_winner -= warp_max(next);
            if (k == lane_id())
                mine = minus_winner;
        }
    } while (k < topk);
    return {(int)(~-mine & TAG_MASK), __uint_as_float(bits_of_order(-mine) & ~TAG_MASK)};
}

// ---- Sorted: for any ranks. Each lane sorts its own, and the warp merges the lists ----

// A lane's ranks in shared memory. Its size is an odd number of quads, which spreads the lanes
// over all banks.
template <int N>
struct alignas(16) lane_list {
    unsigned by_id[N];
    unsigned sorted[N];
    unsigned end[2]; // RANK_OUT, for the merge to run into
    int first;       // the id of by_id[0]
};

template <int N>
struct merge_memory {
    lane_list<N> lists[WARP];
    int winners[EPF_MAX_TOPK]; // the k-th best's place in `sorted`, in bytes from `lists`
};

// Batcher's odd-even merge sort, descending, with one level a template instance.
template <int N, int RUN = 1, int GAP = RUN>
EPF_DEVICE void sort_ranks(unsigned (&ranks)[N]) {
#pragma unroll
    for (int low = GAP % RUN; low + GAP < N; low++) {
        int high = low + GAP;
        if ((low - GAP % RUN) / GAP % 2 == 0 && low / (2 * RUN) == high / (2 * RUN)) {
            unsigned larger = max(ranks[low], ranks[high]);
            ranks[high] = min(ranks[low], ranks[high]);
            ranks[low] = larger;
        }
    }
    if constexpr (GAP > 1)
        sort_ranks<N, RUN, GAP / 2>(ranks);
    else if constexpr (2 * RUN < N)
        sort_ranks<N, 2 * RUN>(ranks);
}

template <int N>
EPF_DEVICE void store_ranks(unsigned (&to)[N], const unsigned (&ranks)[N]) {
#pragma unroll
    for (int at = 0; at < N; at += QUAD)
        *(uint4 *)&to[at] = make_uint4(ranks[at], ranks[at + 1], ranks[at + 2], ranks[at + 3]);
}

// Once for each warp.
template <int N>
EPF_DEVICE void open_list(merge_memory<N> &memory, int first) {
    lane_list<N> &list = memory.lists[lane_id()];
    list.end[0] = list.end[1] = RANK_OUT;
    list.first = first;
}

template <int N>
EPF_DEVICE void fill_list(merge_memory<N> &memory, unsigned (&ranks)[N]) {
    lane_list<N> &list = memory.lists[lane_id()];
    warp_sync(); // Other lanes have read the previous token's list.
    store_ranks(list.by_id, ranks);
    sort_ranks(ranks);
    store_ranks(list.sorted, ranks);
}

// `head` and `next` are the start of this lane's sorted list; a head of RANK_OUT withdraws it.
// Among equal heads the lowest lane wins, because it has the lowest ids.
template <int N>
EPF_DEVICE void merge_lists(merge_memory<N> &memory, unsigned head, unsigned next, int topk) {
    const char *lists = (const char *)memory.lists;
    int cursor = lane_id() * sizeof(lane_list<N>) + offsetof(lane_list<N>, sorted);
    lane_mask below = lanes_below();
    int k = 0;
#pragma unroll 1
    do {
#pragma unroll
        for (int round = 0; round < 2; round++, k++) {
            // An odd K runs one round too many, in which the lists may be empty.
            bool holds_best = head == warp_max(head);
            if (((warp_ballot(holds_best) & below) == 0) & holds_best) {
                memory.winners[k] = cursor;
                head = next;
                next = *(const unsigned *)(lists + cursor + 2 * sizeof next);
                cursor += sizeof next;
            }
        }
    } while (k < topk);
    warp_sync();
}

// The sort moved no ids, so lane k looks for its winner among that list's ranks.
template <int N>
EPF_DEVICE int find_winner(const merge_memory<N> &memory, int topk) {
    unsigned cursor = memory.winners[lane_id() < topk ? lane_id() : 0];
    const lane_list<N> &list = memory.lists[cursor / sizeof(lane_list<N>)];
    const unsigned *place = (const unsigned *)((const char *)memory.lists + cursor);
    unsigned rank = *place;
    unsigned matches = 0;
#pragma unroll
    for (int at = 0; at < N; at += QUAD) {
        uint4 quad = *(const uint4 *)&list.by_id[at];
        unsigned ranks[QUAD] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
        for (int part = 0; part < QUAD; part++)
            if (ranks[part] == rank)
                matches += 1u << (at + part);
    }
    // Equal ranks that stand earlier in the list have taken the lower ids.
    if (matches & (matches - 1))
        for (; place > list.sorted && place[-1] == rank; place--)
            matches &= matches - 1;
    return list.first + __ffs((int)matches) - 1;
}

#endif
