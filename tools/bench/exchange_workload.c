#include "bench/exchange.h"

#include "support/device.h"
#include "support/draw.h"
#include "support/load_table.h"
#include "support/npy.h"
#include "support/random.h"

#include <inttypes.h>
#include <stdlib.h>

#define DEFAULT_EXPERTS 256
#define DEFAULT_TOPK 8

void workload_spread(workload *work, int64_t tokens, int64_t ranks) {
    work->tokens = tokens;
    work->most_tokens = epf_div_up(tokens, ranks);
    for (int64_t rank = 0; rank <= ranks; rank++)
        work->first_token[rank] = rank * (tokens / ranks) + epf_min(rank, tokens % ranks);

    uint64_t seed = 1;
    work->weights = device_alloc(EPF_BACKEND_CPU, tokens * work->topk * sizeof(float));
    for (int64_t choice = 0; choice < tokens * work->topk; choice++)
        work->weights[choice] = random_float(&seed, 0.05f, 1.0f);
}

// Fills `sums` with the running sums of the experts' loads, and returns the number of experts.
static int32_t sum_loads(const exchange_options *options, int topk, double *sums) {
    if (!options->loads) {
        int32_t experts = options->experts ? options->experts : DEFAULT_EXPERTS;
        for (int expert = 0; expert < experts; expert++)
            sums[expert] = expert + 1;
        return experts;
    }
    load_table table;
    if (!load_table_read(options->loads, &table))
        bench_fail("cannot read '%s' as expert loads: it must be SGLang's JSON logical_count, or "
                   "CSV with a header row and a layer column",
                   options->loads);
    if (table.experts > EPF_MAX_EXPERTS)
        bench_fail("'%s' has %d experts; the most is %d", options->loads, table.experts,
                   EPF_MAX_EXPERTS);
    if (options->experts && options->experts != table.experts)
        bench_fail("--experts is %" PRId64 ", but '%s' has %d", options->experts, options->loads,
                   table.experts);
    if (options->layer >= table.layers)
        bench_fail("--layer is %" PRId64 ", but '%s' has %d layers with load", options->layer,
                   options->loads, table.layers);
    int loaded = 0;
    for (int expert = 0; expert < table.experts; expert++) {
        double load = table.loads[options->layer * table.experts + expert];
        sums[expert] = (expert ? sums[expert - 1] : 0) + load;
        loaded += load > 0;
    }
    if (loaded < topk)
        bench_fail("--topk is %d, but only %d experts of '%s' have load", topk, loaded,
                   options->loads);
    free(table.loads);
    return table.experts;
}

void workload_draw(const exchange_options *options, int64_t tokens, workload *work) {
    double sums[EPF_MAX_EXPERTS] = {0};
    *work = (workload){.steps = 1, .topk = options->topk ? options->topk : DEFAULT_TOPK};
    work->experts = sum_loads(options, work->topk, sums);
    if (work->topk > work->experts)
        bench_fail("--topk is %d; it must be at most the %d experts", work->topk, work->experts);
    workload_spread(work, tokens * options->ranks, options->ranks);

    uint64_t seed = 2;
    work->ids = device_alloc(EPF_BACKEND_CPU, work->tokens * work->topk * sizeof(int32_t));
    draw_tokens(sums, work->experts, work->tokens, work->topk, &seed, work->ids);
}

static int32_t count_trace_experts(const exchange_options *options, const npy_integers *trace) {
    int64_t limit = options->experts ? options->experts : EPF_MAX_EXPERTS;
    int64_t largest = 0;
    for (int64_t at = 0; at < trace->count; at++) {
        if (trace->values[at] < EPF_NO_EXPERT || trace->values[at] >= limit)
            bench_fail("'%s' holds the id %" PRId64 "; ids must be from -1 to %" PRId64,
                       options->trace, trace->values[at], limit - 1);
        largest = epf_max(largest, trace->values[at]);
    }
    return options->experts ? options->experts : largest + 1;
}

void workload_read_trace(const exchange_options *options, workload *work) {
    npy_integers trace;
    const char *problem = npy_read_integers(options->trace, &trace);
    if (problem)
        bench_fail("cannot read the trace '%s': %s", options->trace, problem);
    if (trace.dimensions != 3 || trace.count == 0 || trace.shape[0] > INT32_MAX ||
        trace.shape[2] > EPF_MAX_TOPK)
        bench_fail("'%s' must hold ids [steps, tokens, k], not empty, with k at most %d",
                   options->trace, EPF_MAX_TOPK);
    if (options->topk && options->topk != trace.shape[2])
        bench_fail("--topk is %" PRId64 ", but '%s' has %" PRId64 " ids a token", options->topk,
                   options->trace, trace.shape[2]);
    *work = (workload){.steps = trace.shape[0],
                       .experts = count_trace_experts(options, &trace),
                       .topk = trace.shape[2],
                       .ids = device_alloc(EPF_BACKEND_CPU, trace.count * sizeof(int32_t))};
    for (int64_t at = 0; at < trace.count; at++)
        work->ids[at] = trace.values[at];
    free(trace.values);
    workload_spread(work, trace.shape[1], options->ranks);
}

void workload_route(const exchange_options *options, workload *work) {
    int ranks = options->ranks;
    work->routings = reference_alloc((int64_t)work->steps * ranks, sizeof *work->routings);
    work->routes = reference_alloc(work->steps, sizeof *work->routes);
    for (int rank = 0; rank < ranks; rank++)
        work->nodes[rank] = (int32_t)(rank * options->nodes / ranks);
    for (int64_t step = 0; step < work->steps; step++) {
        reference_routing *routings = work->routings + step * ranks;
        for (int rank = 0; rank < ranks; rank++) {
            int64_t first = work->first_token[rank];
            routings[rank] =
                (reference_routing){.tokens = work->first_token[rank + 1] - first,
                                    .ids = work->ids + (step * work->tokens + first) * work->topk,
                                    .weights = work->weights + first * work->topk};
        }
        work->routes[step] = (reference_exchange){.ranks = ranks,
                                                  .experts = work->experts,
                                                  .topk = work->topk,
                                                  .layout = options->layout,
                                                  .routings = routings,
                                                  .nodes = work->nodes,
                                                  .relays = options->nodes > 1 &&
                                                            options->regime == EPF_HIGH_THROUGHPUT};
        reference_exchange_route(&work->routes[step]);
    }
}

void workload_free(workload *work) {
    gated_ranks_free(work->gated, work->routes->ranks);
    for (int step = 0; step < work->steps; step++)
        reference_exchange_free(&work->routes[step]);
    free(work->routes);
    free(work->routings);
    free(work->ids);
    free(work->weights);
}
