// Everything is allocated before the first call and freed after the last, because on CUDA either
// may wait for the device, where one rank's kernel would be waiting for another's.
#include "bench/exchange.h"

#include "bench/laps.h"
#include "bench/link.h"
#include "core/fp8.h"
#include "support/device.h"
#include "support/parallel.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define DEFAULT_MAX_TOKENS 128
#define ARENA_ALIGNMENT 256
// Matrix products want each column of scales to begin on 16 bytes.
#define SCALE_COLUMN_ALIGNMENT 4
#define MEGABYTE 1000000

enum {
    INPUT,
    INPUT_SCALES,
    RECEIVED,
    RECEIVED_SCALES,
    RECEIVED_SLOTS,
    RESULTS,
    OUTPUT,
    BUFFERS
};

static epf_group_info preview(const cluster *all, int rank) {
    epf_group_info info = {.size = sizeof info};
    bench_require(epf_group_preview(&all->config, rank, all->ranks, &info));
    return info;
}

// The flags count against --window-mb too.
static void fit_window(cluster *all) {
    size_t limit = all->options->window_mb * MEGABYTE;
    all->config.window_bytes = limit;
    for (size_t total = preview(all, 0).total_window_bytes; total > limit;
         total = preview(all, 0).total_window_bytes) {
        size_t excess = epf_round_up(total - limit, ARENA_ALIGNMENT);
        if (excess >= all->config.window_bytes)
            bench_fail("--window-mb is %" PRId64 ", which the flags alone fill",
                       all->options->window_mb);
        all->config.window_bytes -= excess;
    }
}

static void configure(cluster *all) {
    const exchange_options *options = all->options;
    int64_t tokens = all->work->most_tokens;
    all->config = (epf_group_config){.size = sizeof all->config,
                                     .backend = options->backend,
                                     .experts = all->work->experts,
                                     .max_topk = all->work->topk,
                                     .dtype = EPF_BFLOAT16,
                                     .hidden = options->hidden,
                                     .sms = options->sms,
                                     .invariant = options->reduction == EPF_REDUCE_INVARIANT,
                                     .timeout_seconds = options->timeout_seconds};
    if (options->regime == EPF_HIGH_THROUGHPUT)
        fit_window(all);
    else if (!options->max_tokens)
        all->config.max_tokens = epf_max(tokens, DEFAULT_MAX_TOKENS);
    else if (options->max_tokens >= tokens)
        all->config.max_tokens = options->max_tokens;
    else
        bench_fail("--max-tokens is %" PRId64 ", but a rank has %" PRId64 " tokens",
                   options->max_tokens, tokens);
}

// Low latency learns no counts first, so it keeps room for the most that distinct choices could
// bring. High throughput takes what the workload needs.
static int64_t capacity_of(const cluster *all, int rank) {
    int64_t rows = all->ranks * all->config.max_tokens;
    if (all->options->layout == EPF_LAYOUT_PACKED)
        rows *= epf_min(all->work->topk, all->rank[rank].info.local_experts);
    for (int step = 0; step < all->work->steps; step++)
        rows = epf_max(rows, all->work->routes[step].capacities[rank]);
    return epf_round_up(epf_max(rows, 1), SCALE_COLUMN_ALIGNMENT);
}

static void shape_handles(cluster *all) {
    const workload *work = all->work;
    for (int r = 0; r < all->ranks; r++) {
        bench_rank *rank = &all->rank[r];
        *rank = (bench_rank){.info = preview(all, r)};
        rank->handle =
            (epf_handle){.size = sizeof rank->handle,
                         .regime = all->options->regime,
                         .layout = all->options->layout,
                         .tokens = work->routings[r].tokens,
                         .topk = work->topk,
                         .capacity = capacity_of(all, r),
                         .flags = (all->options->in_place ? EPF_HANDLE_IN_PLACE : 0) |
                                  (all->options->one_launch ? EPF_HANDLE_ONE_LAUNCH : 0)};
        for (int step = 0; step < work->steps; step++)
            work->routes[step].capacities[r] = rank->handle.capacity;
        rank->rows = reference_row_count(work->routes, r);
    }
}

