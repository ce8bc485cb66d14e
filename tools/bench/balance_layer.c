// The slowest rank's whole layer, with real products. A rank is timed alone, as a group of one: its
// tokens are the rows that the step gives its slots, so dispatch and combine move each row once,
// but across no link. Only the ranks that have the most to do are timed.
#include "bench/balance.h"

#include "bench/laps.h"
#include "bench/link.h"
#include "reference/layer.h"
#include "support/device.h"
#include "support/experts.h"

#include <epflow/layer.h>
#include <math.h>
#include <stdlib.h>

#define TIMED_RANKS 2
#define DISTINCT_EXPERTS 3
#define DISTINCT_ROWS 64
#define CHECKED_CALLS 4 // the first ones; the reference takes far longer than a call
#define WINDOW_BYTES ((size_t)64 << 20)

static struct timed_layer {
    const balance_options *options;
    epf_backend backend;
    epf_stream stream;
    epf_experts distinct; // on the host; slot s has the weights of s % DISTINCT_EXPERTS
    epf_experts slots;
    void *host_rows; // [DISTINCT_ROWS, H], which the input repeats
    int checked;

    // The rest has room for `rows`.
    int64_t rows;
    epf_group *group;
    epf_routing routing;
    epf_layer_args args;
} timed;

static size_t row_bytes(void) {
    return (size_t)timed.options->hidden * sizeof(uint16_t);
}

static void create_weights(const balance_options *options) {
    timed.options = options;
    timed.backend = (epf_backend)options->backend;
    timed.stream = lasting_stream(timed.backend, 0);
    const epf_experts shape = {.size = sizeof shape,
                               .backend = timed.backend,
                               .count = DISTINCT_EXPERTS,
                               .hidden = (int32_t)options->hidden,
                               .intermediate = (int32_t)options->intermediate,
                               .dtype = EPF_BFLOAT16,
                               .format = (epf_weight_format)options->format};
    size_t unused; // the call refuses sizes that the format cannot have
    bench_require(epf_feed_forward_bytes(&shape, 0, &unused));
    timed.distinct = random_experts(shape, false, 1);
    int64_t count = epf_div_up(options->slots, options->ranks) +
                    (is_decode(options) ? 0 : options->spare_slots);
    int32_t *ids = reference_alloc(count, sizeof *ids);
    for (int slot = 0; slot < count; slot++)
        ids[slot] = slot % DISTINCT_EXPERTS;
    epf_experts few = copy_experts(&timed.distinct, NULL, shape.count, timed.backend, timed.stream);
    timed.slots = copy_experts(&few, ids, (int32_t)count, timed.backend, timed.stream);
    free_experts(&few);
    free(ids);
    timed.host_rows = reference_alloc(DISTINCT_ROWS, row_bytes());
    random_rows(timed.host_rows, EPF_BFLOAT16, DISTINCT_ROWS, options->hidden, 2);
}

static void free_room(void) {
    epf_group_destroy(timed.group);
    const void *arrays[] = {timed.routing.ids, timed.args.input, timed.args.output,
                            is_decode(timed.options) ? timed.args.workspace : NULL};
    for (size_t at = 0; at < EPF_COUNT_OF(arrays); at++)
        device_free(timed.backend, (void *)arrays[at]);
}

static void create_group(size_t arena_bytes) {
    bool decode = is_decode(timed.options);
    const epf_group_config config = {.size = sizeof config,
                                     .backend = timed.backend,
                                     .experts = timed.slots.count,
                                     .max_topk = 1,
                                     .dtype = EPF_BFLOAT16,
                                     .hidden = timed.options->hidden,
                                     .max_tokens = decode ? timed.rows : 0,
                                     .window_bytes = decode ? 0 : WINDOW_BYTES,
                                     .arena_bytes = arena_bytes};
    timed.group = create_local_group(&config, 0, 1, false);
}

static void make_room(int64_t rows) {
    free_room();
    timed.rows = epf_round_up(rows + rows / 2, DISTINCT_ROWS);
    size_t bytes = (size_t)timed.rows * row_bytes(), filled = DISTINCT_ROWS * row_bytes();
    char *input = device_alloc(timed.backend, bytes);
    device_copy(timed.backend, input, timed.host_rows, filled, timed.stream);
    for (; filled < bytes; filled *= 2)
        device_copy(timed.backend, input + filled, input,
                    (size_t)epf_min((int64_t)filled, (int64_t)(bytes - filled)), timed.stream);
    timed.routing =
        (epf_routing){.size = sizeof timed.routing,
                      .ids = device_alloc(timed.backend, (size_t)timed.rows * sizeof(int32_t))};
    epf_layer_args *args = &timed.args;
    *args = (epf_layer_args){.size = sizeof *args,
                             .experts = &timed.slots,
                             .tokens = timed.rows,
                             .input = input,
                             .output = device_alloc(timed.backend, bytes),
                             .routing = &timed.routing,
                             .regime = (epf_regime)timed.options->regime};
    create_group(0);
    bench_require(epf_layer_bytes(timed.group, args, &args->workspace_bytes));
    if (is_decode(timed.options)) {
        args->workspace = device_alloc(timed.backend, args->workspace_bytes);
        return;
    }
    // In the arena, rows are written in place. Its size is known only once there is a group.
    epf_group_destroy(timed.group);
    create_group(args->workspace_bytes);
    bench_require(epf_group_alloc(timed.group, args->workspace_bytes, &args->workspace));
}

