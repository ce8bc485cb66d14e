// MXFP4 weights in the Hopper kernel, which has no instruction for them: the math warps widen them
// to bf16 in registers, and a spare warp widens their scales. The products are mma.sync's, since
// wgmma with an operand in registers measures slower than the plain kernels do.
#ifndef EPF_EXPERTS_GPU_WGMMA_MXFP4_CUH
#define EPF_EXPERTS_GPU_WGMMA_MXFP4_CUH

#include "experts/gpu/mxfp4.cuh"
#include "experts/gpu/wgmma_pipeline.cuh"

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

    // Stage k's 8 scales lie in three words. Its two lanes copy the last two, and the first is the
    // last of stage k - 1.
    __device__ void copy(int k) const {
        int word = 2 * k + 1 + lane_id() % 2;
        uint32_t place = shared_address(copied(k, lane_id()));
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            int half = pass / (PASSES / 2), row = pass % (PASSES / 2) * PASS_ROWS;
            copy_async_4(place + pass / 4 * WARP * sizeof(uint4) + pass % 4 * 4,
                         (const uint32_t *)(words[half] + row * blocks) + word,
                         word >= 0 && 4 * word - skipped < blocks && row < rows_left[half]);
        }
        commit_copies();
    }

    // The lane's 4 of them, in each pass. Past a row's end the weights are zero, but the next row's
    // scales may be NaN.
    __device__ void read(int k, uint32_t (&scales)[PASSES]) const {
        int odd = lane_id() % 2, left = blocks - k * MXFP4_STAGE_BLOCKS - 4 * odd;
        uint32_t kept = left >= 4 ? UINT32_MAX : (1u << 8 * max(left, 0)) - 1;
        const uint4 *earlier = copied(k + odd - 1, lane_id() ^ 1), *later = copied(k, lane_id());
#pragma unroll
        for (int first = 0; first < PASSES; first += 4) {
            uint4 low = earlier[first / 4 * WARP], high = later[first / 4 * WARP];
#pragma unroll
            for (int at = 0; at < 4; at++)
                scales[first + at] =
                    kept & permute_bytes((&low.x)[at], (&high.x)[at], 0x3210 + 0x1111 * skipped);
        }
    }

    static __device__ uint4 *copied(int k, int lane) {
        return shared_pipeline()->mxfp4.scales[(unsigned)k % STAGES] + lane;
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

// The copies run as far ahead as the weights' do, since they queue with those.
EPF_DEVICE void load_factors(const wgmma_args *args) {
    pipeline *shared = shared_pipeline();
    ring_cursor<STAGES> stage = {0, 1};
    ring_cursor<TILE_SLOTS> next = {};
    for (tile work = await_tile(&next); work.product >= 0; work = await_tile(&next)) {
        scale_reader reader(args, work);
        wait_for_copies<0>(); // The last tile's spare copies have filled their places with zeros.
#pragma unroll 1
        for (int k = -1; k < STAGES - 1; k++)
            reader.copy(k);
        for (int k = 0; k < work.stages; k++, stage.advance()) {
            uint32_t scales[scale_reader::PASSES], any = 0;
            wait_for_copies<STAGES - 2>();
            warp_sync(); // All lanes' words of stage k are there.
            reader.read(k, scales);
            warp_sync(); // Those of stage k - 1 have been read.
            reader.copy(k + STAGES - 1);
#pragma unroll
            for (uint32_t word : scales)
                any |= word;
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

// The row that is one of mma's 8 columns. In this order, the vectors that 8 neighbouring lanes read
// lie in different banks.
EPF_DEVICE int row_of_mxfp4_column(int column) {
    return column / 2 + column % 2 * 4;
}

// A lane has 8 consecutive weights of a block, and the same 8 inputs of its rows. bf16 holds a
// scaled weight exactly, so SMALL, which saves a multiplication, changes no result.
template <bool SMALL, int GROUPS, int SUMS>
EPF_DEVICE void multiply_block(float (&sums)[SUMS], const uint32_t *codes,
                               const uint32_t (&inputs)[GROUPS][4], const uint4 (&factors)[2],
                               int block) {
#pragma unroll
    for (int step = 0; step < 2; step++) {
        uint32_t weights[4];
#pragma unroll
        for (int at = 0; at < 4; at++) {
            uint32_t pair = widen_fp4<true>(codes[at % 2], 2 * step + at / 2);
            if (!SMALL)
                pair = scale_pair<true>(pair, FP4_TO_VALUE<true>);
            weights[at] = scale_pair<true>(pair, (&factors[at % 2].x)[block / 2], block % 2);
        }
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            mma_16x8x16<true>((float(&)[4])sums[4 * group], weights, inputs[group] + 2 * step);
    }
}

// For GROUPS of 8 rows. `weights` and `rows` are the lane's places in the stage's first block.
template <bool SMALL, int GROUPS, int SUMS>
EPF_DEVICE void multiply_mxfp4_stage(float (&sums)[2][SUMS], uint32_t weights, uint32_t rows,
                                     const uint4 (&factors)[2][2]) {
#pragma unroll
    for (int slice = 0; slice < MXFP4_SLICES; slice++) {
        uint32_t codes[2][4], inputs[2][GROUPS][4];
#pragma unroll
        for (int at = 0; at < 2; at++) {
            load_matrices(codes[at], (weights ^ 32 * slice) + at * HALF_OUTPUTS * STAGE_BYTES);
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                load_shared(inputs[at][group],
                            (rows ^ 64 * at) +
                                (slice * EPF_MXFP4_CHUNK_ROWS + 8 * group) * STAGE_BYTES);
        }
#pragma unroll
        for (int block = 0; block < 2; block++)
#pragma unroll
            for (int half = 0; half < 2; half++)
                multiply_block<SMALL>(sums[half], codes[half] + 2 * block, inputs[block],
                                      factors[half], 2 * slice + block);
    }
}

// `alternate`: the halves' rows do so in the matrix.
template <int GROUPS, int SUMS>
EPF_DEVICE void multiply_mxfp4_tile(float (&sums)[2][SUMS], int stages, bool alternate,
                                    ring_cursor<STAGES> *stage) {
    pipeline *shared = shared_pipeline();
    int output = warp_id() * 16 + lane_id() / 4, row = row_of_mxfp4_column(lane_id() / 4);
    int weights_place =
        (warp_id() * 16 + lane_id() % 16) * STAGE_BYTES + (lane_id() / 16 ^ lane_id() % 8) * 16;
    int rows_place = row * STAGE_BYTES + (lane_id() % 4 ^ row) * 16;
#pragma unroll 1
    for (int k = 0; k < stages; k++, stage->advance()) {
        mbarrier_wait(&shared->full[stage->slot], stage->parity);
        uint4 factors[2][2];
#pragma unroll
        for (int at = 0; at < 4; at++) {
            int half = at / 2, own = output + at % 2 * 8;
            factors[half][at % 2] =
                shared->mxfp4
                    .factors[stage->slot][alternate ? 2 * own + half : half * HALF_OUTPUTS + own];
        }
        uint32_t weights = shared_address(shared->weights[stage->slot]) + weights_place;
        uint32_t rows = shared_address(shared->rows[stage->slot]) + rows_place;
        if (warp_shuffle(shared->mxfp4.small[stage->slot], 0))
            multiply_mxfp4_stage<true, GROUPS>(sums, weights, rows, factors);
        else
            multiply_mxfp4_stage<false, GROUPS>(sums, weights, rows, factors);
        release_stage(stage->slot);
    }
}

#endif
