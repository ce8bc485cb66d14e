// The Hopper kernel's two math warpgroups. A thread holds the gate and up of the same outputs.
//
// In a partial chunk the weights are wgmma's 64-row operand, and each warpgroup takes 64 outputs of
// each half. The chunk then costs only N columns: its rows, rounded up. In a FULL one the operands
// change places, and each warpgroup takes 64 of the chunk's rows, so a thread needs only two rows'
// FP8 scales. Neither form, nor N, changes the order of a sum or any rounding.
#ifndef EPF_EXPERTS_GPU_WGMMA_MATH_CUH
#define EPF_EXPERTS_GPU_WGMMA_MATH_CUH

#include "experts/gpu/activation.cuh"
#include "experts/gpu/quantize.cuh"
#include "experts/gpu/wgmma_pipeline.cuh"

constexpr int FULL = EPF_CHUNK_ROWS;

// `own` is the offset of the warpgroup's 64 rows, in a descriptor's units.
template <epf_dtype OPERAND, int SUMS>
EPF_DEVICE void multiply_stage(float (&sums)[SUMS], int own, int slot, int half, bool adds) {
    pipeline *shared = shared_pipeline();
    uint64_t weights = matrix_descriptor(shared->weights[slot] + half * HALF_OUTPUTS * STAGE_BYTES);
    uint64_t rows = matrix_descriptor(shared->rows[slot]);
    uint64_t a = (2 * SUMS == FULL ? rows : weights) + own, b = 2 * SUMS == FULL ? weights : rows;
#pragma unroll
    for (int k = 0; k < STAGE_BYTES; k += WGMMA_BYTES)
        wgmma<OPERAND>(sums, a + k / 16, b + k / 16, adds || k > 0);
}

// A stage of FP8 values is one block, with a scale for each row and one for each half. `own_scales`
// are those of the thread's two rows in a full chunk.
template <int SUMS>
EPF_DEVICE void add_scaled(float (&sums)[SUMS], float (&block)[SUMS], int slot, float weight_scale,
                           float2 own_scales) {
    const float2 *row_scales = (const float2 *)shared_pipeline()->row_scales[slot] + lane_id() % 4;
    pin_sums(block);
#pragma unroll
    for (int at = 0; at < SUMS; at += 4) {
        float2 scales = 2 * SUMS == FULL ? own_scales : row_scales[at];
        float first = __fmul_rn(scales.x, weight_scale), second = __fmul_rn(scales.y, weight_scale);
#pragma unroll
        for (int nth = 0; nth < 4; nth++)
            sums[at + nth] = fmaf(
                block[at + nth], nth & (2 * SUMS == FULL ? 2 : 1) ? second : first, sums[at + nth]);
    }
    pin_sums(sums);
}

EPF_DEVICE void release_stage(int slot) {
    warp_sync();
    if (lane_id() == 0)
        mbarrier_arrive(&shared_pipeline()->empty[slot]);
}

// While one warpgroup waits or scales, the other keeps the tensor cores busy.
template <epf_dtype DTYPE, bool FP8, int SUMS>
EPF_DEVICE void multiply_tile(float (&sums)[2][SUMS], int stages, ring_cursor<STAGES> *stage) {
    // Both halves' blocks are multiplied at once, if there are registers for them.
    constexpr int AT_ONCE = SUMS <= 32 ? 2 : 1;
    pipeline *shared = shared_pipeline();
    int own = uniform_warp_id() / 4 * WGMMA_ROWS * STAGE_BYTES / 16;
    float blocks[AT_ONCE][SUMS];
#pragma unroll
    for (int at = 0; at < SUMS; at++)
        sums[0][at] = sums[1][at] = 0.0f;
#pragma unroll 1
    for (int k = 0; k < stages; k++, stage->advance()) {
        mbarrier_wait(&shared->full[stage->slot], stage->parity);
        if constexpr (FP8) {
            const float *own_rows =
                shared->row_scales[stage->slot] + warp_id() * 16 + lane_id() / 4;
            float2 own_scales = {own_rows[0], own_rows[8]};
            float2 weight_scales = *(const float2 *)shared->weight_scales[stage->slot];
#pragma unroll
            for (int half = 0; half < 2; half += AT_ONCE) {
                wgmma_begin();
#pragma unroll
                for (int at = 0; at < AT_ONCE; at++)
                    multiply_stage<EPF_BYTE>(blocks[at], own, stage->slot, half + at, false);
                wgmma_end();
                if (2 * SUMS == FULL && half == 1)
                    release_stage(stage->slot);
#pragma unroll
                for (int at = 0; at < AT_ONCE; at++)
                    add_scaled(sums[half + at], blocks[at], stage->slot,
                               half + at ? weight_scales.y : weight_scales.x, own_scales);
            }
        } else {
            pin_sums(sums[0]), pin_sums(sums[1]);
            wgmma_begin();
            multiply_stage<DTYPE>(sums[0], own, stage->slot, 0, true);
            multiply_stage<DTYPE>(sums[1], own, stage->slot, 1, true);
            wgmma_end();
            pin_sums(sums[0]), pin_sums(sums[1]);
        }
        if (!FP8 || 2 * SUMS != FULL)
            release_stage(stage->slot);
    }
}

