// epflow-bench-mpi: the MPI transport beside a plain exchange, under mpirun. Each rank is a node of
// its own, so that all rows between ranks go through MPI. The two are held to each other first.
#include "bench/bench.h"
#include "bench_mpi/plain.h"
#include "core/dtype.h"
#include "reference/exchange.h"
#include "support/device.h"
#include "support/random.h"

#include <inttypes.h>
#include <math.h>
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

#define FEWEST_LAPS 5
#define MOST_LAPS 2000
#define WINDOW_BYTES (64 << 20)
// Each term is positive and rounded to 8 bits at most twice.
#define SUM_TOLERANCE 0.02

typedef struct comparison {
    plain_problem problem;
    plain_exchange *plain;
    epf_group *group;
    epf_handle handle;
    epf_routing routing;
    epf_receipt receipt;
    char *received[2], *output[2]; // the library's, then the plain one's
} comparison;

static int gather(void *context, const void *mine, void *all, size_t bytes) {
    (void)context;
    return MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, MPI_COMM_WORLD);
}

static void draw_problem(plain_problem *problem) {
    int64_t choices = problem->tokens * problem->topk;
    int32_t *ids = reference_alloc(choices, sizeof *ids);
    float *weights = reference_alloc(choices, sizeof *weights);
    uint16_t *input = reference_alloc(problem->tokens * problem->hidden, sizeof *input);
    int64_t *arriving = reference_alloc(problem->ranks, sizeof *arriving);
    uint64_t random = 1 + (uint64_t)problem->rank;
    for (int64_t choice = 0; choice < choices; choice++) {
        for (bool repeated = true; repeated;) {
            ids[choice] =
                (int32_t)random_between(&random, 0, problem->ranks * problem->local_experts - 1);
            repeated = false;
            for (int64_t other = choice - choice % problem->topk; other < choice; other++)
                repeated |= ids[other] == ids[choice];
        }
        weights[choice] = (float)random_between(&random, 1, 1000) / 1000;
        arriving[ids[choice] / problem->local_experts]++;
    }
    for (int64_t at = 0; at < problem->tokens * problem->hidden; at++)
        input[at] = epf_float_to_bf16((float)random_between(&random, 1, 1000) / 100);
    MPI_Reduce_scatter_block(arriving, &problem->capacity, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    if (problem->by_token)
        problem->capacity = problem->ranks * problem->tokens;
    free(arriving);
    problem->ids = ids;
    problem->weights = weights;
    problem->input = (char *)input;
}

static void set_up(comparison *self, epf_regime regime) {
    const plain_problem *problem = &self->problem;
    epf_bootstrap bootstrap = {sizeof bootstrap, problem->rank, problem->ranks, gather, NULL};
    epf_group_config config = {.size = sizeof config,
                               .experts = problem->ranks * problem->local_experts,
                               .max_topk = problem->topk,
                               .dtype = EPF_BFLOAT16,
                               .hidden = problem->hidden,
                               .max_tokens = regime == EPF_LOW_LATENCY ? problem->tokens : 0,
                               .window_bytes = regime == EPF_LOW_LATENCY ? 0 : WINDOW_BYTES,
                               .node = 1 + problem->rank,
                               .transport = EPF_TRANSPORT_MPI};
    bench_require(epf_group_create(&config, &bootstrap, &self->group));
    self->handle =
        (epf_handle){.size = sizeof self->handle,
                     .regime = regime,
                     .layout = problem->by_token ? EPF_LAYOUT_BY_TOKEN : EPF_LAYOUT_PACKED,
                     .tokens = problem->tokens,
                     .topk = problem->topk,
                     .capacity = problem->capacity};
    bench_require(epf_handle_bytes(self->group, &self->handle, &self->handle.memory_bytes));
    self->handle.memory = reference_alloc((int64_t)self->handle.memory_bytes, 1);
    self->routing = (epf_routing){
        .size = sizeof self->routing, .ids = problem->ids, .weights = problem->weights};
    self->receipt =
        (epf_receipt){.size = sizeof self->receipt,
                      .expert_counts = reference_alloc(problem->local_experts, sizeof(int32_t))};
    if (problem->by_token) {
        self->receipt.row_ids = reference_alloc(problem->capacity * problem->topk, sizeof(int32_t));
        self->receipt.row_weights =
            reference_alloc(problem->capacity * problem->topk, sizeof(float));
    }
    size_t row_bytes = (size_t)problem->hidden * sizeof(uint16_t);
    for (int side = 0; side < 2; side++) {
        self->received[side] = device_alloc(EPF_BACKEND_CPU, problem->capacity * row_bytes);
        self->output[side] = device_alloc(EPF_BACKEND_CPU, problem->tokens * row_bytes);
    }
    self->plain = plain_create(problem);
}

static void tear_down(comparison *self) {
    const void *arrays[] = {self->handle.memory,   self->receipt.expert_counts,
                            self->receipt.row_ids, self->receipt.row_weights,
                            self->received[0],     self->received[1],
                            self->output[0],       self->output[1],
                            self->problem.ids,     self->problem.weights,
                            self->problem.input};
    plain_destroy(self->plain);
    epf_group_destroy(self->group);
    for (size_t at = 0; at < EPF_COUNT_OF(arrays); at++)
        free((void *)arrays[at]);
}

static void round_trip(comparison *self, bool plain) {
    const plain_problem *problem = &self->problem;
    if (plain) {
        plain_dispatch(self->plain, self->received[1]);
        plain_combine(self->plain, self->received[1], self->output[1]);
        return;
    }
    epf_dispatch_args there = {.size = sizeof there,
                               .routing = &self->routing,
                               .receipt = &self->receipt,
                               .dtype = EPF_BFLOAT16,
                               .hidden = problem->hidden,
                               .input = problem->input,
                               .output = self->received[0]};
    epf_combine_args back = {.size = sizeof back,
                             .dtype = EPF_BFLOAT16,
                             .hidden = problem->hidden,
                             .input = self->received[0],
                             .output = self->output[0],
                             .unweighted = problem->by_token};
    bench_require(epf_dispatch(self->group, &self->handle, &there, NULL));
    bench_require(epf_combine(self->group, &self->handle, &back, NULL));
}

static void check(comparison *self) {
    const plain_problem *problem = &self->problem;
    round_trip(self, false);
    round_trip(self, true);
    int64_t rows = plain_dispatch(self->plain, self->received[1]);
    if (memcmp(self->received[0], self->received[1], rows * problem->hidden * sizeof(uint16_t)) !=
        0)
        bench_fail("rank %d received other rows than the plain exchange", problem->rank);
    for (int64_t at = 0; at < problem->tokens * problem->hidden; at++) {
        float ours = epf_load_float(self->output[0], EPF_BFLOAT16, at);
        float theirs = epf_load_float(self->output[1], EPF_BFLOAT16, at);
        if (!(fabsf(ours - theirs) <= SUM_TOLERANCE * theirs))
            bench_fail("rank %d's sum %" PRId64 " is %g, not %g", problem->rank, at, ours, theirs);
    }
}

// The two take turns, so that both meet the same machine. Each lap times the second of two round
// trips, and takes the slowest rank's time.
static void race(comparison *self, double budget_us, double medians[2]) {
    static double times[2][MOST_LAPS];
    int laps = 0;
    for (double spent = 0; laps < FEWEST_LAPS || (laps < MOST_LAPS && spent < budget_us); laps++) {
        for (int plain = 0; plain < 2; plain++) {
            round_trip(self, plain);
            double began = clock_us();
            round_trip(self, plain);
            double took = clock_us() - began;
            MPI_Allreduce(&took, &times[plain][laps], 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
            spent += 2 * times[plain][laps];
        }
    }
    for (int plain = 0; plain < 2; plain++)
        medians[plain] = median(times[plain], laps);
}

static void report(const plain_problem *problem, epf_regime regime, const double medians[2]) {
    report_text("mode", regime == EPF_LOW_LATENCY ? "ll" : "ht");
    report_text("layout", problem->by_token ? "token" : "packed");
    report_count("ranks", problem->ranks);
    report_count("tokens", problem->tokens);
    report_truth("checked", true);
    report_number("round_trip_us", medians[0]);
    report_number("plain_us", medians[1]);
    report_number("speed_up", medians[1] / medians[0]);
    report_end();
}

int main(int argc, char **argv) {
    int mode = EPF_LOW_LATENCY, by_token = 0;
    int64_t tokens = 0, hidden = 7168, experts = 256, topk = 8, milliseconds = 1000;
    const bench_option options[] = {
        {"mode", "low latency (default) or high throughput", .choice = &mode, .choices = "ll|ht"},
        {"layout", "default packed", .choice = &by_token, .choices = "packed|token"},
        {"tokens", "a rank; default 128, in ht 4096", .number = &tokens, 1, 1 << 20},
        {"hidden", "default 7168", .number = &hidden, 1, 1 << 20},
        {"experts", "a multiple of the ranks; default 256", .number = &experts, 1, EPF_MAX_EXPERTS},
        {"topk", "default 8", .number = &topk, 1, EPF_MAX_TOPK},
        {"milliseconds", "spent on timing; default 1000", .number = &milliseconds, 1, 60000},
    };
    bench_parse(argc, argv, options, EPF_COUNT_OF(options));
    comparison self = {.problem = {.topk = (int)topk, .hidden = hidden, .by_token = by_token}};
    plain_problem *problem = &self.problem;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &problem->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &problem->ranks);
    if (problem->ranks < 2 || experts % problem->ranks || topk > experts)
        bench_fail("there are %d ranks; mpirun must start at least 2, their number must divide "
                   "--experts, and --topk must be at most that",
                   problem->ranks);
    problem->local_experts = (int)(experts / problem->ranks);
    problem->tokens = tokens ? tokens : mode == EPF_LOW_LATENCY ? 128 : 4096;

    double medians[2];
    draw_problem(problem);
    set_up(&self, (epf_regime)mode);
    check(&self);
    race(&self, (double)milliseconds * 1e3, medians);
    if (problem->rank == 0)
        report(problem, (epf_regime)mode, medians);
    tear_down(&self);
    MPI_Finalize();
    return 0;
}
