// The rules on a GPU: checks that the kernels give the CPU's answers, and times them.
//
// A call that shares counts sends and receives in one launch, so ranks cannot take turns at it. All
// ranks make a few steps together, on a stream each. Rank 0 then repeats them alone, with its step
// counter set back, and finds its peers' counts in place.
#include "bench/balance.h"

#include "balance/route/rules.h"
#include "bench/copy_kernel.h"
#include "bench/laps.h"
#include "bench/link.h"
#include "support/device.h"
#include "support/parallel.h"

#include <stdlib.h>
#include <string.h>

#define GPU EPF_BACKEND_CUDA
#define CALLS_PER_GRAPH 64
#define REPEATS 9
#define COUNTER_BYTES offsetof(epf_state, first_step)
_Static_assert(KEPT_STEPS <= EPF_RING, "the peers' counts of all kept steps are still there");

typedef struct gpu_rank {
    epf_balancer *balancer;
    epf_group *group;
    int32_t *ids, *slots; // [KEPT_STEPS, T, K]
} gpu_rank;

static struct gpu_state {
    const balance_options *options;
    int experts, ranks; // that are made: all, or only rank 0
    gpu_rank rank[MOST_TIMED_RANKS];
    void *counters; // rank 0's, before the steps that it repeats
    epf_stream stream;
} gpu;

static int64_t choices_of(int rank) {
    return tokens_of_rank(gpu.options, rank) * gpu.options->topk;
}

static void create_group(void *context, int rank) {
    (void)context;
    const epf_group_config config = {.size = sizeof config,
                                     .backend = GPU,
                                     .experts = (int32_t)gpu.options->slots,
                                     .max_topk = 1,
                                     .dtype = EPF_BFLOAT16,
                                     .hidden = 8,
                                     .max_tokens = 1,
                                     .window_bytes = 1 << 20,
                                     .sms = 1,
                                     .max_statistics = gpu.experts,
                                     .timeout_seconds = 5};
    gpu.rank[rank].group = create_local_group(&config, rank, gpu.ranks, false);
}

static void create_ranks(const balance_options *options, int experts) {
    gpu.options = options;
    gpu.experts = experts;
    gpu.ranks = options->ranks <= MOST_TIMED_RANKS ? (int)options->ranks : 1;
    for (int rank = 0; rank < gpu.ranks; rank++)
        lasting_stream(GPU, rank);
    gpu.stream = lasting_stream(GPU, 0);
    gpu.counters = device_alloc(GPU, COUNTER_BYTES);
    for (int rank = 0; rank < gpu.ranks; rank++) {
        size_t bytes = (size_t)(KEPT_STEPS * choices_of(rank)) * sizeof(int32_t);
        gpu.rank[rank] = (gpu_rank){create_balancer(options, GPU, experts, rank), NULL,
                                    device_alloc(GPU, bytes), device_alloc(GPU, bytes)};
    }
    if (gpu.ranks == options->ranks)
        run_threads(gpu.ranks, create_group, NULL);
}

void balance_gpu_finish(void) {
    for (const gpu_rank *rank = gpu.rank; rank < gpu.rank + gpu.ranks; rank++) {
        epf_balancer_destroy(rank->balancer);
        epf_group_destroy(rank->group);
        device_free(GPU, rank->ids);
        device_free(GPU, rank->slots);
    }
    if (gpu.counters)
        device_free(GPU, gpu.counters);
}

static epf_replica_rule solved_rule(void) {
    return is_decode(gpu.options) ? EPF_RULE_SHARED : EPF_RULE_SPLIT;
}

static epf_balancer_route_args route_args(int rank, epf_replica_rule rule, int step) {
    const gpu_rank *own = &gpu.rank[rank];
    return (epf_balancer_route_args){.size = sizeof(epf_balancer_route_args),
                                     .topk = (int32_t)gpu.options->topk,
                                     .tokens = tokens_of_rank(gpu.options, rank),
                                     .ids = own->ids + step * choices_of(rank),
                                     .slots = own->slots + step * choices_of(rank),
                                     .group = own->group,
                                     .rule = rule,
                                     .regime = (epf_regime)gpu.options->regime};
}

static double finish_timing(int calls) {
    device_graph *graph = device_capture_end(gpu.stream);
    double time = device_graph_median_us(graph, gpu.stream, REPEATS) / calls;
    device_graph_destroy(graph);
    return time;
}

// ---- The solver alone ----

static void check_and_time_solver(const balance_layer *layer) {
    const epf_balancer *balancer = gpu.rank[0].balancer;
    const epf_balancer_route_args args = route_args(0, solved_rule(), 0);
    epf_rule_call call = epf_make_rule_call(balancer, &args);
    int64_t step_counts = (int64_t)layer->ranks * layer->experts;
    size_t bytes = (size_t)(layer->steps * step_counts) * sizeof(int32_t);
    size_t answer_bytes = (size_t)layer->slots * sizeof(int32_t);
    int32_t *counts = device_alloc(GPU, bytes), answer[EPF_MAX_SOLVED_SLOTS];
    device_copy(GPU, counts, layer->counts, bytes, gpu.stream);
    for (int64_t step = 0; step < layer->steps; step++) {
        call.gathered = counts + step * step_counts;
        bench_require(balancer->backend->rules->solve(&call, gpu.stream));
        device_copy(GPU, answer, call.slot_rows, answer_bytes, gpu.stream);
        if (memcmp(answer, layer->solved_rows + step * layer->slots, answer_bytes) != 0)
            bench_fail("the solver's kernel and the CPU give different answers");
    }
    int calls = (int)epf_round_up(CALLS_PER_GRAPH / 4, layer->steps);
    device_capture_begin(gpu.stream);
    for (int at = 0; at < calls; at++) {
        call.gathered = counts + at % layer->steps * step_counts;
        bench_require(balancer->backend->rules->solve(&call, gpu.stream));
    }
    balance_mean(is_decode(gpu.options) ? "solve_us" : "split_us", finish_timing(calls));
    device_free(GPU, counts);
}

