// The balancer's CPU back end.
#include "balance/route/rules.h"
#include "core/dtype.h"
#include "core/status.h"

// What a call knows of an expert.
typedef struct expert_state {
    int64_t token; // the latest that chose it
    int32_t slot;  // that token's
    uint16_t cursor;
} expert_state;

static void count_ids(const epf_balancer_call *call, int64_t tokens) {
    for (int64_t token = 0; token < tokens; token++) {
        for (int k = 0; k < call->topk; k++) {
            int64_t id = epf_load_id(call->ids, call->ids_dtype, token * call->ids_stride + k);
            if (id >= 0 && id < call->experts)
                call->counts[id]++;
        }
    }
}

static int32_t choose_slot(const epf_balancer_call *call, expert_state *states, int64_t token,
                           int64_t id) {
    if (id < 0 || id >= call->experts)
        return epf_slot_of_other_id(call, id);
    expert_state *seen = &states[id];
    if (seen->token != token) {
        epf_replica_run run = call->runs[id];
        uint16_t next = (uint16_t)(seen->cursor + 1);
        *seen = (expert_state){token, call->replicas[run.first + seen->cursor],
                               next < run.count ? next : 0};
    }
    return seen->slot;
}

static void choose_slots(const epf_balancer_call *call, int64_t real_tokens, expert_state *states) {
    if (call->cursors)
        memcpy(call->pin, call->cursors, (size_t)call->experts * sizeof *call->pin);
    for (int expert = 0; expert < call->experts; expert++) {
        uint32_t cursor = call->pin[expert];
        uint32_t count = call->runs[expert].count;
        states[expert] = (expert_state){
            .token = -1, .cursor = (uint16_t)(cursor < count ? cursor : cursor % count)};
    }
    for (int64_t token = 0; token < call->tokens; token++) {
        for (int k = 0; k < call->topk; k++) {
            int64_t id = epf_load_id(call->ids, call->ids_dtype, token * call->ids_stride + k);
            epf_store_id(call->slots, call->ids_dtype, token * call->slots_stride + k,
                         token < real_tokens ? choose_slot(call, states, token, id)
                                             : EPF_NO_EXPERT);
        }
    }
    for (int expert = 0; call->cursors && expert < call->experts; expert++)
        call->cursors[expert] = states[expert].cursor;
}

static epf_status route_cpu(const epf_gate_problem *gate, const epf_balancer_call *given,
                            void *scratch, epf_stream stream) {
    // In a copy, the compiler knows that no store to an array changes a field.
    const epf_balancer_call call = *given;
    if (gate)
        EPF_TRY(epf_gate_run(gate, stream));
    int64_t real_tokens = epf_real_tokens(&call);
    if (call.counts)
        count_ids(&call, real_tokens);
    if (call.slots)
        choose_slots(&call, real_tokens, scratch);
    return EPF_OK;
}

static void switch_if_due(const epf_balancer_memory *memory, bool forced) {
    epf_balancer_control *control = memory->control;
    if (!epf_switch_is_due(__atomic_load_n(&control->switch_step, __ATOMIC_ACQUIRE), control->step,
                           forced))
        return;
    size_t words = (size_t)memory->table_words;
    for (size_t layer = 0; layer < (size_t)memory->layers; layer++) {
        if (memory->staged[layer])
            memcpy(memory->tables + layer * words, memory->staged_tables + layer * words,
                   words * sizeof(uint64_t));
        memory->staged[layer] = 0;
    }
    __atomic_store_n(&control->switched_step, control->step, __ATOMIC_RELAXED);
    __atomic_store_n(&control->switch_step, EPF_NO_SWITCH, __ATOMIC_RELEASE);
}

static epf_status end_step_cpu(const epf_balancer_memory *given, const int32_t *gathered,
                               epf_stream stream) {
    (void)stream;
    const epf_balancer_memory memory = *given;
    epf_balancer_control *control = memory.control;
    int elements = memory.layers * memory.experts;
    if (!control->paused) {
        int ring_row = (int)(control->counted_steps % memory.window);
        for (int at = 0; at < elements; at++) {
            epf_expert_load load = epf_count_step(&memory, ring_row, gathered, at);
            __atomic_store(&memory.window_loads[at], &load.window, __ATOMIC_RELAXED);
            __atomic_store(&memory.decayed_loads[at], &load.decayed, __ATOMIC_RELAXED);
        }
        __atomic_store_n(&control->counted_steps, control->counted_steps + 1, __ATOMIC_RELAXED);
    }
    memset(memory.counts, 0, (size_t)elements * sizeof *memory.counts);
    __atomic_store_n(&control->step, control->step + 1, __ATOMIC_RELAXED);
    switch_if_due(&memory, false);
    return EPF_OK;
}

static epf_status set_paused_cpu(const epf_balancer_memory *memory, bool paused,
                                 epf_stream stream) {
    (void)stream;
    memory->control->paused = paused;
    return EPF_OK;
}

static epf_status force_switch_cpu(const epf_balancer_memory *memory, epf_stream stream) {
    (void)stream;
    switch_if_due(memory, true);
    return EPF_OK;
}

const epf_balancer_backend epf_balancer_cpu = {
    .scratch_bytes_per_expert = sizeof(expert_state),
    .route = route_cpu,
    .end_step = end_step_cpu,
    .set_paused = set_paused_cpu,
    .force_switch = force_switch_cpu,
    .rules = &epf_rules_cpu,
};
