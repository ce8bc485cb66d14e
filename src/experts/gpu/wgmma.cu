// The feed-forward on Hopper: both products in one persistent kernel, so that the stream of weights
// does not stop between them. wgmma_pipeline.cuh describes its tiles.
#include "experts/gpu/wgmma_loads.cuh"
#include "experts/gpu/wgmma_math.cuh"

constexpr int MATH_WARPS = MATH_THREADS / WARP;
constexpr int MATH_REGISTERS = 232, LOAD_REGISTERS = 40;

// A kernel that starts early, to take the results as they come, thus finds the plan complete.
EPF_DEVICE void await_rows(const epf_ffn_plan *plan) {
    grid_dependency_wait();
    if (plan->reports_results)
        launch_dependents();
}

template <epf_dtype DTYPE, bool FP8>
static __global__ __launch_bounds__(BLOCK_THREADS,
                                    1) void feed_forward(const __grid_constant__ wgmma_args args) {
    pipeline *shared = shared_pipeline();
    if (threadIdx.x < STAGES) {
        // An arrival for each loading warp's boxes, and one for each lane's scales.
        mbarrier_init(&shared->full[threadIdx.x], FP8 ? 2 + WARP : 2);
        mbarrier_init(&shared->empty[threadIdx.x], MATH_WARPS);
    }
    if (threadIdx.x < TILE_SLOTS)
        mbarrier_init(&shared->announced[threadIdx.x]);
    if (threadIdx.x == MATH_THREADS)
        for (const product &each : args.products)
            prefetch_tensor_map(&each.weights), prefetch_tensor_map(&each.rows);
    tma_fence();
    __syncthreads(); // The mbarriers are ready.

    int warp = uniform_warp_id();
    if (warp < MATH_WARPS) {
        take_registers<MATH_REGISTERS>();
        await_rows(&args.plan);
        run_tiles<DTYPE, FP8>(&args);
    } else {
        give_up_registers<LOAD_REGISTERS>();
        await_rows(&args.plan);
        if (warp == MATH_WARPS)
            load_weights(&args);
        else if (warp == MATH_WARPS + 1)
            load_rows<FP8>(&args);
    }
}

static const void *const kernels[2][2] = {
    {(const void *)feed_forward<EPF_FLOAT16, false>, (const void *)feed_forward<EPF_FLOAT16, true>},
    {(const void *)feed_forward<EPF_BFLOAT16, false>,
     (const void *)feed_forward<EPF_BFLOAT16, true>}};
const epf_kernel_list epf_ffn_wgmma_kernels = EPF_KERNEL_LIST(kernels);

// Fills in all of `of` but its results.
static epf_status describe_product(const epf_ffn *ffn, const epf_matrices *matrices, bool gated,
                                   const char *rows, int64_t stride, product *of) {
    int halves = gated ? 2 : 1, box_outputs = TILE_OUTPUTS / halves;
    int64_t bytes = (ffn->format == EPF_WEIGHTS_FP8_BLOCK ? 1 : 2) * (int64_t)matrices->inputs;
    of->matrices = *matrices;
    of->gated = gated;
    of->width = matrices->outputs / halves;
    of->tiles = epf_count_tiles(matrices);
    of->stages = (int32_t)epf_div_up(bytes, STAGE_BYTES);
    bool alternate = gated && ffn->interleaved;
    epf_tensor_shape weights = {{bytes, of->width, halves, ffn->experts},
                                {1, alternate ? 2 * bytes : bytes,
                                 alternate ? bytes : of->width * bytes, matrices->outputs * bytes},
                                {STAGE_BYTES, box_outputs, halves, 1},
                                4};
    epf_tensor_shape chunks = {{bytes, ffn->rows}, {1, stride}, {STAGE_BYTES, BOX_ROWS}, 2};
    EPF_TRY(epf_gpu_map_tensor(matrices->weights, &weights, &of->weights));
    return epf_gpu_map_tensor(rows, &chunks, &of->rows);
}

epf_status epf_ffn_wgmma(const epf_ffn *ffn, const epf_ffn_plan *plan, epf_stream stream) {
    bool fp8 = ffn->format == EPF_WEIGHTS_FP8_BLOCK;
    int64_t hidden_stride = (fp8 ? 1 : 2) * (int64_t)ffn->intermediate;
    wgmma_args args = {{}, *ffn, *plan};
    product *first = &args.products[0], *second = &args.products[1];
    EPF_TRY(describe_product(ffn, &ffn->gate_up, ffn->gated, ffn->input, ffn->input_stride, first));
    EPF_TRY(describe_product(ffn, &ffn->down, false, plan->hidden, hidden_stride, second));
    first->results = plan->hidden, first->results_stride = hidden_stride;
    second->results = ffn->output, second->results_stride = ffn->output_stride;
    epf_launch_config config = {ffn->sms, BLOCK_THREADS, sizeof(pipeline)};
    config.pdl = plan->pdl;
    const void *arguments[] = {&args};
    return epf_gpu_launch("the experts' products", kernels[ffn->dtype == EPF_BFLOAT16][fp8], config,
                          arguments, stream);
}
