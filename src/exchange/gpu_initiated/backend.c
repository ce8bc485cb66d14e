// The back end of a group whose kernels drive the network. Its receive halves and local work are
// those of one node.
#include "exchange/gpu_initiated/backend.h"

#include "exchange/api.h"
#include "exchange/gpu/launch.h"
#include <inttypes.h>

static const epf_link_steps *steps_of(const epf_step *step) {
    return step->network->ops->link->steps;
}

static epf_status launched(const epf_step *step, epf_status status) {
    return status == EPF_OK ? EPF_OK : EPF_FAIL(status, "%s", steps_of(step)->last_error());
}

// ---- Refusals ----

// An open call would hold up the peers that this waits for, so it is put off until there is none.
static epf_status finish_refused(const epf_step *step, int counter_cell, epf_stream stream) {
    epf_network *network = step->network;
    const epf_open_call *slots = network->group->calls->slots;
    for (int slot = 0; slot < EPF_OPEN_CALLS; slot++)
        if (slots[slot].open)
            return EPF_OK;
    int32_t refused_steps = network->refused_steps;
    if (refused_steps == 0)
        return EPF_OK;
    network->refused_steps = 0;
    epf_step current = *step;
    current.counter_cell = (uint8_t)counter_cell;
    return launched(
        step, steps_of(step)->finish_refused(&current, &network->link, refused_steps, stream));
}

static epf_status refuse(const epf_step *step, epf_stream stream) {
    EPF_TRY(launched(step, steps_of(step)->refuse(step, &step->network->link, stream)));
    step->network->refused_steps++;
    return finish_refused(step, step->counter_cell, stream);
}

// ---- Low latency ----

static epf_status dispatch_send(const epf_step *step, const epf_routing *given,
                                const epf_payload *payload, epf_stream stream) {
    epf_routing routing = *given;
    EPF_TRY(epf_cuda_list_map(step, &routing, stream));
    return launched(
        step, steps_of(step)->dispatch_send(step, &step->network->link, &routing, payload, stream));
}

static epf_status combine_send(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    return launched(step, steps_of(step)->combine_send(step, &step->network->link, sum, stream));
}

epf_status epf_link_acquire(const epf_step *step, epf_stream stream) {
    if (!step->network || !step->network->link.traits.needs_acquire)
        return EPF_OK;
    return launched(step, steps_of(step)->acquire(step, &step->network->link, stream));
}

// A receive half leaves the step counter in cell 0.
static epf_status dispatch_receive(const epf_step *step, const epf_receipt *receipt,
                                   int32_t statistics_count, const epf_payload *payload,
                                   epf_stream stream) {
    EPF_TRY(epf_link_acquire(step, stream));
    EPF_TRY(epf_cuda_ll_dispatch_receive(step, receipt, statistics_count, payload, stream));
    return finish_refused(step, 0, stream);
}

static epf_status combine_receive(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    EPF_TRY(epf_link_acquire(step, stream));
    EPF_TRY(epf_cuda_ll_combine_receive(step, sum, stream));
    return finish_refused(step, 0, stream);
}

// ---- High throughput ----

// After a mask, a node's remaining ranks each relay for more sources.
static epf_status require_window(const epf_step *step, epf_stream stream) {
    int64_t least = epf_least_network_window(step->network, &step->comm);
    if (step->kind == EPF_STEP_MEASURE || step->comm.window_bytes >= least)
        return EPF_OK;
    EPF_TRY(refuse(step, stream));
    return EPF_FAIL(EPF_ERROR_ARGUMENT,
                    "window_bytes is %" PRId64 "; without the masked ranks, high throughput needs "
                    "%" PRId64,
                    step->comm.window_bytes, least);
}

static epf_status open_step(const epf_step *step, const epf_routing *routing,
                            const epf_zero_copy *zero_copy, epf_stream stream) {
    EPF_TRY(require_window(step, stream));
    if (routing)
        EPF_TRY(epf_cuda_network.choose(step, routing, stream));
    return launched(step,
                    steps_of(step)->open(step, &step->network->link, routing, zero_copy, stream));
}

static epf_status measure(const epf_step *step, const epf_routing *routing, epf_stream stream) {
    EPF_TRY(open_step(step, routing, NULL, stream));
    return epf_cuda_report_sizes(step, stream);
}

static epf_stage_args stage_args_of(const epf_step *step) {
    epf_stage_args args = step->network->base_args;
    args.counter = &epf_own_state(&step->comm)->counters[step->counter_cell];
    return args;
}

static epf_status run_rounds(const epf_step *step, epf_stage_args *args, const epf_receipt *receipt,
                             epf_stream stream) {
    const epf_network *network = step->network;
    epf_plan_channels(step, args);
    return launched(step,
                    network->ops->link->rounds->run(step, &network->link, args, receipt, stream));
}

static epf_status prepare(const epf_step *step, const epf_routing *routing,
                          const epf_receipt *receipt, epf_stream stream) {
    epf_stage_args args = stage_args_of(step);
    args.statistics_count = routing->statistics_count;
    EPF_TRY(open_step(step, routing, NULL, stream));
    EPF_TRY(run_rounds(step, &args, receipt, stream));
    return epf_cuda_network.end_routing(step, &args, receipt, stream);
}

static epf_status dispatch(const epf_step *step, const epf_payload *payload, epf_stream stream) {
    epf_stage_args args = stage_args_of(step);
    args.payload = *payload;
    EPF_TRY(open_step(step, NULL, &payload->zero_copy, stream));
    EPF_TRY(run_rounds(step, &args, NULL, stream));
    EPF_TRY(epf_cuda_network.zero_gaps(step, &args, stream));
    return epf_run_stage(step, &args, EPF_STAGE_WITHDRAW, 1, stream);
}

static epf_status combine(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    epf_stage_args args = stage_args_of(step);
    args.sum = *sum;
    EPF_TRY(open_step(step, NULL, &sum->zero_copy, stream));
    EPF_TRY(run_rounds(step, &args, NULL, stream));
    return epf_run_stage(step, &args, EPF_STAGE_ZERO, step->route.tokens, stream);
}

void epf_link_set_steps(epf_exchange_backend *backend) {
    backend->refuse = refuse;
    backend->ll_dispatch_send = dispatch_send;
    backend->ll_dispatch_receive = dispatch_receive;
    backend->ll_combine_send = combine_send;
    backend->ll_combine_receive = combine_receive;
    backend->measure = measure;
    backend->ht_prepare = prepare;
    backend->ht_dispatch = dispatch;
    backend->ht_combine = combine;
}
