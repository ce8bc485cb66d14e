// The network's local work on a GPU, as a kernel for each stage.
#include "exchange/host_staged/gpu_stages.cuh"

// Large enough to hide a round's launches, and small enough for rounds to overlap.
constexpr int64_t MESSAGE_BYTES = 8 << 20;

EPF_KERNEL write_words(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_stage_args args) {
    epf_stage_ctx ctx = epf_make_stage_ctx(&step, &args);
    for_own_items(&ctx, grid_thread(), grid_threads(),
                  [&](int group, int64_t item) { epf_stage_write_words(&ctx, group, item); });
}

template <epf_dtype FORM, bool ALIGNED>
EPF_KERNEL copy_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_stage_args args) {
    epf_stage_ctx ctx = epf_make_stage_ctx(&step, &args);
    copy_items<FORM, ALIGNED>(&ctx, grid_warp(), grid_warps());
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL sum_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_stage_args args) {
    epf_stage_ctx ctx = epf_make_stage_ctx(&step, &args);
    sum_items<DTYPE, ALIGNED, true>(&ctx, grid_warp(), grid_warps());
}

// The writes and reads that the flag speaks of belong to kernels that have completed.
EPF_KERNEL node_barrier(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_stage_args args) {
    epf_stage_ctx ctx = epf_make_stage_ctx(&step, &args);
    if (__syncthreads_and(ctx.live))
        await_node(&ctx, 0, args.round);
}

// ---- Prepare. Each kernel works the tables out again from the counts. ----

EPF_KERNEL send_replies(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_stage_args args) {
    recv_tables tables = shared_tables(&step.comm);
    epf_stage_ctx ctx = epf_make_stage_ctx(&step, &args);
    if (ctx.live)
        write_replies(&ctx, tables, fill_tables(&ctx, tables));
}

EPF_KERNEL read_metadata(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_stage_args args,
                         EPF_ARGUMENT epf_receipt receipt) {
    recv_tables tables = shared_tables(&step.comm);
    epf_stage_ctx ctx = epf_make_stage_ctx(&step, &args);
    if (!ctx.live)
        return;
    fill_tables(&ctx, tables);
    record_metadata(&ctx, &receipt, tables, grid_warp(), grid_warps());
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
             (const void *)send_replies,
             (const void *)read_metadata,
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

#ifndef __HIP_DEVICE_COMPILE__ // HIP would copy this table of host functions to the GPU.
const epf_network_backend epf_cuda_network = {
    run,         choose,         epf_cuda_open_step, launch_node_barrier, reply, receive_metadata,
    end_routing, zero_step_gaps, MESSAGE_BYTES};
#endif
