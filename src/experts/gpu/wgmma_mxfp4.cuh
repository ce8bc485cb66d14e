// MXFP4 weights in the Hopper kernel, which has no instruction for them: the math warps widen them
// to bf16 in registers. That takes two thirds of all the instructions that an SM can issue while it
// reads them, so two spare warps do whatever can be done once for the whole block.
#ifndef EPF_EXPERTS_GPU_WGMMA_MXFP4_CUH
#define EPF_EXPERTS_GPU_WGMMA_MXFP4_CUH

#include "experts/gpu/mxfp4.cuh"
#include "experts/gpu/wgmma_pipeline.cuh"

constexpr int SLICE_ROWS_BYTES = EPF_MXFP4_CHUNK_ROWS * STAGE_BYTES;

// ---- The rows' order ----

// A lane widens 8 consecutive weights of a block, which wgmma takes for inputs 2 * (lane % 4) + 8 *
// j and the next, with j from 0 to 3. So the rows' blocks are transposed to match, as 4 x 4 pairs.
EPF_DEVICE void permute_rows() {
    pipeline *shared = shared_pipeline();
    ring_cursor<STAGES> stage = {};
    ring_cursor<TILE_SLOTS> next = {};
    int own = lane_id() / 8 * SLICE_ROWS_BYTES + lane_id() % 8 * STAGE_BYTES;
    for (tile work = await_tile(&next); work.product >= 0; work = await_tile(&next)) {
        for (int k = 0; k < work.stages; k++, stage.advance()) {
            mbarrier_wait(&shared->landed[stage.slot], stage.parity);
#pragma unroll 1
            for (int row = 0; row < work.chunk.rows; row += 8) {
                uint4 *vectors = (uint4 *)(shared->rows[stage.slot] + row * STAGE_BYTES + own);
                uint4 loaded[8];
#pragma unroll
                for (int at = 0; at < 8; at++)
                    loaded[at] = vectors[at ^ lane_id() % 8];
#pragma unroll
                for (int at = 0; at < 8; at++) {
                    auto word = [&](int of) {
                        return ((uint32_t *)&loaded[at / 4 * 4 + of])[at % 4];
                    };
                    vectors[at ^ lane_id() % 8] = {word(0), word(1), word(2), word(3)};
                }
            }
            shared_proxy_fence();
            mbarrier_arrive_as_warp(&shared->full[stage.slot]);
        }
    }
}

// ---- The scales ----

// A row's scales begin at any address, so they are read as aligned words. Two lanes take each row,
// and a warp 16 rows in a pass. Every fourth row starts a word, so none crosses the array's ends.
struct scale_reader {
    static constexpr int PASS_ROWS = WARP / 2, PASSES = TILE_OUTPUTS / PASS_ROWS;
    const char *words[2]; // of the lane's first row in each half of the tile, from the row's start
    int rows_left[2];     // of the matrix, from there
    int blocks, skipped;  // of a row, and the bytes before them in its first word

    __device__ scale_reader(const wgmma_args *args, const tile &work) {
        const product *of = &args->products[work.product];
        bool apart = of->gated && !args->ffn.interleaved;
        int first = work.index * (apart ? HALF_OUTPUTS : TILE_OUTPUTS) + lane_id() / 2;
        blocks = of->matrices.inputs / EPF_MXFP4_BLOCK;
        skipped = first * blocks & 3;
        words[0] = of->matrices.scales - skipped +
                   ((int64_t)work.chunk.expert * of->matrices.outputs + first) * blocks;
        words[1] = words[0] + (int64_t)(apart ? of->width : HALF_OUTPUTS) * blocks;
        rows_left[0] = (apart ? of->width : of->matrices.outputs) - first;
        rows_left[1] = rows_left[0] - (apart ? 0 : HALF_OUTPUTS);
    }

    __device__ void load(uint32_t (&loaded)[PASSES], int word) const {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            int half = pass / (PASSES / 2), row = pass % (PASSES / 2) * PASS_ROWS;
            bool exists = 4 * word - skipped < blocks && row < rows_left[half];
            loaded[pass] =
                exists ? __ldg((const uint32_t *)(words[half] + row * blocks) + word) : 0;
        }
    }
};

template <bool SMALL>
EPF_DEVICE void store_factors(const uint32_t (&scales)[scale_reader::PASSES], int slot) {
    uint2 *factors = (uint2 *)shared_pipeline()->mxfp4.factors[slot] + lane_id();
#pragma unroll
    for (int pass = 0; pass < scale_reader::PASSES; pass++)
        factors[pass * WARP] = {widen_scales<SMALL>(scales[pass], 0),
                                widen_scales<SMALL>(scales[pass], 1)};
}

