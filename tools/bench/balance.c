// epflow-bench balance: how level each rule leaves the ranks in a single step.
#include "bench/balance.h"

#include "balance/route/rule_call.h"
#include "device/device.h"
#include "support/device.h"
#include "support/draw.h"
#include "support/load_table.h"
#include "support/random.h"

#include <epflow/planner.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MAX_FIGURES 48
#define RANDOM_LAYERS 4
#define RANDOM_EXPERTS 256

static struct figure {
    const char *name;
    double value;
    int64_t samples; // 0 for a maximum
} figures[MAX_FIGURES];

static struct figure *find_figure(const char *name) {
    for (struct figure *figure = figures; figure < figures + MAX_FIGURES; figure++) {
        if (!figure->name)
            figure->name = name;
        if (strcmp(figure->name, name) == 0)
            return figure;
    }
    bench_fail("a result has more than %d figures", MAX_FIGURES);
}

void balance_mean(const char *name, double value) {
    struct figure *figure = find_figure(name);
    figure->value += value;
    figure->samples++;
}

void balance_most(const char *name, int64_t value) {
    struct figure *figure = find_figure(name);
    figure->value = fmax(figure->value, (double)value);
}

// Without a file, loads are roughly log-normal.
static load_table get_loads(const char *path) {
    load_table table = {RANDOM_LAYERS, RANDOM_EXPERTS, NULL};
    if (path) {
        if (!load_table_read(path, &table))
            bench_fail("cannot read '%s' as expert loads: it must be SGLang's JSON logical_count, "
                       "or CSV with a header row and a layer column",
                       path);
        return table;
    }
    table.loads = reference_alloc((int64_t)table.layers * table.experts, sizeof *table.loads);
    uint64_t seed = 1;
    for (int at = 0; at < table.layers * table.experts; at++) {
        double exponent = 0;
        for (int term = 0; term < 3; term++)
            exponent += random_float(&seed, -0.8f, 0.8f);
        table.loads[at] = exp(exponent);
    }
    return table;
}

int64_t tokens_of_rank(const balance_options *options, int rank) {
    if (!is_decode(options))
        return options->tokens;
    return options->tokens / options->ranks + (rank < options->tokens % options->ranks);
}

static int64_t step_rows(const balance_options *options) {
    return options->tokens * options->topk * (is_decode(options) ? 1 : options->ranks);
}

epf_balancer *create_balancer(const balance_options *options, epf_backend backend, int experts,
                              int rank) {
    const epf_balancer_config config = {.size = sizeof config,
                                        .backend = backend,
                                        .experts = experts,
                                        .slots = (int32_t)options->slots,
                                        .rank = rank,
                                        .ranks = (int32_t)options->ranks,
                                        .window = 1,
                                        .weight_rows = options->weight_rows};
    epf_balancer *balancer = NULL;
    bench_require(epf_balancer_create(&config, &balancer));
    return balancer;
}

void switch_to_layer(epf_balancer *balancer, const balance_layer *layer, epf_stream stream) {
    bench_require(epf_balancer_expect(balancer, 0, 1, layer->expected));
    bench_require(epf_balancer_stage(balancer, 0, 1, layer->plan));
    bench_require(epf_balancer_switch_now(balancer, stream));
}

static void add_rows(const int32_t *ids, int64_t choices, int32_t *rows) {
    for (int64_t at = 0; at < choices; at++)
        rows[ids[at]]++;
}

// Draws one rank's tokens for every step, and routes them by the rules that share nothing.
static void draw_rank(const balance_options *options, const double *sums, int rank, uint64_t *seed,
                      const balance_layer *layer) {
    epf_balancer *balancer = create_balancer(options, EPF_BACKEND_CPU, layer->experts, rank);
    switch_to_layer(balancer, layer, NULL);
    int64_t tokens = tokens_of_rank(options, rank), choices = tokens * options->topk;
    int64_t kept = layer->counts ? epf_min(layer->steps, KEPT_STEPS) : 0;
    int32_t *ids = reference_alloc(2 * choices, sizeof *ids), *slots = ids + choices;
    layer->ids[rank] = reference_alloc(kept * choices, sizeof *ids);
    epf_balancer_route_args route = {.size = sizeof route,
                                     .topk = (int32_t)options->topk,
                                     .tokens = tokens,
                                     .ids = ids,
                                     .slots = slots};
    for (int64_t step = 0; step < layer->steps; step++) {
        draw_tokens(sums, layer->experts, tokens, route.topk, seed, ids);
        add_rows(ids, choices, layer->rows + step * layer->experts);
        if (layer->counts)
            add_rows(ids, choices, layer->counts + (step * layer->ranks + rank) * layer->experts);
        if (step < kept)
            memcpy(layer->ids[rank] + step * choices, ids, (size_t)choices * sizeof *ids);
        route.rule = EPF_RULE_ROUND_ROBIN;
        bench_require(epf_balancer_route(balancer, &route, NULL));
        add_rows(slots, choices, layer->round_robin_rows + step * layer->slots);
        if (!is_decode(options))
            continue;
        route.rule = EPF_RULE_FIXED;
        bench_require(epf_balancer_route(balancer, &route, NULL));
        add_rows(slots, choices, layer->fixed_rows + step * layer->slots);
    }
    free(ids);
    epf_balancer_destroy(balancer);
}