template <epf_dtype DTYPE, int SUMS>
EPF_DEVICE void add_bias(float (&sums)[SUMS], const wgmma_args *args, const tile &work, int half) {
    const product *of = &args->products[work.product];
    const uint16_t *bias =
        (const uint16_t *)of->matrices.bias + (int64_t)work.chunk.expert * of->matrices.outputs;
    int first = first_column(of, work, half) +
                (2 * SUMS == FULL ? lane_id() % 4 * 2 : warp_id() * 16 + lane_id() / 4);
#pragma unroll
    for (int at = 0; at < SUMS; at++) {
        int column = first + (2 * SUMS == FULL ? at / 4 * 8 + at % 2 : at / 2 % 2 * 8);
        float values[LANE_VALUES];
        unpack<DTYPE>(
            {__ldg(bias + matrix_row(of, args->ffn.interleaved, half, min(column, of->width - 1)))},
            values);
        sums[at] = __fadd_rn(sums[at], values[0]);
    }
}

// A thread's rounded results for each half, and each 16 of wgmma's columns. With a gate, only the
// first half.
struct tile_results {
    uint4 fragments[2][EPF_CHUNK_ROWS / 16];
};

template <epf_dtype DTYPE, int SUMS, typename VALUE>
EPF_DEVICE void round_results(uint4 *fragments, VALUE value) {
#pragma unroll
    for (int first = 0; first < SUMS; first += 8) {
        float values[8];
#pragma unroll
        for (int at = 0; at < 8; at++)
            values[at] = value(first + at);
        fragments[first / 8] = pack<DTYPE>(values);
    }
}

template <epf_dtype DTYPE, bool FP8, int N>
EPF_DEVICE void compute_tile(const wgmma_args *args, const tile &work, ring_cursor<STAGES> *stage,
                             tile_results *results) {
    const product *of = &args->products[work.product];
    float sums[2][N / 2];
    multiply_tile<DTYPE, FP8>(sums, of->stages, stage);
    if (of->matrices.bias) {
        add_bias<DTYPE>(sums[0], args, work, 0);
        add_bias<DTYPE>(sums[1], args, work, 1);
    }
    if (of->gated) {
        round_results<DTYPE, N / 2>(results->fragments[0], [&](int at) {
            return gated_activation(args->ffn.gating, sums[0][at], sums[1][at]);
        });
    } else if (work.product == 0) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            round_results<DTYPE, N / 2>(results->fragments[half],
                                        [&](int at) { return squared_relu(sums[half][at]); });
    } else {
#pragma unroll
        for (int half = 0; half < 2; half++)
            round_results<DTYPE, N / 2>(results->fragments[half],
                                        [&](int at) { return sums[half][at]; });
    }
}

// A row's vectors are permuted by its low bits, so that 8 rows' same vector lie in different banks.
EPF_DEVICE uint4 *result_vector(int row, int vector) {
    return &shared_pipeline()->results[row][vector ^ row % 8];
}

