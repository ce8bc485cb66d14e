// A balancer's state in the back end's memory, and the calls that the back ends receive.
#ifndef EPF_BALANCE_ROUTE_STATE_H
#define EPF_BALANCE_ROUTE_STATE_H

#include "core/common.h"

#define EPF_NO_SWITCH (-1)

// What host threads share with the step's work is made of 8-byte words, each accessed whole.
typedef struct epf_balancer_control {
    // The step's work writes these three, and host threads read them, relaxed.
    int64_t step;
    int64_t counted_steps;
    int64_t switched_step;
    // The first step for the staged tables, or EPF_NO_SWITCH. Whoever asks for a switch releases
    // it, after the tables; a kernel may do so too. The end of a step acquires it, copies the
    // tables, and releases EPF_NO_SWITCH, which hands the staged tables back to the host.
    int64_t switch_step;
    uint32_t paused;          // counting is off; written and read in stream order
    uint32_t finished_blocks; // of the kernel that ends a step; 0 between launches
} epf_balancer_control;

// A layer's table is E of these, then at most P slot ids of 16 bits: expert by expert, the
// replicas that this rank sends to, in round-robin order. An epf_rule_table follows them.
typedef struct __attribute__((aligned(4))) epf_replica_run {
    uint16_t first;
    uint16_t count;
} epf_replica_run;

typedef struct epf_balancer_memory {
    int32_t layers, experts, ranks, window;
    int32_t table_words;
    bool pdl; // on a GPU, launches may be programmatic dependent ones
    double decay;
    epf_balancer_control *control;
    uint64_t *tables;        // [layers][table_words]
    uint64_t *staged_tables; // the same
    uint64_t *staged;        // [layers]: non-zero where a table is staged; owned as those are
    // [layers][E]. The end of a step writes these two, and host threads read them, relaxed.
    double *window_loads;
    double *decayed_loads;
    uint32_t *counts;  // [layers][E]: of the current step
    uint32_t *history; // [window][layers][E]: a ring of the counted steps
    uint32_t *cursors; // [layers][E]: round robin; the next token's replica, modulo the run
    uint32_t *pins;    // [layers][E]: for calls that bring none
    void *scratch;     // the back end's own
} epf_balancer_memory;

// A checked call for one layer. Round robin gets none without tokens.
typedef struct epf_balancer_call {
    int32_t experts, identity_experts, slot_count, topk;
    int64_t tokens;
    const int32_t *real_tokens;
    epf_dtype ids_dtype;
    bool pdl;
    const void *ids;
    void *slots; // NULL to count only
    int64_t ids_stride, slots_stride;
    const epf_replica_run *runs;
    const uint16_t *replicas;
    uint32_t *counts;  // NULL in a repeat
    uint32_t *cursors; // NULL in a repeat, and without `slots`
    uint32_t *pin; // gets `cursors` as the call finds them; without `cursors`, stands in for them
} epf_balancer_call;

// Only the step's work may call this. It can be negative.
EPF_INLINE int64_t epf_real_tokens(const epf_balancer_call *call) {
    return call->real_tokens ? epf_min(*call->real_tokens, call->tokens) : call->tokens;
}

EPF_INLINE bool epf_switch_is_due(int64_t switch_step, int64_t step, bool forced) {
    return switch_step != EPF_NO_SWITCH && (forced || step >= switch_step);
}

// For an id that is no expert's.
EPF_INLINE int32_t epf_slot_of_other_id(const epf_balancer_call *call, int64_t id) {
    if (id >= call->experts && id < call->experts + call->identity_experts)
        return (int32_t)id - call->experts + call->slot_count;
    return id == EPF_NO_EXPERT ? EPF_NO_EXPERT : INT32_MAX;
}

typedef struct epf_expert_load {
    double window;
    double decayed;
} epf_expert_load;

// Enters the step's count of element `at` of [layers][E] in the ring, and gives its new loads.
// Neither back end may fuse the multiplication and the addition, so that they agree.
EPF_INLINE epf_expert_load epf_count_step(const epf_balancer_memory *memory, int ring_row,
                                          const int32_t *gathered, int at) {
    uint32_t count = gathered ? 0 : memory->counts[at];
    if (gathered) {
        int expert = at % memory->experts;
        gathered += (int64_t)(at - expert) * memory->ranks + expert;
        for (int64_t rank = 0; rank < memory->ranks; rank++)
            count += (uint32_t)gathered[rank * memory->experts];
    }
    uint32_t *oldest = memory->history + (int64_t)ring_row * memory->layers * memory->experts + at;
    epf_expert_load load = {memory->window_loads[at] - *oldest + count,
                            memory->decayed_loads[at] * memory->decay + count};
    *oldest = count;
    // An idle expert's load would end up subnormal, which is slow on processors.
    load.decayed = load.decayed < 1e-100 ? 0 : load.decayed;
    return load;
}

#endif
