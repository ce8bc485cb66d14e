// epflow-bench live: the time of a step without a rebalancer, beside an idle one, and while weights
// migrate. Each rank is a thread, and the load shifts from time to time.
#include "bench/bench.h"

#include "bench/gpu.h"
#include "core/common.h"
#include "support/live_model.h"
#include "support/parallel.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// Steps on the same choices. The first is not timed, and the last one's output is checked.
#define BLOCK 25

enum {
    PLAIN,
    IDLE,
    MIGRATING,
    KINDS
};

typedef struct experiment {
    live_shape shape;
    int ranks, steps, shift;
    // Rank 0's findings.
    double *times[KINDS];
    int counts[KINDS];
    double imbalance, plain_imbalance;
    epf_rebalancer_state state;
} experiment;

static void barrier(const epf_bootstrap *bootstrap) {
    char all[EPF_MAX_RANKS];
    if (bootstrap->allgather(bootstrap->context, "", all, 1) != 0)
        bench_fail("the ranks' barrier failed: %s", epf_last_error());
}

static epf_rebalancer_state state_of(const live_model *model) {
    epf_rebalancer_state state = {.size = sizeof state};
    if (model->rebalancer)
        bench_require(epf_rebalancer_get_state(model->rebalancer, &state));
    return state;
}

static void time_block(experiment *work, live_model *model, int first_step) {
    live_model_feed(model, (uint64_t)first_step, first_step / work->shift);
    live_model_step(model);
    for (int step = 1; step < BLOCK; step++) {
        bool migrating = state_of(model).migrating;
        double start = clock_us();
        live_model_step(model);
        double time = clock_us() - start;
        migrating = migrating || state_of(model).migrating;
        int kind = !model->rebalancer ? PLAIN : migrating ? MIGRATING : IDLE;
        if (model->rank == 0)
            work->times[kind][work->counts[kind]++] = time;
    }
}

// A round that is under way would otherwise go on beside the steps that have no rebalancer.
static void time_plain_block(experiment *work, const live_model *model, live_model *plain,
                             int first_step) {
    int before = plain->rank == 0 ? work->counts[PLAIN] : 0;
    bool migrating = state_of(model).migrating;
    time_block(work, plain, first_step);
    if (plain->rank == 0 && (migrating || state_of(model).migrating))
        work->counts[PLAIN] = before;
}

static void be_rank(void *context, int rank) {
    experiment *work = context;
    char name[64];
    snprintf(name, sizeof name, "bench-live-%d", (int)getpid());
    epf_bootstrap bootstrap = {.size = sizeof bootstrap};
    bench_require(epf_bootstrap_open_local(name, rank, work->ranks, 0, &bootstrap));
    live_shape shape = work->shape;
    live_model *model = live_model_create(&shape, &bootstrap);
    shape.balanced = shape.host_copy = false;
    shape.stream = model->stream;
    live_model *plain = live_model_create(&shape, &bootstrap);
    live_model_capture(model);
    live_model_capture(plain);
    bench_require(epf_rebalancer_start(model->rebalancer, model->tensors, model->tensor_count));
    barrier(&bootstrap);

    for (int step = 0; step < work->steps; step += BLOCK) {
        time_block(work, model, step);
        time_plain_block(work, model, plain, step);
        if (!live_model_same_output(model, plain))
            bench_fail("rank %d's output differs from the unbalanced one in step %d", rank,
                       step + BLOCK - 1);
        bench_require(epf_rebalancer_check(model->rebalancer));
    }
    double imbalance = live_model_take_imbalance(model, &bootstrap);
    double plain_imbalance = live_model_take_imbalance(plain, &bootstrap);
    if (rank == 0) {
        work->imbalance = imbalance;
        work->plain_imbalance = plain_imbalance;
        work->state = state_of(model);
    }
    barrier(&bootstrap);
    live_model_destroy(plain);
    live_model_destroy(model);
    epf_bootstrap_close_local(&bootstrap);
}