// A stage's 8 scales lie in three words, of which the first was the last of the stage before.
EPF_DEVICE void load_factors(const wgmma_args *args) {
    constexpr int PASSES = scale_reader::PASSES;
    pipeline *shared = shared_pipeline();
    ring_cursor<STAGES> stage = {0, 1};
    ring_cursor<TILE_SLOTS> next = {};
    int odd = lane_id() % 2;
    for (tile work = await_tile(&next); work.product >= 0; work = await_tile(&next)) {
        scale_reader reader(args, work);
        uint32_t earlier[PASSES], later[PASSES], scales[PASSES];
        reader.load(earlier, 0);
        reader.load(later, 1 + odd);
        for (int k = 0; k < work.stages; k++, stage.advance()) {
            // Past a row's end the weights are zero, but the next row's scales may be NaN.
            int left = reader.blocks - k * MXFP4_STAGE_BLOCKS - 4 * odd;
            uint32_t kept = left >= 4 ? UINT32_MAX : (1u << 8 * max(left, 0)) - 1, any = 0;
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++) {
                uint32_t before = warp_shuffle_xor(odd ? earlier[pass] : later[pass], 1);
                any |= scales[pass] =
                    kept & permute_bytes(before, later[pass], 0x3210 + 0x1111 * reader.skipped);
                earlier[pass] = later[pass];
            }
            reader.load(later, 2 * k + 3 + odd);
            bool small = warp_all((any & LARGE_SCALE_BITS) == 0);
            mbarrier_wait(&shared->empty[stage.slot], stage.parity);
            if (small)
                store_factors<true>(scales, stage.slot);
            else
                store_factors<false>(scales, stage.slot);
            if (lane_id() == 0)
                shared->mxfp4.small[stage.slot] = small;
            mbarrier_arrive_as_warp(&shared->full[stage.slot]);
        }
    }
}

// ---- The math warps ----

// A lane's operands for a slice: each half's, for each 16 of its 64 inputs.
struct widened_slice {
    uint32_t operands[2][4][4];
};

// `place` is that of the lane's row for ldmatrix. bf16 holds a scaled weight exactly, so SMALL,
// which saves a multiplication, changes no result.
template <bool SMALL>
EPF_DEVICE void widen_slice(widened_slice *to, uint32_t place, const uint4 (&factors)[2][2],
                            int slice) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint32_t codes[4];
        load_matrices(codes, (place ^ 32 * slice) + half * HALF_OUTPUTS * STAGE_BYTES);
#pragma unroll
        for (int step = 0; step < 4; step++) {
#pragma unroll
            for (int at = 0; at < 4; at++) {
                int block = step / 2, row = at % 2;
                uint32_t pair = widen_fp4<true>(codes[2 * block + row], step % 2 * 2 + at / 2);
                if (!SMALL)
                    pair = scale_pair<true>(pair, FP4_TO_VALUE<true>);
                to->operands[half][step][at] =
                    scale_pair<true>(pair, ((const uint32_t *)&factors[half][row])[slice], block);
            }
            pin_operand(to->operands[half][step]);
        }
    }
}

// A slice is widened while the one before is multiplied.
template <bool SMALL, int SUMS>
EPF_DEVICE void multiply_mxfp4_stage(float (&sums)[2][SUMS], int slot, uint32_t place,
                                     const uint4 (&factors)[2][2]) {
    uint64_t rows = matrix_descriptor(shared_pipeline()->rows[slot]);
    widened_slice slices[2];
#pragma unroll
    for (int slice = 0; slice < MXFP4_SLICES; slice++) {
        widen_slice<SMALL>(&slices[slice % 2], place, factors, slice);
        if (slice > 0)
            wgmma_wait();
        pin_sums(sums[0]), pin_sums(sums[1]);
        wgmma_begin();
#pragma unroll
        for (int at = 0; at < 8; at++)
            wgmma_bf16(sums[at % 2], slices[slice % 2].operands[at % 2][at / 2],
                       rows + (slice * SLICE_ROWS_BYTES + at / 2 * WGMMA_BYTES) / 16);
        wgmma_commit();
    }
    wgmma_wait();
    pin_sums(sums[0]), pin_sums(sums[1]);
}

// `alternate`: the halves' rows do so in the matrix.
template <int SUMS>
EPF_DEVICE void multiply_mxfp4_tile(float (&sums)[2][SUMS], int stages, bool alternate,
                                    ring_cursor<STAGES> *stage) {
    pipeline *shared = shared_pipeline();
    int place =
        (warp_id() * 16 + lane_id() % 16) * STAGE_BYTES + (lane_id() / 16 ^ lane_id() % 8) * 16;
    int row = warp_id() * 16 + lane_id() / 4;
#pragma unroll 1
    for (int k = 0; k < stages; k++, stage->advance()) {
        mbarrier_wait(&shared->full[stage->slot], stage->parity);
        uint4 factors[2][2];
#pragma unroll
        for (int at = 0; at < 4; at++) {
            int half = at / 2, own = row + at % 2 * 8;
            factors[half][at % 2] =
                shared->mxfp4
                    .factors[stage->slot][alternate ? 2 * own + half : half * HALF_OUTPUTS + own];
        }
        uint32_t weights = shared_address(shared->weights[stage->slot]) + place;
        if (warp_shuffle(shared->mxfp4.small[stage->slot], 0))
            multiply_mxfp4_stage<true>(sums, stage->slot, weights, factors);
        else
            multiply_mxfp4_stage<false>(sums, stage->slot, weights, factors);
        release_stage(stage->slot);
    }
}

#endif
