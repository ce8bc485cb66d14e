// epflow-bench exchange: its options and its report.
#include "bench/exchange.h"

#include "bench/gpu.h"
#include "bench/link.h"
#include "bench/replay.h"
#include "support/device.h"
#include "support/loopback.h"

#include <inttypes.h>
#include <stdlib.h>

#define UNSET (-1)
#define MOST_TOKENS (1 << 24)
#define MOST_SWEEP 64

// The options that choose among words, before their defaults are known.
typedef struct choices {
    int backend, mode, dtype, way, layout, reduce, buffers, launch, link, combine_dtype;
} choices;

enum {
    CONCURRENT,
    LOCKSTEP,
    REPLAY
};

// In bytes a microsecond.
typedef struct rates {
    double copy, link;
} rates;

static const char *parse_options(int argc, char **argv, exchange_options *to, choices *chosen) {
    const char *tokens = NULL;
    const bench_option options[] = {
        {"backend", "default cpu", .choice = &chosen->backend, .choices = "cpu|cuda"},
        {"mode", "low latency (default) or high throughput", .choice = &chosen->mode,
         .choices = "ll|ht"},
        {"ranks", "default 8", .number = &to->ranks, 1, EPF_MAX_RANKS},
        {"nodes", "cpu: deal the ranks to so many nodes, with a network in this process; default 1",
         .number = &to->nodes, 1, EPF_MAX_RANKS},
        {"tokens", "a rank, or a list such as 1,8,128; default 128, in ht 4096", .text = &tokens},
        {"hidden", "default 7168", .number = &to->hidden, 1, 1 << 20},
        {"experts", "default 256, or what the file has", .number = &to->experts, 1,
         EPF_MAX_EXPERTS},
        {"topk", "default 8, or what the trace has", .number = &to->topk, 1, EPF_MAX_TOPK},
        {"dtype", "of dispatched rows, default bf16; results are bf16", .choice = &chosen->dtype,
         .choices = "bf16|fp8"},
        {"combine-dtype", "ll: of the rows that go home, default bf16",
         .choice = &chosen->combine_dtype, .choices = "bf16|fp8"},
        {"in-place", "ll: rows stay in the window, and a whole call is one launch",
         .flag = &to->in_place},
        {"one-launch", "ll: only the latter", .flag = &to->one_launch},
        {"quantize", "ht: dispatch makes the fp8 rows, as it always does in ll",
         .flag = &to->quantize},
        {"sms", "the most SMs a rank; default in ht 16, in ll all that fit", .number = &to->sms, 1,
         1024},
        {"way",
         "concurrent times all ranks; in ll on cuda the default is a rank's share of lockstep, "
         "or for one launch rank 0's replay",
         .choice = &chosen->way, .choices = "concurrent|lockstep|replay"},
        {"link", LINK_HELP, .choice = &chosen->link, .choices = LINK_CHOICES},
        {"launch", "cuda: how timed calls start; default graph, in ht eager",
         .choice = &chosen->launch, .choices = "eager|graph"},
        {"layout", "default padded; in place and in ht, token", .choice = &chosen->layout,
         .choices = "padded|packed|token"},
        {"reduce", "how combine sums", .choice = &chosen->reduce, .choices = "default|invariant"},
        {"buffers", "default ordinary, in ht arena", .choice = &chosen->buffers,
         .choices = "ordinary|arena"},
        {"window-mb", "ht: a rank's window and flags, in 10^6 bytes; default 256",
         .number = &to->window_mb, 1, 1 << 20},
        {"max-tokens", "ll: the cap on tokens; default 128, or the tokens if more",
         .number = &to->max_tokens, 1, MOST_TOKENS},
        {"plain-copies", "copy without TMA", .flag = &to->plain_copies},
        {"trace", "replay a .npy file of ids [steps, tokens, k], its tokens split among the ranks",
         .text = &to->trace},
        {"loads", "draw experts by a JSON or CSV file of recorded loads", .text = &to->loads},
        {"layer", "which of its layers with load; default 0", .number = &to->layer, 0, INT32_MAX},
        {"gate", "ll: route random logits by a rule of `gate --list`, with balancing on",
         .text = &to->gate},
        {"milliseconds", "spent on each figure, shared by a trace's steps; default 150",
         .number = &to->milliseconds, 1, 60000},
        {"timeout", "seconds that a rank waits for a peer; default 20",
         .number = &to->timeout_seconds, 1, 86400},
    };
    bench_parse(argc, argv, options, EPF_COUNT_OF(options));
    return tokens;
}

