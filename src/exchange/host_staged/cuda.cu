// The network's local work on a GPU. A thread takes an item of a stage that writes words. In one
// that moves or sums rows, a warp's first lane says what the item is, and the whole warp does it.
#include "exchange/gpu/fragments.cuh"
#include "exchange/gpu/sums.cuh"
#include "exchange/host_staged/stages.h"

constexpr int LOADS = 8;
constexpr int SUM_VECTORS = 4;
// Large enough to hide a round's launches, and small enough for rounds to overlap.
constexpr int64_t MESSAGE_BYTES = 8 << 20;

// Workers are assigned to the groups, so that each finds the items of only a few.
template <typename Work>
EPF_DEVICE void for_own_items(const epf_stage_ctx *ctx, int worker, int workers, Work work) {
    int groups = epf_stage_groups(ctx);
    int sharers = max(workers / max(groups, 1), 1);
    FOR_EVERY (share, worker, groups * sharers, workers) {
        epf_items items = epf_stage_items(ctx, share % groups);
        FOR_EVERY (item, items.begin + share / groups, items.end, sharers)
            work(share % groups, item);
    }
}

EPF_KERNEL write_words(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_stage_args args) {
    epf_stage_ctx ctx = epf_make_stage_ctx(&step, &args);
    for_own_items(&ctx, grid_thread(), grid_threads(),
                  [&](int group, int64_t item) { epf_stage_write_words(&ctx, group, item); });
}

EPF_COLD void plan_copy(const epf_stage_ctx *ctx, int group, int64_t item, epf_row_copy *copy) {
    epf_stage_copy(ctx, group, item, copy);
}

template <epf_dtype FORM, bool ALIGNED>
EPF_KERNEL copy_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_stage_args args) {
    __shared__ epf_row_copy copies[WARPS];
    epf_row_copy *copy = &copies[warp_id()];
    const epf_payload *payload = &args.payload;
    epf_stage_ctx ctx = epf_make_stage_ctx(&step, &args);
    int parts = parts_of_row<FORM, LOADS>(payload);
    for_own_items(&ctx, grid_warp(), grid_warps(), [&](int group, int64_t item) {
        warp_sync();
        if (lane_id() == 0)
            plan_copy(&ctx, group, item, copy);
        warp_sync();
        FOR_EVERY (part, 0, copy->count ? parts : 0, 1) {
            auto loaded = load_fragment<FORM, ALIGNED, LOADS>(payload, copy->from, part);
            auto encoded = encode_fragment<FORM, LOADS>(payload, &loaded, part);
            FOR_EVERY (at, 0, copy->count, 1)
                store_fragment<FORM, ALIGNED, LOADS>(payload, &encoded, part, copy->to[at]);
        }
    });
}

EPF_COLD void plan_total(const epf_stage_ctx *ctx, int group, int64_t item, epf_row_sum *total) {
    epf_stage_sum(ctx, group, item, total);
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL sum_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_stage_args args) {
    __shared__ epf_row_sum totals[WARPS];
    epf_row_sum *plan = &totals[warp_id()];
    int row_bytes = args.sum.row_bytes, parts = parts_of_sum(&args.sum, SUM_VECTORS);
    epf_stage_ctx ctx = epf_make_stage_ctx(&step, &args);
    for_own_items(&ctx, grid_warp(), grid_warps(), [&](int group, int64_t item) {
        warp_sync();
        if (lane_id() == 0)
            plan_total(&ctx, group, item, plan);
        warp_sync();
        FOR_EVERY (part, 0, plan->to ? parts : 0, 1) {
            int offset = (part * SUM_VECTORS * WARP + lane_id()) * VECTOR;
            part_total<DTYPE, SUM_VECTORS> total;
            // A sum that starts at -0 changes no bit of its one row.
            start_total(&total, plan->copies ? -0.0f : 0.0f);
            FOR_EVERY (at, 0, plan->terms.count, 1) {
                uint4 loaded[SUM_VECTORS];
                load_part<ALIGNED, SUM_VECTORS>(loaded, plan->terms.rows[at].data, offset,
                                                row_bytes);
                add_to_total(&total, plan->terms.rows[at].weight, loaded);
            }
            store_total<ALIGNED>(&total, plan->to, offset, row_bytes);
        }
    });
}

