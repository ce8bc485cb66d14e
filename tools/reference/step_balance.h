// Balance within a step: the exact optima, by maximum flow, and a judge of any solver's answer.
#ifndef EPF_REFERENCE_STEP_BALANCE_H
#define EPF_REFERENCE_STEP_BALANCE_H

#include <epflow/core.h>

typedef struct reference_step {
    int experts, slots, ranks;
    const int32_t *slot_to_expert; // [P]
    const bool *masked;            // [R] or NULL
    const int32_t *rows;           // [E]; an expert without a live replica is left out
} reference_step;

// The fewest rows that any split over the live replicas leaves on the busiest rank.
int64_t reference_best_split(const reference_step *step);

// The fewest experts with rows that any choice of live replicas leaves on the busiest rank.
int64_t reference_fewest_active(const reference_step *step);

typedef struct reference_answer {
    const int32_t *slot_rows; // [P]
    int spare_slots;
    const int32_t *source_slot, *spare_rows; // [R, spare_slots]
    int copy_cost;
} reference_answer;

// NULL if every row is in a live slot that holds its expert and each copy is of a slot that is
// new to its rank, and has more rows than it costs. Otherwise the first fault.
const char *reference_answer_fault(const reference_step *step, const reference_answer *answer);

// The busiest rank's time. A slot with rows takes at least `weight_rows`, and a copy adds its cost.
int64_t reference_busiest_time(const reference_step *step, const reference_answer *answer,
                               int weight_rows);

// The most slots with rows on a rank.
int64_t reference_busiest_active(const reference_step *step, const int32_t *slot_rows);

#endif
