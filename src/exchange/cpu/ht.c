// High-throughput steps: summaries first, then rounds on one channel.
//
// A rank posts its summary only after its earlier steps have ended, so once all summaries are in,
// every window, every rank's replies and every zero-copy array are free for this step.
#include "exchange/cpu/receipt.h"
#include "exchange/cpu/rows.h"
#include "exchange/cpu/steps.h"

// Rounds no larger than this are read from the cache, however large the window is.
#define ROUND_BYTES (INT64_C(1) << 20)
// Unless that makes them so short that their signals cost more than the cache saves.
#define LEAST_ROUND_TOKENS 32

// How a step uses the window.
typedef struct round_plan {
    epf_rounds rounds;
    int64_t buffer_bytes;
    int64_t source_bytes;
    void (*send)(const epf_step_ctx *ctx, const void *work, const epf_round *round);
    // False ends the step, and is so on all ranks in the same round.
    bool (*receive)(const epf_step_ctx *ctx, const void *work, const epf_round *round);
    const void *work;
} round_plan;

static epf_round round_of(const epf_step_ctx *ctx, const round_plan *plan, int64_t number) {
    char *window = ctx->comm->segment + ctx->comm->offsets.window;
    return (epf_round){number * plan->rounds.tokens, (number + 1) * plan->rounds.tokens,
                       window + number % EPF_ROUND_BUFFERS * plan->buffer_bytes,
                       plan->source_bytes};
}

static void signal_round(const epf_step_ctx *ctx, int peer, int64_t number) {
    const epf_comm *comm = ctx->comm;
    epf_link_signal(ctx->step, peer, epf_round_flag(comm, 0, comm->rank),
                    epf_round_word(ctx->counter.step, number));
}

static bool has_sent_round(const epf_step_ctx *ctx, int source, int64_t number) {
    const uint64_t *flag = epf_round_flag(ctx->comm, 0, source);
    return epf_round_reached(epf_link_poll(flag), ctx->counter.step, number);
}

static void send_round(const epf_step_ctx *ctx, const round_plan *plan, int64_t number) {
    epf_round round = round_of(ctx, plan, number);
    plan->send(ctx, plan->work, &round);
    for (int nth = 0; nth < ctx->comm->ranks; nth++)
        signal_round(ctx, epf_nth_peer(ctx->comm, nth), number);
}

// Sending runs a round ahead of receiving, so that a rank seldom waits for a slower one.
static bool run_rounds(const epf_step_ctx *ctx, const round_plan *plan) {
    send_round(ctx, plan, 0);
    for (int64_t number = 0; number < plan->rounds.count; number++) {
        if (number + 1 < plan->rounds.count)
            send_round(ctx, plan, number + 1);
        epf_round round = round_of(ctx, plan, number);
        if (!epf_await(ctx, has_sent_round, number) || !plan->receive(ctx, plan->work, &round))
            return false;
    }
    return true;
}

// ---- Measure and prepare ----

static bool exchange_counts(epf_step_ctx *ctx, const epf_step *step, const epf_routing *routing) {
    if (!epf_step_begin(ctx, step))
        return false;
    epf_number_choices(ctx, routing);
    for (int nth = 0; nth < step->comm.ranks; nth++)
        epf_post_counts(ctx, epf_nth_peer(&step->comm, nth), routing);
    return epf_await_summaries(ctx);
}

epf_status epf_cpu_measure(const epf_step *step, const epf_routing *routing, epf_stream stream) {
    (void)stream;
    epf_step_ctx ctx;
    epf_monitor *monitor = step->comm.monitor;
    if (exchange_counts(&ctx, step, routing)) {
        int64_t tokens = epf_total_counts(&ctx, monitor->measured_counts);
        monitor->measured_tokens = (int32_t)epf_min(tokens, INT32_MAX);
    } else {
        monitor->measured_tokens = 0;
        memset(monitor->measured_counts, 0, (size_t)step->comm.local_experts * sizeof(int32_t));
    }
    return EPF_OK;
}

typedef struct preparation {
    const epf_receipt *receipt;
    bool overflowed;
} preparation;