// The writes and reads that the flag speaks of belong to kernels that have completed.
EPF_KERNEL node_barrier(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_stage_args args) {
    const epf_comm *comm = &step.comm;
    epf_stage_ctx ctx = epf_make_stage_ctx(&step, &args);
    const int32_t *node = args.map.ranks_by_node + args.map.node_starts[args.map.node];
    uint64_t step_id = ctx.counter.step;
    if (!ctx.live)
        return;
    release_fence();
    FOR_THREADS (at, args.map.node_size)
        mapped_link<false>{&step}.signal(node[at], epf_round_flag(comm, 0, comm->rank),
                                         epf_round_word(step_id, args.round));
    __syncthreads();
    spin_state wait = {};
    FOR_THREADS (at, args.map.node_size) {
        const uint64_t *flag = epf_round_flag(comm, 0, node[at]);
        while (!epf_round_reached(load_acquire(flag), step_id, args.round))
            if (!keep_waiting(&wait, comm, step_id, node[at]))
                return;
    }
}

// ---- Prepare. Each kernel works the tables out again from the counts. ----

// Every thread calls it. False if the rows do not fit.
EPF_DEVICE bool fill_tables(const epf_stage_ctx *ctx, recv_tables tables) {
    bool fits = true;
    if (warp_id() == 0) {
        FOR_LANES (source, ctx->comm->ranks)
            tables.source_starts[source] =
                epf_summary_tokens(epf_summary_of(ctx->comm, ctx->counter.step, source)->flag);
        warp_prefix_sum(tables.source_starts, ctx->comm->ranks);
        fits = place_experts(ctx->step, ctx->counter.step, tables);
    }
    return __syncthreads_and(fits);
}

EPF_KERNEL write_replies(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_stage_args args) {
    const epf_comm *comm = &step.comm;
    recv_tables tables = shared_tables(comm);
    epf_stage_ctx ctx = epf_make_stage_ctx(&step, &args);
    if (!ctx.live)
        return;
    bool fits = fill_tables(&ctx, tables);
    FOR_EVERY (source, warp_id(), comm->ranks, WARPS) {
        epf_round_header *header = (epf_round_header *)epf_metadata_to(comm, &args, source);
        FOR_LANES (expert, comm->local_experts)
            ((int32_t *)(header + 1))[expert] = first_row_from(comm, tables, source, expert);
        if (lane_id() == 0) {
            header->first_recv_token = tables.source_starts[source];
            header->overflowed = !fits;
        }
    }
}

EPF_KERNEL record_metadata(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_stage_args args,
                           EPF_ARGUMENT epf_receipt receipt) {
    const epf_comm *comm = &step.comm;
    recv_tables tables = shared_tables(comm);
    epf_stage_ctx ctx = epf_make_stage_ctx(&step, &args);
    int topk = step.route.topk;
    if (!ctx.live)
        return;
    fill_tables(&ctx, tables);
    int sharers = max(grid_warps() / comm->ranks, 1);
    FOR_EVERY (share, grid_warp(), comm->ranks * sharers, grid_warps()) {
        int source = share % comm->ranks, first = tables.source_starts[source];
        int64_t metadata = epf_metadata_in_round(&args, tables.source_starts[source + 1] - first);
        char *message = epf_metadata_from(comm, &args, source);
        FOR_EVERY (recv_choice, (int64_t)(share / comm->ranks) * WARP + lane_id(), metadata * topk,
                   sharers * WARP) {
            const char *record = epf_record(&args, message, recv_choice / topk);
            epf_token_meta meta = *(const epf_token_meta *)record;
            epf_topk_meta entry = load_entry(record, (int)(recv_choice % topk));
            int recv_token = first + meta.position;
            record_recv_choice(&step.route, &receipt, recv_token, (int)(recv_choice % topk), source,
                               meta, entry.expert,
                               recv_choice_of(&step, tables, source, recv_token, entry));
        }
    }
}

EPF_KERNEL record_routing(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_stage_args args,
                          EPF_ARGUMENT epf_receipt receipt) {
    recv_tables tables = shared_tables(&step.comm);
    epf_stage_ctx ctx = epf_make_stage_ctx(&step, &args);
    uint64_t step_id = ctx.counter.step;
    if (ctx.live)
        fill_tables(&ctx, tables);
    else if (warp_id() == 0)
        clear_tables(&step);
    __syncthreads();
    if (needs_grid_record(&step.route, &receipt))
        record_in_grid(&step, &receipt, args.statistics_count, ctx.live ? step_id : 0, WARPS);
    if (is_last_block() && warp_id() == 0)
        record_experts(&step, &receipt, tables);
    if (is_last_block() && warp_id() == 1)
        record_sources(&step, &receipt, tables, ctx.live, step_id, epf_most_tokens_of(&ctx));
}

