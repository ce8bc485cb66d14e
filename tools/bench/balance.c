// epflow-bench balance: how level each rule leaves the ranks in a single step.
#include "bench/balance.h"

#include "support/device.h"
#include "support/draw.h"
#include "support/load_table.h"
#include "support/random.h"

#include <epflow/balancer.h>
#include <epflow/planner.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    REGIME_LL,
    REGIME_HT
};

#define MAX_FIGURES 32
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

static int64_t tokens_of_rank(const balance_options *options, int rank) {
    if (options->regime == REGIME_HT)
        return options->tokens;
    return options->tokens / options->ranks + (rank < options->tokens % options->ranks);
}

// Draws one rank's tokens for every step, and routes them through a balancer of its own.
static void draw_rank(const balance_options *options, const double *sums, int rank, uint64_t *seed,
                      balance_layer *layer) {
    epf_balancer_config config = {.size = sizeof config,
                                  .backend = EPF_BACKEND_CPU,
                                  .experts = layer->experts,
                                  .slots = layer->slots,
                                  .rank = rank,
                                  .ranks = layer->ranks,
                                  .window = 1,
                                  .slot_to_expert = layer->plan};
    epf_balancer *balancer = NULL;
    bench_require(epf_balancer_create(&config, &balancer));
    int64_t tokens = tokens_of_rank(options, rank), choices = tokens * options->topk;
    int32_t *ids = reference_alloc(2 * choices, sizeof *ids), *slots = ids + choices;
    epf_balancer_route_args route = {.size = sizeof route,
                                     .topk = (int32_t)options->topk,
                                     .tokens = tokens,
                                     .ids = ids,
                                     .slots = slots};
    for (int64_t step = 0; step < layer->steps; step++) {
        draw_tokens(sums, layer->experts, tokens, route.topk, seed, ids);
        bench_require(epf_balancer_route(balancer, &route, NULL));
        bench_require(epf_balancer_end_step(balancer, NULL, NULL));
        for (int64_t at = 0; at < choices; at++) {
            layer->rows[step * layer->experts + ids[at]]++;
            layer->round_robin_rows[step * layer->slots + slots[at]]++;
        }
    }
    free(ids);
    epf_balancer_destroy(balancer);
}

static void run_layer(const balance_options *options, int experts, const double *loads,
                      const double *planned_loads, uint64_t seed) {
    double sums[EPF_MAX_EXPERTS];
    int loaded = 0;
    for (int expert = 0; expert < experts; expert++) {
        sums[expert] = (expert ? sums[expert - 1] : 0) + loads[expert];
        loaded += loads[expert] > 0;
    }
    if (loaded < options->topk)
        bench_fail("--topk is %" PRId64 ", but only %d experts of a layer have load", options->topk,
                   loaded);
    int32_t plan[EPF_MAX_EXPERTS];
    balance_layer layer = {
        experts, (int)options->slots,           (int)options->ranks, (int)options->steps,
        plan,    .planned_loads = planned_loads};
    bench_require(epf_plan(&(epf_plan_args){.size = sizeof(epf_plan_args),
                                            .layers = 1,
                                            .experts = experts,
                                            .slots = layer.slots,
                                            .ranks = layer.ranks,
                                            .loads = planned_loads,
                                            .slot_to_expert = plan}));
    int32_t *memory = reference_alloc(
        (int64_t)epf_replica_table_words(experts, layer.slots, layer.ranks), sizeof *memory);
    bench_require(epf_replica_table_build(experts, layer.slots, layer.ranks, plan, NULL, memory,
                                          &layer.table));
    layer.rows = reference_alloc(options->steps * experts, sizeof(int32_t));
    layer.round_robin_rows = reference_alloc(options->steps * layer.slots, sizeof(int32_t));
    for (int rank = 0; rank < layer.ranks; rank++)
        draw_rank(options, sums, rank, &seed, &layer);
    (options->regime == REGIME_LL ? balance_decode : balance_prefill)(options, &layer);
    free(layer.round_robin_rows);
    free(layer.rows);
    free(memory);
}

static void report(const balance_options *options, const load_table *loads) {
    bool decode = options->regime == REGIME_LL;
    if (report_as_json) {
        report_text("backend", "cpu");
        report_text("device", device_name(EPF_BACKEND_CPU));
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
    *set = (balance_options){
        .ranks = 8, .topk = 8, .every = 1, .weight_rows = 144, .spare_slots = 2, .max_rounds = -1};
    const bench_option options[] = {
        {"backend", "only cpu has the solvers", .choice = &set->backend, .choices = "cpu|cuda"},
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
        {"steps", "drawn for each layer; ll: 200, ht: 1", &set->steps, .low = 1, .high = 10000},
        {"every", "take every N-th layer", &set->every, .low = 1, .high = 1024},
        {"weight-rows", "ll: rows whose products take as long as reading an expert",
         &set->weight_rows, .low = 1, .high = 2048},
        {"spare-slots", "ht: for copies, on each rank", &set->spare_slots, .low = 0,
         .high = EPF_MAX_SPARE_SLOTS},
        {"copy-cost", "ht: the time of a copy, in rows", &set->copy_cost, .low = 0,
         .high = 1 << 20},
        {"max-rounds", "of the shared rule (ll) or of copying (ht); -1 for the default",
         &set->max_rounds, .low = -1, .high = 100000},
    };
    bench_parse(argc, argv, options, EPF_COUNT_OF(options));
    if (set->backend != 0)
        bench_fail("--backend is cuda, but the rules that balance a step have no CUDA kernels; use "
                   "--backend cpu");
    bool decode = set->regime == REGIME_LL;
    set->tokens = set->tokens ? set->tokens : decode ? 64 : 4096;
    set->steps = set->steps ? set->steps : decode ? 200 : 1;
    if (set->max_rounds < 0)
        set->max_rounds = decode ? EPF_DECODE_ROUNDS : EPF_COPY_ROUNDS;
    int64_t step_rows = set->tokens * set->topk * (decode ? 1 : set->ranks);
    if (step_rows > INT32_MAX / 4)
        bench_fail("--tokens gives %" PRId64 " rows a step; the most is %d", step_rows,
                   INT32_MAX / 4);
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
    for (int64_t layer = 0; layer < loads.layers; layer += options.every) {
        uint64_t seed = (uint64_t)layer;
        run_layer(&options, loads.experts, loads.loads + layer * loads.experts,
                  planned.loads + layer * loads.experts, random_bits(&seed));
    }
    report(&options, &loads);
    free(planned.loads);
    free(loads.loads);
    return 0;
}