// Tells each source where its rows and tokens begin here. The first round's flag covers this.
static void send_replies(const epf_step_ctx *ctx) {
    const epf_comm *comm = ctx->comm;
    const int64_t bytes = sizeof(int32_t);
    for (int source = 0; source < comm->ranks; source++) {
        epf_link_write(ctx->step, source, epf_replies_of(comm) + comm->first_expert,
                       epf_counts_of(comm, ctx->counter.step, source), comm->local_experts * bytes);
        epf_link_write(ctx->step, source, epf_replies_of(comm) + comm->experts + comm->rank,
                       &ctx->route->source_starts[source], bytes);
    }
}

static void send_metadata(const epf_step_ctx *ctx, const void *work, const epf_round *round) {
    const preparation *prepare = work;
    int32_t sent[EPF_MAX_RANKS];
    epf_round metadata = *round;
    metadata.buffer += sizeof(epf_meta_batch);
    epf_send_metadata(ctx, &metadata, sent);
    for (int peer = 0; peer < ctx->comm->ranks; peer++) {
        epf_meta_batch batch = {sent[peer], prepare->overflowed};
        epf_link_write(ctx->step, peer, epf_part_of(round, ctx->comm->rank), &batch, sizeof batch);
    }
}

static const epf_meta_batch *batch_from(const epf_step_ctx *ctx, const epf_round *round,
                                        int source) {
    static const epf_meta_batch none = {0};
    return epf_is_masked(ctx->comm, source) ? &none
                                            : (const epf_meta_batch *)epf_part_of(round, source);
}

static bool receive_metadata(const epf_step_ctx *ctx, const void *work, const epf_round *round) {
    const preparation *prepare = work;
    if (prepare->overflowed)
        return false;
    for (int source = 0; source < ctx->comm->ranks; source++) {
        if (batch_from(ctx, round, source)->overflowed) {
            epf_report(ctx, EPF_FAULT_PEER_CAPACITY, source, 0, 0);
            return false;
        }
    }
    for (int source = 0; source < ctx->comm->ranks; source++) {
        const epf_meta_batch *batch = batch_from(ctx, round, source);
        epf_receive_metadata(ctx, source, (const char *)(batch + 1), batch->count,
                             prepare->receipt);
    }
    return true;
}

static bool exchange_metadata(const epf_step_ctx *ctx, const epf_receipt *receipt) {
    const epf_comm *comm = ctx->comm;
    preparation prepare = {receipt, !epf_place_rows(ctx)};
    if (!prepare.overflowed)
        send_replies(ctx);

    const int64_t header = sizeof(epf_meta_batch);
    int64_t meta_bytes = epf_meta_bytes(ctx->route->topk);
    int64_t most_bytes = epf_round_buffer_bytes(comm, 1) /
                         ((int64_t)comm->ranks * EPF_ROW_ALIGNMENT) * EPF_ROW_ALIGNMENT;
    round_plan plan = {.send = send_metadata, .receive = receive_metadata, .work = &prepare};
    plan.rounds = epf_plan_rounds(epf_most_tokens(ctx), 1, (most_bytes - header) / meta_bytes);
    plan.source_bytes = epf_round_up(header + plan.rounds.tokens * meta_bytes, EPF_ROW_ALIGNMENT);
    plan.buffer_bytes = comm->ranks * plan.source_bytes;
    if (!run_rounds(ctx, &plan))
        return false;
    memcpy(ctx->route->remote_rows, epf_replies_of(comm),
           (size_t)(comm->experts + comm->ranks) * sizeof(int32_t));
    return true;
}

epf_status epf_cpu_ht_prepare(const epf_step *step, const epf_routing *routing,
                              const epf_receipt *receipt, epf_stream stream) {
    (void)stream;
    epf_step_ctx ctx;
    bool filled = exchange_counts(&ctx, step, routing) && exchange_metadata(&ctx, receipt);
    epf_end_routing(&ctx, filled, receipt, routing->statistics_count);
    return EPF_OK;
}

// ---- Dispatch and combine ----

static bool exchange_zero_copy(epf_step_ctx *ctx, const epf_step *step,
                               const epf_zero_copy *zero_copy) {
    if (!epf_step_begin(ctx, step))
        return false;
    for (int nth = 0; nth < step->comm.ranks; nth++)
        epf_post_summary(ctx, epf_nth_peer(&step->comm, nth), 0, zero_copy);
    return epf_await_summaries(ctx);
}