// Returns the arena that they need.
static size_t size_buffers(const cluster *all, const bench_rank *rank, size_t bytes[BUFFERS]) {
    size_t scale_bytes = all->scale_count * sizeof(float);
    size_t result_bytes = all->options->hidden * sizeof(uint16_t);
    bytes[INPUT] = rank->handle.tokens * all->input_bytes;
    bytes[INPUT_SCALES] = all->options->quantize ? 0 : rank->handle.tokens * scale_bytes;
    bytes[RECEIVED] = all->options->in_place ? 0 : rank->rows * all->row_bytes;
    bytes[RECEIVED_SCALES] = all->options->in_place ? 0 : rank->rows * scale_bytes;
    bytes[RECEIVED_SLOTS] = all->options->in_place ? rank->rows * sizeof(int32_t) : 0;
    bytes[RESULTS] = all->options->results_in_place ? 0 : rank->rows * result_bytes;
    bytes[OUTPUT] = rank->handle.tokens * result_bytes;
    size_t total = 0;
    for (int buffer = 0; buffer < BUFFERS; buffer++)
        total += epf_round_up(bytes[buffer], ARENA_ALIGNMENT);
    return total;
}

static void create_group(void *context, int rank) {
    cluster *all = context;
    epf_group_config config = all->config;
    config.node = all->work->nodes[rank];
    config.transport = all->options->nodes > 1 ? EPF_TRANSPORT_MPI : EPF_TRANSPORT_AUTO;
    all->rank[rank].group = create_local_group(&config, rank, all->ranks, all->options->link);
    bench_require(epf_group_get_info(all->rank[rank].group, &all->rank[rank].info));
    all->rank[rank].group->plain_copies = all->options->plain_copies;
    // In lockstep a kernel follows another rank's, which on several GPUs it could not overlap.
    all->rank[rank].group->uses_pdl &= !all->options->lockstep;
}

// The receipt holds what the experts need to run: their counts, and by token each row's choices.
static void allocate_routing(const cluster *all, bench_rank *rank) {
    epf_backend backend = all->options->backend;
    epf_handle *handle = &rank->handle;
    bench_require(epf_handle_bytes(rank->group, handle, &handle->memory_bytes));
    handle->memory = device_alloc(backend, handle->memory_bytes);

    size_t choices = handle->tokens * handle->topk;
    rank->routing = (epf_routing){.size = sizeof rank->routing,
                                  .ids = device_alloc(backend, choices * sizeof(int64_t)),
                                  .ids_dtype = all->work->gated ? EPF_INT32 : EPF_INT64,
                                  .weights = device_alloc(backend, choices * sizeof(float))};
    rank->receipt = (epf_receipt){
        .size = sizeof rank->receipt,
        .expert_counts = device_alloc(backend, rank->info.local_experts * sizeof(int32_t))};
    if (handle->layout == EPF_LAYOUT_BY_TOKEN) {
        rank->receipt.row_ids_dtype = EPF_INT64;
        rank->receipt.row_ids = device_alloc(backend, rank->rows * handle->topk * sizeof(int64_t));
        rank->receipt.row_weights =
            device_alloc(backend, rank->rows * handle->topk * sizeof(float));
    }
}

