// The one-launch kernels, for aligned rows, and their launches.
#include "exchange/gpu/ll/combine_receive.cuh"
#include "exchange/gpu/ll/combine_send.cuh"
#include "exchange/gpu/ll/whole.cuh"

template <epf_dtype FORM>
EPF_KERNEL exchange_rows(EPF_ARGUMENT whole_dispatch_args args) {
    run_whole_dispatch<FORM>(args, receive_half_of<true>(args));
}

template <epf_dtype DTYPE, bool FP8>
EPF_KERNEL exchange_sums(int warp_tokens, EPF_ARGUMENT token_split split,
                         EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_sum sum) {
    run_roles(
        whole_call<ll_combine_send<send_link, DTYPE, true, FP8>,
                   ll_combine_receive<receive_link, DTYPE, true, FP8 ? SENT_AS_FP8 : SENT, true>>{
            &step,
            {{&step}, &step, &sum, warp_tokens},
            {{&step}, &step, &sum, split},
            gridDim.x,
            (unsigned)max(split.blocks, 1)});
}

template <epf_dtype DTYPE>
EPF_KERNEL exchange_results(int, EPF_ARGUMENT token_split split, EPF_ARGUMENT epf_step step,
                            EPF_ARGUMENT epf_sum sum) {
    run_roles(whole_call<ll_results_ready<receive_link>,
                         ll_combine_receive<receive_link, DTYPE, true, IN_PLACE, true>>{
        &step, {{&step}, &step}, {{&step}, &step, &sum, split}, 1, (unsigned)max(split.blocks, 1)});
}

// In the order of result_form.
#define SUMS(dtype)                                                                                \
    {                                                                                              \
        (const void *)exchange_sums<dtype, false>, (const void *)exchange_sums<dtype, true>,       \
            (const void *)exchange_results<dtype>                                                  \
    }

static const struct {
    const void *rows[4], *sums[3][3];
} kernels = {{(const void *)exchange_rows<EPF_FLOAT32>, (const void *)exchange_rows<EPF_FLOAT16>,
              (const void *)exchange_rows<EPF_BFLOAT16>, (const void *)exchange_rows<EPF_BYTE>},
             {SUMS(EPF_FLOAT32), SUMS(EPF_FLOAT16), SUMS(EPF_BFLOAT16)}};
const epf_kernel_list epf_ll_whole_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_ll_dispatch(const epf_step *step, const epf_whole_dispatch *dispatch,
                                epf_stream stream) {
    return launch_whole_dispatch(kernels.rows[epf_payload_form_index(dispatch->sent)], step,
                                 dispatch, NULL, NULL, stream);
}

// The host does not know how many tokens came, so it takes the peers to have as many as this rank.
epf_status epf_cuda_ll_combine(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    const epf_route *route = &step->route;
    int64_t received = route->tokens * epf_min(step->comm.ranks, route->topk);
    whole_grid grid = plan_whole_grid(step, sum->in_place ? 0 : received);
    int warp_tokens = WARP / route->topk;
    token_split split = split_sums(&grid.step, sum);
    const void *arguments[] = {&warp_tokens, &split, &grid.step, sum};
    return epf_launch_cooperative(kernels.sums[epf_form_index(sum->dtype)][form_of(sum)],
                                  &grid.step, grid.rows, send_link::shared_bytes(&step->comm),
                                  arguments, stream);
}