// ---- Whole calls ----

typedef struct shared_step {
    epf_replica_rule rule;
    int step;
} shared_step;

static void route_on_rank(void *context, int rank) {
    const shared_step *made = context;
    const epf_balancer_route_args args = route_args(rank, made->rule, made->step);
    bench_require(epf_balancer_route(gpu.rank[rank].balancer, &args, lasting_stream(GPU, rank)));
    device_sync(GPU, lasting_stream(GPU, rank));
    bench_require(epf_group_check(gpu.rank[rank].group));
}

// `wanted` is [steps, P].
static void check_slots(const balance_layer *layer, int steps, const int32_t *wanted) {
    int32_t *rows = reference_alloc((int64_t)steps * layer->slots, sizeof *rows);
    int32_t *slots = reference_alloc(steps * choices_of(0), sizeof *slots);
    for (int rank = 0; rank < gpu.ranks; rank++) {
        int64_t choices = choices_of(rank);
        device_copy(GPU, slots, gpu.rank[rank].slots, (size_t)(steps * choices) * sizeof *slots,
                    gpu.stream);
        for (int64_t at = 0; at < steps * choices; at++) {
            if (slots[at] < 0 || slots[at] >= layer->slots ||
                layer->plan[slots[at]] != layer->ids[rank][at])
                bench_fail("rank %d sends a token of expert %d to slot %d, which does not hold it",
                           rank, layer->ids[rank][at], slots[at]);
            rows[at / choices * layer->slots + slots[at]]++;
        }
    }
    if (wanted && memcmp(rows, wanted, (size_t)(steps * layer->slots) * sizeof *rows) != 0)
        bench_fail("the ranks' tokens do not give the slots the rows that the CPU gives them");
    free(slots);
    free(rows);
}

static void copy_counters(void *to, const void *from) {
    if (EPF_IS_GPU(GPU))
        bench_require(
            launch_copy_kernel((copy_range){to, from, COUNTER_BYTES}, (copy_range){0}, gpu.stream));
}

// Of rank 0's setting back its counter, and then making `steps` calls.
static double time_repeats(epf_replica_rule rule, int steps) {
    int repeats = CALLS_PER_GRAPH / KEPT_STEPS;
    device_capture_begin(gpu.stream);
    for (int repeat = 0; repeat < repeats; repeat++) {
        copy_counters(gpu.rank[0].group->comm.segment, gpu.counters);
        for (int step = 0; step < steps; step++) {
            const epf_balancer_route_args args = route_args(0, rule, step);
            bench_require(epf_balancer_route(gpu.rank[0].balancer, &args, gpu.stream));
        }
    }
    double time = finish_timing(repeats);
    bench_require(epf_group_check(gpu.rank[0].group));
    return time;
}

static double check_and_time_rule(const balance_layer *layer, epf_replica_rule rule,
                                  const int32_t *wanted) {
    // Prepare leaves only its latest step's flags.
    int steps = is_decode(gpu.options) ? (int)epf_min(layer->steps, KEPT_STEPS) : 1;
    copy_counters(gpu.counters, gpu.rank[0].group->comm.segment);
    for (int step = 0; step < steps; step++)
        run_threads(gpu.ranks, route_on_rank, &(shared_step){rule, step});
    device_fill(GPU, gpu.rank[0].slots, 0xff, (size_t)(steps * choices_of(0)) * sizeof(int32_t),
                gpu.stream);
    double setting_back = time_repeats(rule, 0), time = time_repeats(rule, steps);
    check_slots(layer, steps, wanted);
    return (time - setting_back) / steps;
}

route_times balance_on_gpu(const balance_options *options, const balance_layer *layer) {
    if (!gpu.options)
        create_ranks(options, layer->experts);
    for (int rank = 0; rank < gpu.ranks; rank++) {
        switch_to_layer(gpu.rank[rank].balancer, layer, gpu.stream);
        device_copy(GPU, gpu.rank[rank].ids, layer->ids[rank],
                    (size_t)(epf_min(layer->steps, KEPT_STEPS) * choices_of(rank)) *
                        sizeof(int32_t),
                    gpu.stream);
    }
    check_and_time_solver(layer);
    route_times times = {0};
    if (!gpu.rank[0].group)
        return times;
    // Round robin's cursors have moved on, so its rows are not the CPU's.
    times.round_robin = check_and_time_rule(layer, EPF_RULE_ROUND_ROBIN, NULL);
    times.solved = check_and_time_rule(layer, solved_rule(), layer->solved_rows);
    balance_mean("route_us", times.solved);
    balance_mean("round_robin_route_us", times.round_robin);
    if (is_decode(options)) {
        times.fixed = check_and_time_rule(layer, EPF_RULE_FIXED, layer->fixed_rows);
        balance_mean("fixed_route_us", times.fixed);
    }
    return times;
}