static void apply_choices(exchange_options *options, const choices *chosen) {
    options->backend = chosen->backend;
    options->regime = chosen->mode;
    options->reduction = chosen->reduce;
    options->fp8 = chosen->dtype;
    options->link = chosen->link;
    bool low_latency = options->regime == EPF_LOW_LATENCY;
    options->quantize |= low_latency && options->fp8;
    options->arena = chosen->buffers == UNSET ? !low_latency : chosen->buffers;
    options->fp8_combine = chosen->combine_dtype;
    options->one_launch |= options->in_place;
    int way = chosen->way;
    if (way == UNSET && low_latency && options->backend == EPF_BACKEND_CUDA)
        way = options->one_launch ? REPLAY : LOCKSTEP;
    options->lockstep = way >= LOCKSTEP;
    options->replay = way == REPLAY;
    options->graphs = options->backend == EPF_BACKEND_CUDA &&
                      (chosen->launch == UNSET ? low_latency : chosen->launch);
    if (chosen->layout != UNSET)
        options->layout = chosen->layout;
    else
        options->layout =
            low_latency && !options->in_place ? EPF_LAYOUT_PADDED : EPF_LAYOUT_BY_TOKEN;
    options->results_in_place = options->in_place && options->layout == EPF_LAYOUT_BY_TOKEN &&
                                !options->fp8_combine && options->nodes == 1;
}

static void refuse_conflicts(const exchange_options *options, const char *tokens) {
    if (options->link)
        require_link(options->backend, options->ranks);
    if (options->link && (!options->lockstep || !options->graphs || options->gate))
        bench_fail(
            "--link pcie needs --mode ll, --way lockstep or replay, --launch graph, and no --gate");
    if (options->lockstep && options->regime == EPF_HIGH_THROUGHPUT)
        bench_fail("--way %s needs --mode ll: high-throughput calls have no halves",
                   options->replay ? "replay" : "lockstep");
    if ((options->one_launch || options->fp8_combine) && options->regime == EPF_HIGH_THROUGHPUT)
        bench_fail("each of --in-place, --one-launch and --combine-dtype fp8 needs --mode ll");
    if (options->gate && options->replay)
        bench_fail("--gate needs --way lockstep or concurrent, since replicas take turns");
    if (options->nodes > options->ranks)
        bench_fail("--nodes is %" PRId64 "; it must be at most --ranks", options->nodes);
    if (options->nodes > 1 && (options->backend != EPF_BACKEND_CPU || options->lockstep))
        bench_fail("--nodes needs --backend cpu and --way concurrent");
    if (options->quantize && !options->fp8)
        bench_fail("--quantize needs --dtype fp8");
    if (options->reduction == EPF_REDUCE_INVARIANT && options->layout == EPF_LAYOUT_BY_TOKEN)
        bench_fail("--reduce invariant needs --layout padded or packed");
    if (options->trace && (tokens || options->loads))
        bench_fail("--trace gives the tokens and their experts; leave out --tokens and --loads");
    if (options->gate && (options->trace || options->loads || options->experts || options->topk))
        bench_fail("--gate gives the experts; leave out --trace, --loads, --experts and --topk");
    if (options->gate && options->regime == EPF_HIGH_THROUGHPUT)
        bench_fail("--gate needs --mode ll");
}

// Ranks that run at the same time on one GPU wait for each other, so all must be resident.
static void share_gpu(exchange_options *options) {
    int64_t most = gpu_share(options->lockstep ? 1 : options->ranks);
    if (!options->sms && options->regime == EPF_HIGH_THROUGHPUT)
        options->sms = epf_min(most, EPF_DEFAULT_HT_SMS);
    else if (!options->sms && !options->lockstep)
        options->sms = most;
    if (options->sms > most || most == 0)
        bench_fail("--sms is %" PRId64 ", but this GPU has %" PRId64 " SMs for each rank",
                   options->sms, most);
}

