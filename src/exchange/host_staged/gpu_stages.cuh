// Running a stage on a GPU, with the warps of a grid or of one block. A thread takes an item of a
// stage that writes words. In one that moves or sums rows, a warp's first lane says what the item
// is, and the whole warp does it.
#ifndef EPF_EXCHANGE_HOST_STAGED_GPU_STAGES_CUH
#define EPF_EXCHANGE_HOST_STAGED_GPU_STAGES_CUH

#include "exchange/gpu/fp8_sums.cuh"
#include "exchange/gpu/fragments.cuh"
#include "exchange/host_staged/stages.h"

constexpr int LOADS = 8;
constexpr int SUM_VECTORS = 4;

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

// ---- Rows ----

static __shared__ epf_row_copy planned_copies[WARPS];
static __shared__ epf_row_sum planned_sums[WARPS];

EPF_COLD void plan_copy(const epf_stage_ctx *ctx, int group, int64_t item, epf_row_copy *copy) {
    epf_stage_copy(ctx, group, item, copy);
}

template <epf_dtype FORM, bool ALIGNED>
EPF_DEVICE void copy_items(const epf_stage_ctx *ctx, int warp, int warps) {
    epf_row_copy *copy = &planned_copies[warp_id()];
    const epf_payload *payload = &ctx->args->payload;
    int parts = parts_of_row<FORM, LOADS>(payload);
    for_own_items(ctx, warp, warps, [&](int group, int64_t item) {
        warp_sync();
        if (lane_id() == 0)
            plan_copy(ctx, group, item, copy);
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

// Only a kernel that also serves LOW_LATENCY meets rows that go home as FP8.
template <epf_dtype DTYPE, bool ALIGNED, bool LOW_LATENCY = false>
EPF_DEVICE void sum_items(const epf_stage_ctx *ctx, int warp, int warps) {
    epf_row_sum *plan = &planned_sums[warp_id()];
    const epf_sum *sum = &ctx->args->sum;
    int row_bytes = sum->row_bytes, parts = parts_of_sum(sum, SUM_VECTORS);
    bool quantized = LOW_LATENCY && sum->quantized;
    bool has_codes = quantized && ctx->args->stage == EPF_STAGE_UNPACK_SUMS;
    for_own_items(ctx, warp, warps, [&](int group, int64_t item) {
        warp_sync();
        if (lane_id() == 0)
            plan_total(ctx, group, item, plan);
        warp_sync();
        FOR_EVERY (at, lane_id() * VECTOR, has_codes && plan->to ? sum->wire_bytes : 0, WARP_VECTOR)
            store_once(plan->to + at, load_once(plan->terms.rows[0].data + at));
        FOR_EVERY (part, 0, !has_codes && plan->to ? parts : 0, 1) {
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
            if (quantized)
                store_total_as_fp8(&total, plan->to, plan->to + epf_sum_scales_offset(sum), offset,
                                   row_bytes);
            else
                store_total<ALIGNED>(&total, plan->to, offset, row_bytes);
        }
    });
}

// Every thread of a block calls it, after a barrier that follows the round's writes and reads.
// False in a thread whose wait for the node's same `channel` has failed.
EPF_DEVICE bool await_node(const epf_stage_ctx *ctx, int channel, int round) {
    const epf_comm *comm = ctx->comm;
    const int32_t *node = ctx->map->ranks_by_node + ctx->map->node_starts[ctx->map->node];
    uint64_t step_id = ctx->counter.step;
    FOR_THREADS (at, ctx->map->node_size) {
        release_fence();
        mapped_link<false>{ctx->step}.signal(node[at], epf_round_flag(comm, channel, comm->rank),
                                             epf_round_word(step_id, round));
    }
    __syncthreads(); // No thread waits before all have signalled.
    spin_state wait = {};
    FOR_THREADS (at, ctx->map->node_size) {
        const uint64_t *flag = epf_round_flag(comm, channel, node[at]);
        while (!epf_round_reached(load_acquire(flag), step_id, round))
            if (!keep_waiting(&wait, comm, step_id, node[at]))
                return false;
    }
    return true;
}

// ---- Prepare. Every thread of a block calls these. ----

// False if the rows do not fit.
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

EPF_DEVICE void write_replies(const epf_stage_ctx *ctx, recv_tables tables, bool fits) {
    const epf_comm *comm = ctx->comm;
    FOR_EVERY (source, warp_id(), comm->ranks, WARPS) {
        epf_round_header *header = (epf_round_header *)epf_metadata_to(comm, ctx->args, source);
        FOR_LANES (expert, comm->local_experts)
            ((int32_t *)(header + 1))[expert] = first_row_from(comm, tables, source, expert);
        if (lane_id() == 0) {
            header->first_recv_token = tables.source_starts[source];
            header->overflowed = !fits;
        }
    }
}

EPF_DEVICE void record_metadata(const epf_stage_ctx *ctx, const epf_receipt *receipt,
                                recv_tables tables, int warp, int warps) {
    const epf_comm *comm = ctx->comm;
    int topk = ctx->route->topk, sharers = max(warps / comm->ranks, 1);
    FOR_EVERY (share, warp, comm->ranks * sharers, warps) {
        int source = share % comm->ranks, first = tables.source_starts[source];
        int64_t metadata =
            epf_metadata_in_round(ctx->args, tables.source_starts[source + 1] - first);
        char *message = epf_metadata_from(comm, ctx->args, source);
        FOR_EVERY (recv_choice, (int64_t)(share / comm->ranks) * WARP + lane_id(), metadata * topk,
                   sharers * WARP) {
            const char *record = epf_record(ctx->args, message, recv_choice / topk);
            epf_token_meta meta = *(const epf_token_meta *)record;
            epf_topk_meta entry = load_entry(record, (int)(recv_choice % topk));
            int recv_token = first + meta.position;
            record_recv_choice(ctx->route, receipt, recv_token, (int)(recv_choice % topk), source,
                               meta, entry.expert,
                               recv_choice_of(ctx->step, tables, source, recv_token, entry));
        }
    }
}

#endif