EPF_DEVICE void stage_results(const uint4 *fragments, int rows, bool full) {
    int eight = lane_id() / 8 % 2, sixteen = lane_id() / 16;
    partial_barrier<MATH_THREADS>(); // The earlier results have been read.
    if (full) {
#pragma unroll
        for (int at = 0; at < FULL / 16; at++)
            store_fragments<false>(
                result_vector(warp_id() * 16 + eight * 8 + lane_id() % 8, 2 * at + sixteen),
                fragments[at]);
    } else {
        uint4 *place = result_vector(sixteen * 8 + lane_id() % 8, 2 * warp_id() + eight);
#pragma unroll
        for (int row = 0; row < FULL - 32; row += 16)
            if (row < rows)
                store_fragments<true>(place + row * (HALF_OUTPUTS / 8), fragments[row / 16]);
    }
    partial_barrier<MATH_THREADS>(); // These are staged.
}

// Half a warp takes a row's 128 staged results, which for FP8 are one block of the hidden row.
template <epf_dtype DTYPE, bool FP8>
EPF_DEVICE void store_results(const wgmma_args *args, const tile &work, int half) {
    constexpr int PASS_ROWS = MATH_THREADS / BLOCK_LANES;
    const product *of = &args->products[work.product];
    int vector = threadIdx.x % BLOCK_LANES, row = threadIdx.x / BLOCK_LANES;
    int column = first_column(of, work, half) + vector * LANE_VALUES;
    int rows = column < of->width ? work.chunk.rows : 0;
    char *to = of->results + (work.chunk.first + row) * of->results_stride;
    int64_t stride = PASS_ROWS * of->results_stride;
    if (FP8 && work.product == 0) {
        float *scales = args->plan.hidden_scales +
                        (int64_t)(column / EPF_FP8_BLOCK) * args->ffn.rows + work.chunk.first;
#pragma unroll 2
        for (int first = 0; first < work.chunk.rows;
             first += PASS_ROWS, row += PASS_ROWS, to += stride) {
            quantized_values result = quantize_values<DTYPE>(*result_vector(row, vector));
            if (row < rows)
                *(uint2 *)(to + column) = result.codes;
            if (row < rows && vector == 0)
                scales[row] = result.scale;
        }
        return;
    }
#pragma unroll 4
    for (; row < rows; row += PASS_ROWS, to += stride)
        *(uint4 *)(to + 2 * column) = *result_vector(row, vector);
}

template <epf_dtype DTYPE, bool FP8>
EPF_DEVICE void run_tiles(const wgmma_args *args) {
    ring_cursor<STAGES> stage = {};
    ring_cursor<TILE_SLOTS> next = {};
    for (tile work = await_tile(&next); work.product >= 0; work = await_tile(&next)) {
        int rows = warp_shuffle(work.chunk.rows, 0);
        // Reading the FP8 scales of 96 columns takes longer than multiplying a full chunk.
        bool full = rows > (FP8 ? 64 : 96);
        tile_results results;
        if (rows <= 16)
            compute_tile<DTYPE, FP8, 16>(args, work, &stage, &results);
        else if (rows <= 32)
            compute_tile<DTYPE, FP8, 32>(args, work, &stage, &results);
        else if (rows <= 64)
            compute_tile<DTYPE, FP8, 64>(args, work, &stage, &results);
        else if (!full)
            compute_tile<DTYPE, FP8, 96>(args, work, &stage, &results);
        else
            compute_tile<DTYPE, FP8, FULL>(args, work, &stage, &results);
        stage_results(results.fragments[0], rows, full);
        store_results<DTYPE, FP8>(args, work, 0);
        if (!args->products[work.product].gated) {
            stage_results(results.fragments[1], rows, full);
            store_results<DTYPE, FP8>(args, work, 1);
        }
        if (work.product == 1 && !args->plan.reports_results)
            continue;
        partial_barrier<MATH_THREADS>(); // The tile is stored, so its count may follow.
        if (threadIdx.x == 0)
            add_release(&args->plan.tiles_done[work.chunk_index], 1);
    }
}

#endif