static void make_plan(const balance_options *options, const double *loads,
                      const balance_layer *layer, int32_t *plan, double *expected) {
    bool for_decode = options->objective == 1;
    bench_require(epf_plan(&(epf_plan_args){.size = sizeof(epf_plan_args),
                                            .layers = 1,
                                            .experts = layer->experts,
                                            .slots = layer->slots,
                                            .ranks = layer->ranks,
                                            .loads = loads,
                                            .slot_to_expert = plan,
                                            .decode_rows = for_decode ? step_rows(options) : 0,
                                            .weight_rows = (int32_t)options->weight_rows}));
    double total = 0;
    for (int expert = 0; expert < layer->experts; expert++)
        total += loads[expert];
    for (int expert = 0; expert < layer->experts; expert++)
        expected[expert] = is_decode(options) && total > 0
                               ? loads[expert] / total * (double)step_rows(options)
                               : 0;
}

static void run_layer(const balance_options *options, int experts, const double *loads,
                      const double *planned_loads, uint64_t seed) {
    double sums[EPF_MAX_EXPERTS], expected[EPF_MAX_EXPERTS];
    int loaded = 0;
    for (int expert = 0; expert < experts; expert++) {
        sums[expert] = (expert ? sums[expert - 1] : 0) + loads[expert];
        loaded += loads[expert] > 0;
    }
    if (loaded < options->topk)
        bench_fail("--topk is %" PRId64 ", but only %d experts of a layer have load", options->topk,
                   loaded);
    int32_t plan[EPF_MAX_EXPERTS], *ids[EPF_MAX_RANKS];
    balance_layer layer = {
        experts,  (int)options->slots, (int)options->ranks, (int)options->steps, plan,
        expected, .ids = ids};
    make_plan(options, planned_loads, &layer, plan, expected);
    int32_t *memory = reference_alloc(
        (int64_t)epf_replica_table_words(experts, layer.slots, layer.ranks), sizeof *memory);
    bench_require(epf_replica_table_build(experts, layer.slots, layer.ranks, plan, NULL, memory,
                                          &layer.table));
    bool on_gpu = options->backend == EPF_BACKEND_CUDA;
    int64_t slot_rows = options->steps * layer.slots;
    layer.rows = reference_alloc(options->steps * experts, sizeof(int32_t));
    if (on_gpu)
        layer.counts = reference_alloc(options->steps * layer.ranks * experts, sizeof(int32_t));
    layer.round_robin_rows = reference_alloc(3 * slot_rows, sizeof(int32_t));
    layer.fixed_rows = layer.round_robin_rows + slot_rows;
    layer.solved_rows = layer.fixed_rows + slot_rows;
    for (int rank = 0; rank < layer.ranks; rank++)
        draw_rank(options, sums, rank, &seed, &layer);
    (is_decode(options) ? balance_decode : balance_prefill)(options, &layer);
    for (int rank = 0; rank < layer.ranks; rank++)
        free(ids[rank]);
    free(layer.round_robin_rows);
    free(layer.counts);
    free(layer.rows);
    free(memory);
}

static void report(const balance_options *options, const load_table *loads) {
    bool decode = is_decode(options);
    if (report_as_json) {
        report_text("backend", options->backend == EPF_BACKEND_CUDA ? "cuda" : "cpu");
        report_text("device", device_name((epf_backend)options->backend));
        report_count("experts", loads->experts);
        report_count("topk", options->topk);
        report_count("layers", epf_div_up(loads->layers, options->every));
        report_count("steps", options->steps);
        if (decode) {
            report_count("weight_rows", options->weight_rows);
        } else {
            report_count("spare_slots", options->spare_slots);
            report_count("copy_cost", options->copy_cost);
        }
    }
    report_text("regime", decode ? "ll" : "ht");
    report_count("ranks", options->ranks);
    report_count("slots", options->slots);
    report_count("tokens", options->tokens);
    report_truth("checked", true);
    for (struct figure *figure = figures; figure < figures + MAX_FIGURES && figure->name; figure++)
        if (figure->samples)
            report_number(figure->name, figure->value / (double)figure->samples);
        else
            report_count(figure->name, (int64_t)figure->value);
    report_end();
}

