// epflow-bench layer: its options, its floor and its report.
#include "bench/layer.h"

#include "bench/gpu.h"
#include "bench/link.h"
#include "bench/read_rate.h"
#include "experts/problem.h"
#include "support/device.h"
#include "support/experts.h"
#include "support/parallel.h"

#include <math.h>

#define UNSET (-1)
#define MOST_TOKENS (1 << 20)
#define MOST_SWEEP 64
#define MOST_DEFAULT_LL_TOKENS 256
// An H200's sustained rates in dense products, in operations a microsecond.
#define BF16_RATE 684e6
#define FP8_RATE 1261e6
#define REWIND_HINT_US 1

// The options whose defaults depend on the number of tokens.
typedef struct choices {
    int mode, way;
} choices;

// In bytes a microsecond.
typedef struct rates {
    double read, link;
} rates;

static const char *parse_options(int argc, char **argv, layer_options *to, choices *chosen) {
    const char *tokens = "1,8,128";
    int backend = 0, format = 0, reduction = 0, link = 0, combine = 0;
    const bench_option options[] = {
        {"backend", "default cpu", .choice = &backend, .choices = "cpu|cuda"},
        {"ranks", "default 1", .number = &to->ranks, 1, EPF_MAX_RANKS},
        {"tokens", "a rank, or a list; default 1,8,128", .text = &tokens},
        {"hidden", "default 7168", .number = &to->hidden, 1, 1 << 20},
        {"intermediate", "an expert's width; default 2048", .number = &to->intermediate, 1,
         1 << 20},
        {"experts", "of all ranks; default 32 a rank", .number = &to->experts, 1, EPF_MAX_EXPERTS},
        {"topk", "default 8", .number = &to->topk, 1, EPF_MAX_TOPK},
        {"weights", "default bf16; mxfp4 comes with gpt-oss's biases and activation",
         .choice = &format, .choices = "bf16|fp8|mxfp4"},
        {"mode", "default ll up to 256 tokens, then ht", .choice = &chosen->mode,
         .choices = "ll|ht"},
        {"way", "replay (default for several ranks in ll on cuda) times rank 0 alone",
         .choice = &chosen->way, .choices = "concurrent|replay"},
        {"link", LINK_HELP, .choice = &link, .choices = LINK_CHOICES},
        {"reduce", "how combine sums", .choice = &reduction, .choices = "default|invariant"},
        {"combine-dtype", "ll: of the rows that go home, default bf16", .choice = &combine,
         .choices = "bf16|fp8"},
        {"sms", "the most SMs or threads a rank; default its share of all", .number = &to->sms, 1,
         1024},
        {"sets", "copies of the weights, used in turn; default by their size", .number = &to->sets,
         1, MOST_SETS},
        {"mma", "cuda: take the kernels of GPUs other than Hopper", .flag = &to->mma},
        {"milliseconds", "spent on each figure; default 100", .number = &to->milliseconds, 1,
         60000},
        {"timeout", "seconds that a rank waits for a peer; default 20",
         .number = &to->timeout_seconds, 1, 86400},
    };
    bench_parse(argc, argv, options, EPF_COUNT_OF(options));
    to->backend = backend;
    to->format = format;
    to->reduction = reduction;
    to->link = link;
    to->fp8_combine = combine;
    if (to->link)
        require_link(to->backend, to->ranks);
    if (to->experts == 0)
        to->experts = epf_min(32 * to->ranks, EPF_MAX_EXPERTS);
    if (to->topk > to->experts)
        bench_fail("--topk is %" PRId64 "; it must be at most --experts", to->topk);
    if (to->mma && to->backend != EPF_BACKEND_CUDA)
        bench_fail("--mma needs --backend cuda");
    return tokens;
}

static layer_options options_for(layer_options options, choices chosen, int64_t tokens) {
    options.regime = chosen.mode == UNSET ? tokens > MOST_DEFAULT_LL_TOKENS : chosen.mode;
    bool low_latency = options.regime == EPF_LOW_LATENCY;
    bool shares_gpu = options.backend == EPF_BACKEND_CUDA && options.ranks > 1;
    options.replay = chosen.way == UNSET ? low_latency && shares_gpu : chosen.way;
    if ((options.link || options.replay) && !low_latency)
        bench_fail("%s needs --mode ll, which is the default only up to %d tokens",
                   options.link ? "--link pcie" : "--way replay", MOST_DEFAULT_LL_TOKENS);
    if (options.link && !options.replay)
        bench_fail("--link pcie needs --way replay");
    return options;
}

// Ranks that run at the same time on one GPU wait for each other, so all must be resident.
static void share_device(layer_options *options) {
    if (options->backend == EPF_BACKEND_CPU) {
        options->sms =
            options->sms ? options->sms : epf_max(usable_cores() / timed_ranks(options), 1);
        return;
    }
    int most = gpu_share(timed_ranks(options));
    if (options->sms > most || most == 0)
        bench_fail("--sms is %" PRId64 ", but this GPU has %d SMs for each rank", options->sms,
                   most);
    options->sms = options->sms ? options->sms : most;
#if EPF_WITH_CUDA
    epf_ffn_force_mma(options->mma);
#endif
}