static void allocate_rows(const cluster *all, bench_rank *rank) {
    const exchange_options *options = all->options;
    size_t bytes[BUFFERS];
    void *buffers[BUFFERS] = {NULL};
    size_buffers(all, rank, bytes);
    for (int buffer = 0; buffer < BUFFERS; buffer++) {
        if (bytes[buffer] && options->arena)
            bench_require(epf_group_alloc(rank->group, bytes[buffer], &buffers[buffer]));
        else if (bytes[buffer])
            buffers[buffer] = device_alloc(options->backend, bytes[buffer]);
    }

    bool opaque = options->fp8 && !options->quantize;
    rank->dispatch = (epf_dispatch_args){.size = sizeof rank->dispatch,
                                         .routing = &rank->routing,
                                         .receipt = &rank->receipt,
                                         .dtype = opaque ? EPF_BYTE : EPF_BFLOAT16,
                                         .quantization = options->quantize ? EPF_QUANTIZE_FP8
                                                                           : EPF_QUANTIZE_NONE,
                                         .hidden = options->hidden,
                                         .input = buffers[INPUT],
                                         .output = buffers[RECEIVED],
                                         .input_scales = buffers[INPUT_SCALES],
                                         .scale_dtype = opaque ? EPF_FLOAT32 : EPF_DTYPE_NONE,
                                         .scale_count = opaque ? all->scale_count : 0,
                                         .output_scales = buffers[RECEIVED_SCALES],
                                         .output_slots = buffers[RECEIVED_SLOTS]};
    if (options->in_place) {
        rank->window.size = sizeof rank->window;
        bench_require(epf_group_get_window(rank->group, &rank->window));
    } else if (options->fp8 && options->layout == EPF_LAYOUT_PADDED) {
        rank->dispatch.output_scales_row_stride = 1;
        rank->dispatch.output_scales_column_stride = rank->handle.capacity;
        rank->dispatch.output_scales_expert_stride = rank->handle.capacity * all->scale_count;
    }
    rank->combine = (epf_combine_args){.size = sizeof rank->combine,
                                       .dtype = EPF_BFLOAT16,
                                       .reduction = options->reduction,
                                       .hidden = options->hidden,
                                       .input = buffers[RESULTS],
                                       .output = buffers[OUTPUT],
                                       .unweighted = options->regime == EPF_HIGH_THROUGHPUT &&
                                                     options->layout == EPF_LAYOUT_BY_TOKEN,
                                       .flags = options->fp8_combine ? EPF_COMBINE_FP8 : 0};
    if (options->results_in_place) {
        rank->combine.unweighted = true;
        rank->combine.flags = EPF_COMBINE_IN_PLACE;
    }
}

void cluster_create(const exchange_options *options, const workload *work, cluster *all) {
    int64_t bf16_bytes = options->hidden * (int64_t)sizeof(uint16_t);
    *all =
        (cluster){.options = options,
                  .work = work,
                  .ranks = options->ranks,
                  .streams = options->lockstep ? 1 : options->ranks,
                  .scale_count = options->fp8 ? epf_div_up(options->hidden, EPF_FP8_BLOCK) : 0,
                  .input_bytes = options->fp8 && !options->quantize ? options->hidden : bf16_bytes,
                  .row_bytes = options->fp8 ? options->hidden : bf16_bytes,
                  .rank = device_alloc(EPF_BACKEND_CPU, options->ranks * sizeof(bench_rank))};
    configure(all);
    shape_handles(all);
    for (int r = 0; options->arena && r < all->ranks; r++) {
        size_t bytes[BUFFERS];
        all->config.arena_bytes =
            epf_max(all->config.arena_bytes, size_buffers(all, &all->rank[r], bytes));
    }
    for (int r = 0; r < all->ranks; r++)
        all->rank[r].stream = lasting_stream(options->backend, r < all->streams ? r : 0);
    run_threads(all->ranks, create_group, all);
    for (int r = 0; r < all->ranks; r++) {
        allocate_routing(all, &all->rank[r]);
        allocate_rows(all, &all->rank[r]);
    }
}

static void free_arrays(epf_backend backend, const void *const *arrays, size_t count) {
    for (size_t at = 0; at < count; at++)
        device_free(backend, (void *)arrays[at]);
}

