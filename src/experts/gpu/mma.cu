// The feed-forward products on mma.sync: all formats on GPUs other than Hopper, and MXFP4 on it.
//
// Each product is a persistent kernel, whose blocks take tiles round-robin. A chunk with few rows
// has tiles of 128 matrix rows, so that few experts still occupy every SM. Other chunks have tiles
// of 256 matrix rows, which read each row half as often. No tile splits the inputs.
#include "experts/gpu/activation.cuh"
#include "experts/gpu/mma_math.cuh"

constexpr int FEW_ROWS = 16;
// A tile's sums pass through shared memory as floats [rows, SUMS_PITCH], and its biases follow. The
// padding keeps mma's layout clear of bank conflicts.
constexpr int SUMS_PITCH = WARPS * PANELS * MMA_M + 4,
              BIASES_AT = TILE_ROWS<EPF_WEIGHTS_PLAIN> * SUMS_PITCH;
static_assert((BIASES_AT + SUMS_PITCH) * sizeof(float) <= SHARED_BYTES);

// ---- Tiles ----

// A chunk with more rows than a tile holds is cut into parts of about equal size.
template <epf_weight_format FORMAT>
EPF_DEVICE unsigned count_parts(unsigned rows) {
    return (rows - 1) / TILE_ROWS<FORMAT> + 1;
}

template <epf_weight_format FORMAT>
EPF_DEVICE int count_tiles(const mma_product &product, int rows) {
    int narrow = (product.matrices.outputs - 1) / (WARPS * MMA_M) + 1;
    return rows <= FEW_ROWS ? narrow : (narrow + 1) / 2 * count_parts<FORMAT>(rows);
}

// A chunk's parts take neighbouring tiles, so that they share their weights in L2.
template <epf_weight_format FORMAT>
EPF_DEVICE mma_tile find_tile(const mma_product &product, const epf_chunk &chunk, unsigned index) {
    mma_tile tile = {chunk, chunk.rows <= FEW_ROWS ? 1 : 2, (int)index};
    if (unsigned parts = count_parts<FORMAT>(chunk.rows); parts > 1) {
        // Divisions by constants, whose results can stay in uniform registers.
        static_assert(EPF_CHUNK_ROWS <= 3 * TILE_ROWS<FORMAT>);
        auto divide = [&](unsigned value) { return parts == 2 ? value / 2 : value / 3; };
        tile.index = divide(index);
        int rows = (divide(chunk.rows - 1) / MMA_N + 1) * MMA_N;
        int skipped = (index - tile.index * parts) * rows;
        tile.chunk = {chunk.expert, chunk.first + skipped, min(chunk.rows - skipped, rows),
                      chunk.nth + skipped};
    }
    tile.mine = rows_of_warp(product, tile, uniform_warp_id());
    tile.thread = pinned(threadIdx.x);
    return tile;
}

// ---- A tile's product ----

// Leaves the sums in `shared`, to be read after a barrier.
template <typename Shape>
EPF_DEVICE void multiply_tile(const mma_product &product, const mma_tile &tile, float *shared) {
    const epf_ffn &ffn = product.ffn;
    const epf_matrices &matrices = product.matrices;
    int vectors = product.vectors;
    int64_t stride = (int64_t)vectors * VECTOR_BYTES;
    row_copier<Shape::WEIGHT_PITCH, Shape::WARP_OUTPUTS, WARP> weights(
        tile.thread, tile.thread / WARP * Shape::WARP_OUTPUTS * Shape::WEIGHT_PITCH,
        matrices.weights + tile.mine.first * stride, stride, tile.mine.left, vectors);
    row_copier<Shape::ROW_PITCH, Shape::ROWS, THREADS> rows(
        tile.thread, Shape::ROWS_AT, ffn.input + tile.chunk.first * ffn.input_stride,
        ffn.input_stride, tile.chunk.rows, vectors * (Shape::INPUT_BITS / Shape::WEIGHT_BITS));
    scale_copier<Shape> scales(product, tile);
    lane_places places = find_places<Shape>(tile.thread, vectors);

    tile_sums<Shape> sums = {};
    constexpr int STEP_VECTORS = Shape::WEIGHT_PITCH / VECTOR_BYTES;
    int steps = (vectors - 1u) / STEP_VECTORS + 1;
    uint32_t first_stage = shared_address(shared), stage = first_stage;
#pragma unroll 1
    for (int step = 1 - Shape::STAGES; step < steps; step++) {
        // Orders all threads' copies for this step before its reads. Also orders the last step's
        // reads, or those of the last tile's sums, before the copies that overwrite them.
        wait_for_copies<Shape::STAGES - 2>();
        __syncthreads();
        if (int ahead = step + Shape::STAGES - 1; ahead < steps) {
            weights.copy_step(stage, Shape::FORMAT != EPF_WEIGHTS_PLAIN);
            rows.copy_step(stage, false);
            scales.copy_step(stage, ahead);
        }
        commit_copies();
        stage += Shape::STAGE_BYTES;
        if (stage == first_stage + Shape::STAGES * Shape::STAGE_BYTES)
            stage = first_stage;
        if (step >= 0 && tile.mine.left > 0)
            multiply_stage<Shape>(sums, stage, places, tile.chunk.rows,
                                  vectors - step * STEP_VECTORS);
    }

    __syncthreads(); // orders the last step's reads before the sums that overwrite its stage
    unsigned thread = pinned(threadIdx.x), lane = thread % WARP, warp = thread / WARP;
    shared += lane % 4 * 2 * SUMS_PITCH + warp * Shape::WARP_OUTPUTS + lane / 4;
#pragma unroll
    for (int m = 0; m < Shape::M_TILES; m++) {
#pragma unroll
        for (int n = 0; n < Shape::N_TILES; n++) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                shared[(n * MMA_N + i % 2) * SUMS_PITCH + m * MMA_M + i / 2 * 8] = sums[m][n][i];
        }
    }
}

