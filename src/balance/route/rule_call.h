// The rules other than round robin: a layer's table and a checked call, as both back ends see them.
#ifndef EPF_BALANCE_ROUTE_RULE_CALL_H
#define EPF_BALANCE_ROUTE_RULE_CALL_H

#include "balance/route/state.h"
#include "balance/solve/solve.h"
#include "group/fault.h"

#include <epflow/balancer.h>

// Within these, a step's problem fits 64 KB of a block's shared memory.
#define EPF_MAX_SOLVED_SLOTS 1024
#define EPF_MAX_SOLVED_RANKS 256

typedef struct epf_rule_header {
    // The fixed rule follows the shares in steps of this many rows, and from that many on it uses
    // all replicas evenly.
    int32_t rows_for_shares, rows_for_all;
    int32_t can_match; // what epf_list_movable gave
} epf_rule_header;

// The replica with an expert's largest share.
typedef struct __attribute__((aligned(4))) epf_fixed_choice {
    uint16_t slot;
    uint16_t rank : 15;
    uint16_t has_others : 1; // with a share
} epf_fixed_choice;

// It follows the round-robin table, lists all ranks' replicas, and is the same on every rank.
typedef struct epf_rule_table {
    const epf_movable *movable; // [EPF_MATCHING_EXPERTS]
    const epf_rule_header *header;
    const epf_fixed_choice *choices;    // [E]
    const int32_t *shares;              // [P]: epf_solve_fixed's answer
    const int32_t *first, *slot, *rank; // as in epf_replica_table
} epf_rule_table;

// A copier's spare slots, which take what an expert's replicas leave. Each array has `count`.
typedef struct epf_copied_rows {
    int32_t count;
    const int32_t *experts, *slots, *rows;
} epf_copied_rows;

typedef struct epf_rule_call {
    epf_balancer_call ids; // without runs and cursors; T may be 0
    epf_replica_rule rule;
    int32_t rank, ranks, ranks_alike, weight_rows;
    epf_rule_table table;
    // In the group's segment, or NULL: whether any rank is masked, and which.
    const uint32_t *masks;
    const epf_peer_health *health;

    // What passes between the stages of a rule that shares counts. A token that repeats an id
    // counts once here.
    int32_t *own;       // [E]: this rank's tokens of each expert
    int32_t *gathered;  // [R][E]: every rank's; zeros if the step failed
    int32_t *earlier;   // [E]: those of lower ranks
    int32_t *slot_rows; // [P]
    void *scratch;      // the back end's own
    epf_copied_rows copies;
} epf_rule_call;

EPF_INLINE bool epf_any_rank_is_masked(const epf_rule_call *call) {
    return call->masks && *call->masks;
}

EPF_INLINE bool epf_rank_is_live(const epf_rule_call *call, int rank) {
    return !call->health || !call->health[rank].masked;
}

// The fixed choice, or if that is masked the next live replica. An expert without one keeps its
// slot, so that the exchange reports the choice as lost.
EPF_INLINE int32_t epf_live_slot(const epf_rule_call *call, int expert) {
    const epf_rule_table *table = &call->table;
    epf_fixed_choice choice = table->choices[expert];
    if (epf_rank_is_live(call, choice.rank))
        return choice.slot;
    int first = table->first[expert], count = table->first[expert + 1] - first;
    for (int tried = 0; tried < count; tried++) {
        int replica = first + (expert + tried) % count;
        if (epf_rank_is_live(call, table->rank[replica]))
            return table->slot[replica];
    }
    return choice.slot;
}

// ---- The fixed rule ----

typedef struct epf_fixed_step {
    bool masks, follows_shares, uses_all;
} epf_fixed_step;

// The step is judged as if all ranks had this one's tokens.
EPF_INLINE epf_fixed_step epf_judge_step(const epf_rule_call *call, int64_t real_tokens) {
    int64_t rows = real_tokens * call->ids.topk * call->ranks;
    const epf_rule_header *header = call->table.header;
    epf_fixed_step step = {epf_any_rank_is_masked(call),
                           rows >= (int64_t)header->rows_for_shares * call->ranks_alike,
                           rows >= (int64_t)header->rows_for_all * call->ranks_alike};
    return step;
}

EPF_INLINE int32_t epf_share_of(const epf_rule_call *call, epf_fixed_step step, int replica) {
    int32_t share = step.uses_all ? 1 : call->table.shares[call->table.slot[replica]];
    return !step.masks || epf_rank_is_live(call, call->table.rank[replica]) ? share : 0;
}

EPF_INLINE int32_t epf_fixed_slot(const epf_rule_call *call, epf_fixed_step step, int expert,
                                  int64_t token) {
    const epf_rule_table *table = &call->table;
    epf_fixed_choice choice = table->choices[expert];
    if (!step.uses_all && !(step.follows_shares && choice.has_others))
        return step.masks ? epf_live_slot(call, expert) : choice.slot;
    int64_t total = 0;
    for (int replica = table->first[expert]; replica < table->first[expert + 1]; replica++)
        total += epf_share_of(call, step, replica);
    // Multiples of the golden ratio spread any run of tokens evenly, with no need to count them.
    uint32_t number = (uint32_t)token + 4099u * (uint32_t)(call->rank / call->ranks_alike);
    int64_t position = (int64_t)(number * 0x9e3779b9u) * total >> 32;
    for (int replica = table->first[expert]; replica < table->first[expert + 1]; replica++)
        if ((position -= epf_share_of(call, step, replica)) < 0)
            return table->slot[replica];
    return epf_live_slot(call, expert);
}

// ---- The rules that share counts ----

// Of ranks that hold the same tokens, only the first one's count.
EPF_INLINE int epf_first_rank_alike(const epf_rule_call *call) {
    return call->rank - call->rank % call->ranks_alike;
}

// `position` is the token's among all that chose the expert, by rank and token.
EPF_INLINE int32_t epf_slot_at(const epf_rule_call *call, const int32_t *slot_rows, int expert,
                               int32_t position) {
    const epf_rule_table *table = &call->table;
    for (int replica = table->first[expert]; replica < table->first[expert + 1]; replica++)
        if ((position -= slot_rows[table->slot[replica]]) < 0)
            return table->slot[replica];
    const epf_copied_rows *copies = &call->copies;
    for (int spare = 0; spare < copies->count; spare++)
        if (copies->experts[spare] == expert && (position -= copies->rows[spare]) < 0)
            return copies->slots[spare];
    return epf_live_slot(call, expert);
}

#endif
