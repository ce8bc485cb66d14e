// The rules other than round robin, on the CPU.
#include "balance/route/rules.h"
#include "balance/solve/internal.h"
#include "core/dtype.h"
#include "core/status.h"

size_t epf_rules_cpu_scratch_bytes(const epf_balancer_config *config) {
    const epf_replica_table sizes = {config->experts, config->slots, .ranks = config->ranks};
    return (epf_replica_table_words(config->experts, config->slots, config->ranks) +
            epf_solve_workspace_words(&sizes) + (size_t)config->experts) *
           sizeof(int32_t);
}

static int64_t id_of(const epf_balancer_call *ids, int64_t token, int k) {
    return epf_load_id(ids->ids, ids->ids_dtype, token * ids->ids_stride + k);
}

static bool is_expert(const epf_balancer_call *ids, int64_t id) {
    return id >= 0 && id < ids->experts;
}

static void store_slot(const epf_balancer_call *ids, int64_t token, int k, int32_t slot) {
    epf_store_id(ids->slots, ids->ids_dtype, token * ids->slots_stride + k, slot);
}

static epf_status route_fixed(const epf_rule_call *given, epf_stream stream) {
    (void)stream;
    // In a copy, the compiler knows that no store to an array changes a field.
    const epf_rule_call call = *given;
    int64_t real_tokens = epf_real_tokens(&call.ids);
    epf_fixed_step step = epf_judge_step(&call, real_tokens);
    for (int64_t token = 0; token < call.ids.tokens; token++) {
        for (int k = 0; k < call.ids.topk; k++) {
            int64_t id = token < real_tokens ? id_of(&call.ids, token, k) : EPF_NO_EXPERT;
            bool chooses = is_expert(&call.ids, id);
            if (chooses && call.ids.counts)
                call.ids.counts[id]++;
            store_slot(&call.ids, token, k,
                       chooses ? epf_fixed_slot(&call, step, (int)id, token)
                               : epf_slot_of_other_id(&call.ids, id));
        }
    }
    return EPF_OK;
}

static epf_status count(const epf_rule_call *call, epf_stream stream) {
    (void)stream;
    const epf_balancer_call ids = call->ids;
    int32_t *latest_token = call->scratch;
    epf_fill_words(latest_token, ids.experts, -1);
    epf_fill_words(call->own, ids.experts, 0);
    for (int64_t token = 0, end = epf_real_tokens(&ids); token < end; token++) {
        for (int k = 0; k < ids.topk; k++) {
            int64_t id = id_of(&ids, token, k);
            if (!is_expert(&ids, id))
                continue;
            call->own[id] += latest_token[id] != token;
            latest_token[id] = (int32_t)token;
            if (ids.counts)
                ids.counts[id]++;
        }
    }
    return EPF_OK;
}

static epf_replica_table list_live_replicas(const epf_rule_call *call, int32_t **memory) {
    const epf_rule_table *all = &call->table;
    int experts = call->ids.experts, slots = call->ids.slot_count, live_ranks = 0;
    int32_t *first = epf_take_words(memory, experts + 1), *slot = epf_take_words(memory, slots);
    int32_t *rank = epf_take_words(memory, slots), *live = epf_take_words(memory, call->ranks);
    for (int at = 0; at < call->ranks; at++)
        live_ranks += live[at] = epf_rank_is_live(call, at);
    first[0] = 0;
    for (int expert = 0, listed = 0; expert < experts; first[++expert] = listed) {
        for (int replica = all->first[expert]; replica < all->first[expert + 1]; replica++) {
            slot[listed] = all->slot[replica];
            rank[listed] = all->rank[replica];
            listed += live[all->rank[replica]];
        }
    }
    return (epf_replica_table){experts, slots, call->ranks, live_ranks, first, slot, rank, live};
}

// Lists the live replicas in `table`, sums the gathered counts, and writes the call's `earlier`.
static void open_solver(const epf_rule_call *call, epf_replica_table *table, epf_solve_args *args) {
    int32_t *memory = call->scratch;
    *table = list_live_replicas(call, &memory);
    int32_t *rows = epf_take_words(&memory, table->experts);
    epf_fill_words(rows, table->experts, 0);
    for (int64_t rank = 0; rank < call->ranks; rank += call->ranks_alike) {
        if (rank == epf_first_rank_alike(call))
            memcpy(call->earlier, rows, (size_t)table->experts * sizeof *rows);
        for (int expert = 0; expert < table->experts; expert++)
            rows[expert] += call->gathered[rank * table->experts + expert];
    }
    *args = (epf_solve_args){table, rows, .workspace = memory, .slot_rows = call->slot_rows};
}

static epf_status solve(const epf_rule_call *call, epf_stream stream) {
    (void)stream;
    epf_replica_table table;
    epf_solve_args args;
    open_solver(call, &table, &args);
    bool splits = call->rule == EPF_RULE_SPLIT;
    args.max_rounds = splits ? EPF_SPLIT_ROUNDS : EPF_DECODE_ROUNDS;
    return splits ? epf_solve_split(&args)
                  : epf_solve_shared(&args, call->weight_rows, call->table.shares);
}

static epf_status map(const epf_rule_call *given, epf_stream stream) {
    (void)stream;
    const epf_rule_call call = *given;
    int32_t *memory = call.scratch;
    int32_t *latest_token = epf_take_words(&memory, call.ids.experts);
    int32_t *latest_slot = epf_take_words(&memory, call.ids.experts);
    int32_t *position = epf_take_words(&memory, call.ids.experts);
    epf_fill_words(latest_token, call.ids.experts, -1);
    memcpy(position, call.earlier, (size_t)call.ids.experts * sizeof *position);
    int64_t real_tokens = epf_real_tokens(&call.ids);
    for (int64_t token = 0; token < call.ids.tokens; token++) {
        for (int k = 0; k < call.ids.topk; k++) {
            int64_t id = token < real_tokens ? id_of(&call.ids, token, k) : EPF_NO_EXPERT;
            bool chooses = is_expert(&call.ids, id);
            if (chooses && latest_token[id] != token) {
                latest_token[id] = (int32_t)token;
                latest_slot[id] = epf_slot_at(&call, call.slot_rows, (int)id, position[id]++);
            }
            store_slot(&call.ids, token, k,
                       chooses ? latest_slot[id] : epf_slot_of_other_id(&call.ids, id));
        }
    }
    return EPF_OK;
}

const epf_rule_backend epf_rules_cpu = {
    .route_fixed = route_fixed, .count = count, .solve = solve, .map = map};
