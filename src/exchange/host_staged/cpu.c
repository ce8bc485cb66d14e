// The network's local work on the CPU: stages are plain loops, around the back end's own routing
// and row code.
#include "exchange/cpu/rows.h"
#include "exchange/host_staged/stages.h"

// A message of about this size is still in a cache when the transport or its reader comes to it.
#define MESSAGE_BYTES (256 << 10)

static void copy_row(const epf_stage_ctx *ctx, int group, int64_t item, bool streams) {
    const epf_payload *payload = &ctx->args->payload;
    epf_row_copy copy;
    epf_stage_copy(ctx, group, item, &copy);
    if (!copy.count || !payload->wire_bytes)
        return;
    epf_row_ref from = copy.from_input && payload->quantization
                           ? epf_quantize_token(payload, (int32_t)item, ctx->args->scratch)
                           : copy.from;
    for (int at = 0; at < copy.count; at++)
        epf_copy_row_and_scales(payload, copy.to[at], from, streams && copy.final >> at & 1);
}

static void sum_rows(const epf_stage_ctx *ctx, int group, int64_t item) {
    const epf_sum *sum = &ctx->args->sum;
    epf_row_sum total;
    epf_stage_sum(ctx, group, item, &total);
    if (total.to && sum->quantized && ctx->args->stage == EPF_STAGE_PACK_SUMS)
        epf_quantize_sum(sum, &total.terms, total.to);
    else if (total.to && total.copies)
        memcpy(total.to, total.terms.rows[0].data, (size_t)epf_sum_sent_bytes(sum, sum->quantized));
    else if (total.to)
        epf_cpu_row_kernels()->sum(sum->dtype, total.terms.rows, total.terms.count, total.to, 0,
                                   sum->hidden);
}

static epf_status run(const epf_step *step, const epf_stage_args *args, int64_t about,
                      epf_stream stream) {
    (void)about;
    (void)stream;
    epf_stage_ctx ctx = epf_make_stage_ctx(step, args);
    epf_step_ctx step_ctx = epf_step_ctx_of(&ctx);
    bool streams = step->kind == EPF_STEP_HT_DISPATCH && args->stage >= EPF_STAGE_PACK_ROWS &&
                   epf_streams_output(&step_ctx, &args->payload);
    for (int group = 0, groups = epf_stage_groups(&ctx); group < groups; group++) {
        epf_items items = epf_stage_items(&ctx, group);
        for (int64_t item = items.begin; item < items.end; item++) {
            if (args->stage >= EPF_STAGE_PACK_SUMS)
                sum_rows(&ctx, group, item);
            else if (args->stage >= EPF_STAGE_PACK_ROWS)
                copy_row(&ctx, group, item, streams);
            else
                epf_stage_write_words(&ctx, group, item);
        }
    }
    if (streams)
        epf_end_streaming();
    return EPF_OK;
}

static epf_status choose(const epf_step *step, const epf_routing *routing, epf_stream stream) {
    (void)stream;
    epf_step_ctx step_ctx = epf_make_step_ctx(
        step, epf_counter_advance(epf_own_state(&step->comm)->counters[0], step->kind));
    epf_number_choices(&step_ctx, routing);
    return EPF_OK;
}

static epf_status open_step(const epf_step *step, const epf_routing *routing,
                            const epf_zero_copy *zero_copy, epf_stream stream) {
    (void)stream;
    epf_step_ctx step_ctx;
    bool ready = epf_step_begin(&step_ctx, step);
    for (int nth = 0; ready && nth < step->comm.ranks; nth++) {
        int peer = epf_nth_peer(&step->comm, nth);
        if (routing)
            epf_post_counts(&step_ctx, peer, routing);
        else
            epf_post_summary(&step_ctx, peer, 0, zero_copy);
    }
    epf_own_state(&step->comm)->opened = ready && epf_await_summaries(&step_ctx);
    return EPF_OK;
}