void balance_layer_finish(void) {
    if (!timed.options)
        return;
    free_room();
    free_experts(&timed.slots);
    free_experts(&timed.distinct);
    free(timed.host_rows);
}

static void check_token(int64_t token, int32_t slot) {
    int64_t hidden = timed.options->hidden;
    void *got = reference_alloc(1, row_bytes());
    double *wanted = reference_alloc(hidden, sizeof *wanted);
    device_copy(timed.backend, got, (char *)timed.args.output + (size_t)token * row_bytes(),
                row_bytes(), timed.stream);
    const char *input = (char *)timed.host_rows + (size_t)(token % DISTINCT_ROWS) * row_bytes();
    reference_run_layer(&(reference_layer){&timed.distinct, NULL, 1, 1, input, NULL,
                                           &(int32_t){slot % DISTINCT_EXPERTS}, &(float){1}},
                        wanted);
    double error = reference_row_error(got, EPF_BFLOAT16, wanted, hidden, 0);
    if (!(error <= reference_layer_bound(&timed.slots, NULL)))
        bench_fail("a timed layer's output has a relative error of %.3g", error);
    free(wanted);
    free(got);
}

static void run_lap(const void *context, int stream) {
    (void)context, (void)stream;
    bench_require(epf_layer(timed.group, &timed.args, timed.stream));
}

static void finish_lap(const void *context) {
    (void)context;
    device_sync(timed.backend, timed.stream);
    bench_require(epf_group_check(timed.group));
}

// `slot_rows` has an entry for each of the timed slots.
static double time_rows(const int32_t *slot_rows) {
    int64_t rows = 0;
    for (int slot = 0; slot < timed.slots.count; slot++)
        rows += slot_rows[slot];
    if (rows == 0)
        return 0;
    if (rows > timed.rows)
        make_room(rows);
    int32_t *ids = reference_alloc(rows, sizeof *ids);
    for (int slot = 0, at = 0; slot < timed.slots.count; slot++)
        for (int row = 0; row < slot_rows[slot]; row++)
            ids[at++] = slot;
    device_copy(timed.backend, (void *)timed.routing.ids, ids, (size_t)rows * sizeof *ids,
                timed.stream);
    timed.args.tokens = rows;
    double time = budgeted_lap_us(&(lap_timer){timed.backend, 1, run_lap, finish_lap, NULL},
                                  timed.backend == EPF_BACKEND_CUDA, 0);
    if (timed.checked++ < CHECKED_CALLS)
        check_token(rows - 1, ids[rows - 1]);
    free(ids);
    return time;
}

static int rank_of_slot(const reference_step *step, int slot) {
    int rank = 0;
    while (slot >= epf_run_start(step->slots, step->ranks, rank + 1))
        rank++;
    return rank;
}

// A link carries one copy at a time, so a rank waits for all that it gets, or if they are more, for
// all that one of its sources sends.
static int copies_awaited(const reference_step *step, const reference_answer *answer, int rank) {
    int spares = answer->spare_slots, received = 0, most_sent = 0;
    for (int own = rank * spares; own < (rank + 1) * spares; own++) {
        if (answer->source_slot[own] < 0)
            continue;
        int source = rank_of_slot(step, answer->source_slot[own]), sent = 0;
        for (int spare = 0; spare < step->ranks * spares; spare++)
            sent += answer->source_slot[spare] >= 0 &&
                    rank_of_slot(step, answer->source_slot[spare]) == source;
        received++;
        most_sent = (int)epf_max(most_sent, sent);
    }
    return (int)epf_max(received, most_sent);
}

// Fills `slot_rows` for the timed slots, and estimates the rank's time in rows.
static double list_rows(const reference_step *step, const reference_answer *answer, int rank,
                        int32_t *slot_rows) {
    int first = epf_run_start(step->slots, step->ranks, rank);
    int own = epf_run_start(step->slots, step->ranks, rank + 1) - first;
    double estimate = (double)timed.options->copy_cost * copies_awaited(step, answer, rank);
    for (int slot = 0; slot < timed.slots.count; slot++) {
        int32_t rows = slot < own ? answer->slot_rows[first + slot]
                       : slot - own < answer->spare_slots
                           ? answer->spare_rows[rank * answer->spare_slots + slot - own]
                           : 0;
        slot_rows[slot] = rows;
        // Among ranks that read as many experts, more rows take a little longer.
        estimate += rows ? (double)epf_max(rows, timed.options->weight_rows) + rows / 16.0 : 0;
    }
    return estimate;
}

void time_slowest_rank(const balance_options *options, const char *name, const reference_step *step,
                       const reference_answer *answer, double route_us) {
    if (!timed.options)
        create_weights(options);
    double copy_us = (double)expert_bytes(&timed.distinct) / ((double)options->link_rate * 1e3);
    double estimates[EPF_MAX_RANKS], slowest = 0;
    int32_t *slot_rows = reference_alloc(timed.slots.count, sizeof *slot_rows);
    for (int rank = 0; rank < step->ranks; rank++)
        estimates[rank] = list_rows(step, answer, rank, slot_rows);
    for (int taken = 0; taken < epf_min(TIMED_RANKS, step->ranks); taken++) {
        int busiest = 0;
        for (int rank = 1; rank < step->ranks; rank++)
            busiest = estimates[rank] > estimates[busiest] ? rank : busiest;
        estimates[busiest] = -1;
        list_rows(step, answer, busiest, slot_rows);
        slowest =
            fmax(slowest, time_rows(slot_rows) + copy_us * copies_awaited(step, answer, busiest));
    }
    free(slot_rows);
    balance_mean(name, slowest + route_us);
}