static bool needs_window(const epf_step_ctx *ctx) {
    for (int rank = 0; ctx->comm->ranks > 1 && rank < ctx->comm->ranks; rank++)
        if (!epf_zero_copy_of(ctx, rank))
            return true;
    return false;
}

// Plans the rounds of a step in which a token has `slots` rows of `wire_bytes` in a buffer.
static void plan_rows(const epf_step_ctx *ctx, int slots, int64_t wire_bytes, round_plan *plan) {
    int64_t most_tokens = ctx->route->header->most_tokens;
    if (!needs_window(ctx)) {
        plan->rounds = epf_plan_rounds(most_tokens, 1, INT32_MAX);
        return;
    }
    int64_t token_bytes = slots * wire_bytes;
    int64_t room = epf_min(epf_round_buffer_bytes(ctx->comm, 1) / token_bytes,
                           epf_max(ROUND_BYTES / token_bytes, LEAST_ROUND_TOKENS));
    plan->rounds = epf_plan_rounds(most_tokens, 1, room);
    plan->source_bytes = plan->rounds.tokens * wire_bytes;
    plan->buffer_bytes = plan->rounds.tokens * token_bytes;
}

static void send_payload(const epf_step_ctx *ctx, const void *payload, const epf_round *round) {
    epf_scatter_send(ctx, payload, round);
}

static bool receive_payload(const epf_step_ctx *ctx, const void *payload, const epf_round *round) {
    epf_scatter_receive(ctx, payload, round);
    return true;
}

static bool exchange_payload(const epf_step_ctx *ctx, const epf_payload *payload) {
    round_plan plan = {.send = send_payload, .receive = receive_payload, .work = payload};
    plan_rows(ctx, ctx->comm->ranks, payload->wire_bytes, &plan);
    return run_rounds(ctx, &plan);
}

epf_status epf_cpu_ht_dispatch(const epf_step *step, const epf_payload *payload,
                               epf_stream stream) {
    (void)stream;
    epf_step_ctx ctx;
    if (exchange_zero_copy(&ctx, step, &payload->zero_copy) && exchange_payload(&ctx, payload)) {
        epf_zero_gaps(&ctx, payload);
    } else {
        epf_fill_if_given(payload->expert_counts, 0, step->comm.local_experts, 0);
        epf_fill_if_given(payload->source_counts, 0, step->comm.ranks, 0);
    }
    return EPF_OK;
}

static void send_sums(const epf_step_ctx *ctx, const void *sum, const epf_round *round) {
    for (int nth = 0; nth < ctx->comm->ranks; nth++)
        epf_gather_send(ctx, sum, round, epf_nth_peer(ctx->comm, nth));
}

static bool receive_sums(const epf_step_ctx *ctx, const void *sum, const epf_round *round) {
    epf_gather_receive(ctx, sum, round);
    return true;
}

// One more round, with no rows, tells each rank with a zero-copy input that it has been read.
static bool release_zero_copy(const epf_step_ctx *ctx, int64_t round) {
    for (int nth = 0; nth < ctx->comm->ranks; nth++) {
        int peer = epf_nth_peer(ctx->comm, nth);
        if (epf_zero_copy_of(ctx, peer))
            signal_round(ctx, peer, round);
    }
    return !epf_zero_copy_of(ctx, ctx->comm->rank) || epf_await(ctx, has_sent_round, round);
}

static bool exchange_sums(const epf_step_ctx *ctx, const epf_sum *sum) {
    round_plan plan = {.send = send_sums, .receive = receive_sums, .work = sum};
    plan_rows(ctx, sum->slots, sum->wire_bytes, &plan);
    return run_rounds(ctx, &plan) && release_zero_copy(ctx, plan.rounds.count);
}

epf_status epf_cpu_ht_combine(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    (void)stream;
    epf_step_ctx ctx;
    if (!exchange_zero_copy(&ctx, step, &sum->zero_copy) || !exchange_sums(&ctx, sum))
        epf_zero_sums(&ctx, sum);
    return EPF_OK;
}
