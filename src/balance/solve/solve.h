// Balance within one step: how many of an expert's rows each of its replicas gets.
//
// The solvers use only integers and allocate nothing, so ranks that give them the same table and
// the same counts get the same answer. Those that run in a step are made of the *phases* of
// phases.h, which a kernel compiles too.
#ifndef EPF_BALANCE_SOLVE_SOLVE_H
#define EPF_BALANCE_SOLVE_SOLVE_H

#include "core/common.h"

EPF_BEGIN_C

// Rounds that reach the documented balance on recorded loads.
#define EPF_DECODE_ROUNDS 10
#define EPF_FIXED_ROUNDS 1024
#define EPF_SPLIT_ROUNDS 256
#define EPF_COPY_ROUNDS 16

// A Hopper GPU reads an expert in the time that it multiplies about this many rows by it.
#define EPF_DEFAULT_WEIGHT_ROWS 144
// The fixed choice's times for all slots then fit 32 bits.
#define EPF_MAX_WEIGHT_ROWS 2048

#define EPF_MAX_SPARE_SLOTS 64
// epf_solve_fixed counts rows in units of 1 / EPF_FIXED_SCALE.
#define EPF_FIXED_SCALE 64

// A plan's replicas on live ranks, expert by expert. It changes only with the plan or the mask.
// A rank that holds an expert twice is listed once, with the first slot.
typedef struct epf_replica_table {
    int32_t experts, slots, ranks, live_ranks;
    const int32_t *first; // [E + 1]: where each expert's replicas begin
    const int32_t *slot;  // of each replica
    const int32_t *rank;  // of each replica
    const int32_t *live;  // [R]: 0 for a masked rank
} epf_replica_table;

// What every solver takes, and what it reports.
typedef struct epf_solve_args {
    const epf_replica_table *table;
    const int32_t *rows; // [E], summed over all ranks
    int32_t max_rounds;  // the answer is valid after any number of rounds
    int32_t *workspace;  // epf_solve_workspace_words; its contents do not matter
    int32_t *slot_rows;  // [P], written: the rows of each slot; 0 on a masked rank

    int32_t unplaced_rows; // written: those of experts without a live replica, which get no slot
    int32_t rounds;        // written
    int32_t phases;        // written
} epf_solve_args;

// Spare slots are apart from the plan's, and hold an expert for one layer and step.
typedef struct epf_copy_args {
    int32_t spare_slots; // S, on each rank
    int32_t copy_cost;   // the time that a copy adds to the rank that gets it, in rows
    // [R, S], written: the plan's slot whose expert is copied here, or -1; and the copy's rows.
    int32_t *source_slot;
    int32_t *rows;
} epf_copy_args;

size_t epf_replica_table_words(int experts, int slots, int ranks);
size_t epf_solve_workspace_words(const epf_replica_table *table);

// `slot_to_expert` is [P], with EPF_NO_EXPERT for an empty slot, and `masked` is [R] or NULL.
// The table points into `memory`, which has epf_replica_table_words.
epf_status epf_replica_table_build(int experts, int slots, int ranks, const int32_t *slot_to_expert,
                                   const bool *masked, int32_t *memory, epf_replica_table *table);

// Decode without communication. A slot's time is 0 without rows, and otherwise the larger of its
// rows and `weight_rows`, the number of rows whose products take as long as reading an expert.
//
// This runs once for a plan, not in a step. `args->rows` are loads in any unit, and `step_rows` is
// the expected T x K of all ranks. `slot_rows` gets each slot's expected rows, in units of
// 1 / EPF_FIXED_SCALE and at least one unit an expert: an expert's tokens go to its slots in that
// proportion. Only an expert that expects more than `weight_rows` has several.
//
// With a `step_rows` of 0 the choice is for steps of any size. Each expert gets one slot, and if
// the solver ends before `max_rounds`, no such choice has fewer experts on its busiest rank.
epf_status epf_solve_fixed(epf_solve_args *args, int32_t weight_rows, int32_t step_rows);

// From each expert's expected rows to epf_solve_fixed's arguments: `scaled` [1 + E] gets the step's
// rows, and then the loads.
void epf_scale_expected_rows(const double *rows, int experts, int32_t *scaled);

// Decode with the step's counts shared: lowers the busiest rank's time. Where only the active set
// is shared, `rows` are 0 or 1. `start` is [P]: epf_solve_fixed's answer, which saves rounds, or
// NULL. If no expert has more than `weight_rows`, and the solver ends before `max_rounds`, the
// busiest rank has the fewest active experts possible.
epf_status epf_solve_decode(epf_solve_args *args, int32_t weight_rows, const int32_t *start);

// ---- Decode's usual case, which one warp solves exactly ----

#define EPF_MATCHING_RANKS 32
#define EPF_MATCHING_EXPERTS 128 // with several replicas
#define EPF_MATCHING_PATHS 128

// An expert with several replicas. The rest of an array of them is zeros.
typedef struct epf_movable {
    uint32_t holders; // a bit for each rank
    uint16_t expert;
    uint16_t rank; // at which it starts
} epf_movable;

// Fills `movable`, [EPF_MATCHING_EXPERTS], from the fixed choice `start`. False if the table has
// too many such experts or ranks, or a masked rank.
bool epf_list_movable(const epf_replica_table *table, const int32_t *start, epf_movable *movable);

// The shared rule: a bipartite matching of experts to ranks if they can be listed, and otherwise
// epf_solve_decode. If no expert has more than `weight_rows`, the matching leaves the busiest rank
// the fewest active experts possible. Its `rounds` count augmenting paths.
epf_status epf_solve_shared(epf_solve_args *args, int32_t weight_rows, const int32_t *start);

// ---- Prefill ----

// Lowers the busiest rank's rows, until it has proved them within 1/128 of the best split
// or whole rows allow no further step.
epf_status epf_solve_split(epf_solve_args *args);

// epf_solve_split, and then copies of busy ranks' slots into the spare slots of others, aiming at
// 1/128 above the mean. `max_rounds` limits the rounds of copying, and those of taking copies back;
// `rounds` and `phases` count only these. Each copy takes more rows than it costs, and all together
// take more than that cost off the busiest rank. Otherwise none is made.
epf_status epf_solve_copies(epf_solve_args *args, const epf_copy_args *copies);

EPF_END_C
#endif
