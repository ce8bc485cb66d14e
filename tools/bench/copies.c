// epflow-bench copies: the time in which a copier chooses a step's copies, from all ranks' counts.
// The counts are those that the split over a plan's replicas leaves in each slot.
#include "bench/copies.h"

#include "balance/copies/copier.h"
#include "balance/solve/copies.h"
#include "bench/bench.h"
#include "bench/link.h"
#include "reference/step_balance.h"
#include "support/device.h"
#include "support/load_table.h"
#include "support/random.h"

#include <epflow/planner.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define RANDOM_LAYERS 4
#define RANDOM_EXPERTS 256

typedef struct experiment {
    copies_options set;
    epf_stream stream;
    // Sums over the layers, and two maxima.
    double layers, split, imbalance, copies, solve_us, most_solve_us;
    int64_t most_sent;
} experiment;

// In the back end's memory.
typedef struct choice_arrays {
    epf_peer_health health[EPF_COPIER_MAX_RANKS];
    int32_t earlier[EPF_COPIER_MAX_SLOTS], slot_rows[EPF_COPIER_MAX_SLOTS];
    int32_t copies[EPF_COPIER_MAX_SLOTS], copy_rows[EPF_COPIER_MAX_SLOTS];
    int32_t counts[EPF_COPIER_MAX_RANKS * EPF_COPIER_MAX_SLOTS];
} choice_arrays;

static load_table get_loads(const char *path, uint64_t seed) {
    load_table table = {RANDOM_LAYERS, RANDOM_EXPERTS, NULL};
    if (path && !load_table_read(path, &table))
        bench_fail("cannot read '%s' as expert loads", path);
    if (path)
        return table;
    table.loads = device_alloc(EPF_BACKEND_CPU, sizeof(double[RANDOM_LAYERS][RANDOM_EXPERTS]));
    for (int at = 0; at < RANDOM_LAYERS * RANDOM_EXPERTS; at++)
        table.loads[at] = exp((double)random_float(&seed, -1, 1));
    return table;
}

// Fills `slot_rows`, and gives the step as the reference takes it, with `plan` and `rows` filled.
static reference_step split_step(const experiment *work, int experts, const double *loads,
                                 const double *planned, int32_t *plan, int32_t *rows,
                                 int32_t *slot_rows) {
    int slots = (int)work->set.slots, ranks = (int)work->set.ranks;
    bench_require(epf_plan(&(epf_plan_args){.size = sizeof(epf_plan_args),
                                            .layers = 1,
                                            .experts = experts,
                                            .slots = slots,
                                            .ranks = ranks,
                                            .loads = planned,
                                            .slot_to_expert = plan}));
    double total = 0, step_rows = (double)(work->set.tokens * work->set.topk * ranks);
    for (int expert = 0; expert < experts; expert++)
        total += loads[expert];
    for (int expert = 0; expert < experts; expert++)
        rows[expert] = (int32_t)lround(loads[expert] / total * step_rows);
    epf_replica_table table;
    int32_t *memory = device_alloc(EPF_BACKEND_CPU, epf_replica_table_words(experts, slots, ranks) *
                                                        sizeof(int32_t));
    bench_require(epf_replica_table_build(experts, slots, ranks, plan, NULL, memory, &table));
    epf_solve_args args = {
        &table, rows, EPF_SPLIT_ROUNDS,
        device_alloc(EPF_BACKEND_CPU, epf_solve_workspace_words(&table) * sizeof(int32_t)),
        .slot_rows = slot_rows};
    bench_require(epf_solve_split(&args));
    free(args.workspace);
    free(memory);
    return (reference_step){experts, slots, ranks, plan, NULL, rows};
}