static void report(const experiment *work, int kind) {
    static const char *const names[] = {"none", "idle", "migrating"};
    const live_shape *shape = &work->shape;
    int count = work->counts[kind];
    if (count == 0)
        return;
    report_text("device", device_name(shape->balancer.backend));
    report_count("ranks", work->ranks);
    report_count("layers", shape->balancer.layers);
    report_count("tokens", shape->tokens);
    report_text("rebalancer", names[kind]);
    report_truth("checked", true);
    report_count("steps", count);
    report_number("median_us", median(work->times[kind], count));
    report_number("p99_us", work->times[kind][epf_div_up(count * INT64_C(99), 100) - 1]);
    report_number("imbalance", kind == PLAIN ? work->plain_imbalance : work->imbalance);
    report_count("switches", kind == MIGRATING ? work->state.rounds : 0);
    report_count("moved_slots", kind == MIGRATING ? work->state.moved_slots : 0);
    report_end();
}

int bench_live(int argc, char **argv) {
    // Ranks wait for each other's kernels, so their streams must not share a hardware queue.
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    int backend = epf_device_count(EPF_BACKEND_CUDA, NULL) == EPF_OK, source = 0, even_load = 0;
    int64_t ranks = 0, layers = 4, experts = 64, slots = 0, topk = 8, tokens = 32, hidden = 7168;
    int64_t expert_kib = 0, channel_kib = 0, steps = 4000, shift = 500;
    const bench_option options[] = {
        {"backend", "default: cuda if there is a GPU", .choice = &backend, .choices = "cpu|cuda"},
        {"ranks", "default 4 on cuda, 2 on the cpu", .number = &ranks, 1, 12},
        {"layers", "in a step; default 4", .number = &layers, 1, 128},
        {"experts", "default 64", .number = &experts, 1, 1024},
        {"slots", "without staging slots; default: an eighth more", .number = &slots, 1, 2048},
        {"topk", "default 8", .number = &topk, 1, EPF_MAX_TOPK},
        {"tokens", "a rank; default 32", .number = &tokens, 1, 1024},
        {"hidden", "default 7168", .number = &hidden, 1, 32768},
        {"expert-kib", "default 43008 on cuda, as in DeepSeek-V3, and 4096 on the cpu",
         .number = &expert_kib, 1, 1 << 20},
        {"channel-kib", "default: the library's", .number = &channel_kib, 1, 1 << 20},
        {"source", "of the weights; default peers", .choice = &source, .choices = "peers|host"},
        {"load", "even leaves nothing to gain; default skewed", .choice = &even_load,
         .choices = "skewed|even"},
        {"steps", "default 4000", .number = &steps, BLOCK, 1 << 24},
        {"shift", "steps between shifts of the load; default 500", .number = &shift, 1, 1 << 24},
    };
    bench_parse(argc, argv, options, EPF_COUNT_OF(options));
    bench_require(epf_device_count((epf_backend)backend, NULL));
    if (topk > experts)
        bench_fail("--topk is %d; it may be at most --experts, %d", (int)topk, (int)experts);
    bool on_gpu = backend == EPF_BACKEND_CUDA;
    ranks = ranks ? ranks : on_gpu ? 4 : 2;
    expert_kib = expert_kib ? expert_kib : on_gpu ? 43008 : 4096;
    experiment work = {
        .shape = {.balancer = {.backend = (epf_backend)backend,
                               .layers = (int32_t)layers,
                               .experts = (int32_t)experts,
                               .slots = (int32_t)(slots ? slots : experts + experts / 8),
                               .window = 50},
                  .rebalancer = {.source = (epf_weight_source)source,
                                 .channel_bytes = (size_t)channel_kib << 10},
                  .balanced = true,
                  .host_copy = source == EPF_WEIGHTS_FROM_HOST,
                  .even_load = even_load,
                  .tokens = (int32_t)tokens,
                  .topk = (int32_t)topk,
                  .hidden = (int32_t)hidden,
                  .sms = on_gpu ? (int32_t)(gpu_sm_count() / ranks) : 0,
                  .expert_bytes = (size_t)expert_kib << 10},
        .ranks = (int)ranks,
        .steps = (int)steps,
        .shift = (int)shift};
    for (int kind = 0; kind < KINDS; kind++)
        work.times[kind] = device_alloc(EPF_BACKEND_CPU, (size_t)(steps + BLOCK) * sizeof(double));
    run_threads(work.ranks, be_rank, &work);
    for (int kind = 0; kind < KINDS; kind++) {
        report(&work, kind);
        free(work.times[kind]);
    }
    return 0;
}
