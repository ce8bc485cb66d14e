// epflow-bench copies --work calls: what a copier's calls add to a layer in which no copy pays, and
// the rate that it measures for the link. Each rank is a thread.
#include "bench/copies.h"

#include "bench/bench.h"
#include "bench/gpu.h"
#include "bench/link.h"
#include "support/device.h"
#include "support/parallel.h"

#include <epflow/copier.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define LAYERS_PER_SAMPLE 20
#define SAMPLES 11
#define HIDDEN 128 // No row is sent.
#define ROW_SECONDS 70e-9

typedef struct experiment {
    const copies_options *options;
    int sms;
    // Rank 0's findings.
    double layer_us;
    epf_copier_info info;
} experiment;

typedef struct rank_state {
    epf_stream stream;
    epf_copier *copier;
    epf_copier_route_args route;
    epf_copier_transfer_args send;
} rank_state;

static void barrier(const epf_bootstrap *bootstrap) {
    char all[EPF_MAX_RANKS];
    if (bootstrap->allgather(bootstrap->context, "", all, 1) != 0)
        bench_fail("the ranks' barrier failed: %s", epf_last_error());
}

static void enqueue_layers(const rank_state *self) {
    for (int layer = 0; layer < LAYERS_PER_SAMPLE; layer++) {
        bench_require(epf_copier_route(self->copier, &self->route, self->stream));
        bench_require(epf_copier_send(self->copier, &self->send, self->stream));
        bench_require(epf_copier_wait(self->copier, self->stream));
    }
}

static double time_layer(const rank_state *self, epf_backend backend,
                         const epf_bootstrap *bootstrap) {
    device_graph *graph = NULL;
    if (backend == EPF_BACKEND_CUDA) {
        device_capture_begin(self->stream);
        enqueue_layers(self);
        graph = device_capture_end(self->stream);
    }
    double times[SAMPLES];
    for (int sample = 0; sample < SAMPLES; sample++) {
        barrier(bootstrap);
        double start = clock_us();
        graph ? device_graph_launch(graph, self->stream) : enqueue_layers(self);
        device_sync(backend, self->stream);
        times[sample] = (clock_us() - start) / LAYERS_PER_SAMPLE;
    }
    barrier(bootstrap);
    if (graph)
        device_graph_destroy(graph);
    return median(times, SAMPLES);
}

// Gives each choice's slot in the group, or else its id. All ranks then get the same rows.
static int32_t *list_choices(const copies_options *options, bool as_slots) {
    int64_t choices = options->tokens * options->topk;
    int32_t *ids = device_alloc(EPF_BACKEND_CPU, (size_t)choices * sizeof *ids);
    for (int64_t at = 0; at < choices; at++) {
        int rank = (int)(at % options->ranks);
        int first = epf_run_start((int)options->slots, (int)options->ranks, rank);
        ids[at] = first + (int32_t)(at / options->ranks % (options->slots / options->ranks)) +
                  (as_slots ? rank * (int32_t)options->spare_slots : 0);
    }
    return ids;
}

static void check_slots(const copies_options *options, const rank_state *self) {
    int32_t *wanted = list_choices(options, true), *found = list_choices(options, false);
    int64_t choices = options->tokens * options->topk;
    device_copy(options->backend, found, self->route.slots, (size_t)choices * sizeof *found,
                self->stream);
    for (int64_t at = 0; at < choices; at++)
        if (found[at] != wanted[at])
            bench_fail("a choice of an even load went to slot %d, not %d", found[at], wanted[at]);
    free(wanted);
    free(found);
}

static void be_rank(void *context, int rank) {
    experiment *work = context;
    const copies_options *options = work->options;
    epf_backend backend = options->backend;
    int ranks = (int)options->ranks;
    int32_t slots = (int32_t)(options->slots + ranks * options->spare_slots);
    epf_copier_config shape = {sizeof shape, (size_t)options->expert_kib << 10,
                               (int32_t)options->spare_slots, .row_seconds = ROW_SECONDS};
    epf_group_config config = {.size = sizeof config,
                               .backend = backend,
                               .experts = slots,
                               .max_topk = (int32_t)options->topk,
                               .dtype = EPF_BFLOAT16,
                               .hidden = HIDDEN,
                               .window_bytes = 1 << 22,
                               .sms = work->sms,
                               .max_statistics = slots,
                               .timeout_seconds = backend == EPF_BACKEND_CUDA ? 5 : 60};
    bench_require(epf_copier_bytes(&shape, &config.arena_bytes));
    epf_group *group = create_local_group(&config, rank, ranks, options->link);
    char name[64];
    snprintf(name, sizeof name, "bench-copies-%d", (int)getpid());
    epf_bootstrap bootstrap = {.size = sizeof bootstrap};
    bench_require(epf_bootstrap_open_local(name, rank, ranks, 0, &bootstrap));

    // The ids, the slots and the copies. No expert is read, so they stand in for the weights too.
    int64_t choices = options->tokens * options->topk;
    int32_t *ids = list_choices(options, false);
    int32_t *arrays = device_alloc(backend, (size_t)(2 * choices + slots) * sizeof *arrays);
    epf_expert_tensor tensor = {.size = sizeof tensor, .bytes = 1, .slots = arrays};
    void *spares = NULL;
    rank_state self = {device_stream_create(backend),
                       .route = {.size = sizeof self.route,
                                 .tokens = options->tokens,
                                 .topk = (int32_t)options->topk,
                                 .ids = arrays,
                                 .slots = arrays + choices,
                                 .copies = arrays + 2 * choices},
                       .send = {sizeof self.send, 0, arrays + 2 * choices, &tensor, 1, &spares}};
    device_copy(backend, arrays, ids, (size_t)choices * sizeof *ids, self.stream);
    bench_require(epf_copier_create(group, &shape, &bootstrap, &self.copier));
    double layer_us = time_layer(&self, backend, &bootstrap);
    bench_require(epf_group_check(group));
    check_slots(options, &self);
    if (rank == 0) {
        work->layer_us = layer_us;
        bench_require(epf_copier_get_info(self.copier, &work->info));
    }
    epf_copier_destroy(self.copier);
    epf_group_destroy(group);
    device_free(backend, arrays);
    device_stream_destroy(backend, self.stream);
    epf_bootstrap_close_local(&bootstrap);
    free(ids);
}

void time_copier_calls(const copies_options *options) {
    if (options->link)
        require_link(options->backend, options->ranks);
    experiment work = {options,
                       options->backend == EPF_BACKEND_CUDA ? gpu_share((int)options->ranks) : 0,
                       .info.size = sizeof work.info};
    run_threads((int)options->ranks, be_rank, &work);
    report_text("device", device_name(options->backend));
    report_count("ranks", options->ranks);
    report_count("tokens", options->tokens);
    report_text("link", options->link ? "pcie" : "none");
    report_truth("checked", true);
    report_number("calls_us", work.layer_us);
    report_number("link_gb_per_s", work.info.link_bytes_per_second / 1e9);
    report_end();
}
