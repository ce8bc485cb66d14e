// A low-latency layer whose kernels reach the peers themselves. Its steps are those of the parts,
// so a peer cannot tell which way a rank takes.
#include "exchange/gpu_initiated/backend.h"
#include "layer/gpu/launch.h"
#include "layer/plan.h"

// Reading the weights at full speed takes about two thirds of the SMs.
#define SMS_PER_EARLY_BLOCK 11
// Sending early costs about 20 microseconds, in which NVLink carries this much.
#define LEAST_EARLY_BYTES 10000000
// With more tokens, a call in one launch is hardly faster than its halves.
#define MOST_ONE_LAUNCH_TOKENS 32

// Any thread writes and reads it, relaxed: it guards no other memory.
static bool forces_early_sends;

void epf_layer_force_early_sends(bool forced) {
    __atomic_store_n(&forces_early_sends, forced, __ATOMIC_RELAXED);
}

// Whether it pays is judged as if all ranks had this one's tokens. Either way gives the same bits.
static epf_early_sends plan_early_sends(const epf_call *call, const epf_layer_plan *layer,
                                        epf_ffn *ffn, epf_ffn_plan *experts) {
    const epf_comm *comm = &call->step.comm;
    int64_t tokens = layer->shape.args.tokens, topk = layer->shape.args.topk;
    // FP8 rows count at their full size, since they are asked for where the link is slow.
    int64_t link_bytes = tokens * epf_min(topk, comm->ranks) * layer->sum.row_bytes / comm->ranks *
                         (comm->ranks - 1);
    bool forced = __atomic_load_n(&forces_early_sends, __ATOMIC_RELAXED);
    int32_t blocks = ffn->sms / (forced ? 4 : SMS_PER_EARLY_BLOCK);
    blocks = (int32_t)epf_min(blocks, epf_min(call->step.blocks, EPF_MOST_EARLY_BLOCKS));
    // A chunk's second product is taken a little before its first has ended. The SMs that then wait
    // can be spared, and fewer results are left to send at the end.
    int32_t first_tiles = epf_count_tiles(&ffn->gate_up);
    int32_t lead = forced ? 1 : (int32_t)epf_div_up(3 * (ffn->sms - blocks) / 4, first_tiles);
    bool pays = link_bytes >= LEAST_EARLY_BYTES &&
                2 * epf_min(ffn->experts, tokens * topk) >= 3 * (int64_t)lead;
    bool possible = experts->uses_wgmma && experts->pdl && call->step.uses_pdl &&
                    layer->sum.aligned && !call->step.network;
    if (!possible || blocks == 0 || !(pays || forced))
        return (epf_early_sends){0};
    ffn->sms -= blocks;
    experts->reports_results = true;
    experts->lead = lead;
    return (epf_early_sends){blocks, first_tiles + epf_count_tiles(&ffn->down),
                             epf_layer_part_of(&layer->shape, EPF_LAYER_SENT_ROWS), forced};
}

static epf_weight_prefetch plan_prefetch(const epf_ffn *ffn, const epf_ffn_plan *experts) {
    if (!experts->uses_wgmma)
        return (epf_weight_prefetch){0};
    int64_t element = ffn->format == EPF_WEIGHTS_FP8_BLOCK ? 1 : 2;
    int64_t tiles = epf_count_tiles(&ffn->gate_up), sms = ffn->sms;
    return (epf_weight_prefetch){ffn->gate_up.weights, element * ffn->gate_up.outputs * ffn->hidden,
                                 (int32_t)epf_div_up(3 * sms, 4 * tiles),
                                 (int32_t)epf_div_up(sms, tiles)};
}

// The bits are the same. A cooperative launch waits until all of its SMs are free, and among
// several ranks a kernel of another stream may hold some while it waits for a peer, as NCCL's do.
static bool takes_one_launch(const epf_call *call, const epf_layer_plan *layer) {
    return call->step.comm.ranks == 1 && layer->shape.args.tokens <= MOST_ONE_LAUNCH_TOKENS;
}

// The shared expert runs while the rows travel.
static epf_status dispatch(epf_call *call, const epf_layer_plan *layer, const epf_ffn *ffn,
                           const epf_ffn_plan *experts) {
    const epf_dispatch_request *request = &layer->dispatch;
    epf_weight_prefetch prefetch = plan_prefetch(ffn, experts);
    epf_step step = epf_next_dispatch_step(call, request);
    // The caller's receipt may overlap the routing, which one launch does not allow.
    if (epf_call_is_one_launch(call, request->payload.aligned) && layer->shared.rows == 0 &&
        !layer->shape.args.receipt) {
        epf_whole_dispatch whole = {&request->routing, &request->receipt, &request->payload,
                                    &request->payload};
        if (epf_layer_dispatch(&step, &whole, experts, &prefetch, call->stream) == EPF_OK) {
            epf_call_note_whole(call);
            return EPF_OK;
        }
    }
    epf_open_call *open = NULL;
    EPF_TRY(epf_run_dispatch_send(call, &step, request, &open));
    epf_status status = epf_ffn_run(&layer->shared, EPF_BACKEND_CUDA, call->stream);
    epf_call_close(call, open);
    EPF_TRY(epf_link_acquire(&open->step, call->stream));
    EPF_TRY(epf_layer_dispatch_receive(&open->step, &open->receipt, open->statistics_count,
                                       &open->payload, experts, &prefetch, call->stream));
    EPF_TRY(epf_describe_sends(call, &open->receipt));
    return status;
}

static epf_status combine(epf_call *call, const epf_sum *sum, const epf_ffn_plan *experts,
                          const epf_early_sends *early) {
    if (early->blocks == 0)
        return epf_run_combine(call, sum);
    epf_step step = epf_next_combine_step(call, sum, false);
    EPF_TRY(epf_layer_combine_send(&step, sum, experts, early, call->stream));
    epf_open_call *open = epf_call_open(call, &step);
    open->sum = *sum;
    return epf_call_receive(call, open);
}

epf_status epf_run_fused_layer(epf_call *call, const epf_layer_plan *layer) {
    epf_ffn ffn = layer->routed;
    epf_ffn_plan experts;
    epf_early_sends early = {0};
    epf_status status = epf_ffn_make_plan(&ffn, &experts);
    if (status == EPF_OK) {
        early = plan_early_sends(call, layer, &ffn, &experts);
        call->one_launch = early.blocks == 0 && takes_one_launch(call, layer);
        status = dispatch(call, layer, &ffn, &experts);
    } else {
        epf_refuse_dispatch(call, &layer->dispatch);
    }
    if (status == EPF_OK)
        status = epf_ffn_multiply(&ffn, &experts, call->stream);
    if (status == EPF_OK)
        return combine(call, &layer->sum, &experts, &early);
    epf_call_refuse(call, EPF_STEP_LL_COMBINE);
    return status;
}