// Adds the biases, activates and stores. Each thread takes two neighbouring results of some rows.
EPF_DEVICE void store_tile(const mma_product &product, const mma_tile &tile, const float *shared) {
    const epf_ffn &ffn = product.ffn;
    bool gated = product.activates && ffn.gated, alternates = gated && !product.in_halves;
    // The tile has `width` results in each row, and 2^`shift` threads share a row.
    static_assert(WARPS * MMA_M == 2 << 6);
    int shift = 6 + (tile.m_tiles - 1) - gated, width = 2 << shift;
    unsigned thread = pinned(threadIdx.x);
    int column = 2 * thread & (width - 1), result = tile.index * width + column;
    if (result >= product.matrices.outputs >> gated)
        return;

    // The sums of result i are at `gate` + i * `next` and `up` + i * `next`.
    int next = alternates ? 2 : 1, gate = column * next;
    int up = gate + (alternates ? 1 : gated ? width : 0);
    const float *biases = shared + BIASES_AT;
    for (int row = thread >> shift; row < tile.chunk.rows; row += THREADS >> shift) {
        auto sum = [&](int at) { return __fadd_rn(shared[row * SUMS_PITCH + at], biases[at]); };
        float values[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            values[i] = sum(up + i * next);
            if (gated)
                values[i] = gated_activation(ffn.gating, sum(gate + i * next), values[i]);
            else if (product.activates)
                values[i] = squared_relu(values[i]);
        }
        char *results = ffn.output + (tile.chunk.first + row) * ffn.output_stride;
        ((uint32_t *)results)[result / 2] = ffn.dtype == EPF_BFLOAT16
                                                ? pack_bf16(values[0], values[1])
                                                : pack_fp16(values[0], values[1]);
    }
}

template <epf_weight_format FORMAT, bool BF16>
EPF_DEVICE void run_tile(const mma_product &product, const mma_tile &tile, float *shared) {
    // Loaded first and used last, so that nothing waits for it.
    int warp_outputs = tile.m_tiles * MMA_M;
    uint32_t bias = 0;
    if (product.matrices.bias && lane_id() < min(warp_outputs, tile.mine.left))
        bias = ((const uint16_t *)product.matrices.bias)[tile.mine.first + lane_id()];

    if (tile.chunk.rows <= MMA_N)
        multiply_tile<tile_shape<FORMAT, BF16, 1, 1>>(product, tile, shared);
    else if (tile.m_tiles == 1)
        multiply_tile<tile_shape<FORMAT, BF16, 1, FEW_ROWS / MMA_N>>(product, tile, shared);
    else
        multiply_tile<tile_shape<FORMAT, BF16, 2, TILE_ROWS<FORMAT> / MMA_N>>(product, tile,
                                                                              shared);

    if (lane_id() < warp_outputs)
        shared[BIASES_AT + warp_id() * warp_outputs + lane_id()] =
            product.ffn.dtype == EPF_BFLOAT16 ? epf_bits_float(bias << 16) : unpack_fp16(bias).x;
    __syncthreads(); // orders the writes of sums and biases before their reads
    store_tile(product, tile, shared);
}

// With two blocks on an SM, one streams while the other changes tiles. That takes the shared memory
// of Hopper or sm_100, and more registers than are left where partial sums are scaled.
constexpr __host__ __device__ int blocks_per_sm(epf_weight_format format, bool bf16, bool roomy) {
    return roomy && (format == EPF_WEIGHTS_PLAIN || (format == EPF_WEIGHTS_MXFP4 && bf16)) ? 2 : 1;
}