static bool has_reached_barrier(const epf_step_ctx *step_ctx, int source, int64_t round) {
    const uint64_t *flag = epf_round_flag(step_ctx->comm, 0, source);
    return epf_link_is_internode(step_ctx->step, source) ||
           epf_round_reached(epf_link_poll(flag), step_ctx->counter.step, round);
}

static epf_status node_barrier(const epf_step *step, const epf_stage_args *args,
                               epf_stream stream) {
    (void)stream;
    const epf_comm *comm = &step->comm;
    epf_stage_ctx ctx = epf_make_stage_ctx(step, args);
    epf_step_ctx step_ctx = epf_step_ctx_of(&ctx);
    if (!ctx.live)
        return EPF_OK;
    const int32_t *node = args->map.ranks_by_node + args->map.node_starts[args->map.node];
    for (int at = 0; at < args->map.node_size; at++)
        epf_link_signal(step, node[at], epf_round_flag(comm, 0, comm->rank),
                        epf_round_word(ctx.counter.step, args->round));
    epf_await(&step_ctx, has_reached_barrier, args->round);
    return EPF_OK;
}

static epf_status reply(const epf_step *step, const epf_stage_args *args, epf_stream stream) {
    (void)stream;
    const epf_comm *comm = &step->comm;
    epf_stage_ctx ctx = epf_make_stage_ctx(step, args);
    epf_step_ctx step_ctx = epf_step_ctx_of(&ctx);
    bool fits = ctx.live && epf_place_rows(&step_ctx);
    for (int source = 0; ctx.live && source < comm->ranks; source++) {
        epf_round_header *header = (epf_round_header *)epf_metadata_to(comm, args, source);
        header->overflowed = !fits;
        header->first_recv_token = step->route.source_starts[source];
        memcpy(header + 1, epf_counts_of(comm, ctx.counter.step, source),
               (size_t)comm->local_experts * sizeof(int32_t));
    }
    return EPF_OK;
}

static epf_status receive_metadata(const epf_step *step, const epf_stage_args *args,
                                   const epf_receipt *receipt, epf_stream stream) {
    (void)stream;
    const int32_t *starts = step->route.source_starts;
    epf_stage_ctx ctx = epf_make_stage_ctx(step, args);
    epf_step_ctx step_ctx = epf_step_ctx_of(&ctx);
    for (int source = 0; ctx.live && source < step->comm.ranks; source++)
        epf_receive_metadata(
            &step_ctx, source, epf_metadata_from(&step->comm, args, source) + args->prefix_bytes,
            epf_metadata_in_round(args, starts[source + 1] - starts[source]), receipt);
    return EPF_OK;
}

static epf_status end_routing(const epf_step *step, const epf_stage_args *args,
                              const epf_receipt *receipt, epf_stream stream) {
    (void)stream;
    epf_stage_ctx ctx = epf_make_stage_ctx(step, args);
    epf_step_ctx step_ctx = epf_step_ctx_of(&ctx);
    epf_end_routing(&step_ctx, ctx.live, receipt, args->statistics_count);
    return EPF_OK;
}

static epf_status zero_gaps(const epf_step *step, const epf_stage_args *args, epf_stream stream) {
    (void)stream;
    epf_stage_ctx ctx = epf_make_stage_ctx(step, args);
    epf_step_ctx step_ctx = epf_step_ctx_of(&ctx);
    if (ctx.live)
        epf_zero_gaps(&step_ctx, &args->payload);
    return EPF_OK;
}

const epf_network_backend epf_cpu_network = {
    .run = run,
    .choose = choose,
    .open = open_step,
    .node_barrier = node_barrier,
    .reply = reply,
    .receive_metadata = receive_metadata,
    .end_routing = end_routing,
    .zero_gaps = zero_gaps,
    .message_bytes = MESSAGE_BYTES,
    .reads_in_place = true,
};