static epf_copy_choice choice_on(const experiment *work, choice_arrays *arrays) {
    return (epf_copy_choice){.ranks = (int32_t)work->set.ranks,
                             .slots = (int32_t)work->set.slots,
                             .spare_slots = (int32_t)work->set.spare_slots,
                             .cost = (int32_t)work->set.copy_cost,
                             .counts = arrays->counts,
                             .health = arrays->health,
                             .earlier = arrays->earlier,
                             .slot_rows = arrays->slot_rows,
                             .copies = arrays->copies,
                             .copy_rows = arrays->copy_rows};
}

static epf_status choose_on_cpu(const void *choice, epf_stream stream) {
    return epf_copier_cpu.choose(choice, stream);
}

static epf_status choose_on_gpu(const void *choice, epf_stream stream) {
    return EPF_WITH_CUDA ? epf_choose_copies_cuda(choice, stream) : EPF_ERROR_UNAVAILABLE;
}

// Leaves the CPU's answer in `arrays`, and gives the back end's time for the same answer.
static double time_choice(const experiment *work, choice_arrays *arrays) {
    local_call choose = work->set.backend == EPF_BACKEND_CUDA ? choose_on_gpu : choose_on_cpu;
    choice_arrays *there = device_alloc(work->set.backend, sizeof *there);
    choice_arrays *found = device_alloc(EPF_BACKEND_CPU, sizeof *found);
    device_copy(work->set.backend, there, arrays, sizeof *there, work->stream);
    epf_copy_choice choice = choice_on(work, there), on_cpu = choice_on(work, arrays);
    bench_require(choose_on_cpu(&on_cpu, NULL));
    double time =
        time_local_call(work->set.backend, choose, &choice, work->set.tokens, work->stream);
    device_copy(work->set.backend, found, there, sizeof *found, work->stream);
    if (memcmp((char *)found, (char *)arrays, sizeof *found) != 0)
        bench_fail("the back end chose other copies than the CPU");
    device_free(work->set.backend, there);
    free(found);
    return time;
}

static void run_layer(experiment *work, int experts, const double *loads, const double *planned) {
    int ranks = (int)work->set.ranks, slots = (int)work->set.slots,
        spares = (int)work->set.spare_slots;
    int32_t plan[EPF_COPIER_MAX_SLOTS], rows[EPF_MAX_EXPERTS], slot_rows[EPF_COPIER_MAX_SLOTS];
    reference_step step = split_step(work, experts, loads, planned, plan, rows, slot_rows);
    reference_answer answer = {.slot_rows = slot_rows};
    double mean = (double)(work->set.tokens * work->set.topk);
    work->split += (double)reference_busiest_time(&step, &answer, 1) / mean;

    choice_arrays *arrays = device_alloc(EPF_BACKEND_CPU, sizeof *arrays);
    memset(arrays, 0, sizeof *arrays);
    for (int at = 0; at < ranks * slots; at++)
        arrays->counts[at] = (slot_rows[at % slots] + at / slots) / ranks;
    double time = time_choice(work, arrays);
    for (int slot = 0; slot < slots; slot++)
        slot_rows[slot] = arrays->slot_rows[slot + epf_rank_of_slot(slots, ranks, slot) * spares];
    answer = (reference_answer){slot_rows, spares, arrays->copies, arrays->copy_rows,
                                (int)work->set.copy_cost};
    const char *fault = reference_answer_fault(&step, &answer);
    if (fault)
        bench_fail("wrong copies: %s", fault);
    int64_t sent[EPF_COPIER_MAX_RANKS] = {0};
    for (int spare = 0; spare < ranks * spares; spare++) {
        if (arrays->copies[spare] < 0)
            continue;
        int sender = epf_rank_of_slot(slots, ranks, arrays->copies[spare]);
        work->most_sent = epf_max(work->most_sent, ++sent[sender]);
        work->copies++;
    }
    work->imbalance += (double)reference_busiest_time(&step, &answer, 1) / mean;
    work->solve_us += time;
    work->most_solve_us = fmax(work->most_solve_us, time);
    work->layers++;
    free(arrays);
}