template <bool ALIGNED>
EPF_KERNEL clear_gaps(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_stage_args args) {
    if (epf_make_stage_ctx(&step, &args).live)
        zero_gaps<ALIGNED>(&step.comm, &args.payload, step.route.expert_starts,
                           step.route.expert_counts, WARPS);
}

// ---- The table ----

static const struct {
    const void *copies[4][2], *sums[3][2], *gaps[2];
    const void *words, *barrier, *replies, *metadata, *routing;
} kernels = {{EPF_PAYLOAD_FORMS(copy_rows)},
             {EPF_FLOAT_FORMS(sum_rows)},
             {(const void *)clear_gaps<false>, (const void *)clear_gaps<true>},
             (const void *)write_words,
             (const void *)node_barrier,
             (const void *)write_replies,
             (const void *)record_metadata,
             (const void *)record_routing};
const epf_kernel_list epf_network_kernels = EPF_KERNEL_LIST(kernels);

static epf_status run(const epf_step *step, const epf_stage_args *args, int64_t items,
                      epf_stream stream) {
    const void *arguments[] = {step, args};
    if (args->stage < EPF_STAGE_PACK_ROWS)
        return epf_launch(kernels.words, step, epf_div_up(items, THREADS), 0, arguments, stream);
    bool reads_input = args->stage == EPF_STAGE_PACK_ROWS || args->stage == EPF_STAGE_SEND_OUT;
    int form = reads_input ? epf_payload_form_index(&args->payload) : epf_form_index(EPF_BYTE);
    const void *kernel = args->stage < EPF_STAGE_PACK_SUMS
                             ? kernels.copies[form][args->payload.aligned]
                             : kernels.sums[epf_form_index(args->sum.dtype)][args->sum.aligned];
    return epf_launch(kernel, step, items, 0, arguments, stream);
}

static epf_status choose(const epf_step *step, const epf_routing *routing, epf_stream stream) {
    return step->kind == EPF_STEP_MEASURE ? epf_cuda_count_choices(step, routing, stream)
                                          : epf_cuda_number_choices(step, routing, stream);
}

static epf_status launch_node_barrier(const epf_step *step, const epf_stage_args *args,
                                      epf_stream stream) {
    const void *arguments[] = {step, args};
    return epf_launch(kernels.barrier, step, 1, 0, arguments, stream);
}

static epf_status launch_with_tables(const void *kernel, int blocks, const epf_step *step,
                                     const epf_stage_args *args, const epf_receipt *receipt,
                                     epf_stream stream) {
    const void *arguments[] = {step, args, receipt};
    return epf_launch(kernel, step, blocks, recv_tables_bytes(&step->comm), arguments, stream);
}

static epf_status reply(const epf_step *step, const epf_stage_args *args, epf_stream stream) {
    return launch_with_tables(kernels.replies, 1, step, args, NULL, stream);
}

static epf_status receive_metadata(const epf_step *step, const epf_stage_args *args,
                                   const epf_receipt *receipt, epf_stream stream) {
    return launch_with_tables(kernels.metadata, step->blocks, step, args, receipt, stream);
}

static epf_status end_routing(const epf_step *step, const epf_stage_args *args,
                              const epf_receipt *receipt, epf_stream stream) {
    return launch_with_tables(kernels.routing, step->blocks, step, args, receipt, stream);
}

static epf_status zero_step_gaps(const epf_step *step, const epf_stage_args *args,
                                 epf_stream stream) {
    const void *arguments[] = {step, args};
    return epf_has_gaps(step) ? epf_launch(kernels.gaps[args->payload.aligned], step, step->blocks,
                                           0, arguments, stream)
                              : EPF_OK;
}

const epf_network_backend epf_cuda_network = {
    run,         choose,         epf_cuda_open_step, launch_node_barrier, reply, receive_metadata,
    end_routing, zero_step_gaps, MESSAGE_BYTES};