#if __CUDA_ARCH__ / 100 == 9 || __CUDA_ARCH__ / 100 == 10
#define ROOMY true
#else
#define ROOMY false
#endif

template <epf_weight_format FORMAT, bool BF16>
static __global__ void __launch_bounds__(THREADS, blocks_per_sm(FORMAT, BF16, ROOMY))
    mma_kernel(const __grid_constant__ mma_product product, const epf_ffn_plan plan) {
    extern __shared__ __align__(128) float shared_stages[];
    grid_dependency_wait();
    // Every warp numbers the tiles of the 32 chunks from `first`, and `next` counts from there. It
    // does so anew for each tile, which leaves more registers for the product.
    for (int first = 0, next = blockIdx.x, chunks; first < (chunks = *plan.chunk_count);) {
        int mine = first + lane_id();
        int tiles = mine < chunks ? count_tiles<FORMAT>(product, plan.chunks[mine].rows) : 0;
        int end = warp_inclusive_sum(tiles), owner = lowest_lane(warp_ballot(next < end));
        if (owner < 0) {
            first += WARP;
            next -= warp_shuffle(end, WARP - 1);
            continue;
        }
        int index = next - warp_shuffle(end - tiles, owner);
        run_tile<FORMAT, BF16>(
            product, find_tile<FORMAT>(product, plan.chunks[first + owner], index), shared_stages);
        next += gridDim.x;
    }
}

// ---- Host ----

// By format, then fp16 and bf16.
static void (*const KERNELS[][2])(mma_product, epf_ffn_plan) = {
    {mma_kernel<EPF_WEIGHTS_PLAIN, false>, mma_kernel<EPF_WEIGHTS_PLAIN, true>},
    {mma_kernel<EPF_WEIGHTS_FP8_BLOCK, false>, mma_kernel<EPF_WEIGHTS_FP8_BLOCK, false>},
    {mma_kernel<EPF_WEIGHTS_MXFP4, false>, mma_kernel<EPF_WEIGHTS_MXFP4, true>},
};
const epf_kernel_list epf_ffn_mma_kernels = EPF_KERNEL_LIST(KERNELS);

epf_status epf_ffn_mma(const epf_ffn *ffn, const epf_ffn_plan *plan, epf_stream stream) {
    int sms = 0, shared_bytes = 0;
    EPF_TRY(epf_gpu_get_attribute(EPF_GPU_SMS, &sms));
    EPF_TRY(epf_gpu_get_attribute(EPF_GPU_SHARED_BYTES, &shared_bytes));
    bool bf16 = ffn->dtype == EPF_BFLOAT16, fp8 = ffn->format == EPF_WEIGHTS_FP8_BLOCK;
    epf_launch_config config = {};
    // Two blocks for each of fewer than all SMs would spread over more of them.
    config.blocks = ffn->sms;
    if (ffn->sms >= sms)
        config.blocks = sms * blocks_per_sm(ffn->format, bf16, shared_bytes > 2 * SHARED_BYTES);
    config.threads = THREADS;
    config.shared_bytes = SHARED_BYTES;
    config.pdl = plan->pdl;
    auto kernel = KERNELS[ffn->format][bf16];
    int per_vector = VECTOR_BYTES * 8 / weight_bits(ffn->format);

    mma_product first = {*ffn, ffn->gate_up, ffn->hidden / per_vector, true,
                         ffn->gated && !ffn->interleaved};
    first.ffn.output = fp8 ? plan->wide_hidden : plan->hidden;
    first.ffn.output_stride = (int64_t)ffn->intermediate * epf_dtype_bytes(ffn->dtype);
    EPF_TRY(launch_kernel("the experts' first product", kernel, config, stream, first, *plan));

    mma_product second = {*ffn, ffn->down, ffn->intermediate / per_vector, false, false};
    second.ffn.input = plan->hidden;
    second.ffn.input_stride = fp8 ? ffn->intermediate : first.ffn.output_stride;
    if (fp8) {
        EPF_TRY(epf_ffn_quantize(ffn, plan, plan->wide_hidden, first.ffn.output_stride,
                                 ffn->intermediate, plan->hidden, plan->hidden_scales, stream));
        second.ffn.input_scales = plan->hidden_scales;
        second.ffn.scale_row_stride = 1;
        second.ffn.scale_column_stride = ffn->rows;
        second.ffn.scale_expert_stride = 0;
    }
    return launch_kernel("the experts' second product", kernel, config, stream, second, *plan);
}