static void parse(int argc, char **argv, balance_options *set) {
    *set = (balance_options){.format = EPF_WEIGHTS_FP8_BLOCK,
                             .ranks = 8,
                             .topk = 8,
                             .every = 1,
                             .weight_rows = EPF_DEFAULT_WEIGHT_ROWS,
                             .spare_slots = 2,
                             .max_rounds = EPF_COPY_ROUNDS,
                             .timed_steps = -1,
                             .hidden = 7168,
                             .intermediate = 2048,
                             .link_rate = 400};
    const bench_option options[] = {
        {"backend", "cuda also checks and times the kernels", .choice = &set->backend,
         .choices = "cpu|cuda"},
        {"regime", "ll: decode's active experts; ht: prefill's rows", .choice = &set->regime,
         .choices = "ll|ht"},
        {"ranks", "that share the slots", &set->ranks, .low = 1, .high = EPF_MAX_RANKS},
        {"slots", "over all ranks; by default one more for every 8 experts", &set->slots, .low = 1,
         .high = EPF_MAX_EXPERTS},
        {"tokens", "ll: of all ranks together (64); ht: of each rank (4096)", &set->tokens,
         .low = 1, .high = 1 << 20},
        {"topk", "experts a token", &set->topk, .low = 1, .high = EPF_MAX_TOPK},
        {"loads", "SGLang's JSON, or CSV with a header and a layer column; else random loads",
         .text = &set->loads},
        {"planned-from", "the loads that the plan is made for; by default --loads",
         .text = &set->planned_from},
        {"objective", "ll: what the plan levels, rows or the expected time of decode",
         .choice = &set->objective, .choices = "rows|decode"},
        {"steps", "drawn for each layer; ll: 200, ht: 1", &set->steps, .low = 1, .high = 10000},
        {"every", "take every N-th layer", &set->every, .low = 1, .high = 1024},
        {"weight-rows", "ll: rows whose products take as long as reading an expert",
         &set->weight_rows, .low = 1, .high = EPF_MAX_WEIGHT_ROWS},
        {"spare-slots", "ht: for copies, on each rank", &set->spare_slots, .low = 0,
         .high = EPF_MAX_SPARE_SLOTS},
        {"copy-cost", "ht: the time of a copy, in rows", &set->copy_cost, .low = 0,
         .high = 1 << 20},
        {"max-rounds", "ht: of copying", &set->max_rounds, .low = 0, .high = 100000},
        {"timed-steps",
         "of each layer, in which the slowest rank's whole layer is timed; -1: 1 on cuda, else 0",
         &set->timed_steps, .low = -1, .high = 10000},
        {"hidden", "of a timed layer", &set->hidden, .low = 1, .high = 1 << 16},
        {"intermediate", "of its experts", &set->intermediate, .low = 1, .high = 1 << 16},
        {"weights", "of its experts; default fp8", .choice = &set->format, .choices = "bf16|fp8"},
        {"link-rate", "ht: GB/s at which a timed layer is charged for copies", &set->link_rate,
         .low = 1, .high = 100000},
    };
    bench_parse(argc, argv, options, EPF_COUNT_OF(options));
    bool decode = is_decode(set), on_gpu = set->backend == EPF_BACKEND_CUDA;
    set->tokens = set->tokens ? set->tokens : decode ? 64 : 4096;
    set->steps = set->steps ? set->steps : decode ? 200 : 1;
    if (step_rows(set) > INT32_MAX / 4)
        bench_fail("--tokens gives %" PRId64 " rows a step; the most is %d", step_rows(set),
                   INT32_MAX / 4);
    if (set->objective && !decode)
        bench_fail("--objective decode needs --regime ll");
    if (on_gpu && set->timed_steps > 0 && set->ranks > MOST_TIMED_RANKS)
        bench_fail(
            "--timed-steps needs the time of routing, which one GPU gives for at most %d ranks",
            MOST_TIMED_RANKS);
    if (set->timed_steps < 0)
        set->timed_steps = on_gpu && set->ranks <= MOST_TIMED_RANKS;
    set->timed_steps = epf_min(set->timed_steps, set->steps);
    // Read when CUDA starts. Ranks that wait for each other must not share a hardware queue.
    if (on_gpu)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    bench_require(epf_require_backend((epf_backend)set->backend));
}

int bench_balance(int argc, char **argv) {
    balance_options options;
    parse(argc, argv, &options);
    load_table loads = get_loads(options.loads);
    load_table planned = get_loads(options.planned_from ? options.planned_from : options.loads);
    if (planned.layers != loads.layers || planned.experts != loads.experts)
        bench_fail("the loads are [%d, %d], but those of --planned-from [%d, %d]", loads.layers,
                   loads.experts, planned.layers, planned.experts);
    if (!options.slots)
        options.slots = epf_min(loads.experts + loads.experts / 8, EPF_MAX_EXPERTS);
    if (options.backend == EPF_BACKEND_CUDA &&
        (options.slots > EPF_MAX_SOLVED_SLOTS || options.ranks > EPF_MAX_SOLVED_RANKS))
        bench_fail("the kernels take at most %d slots and %d ranks", EPF_MAX_SOLVED_SLOTS,
                   EPF_MAX_SOLVED_RANKS);
    for (int64_t layer = 0; layer < loads.layers; layer += options.every) {
        uint64_t seed = (uint64_t)layer;
        run_layer(&options, loads.experts, loads.loads + layer * loads.experts,
                  planned.loads + layer * loads.experts, random_bits(&seed));
    }
    report(&options, &loads);
    balance_layer_finish();
    balance_gpu_finish();
    free(planned.loads);
    free(loads.loads);
    return 0;
}
