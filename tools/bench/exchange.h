// The parts of `epflow-bench exchange`. All ranks live in this process, and on CUDA share GPU 0.
#ifndef EPF_BENCH_EXCHANGE_H
#define EPF_BENCH_EXCHANGE_H

#include "bench/bench.h"
#include "exchange/api.h"
#include "reference/exchange.h"

// The command line, with every default filled in but those that a workload decides.
typedef struct exchange_options {
    epf_backend backend;
    epf_regime regime;
    epf_layout layout;
    epf_reduction reduction;
    bool lockstep, graphs, arena, plain_copies;
    bool replay; // as in replay.h; what is not timed runs in lockstep
    bool in_place, one_launch, fp8_combine;
    bool results_in_place; // wherever rows in place allow it
    bool link;             // as in link.h; only rank 0 is timed
    bool fp8, quantize;    // FP8 rows arrive; dispatch makes them from bf16
    int64_t ranks, nodes, hidden, sms, window_mb, milliseconds, timeout_seconds;
    int64_t experts, topk, max_tokens; // 0: not given
    const char *trace, *loads, *gate;
    int64_t layer;
} exchange_options;

// ---- exchange_workload.c: which experts each token chooses ----

typedef struct gated_rank gated_rank;

// Tokens are numbered through all ranks, in rank order.
typedef struct workload {
    int32_t steps, experts, topk;
    int64_t tokens, most_tokens; // of all ranks; of one
    int64_t first_token[EPF_MAX_RANKS + 1];
    int32_t *ids;   // [steps, tokens, topk]
    float *weights; // [tokens, topk]
    int32_t nodes[EPF_MAX_RANKS];
    reference_routing *routings; // [steps, ranks]: views of those two
    reference_exchange *routes;  // [steps]: where every row must go
    gated_rank *gated;           // [ranks], or NULL where the ids are given
} workload;

// Deals `tokens` out in runs as even as can be, and gives every choice a weight.
void workload_spread(workload *work, int64_t tokens, int64_t ranks);
// One step with `tokens` on each rank: uniform, or by the recorded loads.
void workload_draw(const exchange_options *options, int64_t tokens, workload *work);
void workload_read_trace(const exchange_options *options, workload *work);
// Once the tokens are drawn or read, fills `routings` and `routes`.
void workload_route(const exchange_options *options, workload *work);
void workload_free(workload *work);

// ---- exchange_ranks.c: the groups, their buffers and their calls ----

typedef struct bench_rank {
    epf_group *group;
    epf_group_info info;
    epf_stream stream; // in lockstep, the same for all ranks
    int64_t rows;      // of the received array
    epf_handle handle;
    epf_routing routing;
    epf_receipt receipt;
    epf_dispatch_args dispatch;
    epf_combine_args combine;
    epf_window window; // in place
} bench_rank;

typedef struct cluster {
    const exchange_options *options;
    const workload *work;
    int ranks, streams;
    int scale_count;                // 0 for bf16
    int64_t input_bytes, row_bytes; // of a row as given and as received, without scales
    epf_group_config config;
    bench_rank *rank;
} cluster;

typedef enum operation {
    NO_OPERATION = 0,
    DISPATCH = 1,
    COMBINE = 2,
    ROUND_TRIP = DISPATCH | COMBINE,
    GATE = 4,
    LAYER = GATE | ROUND_TRIP
} operation;

typedef enum half {
    DISPATCH_SEND,
    DISPATCH_RECEIVE,
    COMBINE_SEND,
    COMBINE_RECEIVE,
    HALVES
} half;

void cluster_create(const exchange_options *options, const workload *work, cluster *all);
void cluster_destroy(cluster *all);

// One rank's whole calls.
void cluster_call_rank(const cluster *all, int rank, operation what);
// Makes the calls that belong on one of the cluster's streams: one rank's, or in lockstep all.
void cluster_call(const cluster *all, int stream, operation what);
// Lockstep only: one half, called by the ranks from `first` up to `end`.
void cluster_call_half(const cluster *all, half which, int first, int end);
// Waits for all streams, and ends the program if a group has met an error.
void cluster_finish(const cluster *all);
// Calls on all streams, then finishes.
void cluster_run(const cluster *all, operation what);
// Runs `what` with the counters on, and sums them over the ranks. Also gives rank 0's own bytes.
epf_traffic cluster_count_traffic(const cluster *all, operation what, uint64_t *first_bytes);

// ---- exchange_gating.c ----

// One step with `tokens` random logits on each rank, and replicas chosen by a balancer.
void workload_gate(const exchange_options *options, int64_t tokens, workload *work);
// Writes the rank's routing. Only the first call's is the workload's, since replicas take turns.
void cluster_gate(const cluster *all, int rank);
void gated_ranks_free(gated_rank *ranks, int count);

// ---- exchange_check.c ----

typedef struct checker checker;
checker *checker_create(const exchange_options *options);
void checker_destroy(checker *check);
// Loads a step's inputs, runs dispatch and combine once, and ends the program unless every row is
// right. Leaves the buffers ready for timing.
void check_step(checker *check, const cluster *all, int step);
// The first overwrites the step's outputs, and the second checks them again.
void wipe_outputs(const cluster *all);
void check_again(checker *check);

// ---- exchange_timing.c: microseconds for all ranks together ----

// Bytes read plus bytes written a microsecond, by as many threads as run the ranks.
double measure_copy_rate(const exchange_options *options);
// The median, over about `budget_us` of repetitions. `floor_us` hints at the size of the work.
double time_operation(const cluster *all, operation what, double floor_us, double budget_us);
// Rank 0's whole calls in a replay, without the time of the rewinds. Afterwards every rank's
// outputs come from the timed round trips.
typedef struct replay_times {
    double dispatch_us, round_trip_us, rewind_us;
} replay_times;
replay_times time_replay(const cluster *all, double budget_us);
// Lockstep only. Each time includes one timestamp. With a link, the times are rank 0's alone.
void time_halves(const cluster *all, double times_us[HALVES]);

#endif
