// The choice of a step's copies from all ranks' counts, for both back ends.
#ifndef EPF_BALANCE_COPIES_CHOOSE_H
#define EPF_BALANCE_COPIES_CHOOSE_H

#include "balance/copies/state.h"
#include "balance/solve/copies.h"

// On a GPU, in shared memory.
typedef struct epf_choice_scratch {
    int32_t slot_rows[EPF_COPIER_MAX_SLOTS];
    int32_t sources[EPF_COPIER_MAX_SLOTS], rows[EPF_COPIER_MAX_SLOTS];
    int32_t live[EPF_COPIER_MAX_RANKS], live_ranks;
    int32_t workspace[EPF_COPY_WORKSPACE_WORDS(EPF_COPIER_MAX_RANKS)];
} epf_choice_scratch;

#define EPF_COUNTS_IN_FLIGHT 16

EPF_PHASE void epf_sum_counts(const epf_copy_choice *choice, epf_choice_scratch *scratch) {
    EPF_FOR_EACH (slot, choice->slots) {
        int32_t rows = 0, earlier = 0;
        for (int first = 0; first < choice->ranks; first += EPF_COUNTS_IN_FLIGHT) {
            for (int at = 0; at < EPF_COUNTS_IN_FLIGHT; at++) {
                int rank = first + at;
                int32_t count =
                    rank < choice->ranks ? choice->counts[rank * choice->slots + slot] : 0;
                rows += count;
                earlier += rank < choice->rank ? count : 0;
            }
        }
        choice->earlier[slot] = earlier;
        int owner = epf_rank_of_slot(choice->slots, choice->ranks, slot);
        scratch->slot_rows[slot] = choice->health[owner].masked ? 0 : rows;
    }
}

EPF_PHASE void epf_choose_copies(const epf_copy_choice *choice, epf_choice_scratch *scratch) {
    int ranks = choice->ranks, spare_slots = choice->spare_slots;
    epf_fill_shared(&scratch->live_ranks, 1, ranks);
    epf_barrier();
    epf_sum_counts(choice, scratch);
    EPF_FOR_EACH (rank, ranks) {
        scratch->live[rank] = !choice->health[rank].masked;
        if (!scratch->live[rank])
            epf_add_to(&scratch->live_ranks, -1);
    }
    epf_barrier();
    epf_copy_problem problem = {ranks,         scratch->live_ranks, choice->slots,
                                spare_slots,   choice->cost,        EPF_COPY_ROUNDS,
                                scratch->live, scratch->slot_rows,  scratch->sources,
                                scratch->rows, scratch->workspace};
    epf_copy_phases(problem);

    EPF_FOR_EACH (slot, choice->slots) {
        int owner = epf_rank_of_slot(choice->slots, ranks, slot);
        choice->slot_rows[slot + owner * spare_slots] = scratch->slot_rows[slot];
    }
    EPF_FOR_EACH (spare, ranks * spare_slots) {
        choice->copies[spare] = scratch->sources[spare];
        choice->copy_rows[spare] = scratch->rows[spare];
    }
}

#endif
