// Combine's send half in two kernels. The first runs beside the experts, on SMs that they leave
// free, and sends each token once all of its rows are there. The second follows the experts, and
// sends the rest with all SMs. Peers get the same bytes as from the ordinary send half.
#include "exchange/gpu/ll/combine_send.cuh"
#include "layer/gpu/launch.h"

constexpr unsigned POLL_INTERVAL_NS = 200;

template <epf_dtype DTYPE, bool FP8>
using send_half = ll_combine_send<send_link, DTYPE, true, FP8>;

// Whether the lane's token has rows here, all of which lie below `end`. The whole warp calls it.
template <typename SEND>
EPF_DEVICE bool has_rows_below(const SEND &send, int end) {
    lane_mask token = token_lanes(send.map, send.step->route.topk);
    lane_mask rows = warp_ballot(send.recv_choice.row >= 0);
    lane_mask later = warp_ballot(send.recv_choice.row >= end);
    return (rows & token) && !(later & token);
}

// The results below this row are stored, or it is -1 once all are.
static __shared__ int ready_rows;

template <epf_dtype DTYPE, bool FP8>
struct early_send {
    send_half<DTYPE, FP8> send;
    const epf_ffn_plan *experts;
    const epf_early_sends *early;
    int chunks, ready_chunks;

    template <warp_role ROLE>
    EPF_MEMBER void run(int warp) {
        // This grid starts only after the experts' has seen dispatch end. Acquiring one word of
        // dispatch's stands in for the wait that would otherwise make all of them visible.
        chunks = poll_acquire(experts->chunk_count);
        int listed = 0, sent = 0;
        if (ROLE == PROTOCOL)
            send.open();
        // The second kernel begins the step again, from the same cell and so with the same result.
        bool ready = ROLE != PROTOCOL || send.begin();
#pragma unroll 1
        for (;;) {
            if (ROLE == INDEX)
                await_results();
            // More results are acquired, and the peers' windows are free.
            int end = block_barrier_and(ready) ? ready_rows : -1;
            if (end < 0)
                break;
            auto select = [&] {
                if (has_rows_below(send, sent) == has_rows_below(send, end))
                    send.leave_token_out();
            };
            if (ROLE == COPY)
                send.load_entries(warp * send.warp_tokens), select();
            send.template send_batches<ROLE>(warp, true, listed, select);
            sent = end;
        }
        if (ROLE == INDEX && lane_id() == 0)
            early->sent_rows[blockIdx.x] = sent;
        // The next kernel waits only for this one.
        grid_dependency_wait();
    }

    // For blocks that are running and wait for no peer, so it needs no deadline.
    EPF_MEMBER void await_results() {
        for (int before = ready_chunks; ready_chunks == before && before < chunks;) {
            int chunk = before + lane_id();
            lane_mask pending =
                warp_ballot(chunk >= chunks || (early->forced && chunk > before) ||
                            poll_acquire(&experts->tiles_done[chunk]) < early->chunk_tiles);
            ready_chunks += pending ? lowest_lane(pending) : WARP;
            if (ready_chunks == before)
                sleep_ns(POLL_INTERVAL_NS);
        }
        if (lane_id() == 0)
            ready_rows = ready_chunks < chunks ? experts->chunks[ready_chunks].first : -1;
    }
};

template <epf_dtype DTYPE, bool FP8>
struct late_send {
    send_half<DTYPE, FP8> send;
    const epf_early_sends *early;

    template <warp_role ROLE>
    EPF_MEMBER void run(int warp) {
        send.template run<ROLE>(warp, [&] {
            if (has_rows_below(send, early->sent_rows[send.index % early->blocks]))
                send.leave_token_out();
        });
    }
};

template <epf_dtype DTYPE, bool FP8>
EPF_KERNEL send_early_sums(int warp_tokens, EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_sum sum,
                           EPF_ARGUMENT epf_early_sends early, EPF_ARGUMENT epf_ffn_plan experts) {
    run_roles<false>(early_send<DTYPE, FP8>{{{&step}, &step, &sum, warp_tokens}, &experts, &early});
}

template <epf_dtype DTYPE, bool FP8>
EPF_KERNEL send_late_sums(int warp_tokens, EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_sum sum,
                          EPF_ARGUMENT epf_early_sends early) {
    run_roles(late_send<DTYPE, FP8>{{{&step}, &step, &sum, warp_tokens}, &early});
}

#define PAIR(dtype, fp8)                                                                           \
    { (const void *)send_early_sums<dtype, fp8>, (const void *)send_late_sums<dtype, fp8> }
static const void *const kernels[2][2][2] = {{PAIR(EPF_FLOAT16, false), PAIR(EPF_FLOAT16, true)},
                                             {PAIR(EPF_BFLOAT16, false), PAIR(EPF_BFLOAT16, true)}};
const epf_kernel_list epf_layer_send_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_layer_combine_send(const epf_step *step, const epf_sum *sum,
                                  const epf_ffn_plan *experts, const epf_early_sends *early,
                                  epf_stream stream) {
    const void *const *pair = kernels[sum->dtype == EPF_BFLOAT16][sum->quantized];
    int warp_tokens = WARP / step->route.topk;
    size_t shared_bytes = send_link::shared_bytes(&step->comm);
    const void *arguments[] = {&warp_tokens, step, sum, early, experts};
    EPF_TRY(epf_launch_pdl(pair[0], step, early->blocks, shared_bytes, arguments, stream));
    return epf_launch_pdl(pair[1], step, step->route.max_received, shared_bytes, arguments, stream);
}
