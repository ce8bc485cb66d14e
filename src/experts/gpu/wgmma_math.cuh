// The Hopper kernel's two math warpgroups. Each has 64 rows of both halves of a tile's weights, so
// a thread holds the gate and up of the same outputs.
//
// N is the chunk's rows, rounded up. It changes neither the order of a sum nor any rounding.
#ifndef EPF_EXPERTS_GPU_WGMMA_MATH_CUH
#define EPF_EXPERTS_GPU_WGMMA_MATH_CUH

#include "experts/gpu/activation.cuh"
#include "experts/gpu/quantize.cuh"
#include "experts/gpu/wgmma_pipeline.cuh"

// `own` describes the warpgroup's weights in the first stage and half.
template <epf_dtype OPERAND, int SUMS>
EPF_DEVICE void multiply_stage(float (&sums)[SUMS], uint64_t own, int slot, int half, bool adds) {
    pipeline *shared = shared_pipeline();
    uint64_t weights = own + (slot * TILE_OUTPUTS + half * HALF_OUTPUTS) * (STAGE_BYTES / 16);
    uint64_t rows = matrix_descriptor(shared->rows[slot]);
#pragma unroll
    for (int k = 0; k < STAGE_BYTES; k += WGMMA_BYTES)
        wgmma<OPERAND>(sums, weights + k / 16, rows + k / 16, adds || k > 0);
}

// A stage of FP8 values is one block, with a scale for each row and one for each half.
template <int SUMS>
EPF_DEVICE void add_scaled(float (&sums)[SUMS], float (&block)[SUMS], int slot, int half) {
    pipeline *shared = shared_pipeline();
    const float2 *row_scales = (const float2 *)shared->row_scales[slot] + lane_id() % 4;
    float weight_scale = shared->weight_scales[slot][half];
    pin_sums(block);
#pragma unroll
    for (int at = 0; at < SUMS; at += 4) {
        float2 scales = row_scales[at];
        float even = __fmul_rn(scales.x, weight_scale), odd = __fmul_rn(scales.y, weight_scale);
#pragma unroll
        for (int nth = 0; nth < 4; nth++)
            sums[at + nth] = fmaf(block[at + nth], nth % 2 ? odd : even, sums[at + nth]);
    }
}

// While one warpgroup waits or scales, the other keeps the tensor cores busy.
template <epf_dtype DTYPE, bool FP8, int SUMS>
EPF_DEVICE void multiply_tile(float (&sums)[2][SUMS], int stages, ring_cursor<STAGES> *stage) {
    // Both halves' blocks are multiplied at once, if there are registers for them.
    constexpr int AT_ONCE = SUMS <= 32 ? 2 : 1;
    pipeline *shared = shared_pipeline();
    uint64_t own =
        matrix_descriptor(shared->weights[0] + uniform_warp_id() / 4 * WGMMA_ROWS * STAGE_BYTES);
    float blocks[AT_ONCE][SUMS];
#pragma unroll
    for (int at = 0; at < SUMS; at++)
        sums[0][at] = sums[1][at] = 0.0f;
#pragma unroll 1
    for (int k = 0; k < stages; k++, stage->advance()) {
        mbarrier_wait(&shared->full[stage->slot], stage->parity);
        if constexpr (FP8) {
#pragma unroll
            for (int half = 0; half < 2; half += AT_ONCE) {
                wgmma_begin();
#pragma unroll
                for (int at = 0; at < AT_ONCE; at++)
                    multiply_stage<EPF_BYTE>(blocks[at], own, stage->slot, half + at, false);
                wgmma_end();
#pragma unroll
                for (int at = 0; at < AT_ONCE; at++) {
                    add_scaled(sums[half + at], blocks[at], stage->slot, half + at);
                    pin_sums(sums[half + at]);
                }
            }
        } else {
            pin_sums(sums[0]), pin_sums(sums[1]);
            wgmma_begin();
            multiply_stage<DTYPE>(sums[0], own, stage->slot, 0, true);
            multiply_stage<DTYPE>(sums[1], own, stage->slot, 1, true);
            wgmma_end();
            pin_sums(sums[0]), pin_sums(sums[1]);
        }
        warp_sync();
        if (lane_id() == 0)
            mbarrier_arrive(&shared->empty[stage->slot]);
    }
}