static void report_setting(const cluster *all, int step) {
    static const char *const layouts[] = {"padded", "packed", "token"};
    const exchange_options *options = all->options;
    bool on_gpu = options->backend == EPF_BACKEND_CUDA;
    report_text("backend", on_gpu ? "cuda" : "cpu");
    report_text("mode", options->regime == EPF_LOW_LATENCY ? "ll" : "ht");
    report_text("dtype", options->fp8 ? "fp8" : "bf16");
    report_count("ranks", all->ranks);
    report_count("tokens", all->work->most_tokens);
    if (options->trace)
        report_count("step", step);
    // A table has room only for what tells its rows apart.
    if (!report_as_json)
        return;
    report_text("device", device_name(options->backend));
    report_count("hidden", options->hidden);
    report_count("experts", all->work->experts);
    report_count("topk", all->work->topk);
    report_count("max_tokens", all->config.max_tokens);
    if (on_gpu)
        report_count("sms", options->sms ? options->sms : gpu_sm_count());
    report_text("way", options->replay ? "replay" : options->lockstep ? "lockstep" : "concurrent");
    report_text("combine_dtype", options->fp8_combine ? "fp8" : "bf16");
    report_truth("in_place", options->in_place);
    report_truth("results_in_place", options->results_in_place);
    report_truth("one_launch", options->one_launch);
    report_text("launch", options->graphs ? "graph" : "eager");
    report_text("layout", layouts[options->layout]);
    report_text("reduce", options->reduction == EPF_REDUCE_INVARIANT ? "invariant" : "default");
    report_text("buffers", options->arena ? "arena" : "ordinary");
    const char *drawn = options->loads ? "loads" : "uniform";
    report_text("routing", options->gate ? options->gate : options->trace ? "trace" : drawn);
    report_truth("quantize", options->quantize);
    report_truth("plain_copies", options->plain_copies);
}

static int64_t count_received_rows(const reference_exchange *route) {
    int64_t rows = 0;
    epf_layout dense = route->layout == EPF_LAYOUT_PADDED ? EPF_LAYOUT_PACKED : route->layout;
    for (int rank = 0; rank < route->ranks; rank++)
        rows += reference_least_capacity(route, rank, dense);
    return rows;
}

static int64_t count_received_tokens(const reference_exchange *route) {
    int64_t tokens = 0;
    for (int rank = 0; rank < route->ranks; rank++)
        tokens += route->received[rank];
    return tokens;
}

static void report_times(const cluster *all, int step, double copy_rate, checker *check) {
    static const char *const half_names[HALVES] = {"dispatch_send_us", "dispatch_receive_us",
                                                   "combine_send_us", "combine_receive_us"};
    const exchange_options *options = all->options;
    double tokens = all->work->tokens;
    double received_rows = count_received_rows(&all->work->routes[step]);
    // In place, a token's one row in the window is dispatch's output.
    double written_rows =
        options->in_place ? count_received_tokens(&all->work->routes[step]) : received_rows;
    double scale_bytes = all->scale_count * sizeof(float);
    double dispatch_floor = (tokens * (all->input_bytes + (options->quantize ? 0 : scale_bytes)) +
                             written_rows * (all->row_bytes + scale_bytes)) /
                            copy_rate;
    double combine_floor =
        (tokens + received_rows) * options->hidden * sizeof(uint16_t) / copy_rate;
    double floor_us = dispatch_floor + combine_floor;
    double budget = options->milliseconds * 1e3 / all->work->steps;
    double share = options->lockstep ? 1.0 / all->ranks : 1.0;

    double halves[HALVES] = {0}, dispatch, combine, round_trip;
    if (options->replay) {
        replay_times times = time_replay(all, budget);
        check_again(check);
        report_text("timed", REPLAY_TIMED);
        report_number("rewind_us", times.rewind_us);
        dispatch = times.dispatch_us, round_trip = times.round_trip_us;
        combine = round_trip - dispatch;
    } else if (options->link) {
        time_halves(all, halves);
        report_text("timed", "rank 0");
        dispatch = halves[DISPATCH_SEND] + halves[DISPATCH_RECEIVE];
        combine = halves[COMBINE_SEND] + halves[COMBINE_RECEIVE];
        round_trip = dispatch + combine;
    } else {
        dispatch = share * time_operation(all, DISPATCH, dispatch_floor, budget);
        // Results in place can be combined only once.
        combine = options->results_in_place
                      ? 0
                      : share * time_operation(all, COMBINE, combine_floor, budget);
        round_trip = share * time_operation(all, ROUND_TRIP, floor_us, budget);
        combine = options->results_in_place ? round_trip - dispatch : combine;
        if (options->lockstep)
            time_halves(all, halves);
    }
    report_number("dispatch_us", dispatch);
    report_number("combine_us", combine);
    report_number("round_trip_us", round_trip);
    report_number("floor_us", share * floor_us);
    for (int which = 0; options->lockstep && !options->replay && which < HALVES; which++)
        report_number(half_names[which], (options->link ? 1 : share) * halves[which]);
    if (report_as_json) {
        report_number("dispatch_floor_us", share * dispatch_floor);
        report_number("combine_floor_us", share * combine_floor);
        report_number("copy_gb_per_s", copy_rate / 1e3);
    }
}