static void report(const experiment *work) {
    report_text("device", device_name(work->set.backend));
    report_count("ranks", work->set.ranks);
    report_count("slots", work->set.slots);
    report_count("copy_cost", work->set.copy_cost);
    report_truth("checked", true);
    report_number("split_imbalance", work->split / work->layers);
    report_number("imbalance", work->imbalance / work->layers);
    report_number("copies", work->copies / work->layers);
    report_count("most_sent", work->most_sent);
    report_number("solve_us", work->solve_us / work->layers);
    report_number("most_solve_us", work->most_solve_us);
    report_end();
}

int bench_copies(int argc, char **argv) {
    // Ranks wait for each other's kernels, so their streams must not share a hardware queue.
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    int backend = epf_device_count(EPF_BACKEND_CUDA, NULL) == EPF_OK, times_calls = 0;
    experiment work = {
        .set = {.slots = 320, .tokens = 4096, .topk = 8, .spare_slots = 2, .expert_kib = 43008}};
    const char *loads_path = NULL, *planned_path = NULL;
    int64_t every = 1;
    const bench_option options[] = {
        {"backend", "default: cuda if there is a GPU", .choice = &backend, .choices = "cpu|cuda"},
        {"work", "the choice alone, or a layer's calls", .choice = &times_calls,
         .choices = "choice|calls"},
        {"link", "calls: all ranks' memory but rank 0's is on the host", .choice = &work.set.link,
         .choices = LINK_CHOICES},
        {"expert-kib", "calls: default 43008, as in DeepSeek-V3", .number = &work.set.expert_kib, 1,
         1 << 20},
        {"ranks", "default 64, and 2 for calls", .number = &work.set.ranks, 1,
         EPF_COPIER_MAX_RANKS},
        {"slots", "without spare ones; default 320", .number = &work.set.slots, 1,
         EPF_COPIER_MAX_SLOTS},
        {"tokens", "a rank; default 4096", .number = &work.set.tokens, 1, 1 << 16},
        {"topk", "default 8", .number = &work.set.topk, 1, EPF_MAX_TOPK},
        {"spare-slots", "a rank; default 2", .number = &work.set.spare_slots, 1,
         EPF_MAX_SPARE_SLOTS},
        {"copy-cost", "in rows; default 0", .number = &work.set.copy_cost, 0, 1 << 18},
        {"loads", "as for balance; else random loads", .text = &loads_path},
        {"planned-from", "the loads that the plan is made for", .text = &planned_path},
        {"every", "take every N-th layer", .number = &every, 1, 1024},
    };
    bench_parse(argc, argv, options, EPF_COUNT_OF(options));
    work.set.ranks = work.set.ranks ? work.set.ranks : times_calls ? 2 : 64;
    work.set.backend = (epf_backend)backend;
    bench_require(epf_device_count(work.set.backend, NULL));
    if (work.set.slots < work.set.ranks ||
        work.set.slots + work.set.ranks * work.set.spare_slots > EPF_COPIER_MAX_SLOTS)
        bench_fail(
            "--slots is %d; it must be at least --ranks, and with all spare slots at most %d",
            (int)work.set.slots, EPF_COPIER_MAX_SLOTS);
    if (times_calls) {
        time_copier_calls(&work.set);
        return 0;
    }
    load_table loads = get_loads(loads_path, 1);
    load_table planned = get_loads(planned_path ? planned_path : loads_path, 2);
    if (planned.layers != loads.layers || planned.experts != loads.experts)
        bench_fail("the loads are [%d, %d], but those of --planned-from [%d, %d]", loads.layers,
                   loads.experts, planned.layers, planned.experts);
    work.stream = device_stream_create(work.set.backend);
    for (int64_t layer = 0; layer < loads.layers; layer += every)
        run_layer(&work, loads.experts, loads.loads + layer * loads.experts,
                  planned.loads + layer * loads.experts);
    report(&work);
    device_stream_destroy(work.set.backend, work.stream);
    free(planned.loads);
    free(loads.loads);
    return 0;
}