// Of the thread's two outputs in one half.
template <epf_dtype DTYPE>
EPF_DEVICE float2 load_bias(const wgmma_args *args, const tile &work, int half) {
    const product *of = &args->products[work.product];
    const uint16_t *bias =
        (const uint16_t *)of->matrices.bias + (int64_t)work.chunk.expert * of->matrices.outputs;
    int column = first_column(of, work, half) + warp_id() * 16 + lane_id() / 4;
    uint4 pair = {};
#pragma unroll
    for (int nth = 0; nth < 2; nth++, column += 8)
        if (column < of->width)
            pair.x |= (uint32_t)bias[matrix_row(of, args->ffn.interleaved, half, column)]
                      << 16 * nth;
    float values[LANE_VALUES];
    unpack<DTYPE>(pair, values);
    return {values[0], values[1]};
}

// A thread's rounded results for each half, and each 16 rows. With a gate, only the first half.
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
    float2 biases[2] = {};
    if (of->matrices.bias)
        biases[0] = load_bias<DTYPE>(args, work, 0), biases[1] = load_bias<DTYPE>(args, work, 1);
    auto sum = [&](int half, int at) {
        return __fadd_rn(sums[half][at], at / 2 % 2 ? biases[half].y : biases[half].x);
    };
    if (of->gated) {
        round_results<DTYPE, N / 2>(results->fragments[0], [&](int at) {
            return gated_activation(args->ffn.gating, sum(0, at), sum(1, at));
        });
    } else if (work.product == 0) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            round_results<DTYPE, N / 2>(results->fragments[half],
                                        [&](int at) { return squared_relu(sum(half, at)); });
    } else {
#pragma unroll
        for (int half = 0; half < 2; half++)
            round_results<DTYPE, N / 2>(results->fragments[half],
                                        [&](int at) { return sum(half, at); });
    }
}

// A row's vectors are permuted by its low bits, so that 8 rows' same vector lie in different banks.
EPF_DEVICE uint4 *result_vector(int row, int vector) {
    return &shared_pipeline()->results[row][vector ^ row % 8];
}

EPF_DEVICE void stage_results(const uint4 *fragments, int rows) {
    uint4 *place =
        result_vector(lane_id() / 16 * 8 + lane_id() % 8, 2 * warp_id() + lane_id() / 8 % 2);
    partial_barrier<MATH_THREADS>(); // The earlier results have been read.
#pragma unroll
    for (int row = 0; row < EPF_CHUNK_ROWS; row += 16)
        if (row < rows)
            store_transposed(place + row * (HALF_OUTPUTS / 8), fragments[row / 16]);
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
        tile_results results;
        if (rows <= 16)
            compute_tile<DTYPE, FP8, 16>(args, work, &stage, &results);
        else if (rows <= 32)
            compute_tile<DTYPE, FP8, 32>(args, work, &stage, &results);
        else if (rows <= 64)
            compute_tile<DTYPE, FP8, 64>(args, work, &stage, &results);
        else if (rows <= 96)
            compute_tile<DTYPE, FP8, 96>(args, work, &stage, &results);
        else
            compute_tile<DTYPE, FP8, EPF_CHUNK_ROWS>(args, work, &stage, &results);
        stage_results(results.fragments[0], rows);
        store_results<DTYPE, FP8>(args, work, 0);
        if (!args->products[work.product].gated) {
            stage_results(results.fragments[1], rows);
            store_results<DTYPE, FP8>(args, work, 1);
        }
        if (work.product == 1)
            continue;
        partial_barrier<MATH_THREADS>(); // The hidden rows are stored, so their count may follow.
        if (threadIdx.x == 0)
            add_release(&args->plan.tiles_done[work.chunk_index], 1);
    }
}

#endif