// But for `sent_bytes`, traffic is summed over the ranks.
static void report_traffic(const cluster *all, int step, double link_rate) {
    uint64_t sent_bytes = 0;
    epf_traffic traffic = cluster_count_traffic(all, ROUND_TRIP, &sent_bytes);
    if (all->options->link) {
        report_link(sent_bytes, link_rate);
        report_count("sent_bytes", (int64_t)sent_bytes);
    }
    report_count("window_bytes", all->rank->info.total_window_bytes);
    report_count("link_rows", traffic.dispatch_rows);
    report_count("min_link_rows", all->work->routes[step].link_rows);
    report_count("link_bytes", traffic.bytes);
    report_count("remote_read_bytes", traffic.remote_read_bytes);
    if (all->options->nodes == 1)
        return;
    report_count("nodes", all->options->nodes);
    report_count("network_rows", traffic.network_rows);
    report_count("min_network_rows", reference_network_rows(&all->work->routes[step]));
    report_count("network_bytes", traffic.network_bytes);
}

// It comes last, as it changes the routing.
static void report_layer(const cluster *all) {
    double time = time_operation(all, LAYER, 0, all->options->milliseconds * 1e3);
    report_number("layer_us", all->options->lockstep ? time / all->ranks : time);
}

static void run_workload(const exchange_options *options, const workload *work, checker *check,
                         rates measured) {
    cluster all;
    cluster_create(options, work, &all);
    for (int step = 0; step < work->steps; step++) {
        check_step(check, &all, step);
        report_setting(&all, step);
        report_truth("checked", true);
        report_times(&all, step, measured.copy, check);
        report_traffic(&all, step, measured.link);
        if (work->gated)
            report_layer(&all);
        report_end();
    }
    cluster_destroy(&all);
}

int bench_exchange(int argc, char **argv) {
    exchange_options options = {.ranks = 8,
                                .nodes = 1,
                                .hidden = 7168,
                                .window_mb = 256,
                                .milliseconds = 150,
                                .timeout_seconds = 20};
    choices chosen = {.way = UNSET, .layout = UNSET, .buffers = UNSET, .launch = UNSET};
    const char *tokens = parse_options(argc, argv, &options, &chosen);
    apply_choices(&options, &chosen);
    refuse_conflicts(&options, tokens);
    int64_t sweep[MOST_SWEEP] = {options.regime == EPF_LOW_LATENCY ? 128 : 4096};
    int runs = tokens ? bench_parse_list("tokens", tokens, MOST_TOKENS, sweep, MOST_SWEEP) : 1;
    if (options.backend == EPF_BACKEND_CUDA)
        share_gpu(&options);
    if (options.nodes > 1)
        use_loopback(options.backend);

    checker *check = checker_create(&options);
    rates measured = {.link = options.link ? measure_link_rate() : 0};
    for (int run = 0; run < runs; run++) {
        workload work;
        if (options.trace)
            workload_read_trace(&options, &work);
        else if (options.gate)
            workload_gate(&options, sweep[run], &work);
        else
            workload_draw(&options, sweep[run], &work);
        workload_route(&options, &work);
        if (run == 0)
            measured.copy = measure_copy_rate(&options);
        run_workload(&options, &work, check, measured);
        workload_free(&work);
    }
    checker_destroy(check);
    return 0;
}