void cluster_destroy(cluster *all) {
    epf_backend backend = all->options->backend;
    for (int r = 0; r < all->ranks; r++) {
        bench_rank *rank = &all->rank[r];
        const void *routing[] = {rank->handle.memory,   rank->routing.ids,
                                 rank->routing.weights, rank->receipt.expert_counts,
                                 rank->receipt.row_ids, rank->receipt.row_weights};
        const void *rows[] = {rank->dispatch.input,       rank->dispatch.input_scales,
                              rank->dispatch.output,      rank->dispatch.output_scales,
                              rank->combine.input,        rank->combine.output,
                              rank->dispatch.output_slots};
        epf_group_destroy(rank->group);
        free_arrays(backend, routing, EPF_COUNT_OF(routing));
        free_arrays(backend, rows, all->options->arena ? 0 : EPF_COUNT_OF(rows));
    }
    free(all->rank);
}

void cluster_call_half(const cluster *all, half which, int first, int end) {
    for (const bench_rank *rank = all->rank + first; rank < all->rank + end; rank++) {
        const epf_handle *handle = &rank->handle;
        if (which == DISPATCH_SEND)
            bench_require(epf_dispatch_send(rank->group, handle, &rank->dispatch, rank->stream));
        else if (which == COMBINE_SEND)
            bench_require(epf_combine_send(rank->group, handle, &rank->combine, rank->stream));
        else
            bench_require(epf_receive(rank->group, handle, rank->stream));
    }
}

void cluster_call_rank(const cluster *all, int r, operation what) {
    const bench_rank *rank = &all->rank[r];
    if (what & DISPATCH)
        bench_require(epf_dispatch(rank->group, &rank->handle, &rank->dispatch, rank->stream));
    if (what & COMBINE)
        bench_require(epf_combine(rank->group, &rank->handle, &rank->combine, rank->stream));
}

void cluster_call(const cluster *all, int stream, operation what) {
    for (int rank = stream; what & GATE && rank < all->ranks; rank += all->streams)
        cluster_gate(all, rank);
    if (all->options->lockstep) {
        for (half which = DISPATCH_SEND; which < HALVES; which++)
            if (what & (which < COMBINE_SEND ? DISPATCH : COMBINE))
                cluster_call_half(all, which, 0, all->ranks);
        return;
    }
    cluster_call_rank(all, stream, what);
}

void cluster_finish(const cluster *all) {
    for (int stream = 0; stream < all->streams; stream++)
        device_sync(all->options->backend, all->rank[stream].stream);
    // The first rank's error is often only the echo of another's.
    int failed = 0;
    for (int r = 0; r < all->ranks; r++) {
        if (epf_group_check(all->rank[r].group) == EPF_OK)
            continue;
        fprintf(stderr, "rank %d, after %" PRIu64 " steps: %s\n", r,
                all->rank[r].group->calls->steps, epf_last_error());
        failed++;
    }
    if (failed)
        bench_fail("the exchange failed on %d of %d ranks", failed, all->ranks);
}

typedef struct one_call {
    const cluster *all;
    operation what;
} one_call;

static void make_call(void *context, int stream) {
    const one_call *call = context;
    cluster_call(call->all, stream, call->what);
}

void cluster_run(const cluster *all, operation what) {
    if (all->options->backend == EPF_BACKEND_CPU)
        run_threads(all->streams, make_call, &(one_call){all, what});
    else
        for (int stream = 0; stream < all->streams; stream++)
            cluster_call(all, stream, what);
    cluster_finish(all);
}

epf_traffic cluster_count_traffic(const cluster *all, operation what, uint64_t *first_bytes) {
    epf_traffic own;
    epf_traffic total = {0};
    for (int r = 0; r < all->ranks; r++) {
        bench_require(epf_group_take_traffic(all->rank[r].group, &own));
        all->rank[r].group->counts_traffic = true;
    }
    cluster_run(all, what);
    for (int r = 0; r < all->ranks; r++) {
        all->rank[r].group->counts_traffic = false;
        bench_require(epf_group_take_traffic(all->rank[r].group, &own));
        if (r == 0)
            *first_bytes = own.bytes;
        total.dispatch_rows += own.dispatch_rows;
        total.bytes += own.bytes;
        total.remote_read_bytes += own.remote_read_bytes;
        total.network_rows += own.network_rows;
        total.network_bytes += own.network_bytes;
    }
    return total;
}
