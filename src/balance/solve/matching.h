// How the matching of matching.c begins, for the CPU and for a kernel.
#ifndef EPF_BALANCE_SOLVE_MATCHING_H
#define EPF_BALANCE_SOLVE_MATCHING_H

#include "balance/solve/internal.h"
#include "balance/solve/phases.h"

// Splitting such an expert adds no time, since each part is still bound by its rows.
EPF_INLINE bool epf_is_hot(int32_t rows, int replicas, int32_t weight_rows) {
    return replicas > 1 && rows >= 2 * weight_rows;
}

// Splits a hot expert as the fixed choice `shares` does, if that is given and expected at least
// half of its rows. Otherwise it goes evenly to as many replicas as it keeps busy, from
// `first_slot` on.
EPF_PHASE void epf_place_hot(const epf_replica_table *table, int expert, int32_t rows,
                             int first_slot, const int32_t *shares, int32_t weight_rows,
                             int32_t *slot_rows, int32_t *time) {
    int first = table->first[expert], end = table->first[expert + 1], replica = first;
    int32_t whole = 0, so_far = 0, placed = 0;
    for (int at = first; at < end; at++) {
        whole += shares ? shares[table->slot[at]] : 0;
        replica = table->slot[at] == first_slot ? at : replica;
    }
    bool by_shares = shares && whole / (EPF_FIXED_SCALE / 2) >= rows;
    if (!by_shares)
        whole = (int32_t)epf_min(end - first, rows / weight_rows);
    for (; so_far < whole; replica = replica + 1 < end ? replica + 1 : first) {
        so_far += by_shares ? shares[table->slot[replica]] : 1;
        int32_t part = (int32_t)((uint64_t)rows * (uint32_t)so_far / (uint32_t)whole) - placed;
        placed += part;
        slot_rows[table->slot[replica]] = part;
        epf_add_to(&time[table->rank[replica]], part ? (int32_t)epf_max(part, weight_rows) : 0);
    }
}

// No rank need go below this: the most that one cannot pass on, or the mean up to a whole expert.
EPF_INLINE int32_t epf_time_limit(uint32_t most_pinned, uint32_t total, uint32_t ranks,
                                  int32_t weight_rows) {
    uint32_t near_mean = (total + ranks - 1) / ranks + (uint32_t)weight_rows - 1;
    return (int32_t)(most_pinned > near_mean ? most_pinned : near_mean);
}

#endif