// What reaches the experts of the timed ranks.
typedef struct expert_load {
    int touched;
    int64_t rows;
} expert_load;

// The gate's ids have been fetched by the check.
static expert_load count_load(const layer_model *model) {
    const layer_options *options = &model->options;
    int timed_experts = epf_run_start(options->experts, options->ranks, timed_ranks(options));
    bool touched[EPF_MAX_EXPERTS] = {false};
    expert_load load = {0};
    for (const layer_rank *rank = model->rank; rank < model->rank + options->ranks; rank++)
        for (int64_t at = 0; at < model->tokens * options->topk; at++) {
            int64_t id = epf_load_id(rank->gating.host[GATE_IDS], rank->gate.ids_dtype, at);
            if (id >= timed_experts)
                continue;
            load.rows++;
            load.touched += !touched[id];
            touched[id] = true;
        }
    return load;
}

// Of the timed ranks together.
static double floor_us(const layer_model *model, expert_load load, double read_rate) {
    const layer_options *options = &model->options;
    double reading = (double)expert_bytes(&model->distinct) * load.touched / read_rate;
    double products = (double)load.rows * 6 * options->hidden * options->intermediate /
                      (options->format == EPF_WEIGHTS_FP8_BLOCK ? FP8_RATE : BF16_RATE);
    return options->backend == EPF_BACKEND_CUDA ? fmax(reading, products) : reading;
}

static void report_setting(const layer_model *model) {
    static const char *const formats[] = {"bf16", "fp8", "mxfp4"};
    const layer_options *options = &model->options;
    bool on_gpu = options->backend == EPF_BACKEND_CUDA;
    report_text("backend", on_gpu ? "cuda" : "cpu");
    report_text("weights", formats[options->format]);
    report_text("mode", options->regime == EPF_LOW_LATENCY ? "ll" : "ht");
    report_count("ranks", options->ranks);
    report_count("experts", options->experts);
    report_count("hidden", options->hidden);
    report_count("intermediate", options->intermediate);
    report_count("tokens", model->tokens);
    if (options->replay)
        report_text("timed", REPLAY_TIMED);
    if (!report_as_json)
        return;
    report_text("device", device_name(options->backend));
    report_text("kernels", !on_gpu ? epf_cpu_isa_name() : options->mma ? "mma" : "default");
    report_text("reduce", options->reduction == EPF_REDUCE_INVARIANT ? "invariant" : "default");
    report_text("combine_dtype", options->fp8_combine ? "fp8" : "bf16");
    report_text("way", options->replay ? "replay" : "concurrent");
    report_count("topk", options->topk);
    report_count("sms", options->sms);
    report_count("sets", options->sets);
}

static void run_batch(layer_model *model, int64_t tokens, rates measured) {
    double ranks = timed_ranks(&model->options);
    batch_create(model, tokens);
    check_layer(model);
    expert_load load = count_load(model);
    double floor = floor_us(model, load, measured.read);
    double layer = time_layer_work(model, WHOLE_LAYER, floor);
    double experts = time_layer_work(model, EXPERTS_ALONE, floor);
    double error = check_layer(model);
    report_setting(model);
    report_truth("checked", true);
    report_number("error", error);
    report_count("touched_experts", load.touched);
    report_number("read_gb_per_s", measured.read * 1e-3);
    report_number("floor_us", floor / ranks);
    report_number("experts_us", experts / ranks);
    report_number("layer_us", layer / ranks);
    if (model->options.replay) {
        report_number("rewind_us", time_layer_work(model, REWIND_ALONE, REWIND_HINT_US));
        report_count("sent_bytes", (int64_t)model->replay.sent_bytes);
    }
    if (model->options.link)
        report_link(model->replay.sent_bytes, measured.link);
    report_end();
    batch_destroy(model);
}

int bench_layer(int argc, char **argv) {
    layer_options options = {.ranks = 1,
                             .hidden = 7168,
                             .intermediate = 2048,
                             .topk = 8,
                             .milliseconds = 100,
                             .timeout_seconds = 20};
    choices chosen = {UNSET, UNSET};
    int64_t sweep[MOST_SWEEP];
    const char *tokens = parse_options(argc, argv, &options, &chosen);
    int runs = bench_parse_list("tokens", tokens, MOST_TOKENS, sweep, MOST_SWEEP);
    layer_options settings[MOST_SWEEP] = {0};
    for (int run = 0; run < runs; run++) {
        if (sweep[run] == 0)
            bench_fail("--tokens is '%s'; each must be at least 1", tokens);
        settings[run] = options_for(options, chosen, sweep[run]);
    }
    for (int run = 0; run < runs; run++)
        share_device(&settings[run]);

    layer_model model;
    model_create(settings, &model);
    int threads = epf_min(settings->sms * timed_ranks(settings), usable_cores());
    rates measured = {measure_read_rate(options.backend, threads),
                      options.link ? measure_link_rate() : 0};
    for (int run = 0; run < runs; run++) {
        // The two ways differ in their SMs and their sets of weights.
        if (settings[run].replay != model.options.replay) {
            model_destroy(&model);
            model_create(&settings[run], &model);
        }
        model.options.regime = settings[run].regime;
        run_batch(&model, sweep[run], measured);
    }
    model_destroy(&model);
    return 0;
}
