// The kernels that come before the products: listing the chunks, and quantising their rows.
#include "experts/gpu/list.cuh"
#include "experts/gpu/quantize.cuh"

constexpr int LIST_THREADS = 256, QUANTIZE_THREADS = 1024;

// One block. All of it loads the ranges, so that the listing warp waits for memory only once.
static __global__ void list_rows(const __grid_constant__ epf_ffn ffn,
                                 const __grid_constant__ epf_ffn_plan plan) {
    extern __shared__ epf_row_range ranges[];
    launch_dependents();
    grid_dependency_wait();
    for (int expert = threadIdx.x; expert < ffn.experts; expert += LIST_THREADS)
        ranges[expert] = epf_expert_rows(&ffn, expert);
    __syncthreads(); // The ranges are written.
    if (warp_id() == 0)
        list_chunks(plan, ffn.experts, [&](int expert) { return ranges[expert]; });
}

struct quantize_args {
    const char *input;
    int64_t stride;
    char *codes;
    float *scales;
    int32_t rows, width;
};

// A warp takes a row at a time, with a few pairs of blocks in flight.
template <epf_dtype DTYPE>
static __global__ __launch_bounds__(QUANTIZE_THREADS, 1) void quantize_rows(
    const __grid_constant__ quantize_args args, const __grid_constant__ epf_ffn_plan plan) {
    constexpr int IN_FLIGHT = 4, WARP_VALUES = WARP * LANE_VALUES;
    grid_dependency_wait();
    int64_t items = (int64_t)*plan.chunk_count * EPF_CHUNK_ROWS;
    for (int64_t item = warp_id() * gridDim.x + blockIdx.x; item < items;
         item += gridDim.x * QUANTIZE_THREADS / WARP) {
        epf_chunk chunk = plan.chunks[item / EPF_CHUNK_ROWS];
        int64_t row = chunk.first + item % EPF_CHUNK_ROWS;
        for (int first = 0; row < chunk.first + chunk.rows && first < args.width;
             first += IN_FLIGHT * WARP_VALUES) {
            const uint4 *from = (const uint4 *)(args.input + row * args.stride);
            int column = first + lane_id() * LANE_VALUES;
            uint4 loaded[IN_FLIGHT];
#pragma unroll
            for (int at = 0; at < IN_FLIGHT; at++)
                loaded[at] = column + at * WARP_VALUES < args.width
                                 ? from[column / LANE_VALUES + at * WARP]
                                 : uint4{};
#pragma unroll
            for (int at = 0; at < IN_FLIGHT; at++, column += WARP_VALUES) {
                quantized_values result = quantize_values<DTYPE>(loaded[at]);
                if (column < args.width)
                    *(uint2 *)(args.codes + row * args.width + column) = result.codes;
                if (column < args.width && column % EPF_FP8_BLOCK == 0)
                    args.scales[(int64_t)(column / EPF_FP8_BLOCK) * args.rows + row] = result.scale;
            }
        }
    }
}

static const void *const kernels[] = {(const void *)list_rows,
                                      (const void *)quantize_rows<EPF_FLOAT16>,
                                      (const void *)quantize_rows<EPF_BFLOAT16>};
const epf_kernel_list epf_ffn_plan_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_ffn_list_chunks(const epf_ffn *ffn, const epf_ffn_plan *plan, epf_stream stream) {
    epf_launch_config config = {1, LIST_THREADS, ffn->experts * (int)sizeof(epf_row_range)};
    config.pdl = plan->pdl;
    return launch_kernel("the list of the experts' rows", list_rows, config, stream, *ffn, *plan);
}

epf_status epf_ffn_quantize(const epf_ffn *ffn, const epf_ffn_plan *plan, const char *input,
                            int64_t stride, int32_t width, char *codes, float *scales,
                            epf_stream stream) {
    epf_launch_config config = {ffn->sms, QUANTIZE_THREADS};
    config.pdl = plan->pdl;
    return launch_kernel(
        "the quantisation of the experts' rows",
        ffn->dtype == EPF_FLOAT16 ? quantize_rows<EPF_FLOAT16> : quantize_rows<EPF_BFLOAT16>,
        config, stream, quantize_args{input, stride, codes, scales, ffn->rows, width}, *plan);
}
