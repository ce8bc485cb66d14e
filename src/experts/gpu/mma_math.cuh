// What a warp of the mma kernels does with a stage, for each format of weights.
//
// Each sum takes the slices in order, and the same instructions for a slice in every tile shape, so
// its bits do not depend on the shape. Within a slice, a lane's inputs need not be those that mma's
// layout names, as long as both operands agree.
#ifndef EPF_EXPERTS_GPU_MMA_MATH_CUH
#define EPF_EXPERTS_GPU_MMA_MATH_CUH

#include "experts/gpu/mma_stage.cuh"

template <typename Shape>
using tile_sums = float[Shape::M_TILES][Shape::N_TILES][4];

// Where in a stage a lane's loads begin.
struct lane_places {
    uint32_t weights, rows, scales;
    uint32_t weight_scale; // FP8
    uint32_t scale_bytes;  // MXFP4: selects a row's four from the two words around them
};

// `vectors` is the length of a matrix row.
template <typename Shape>
EPF_DEVICE lane_places find_places(unsigned thread, unsigned vectors) {
    unsigned lane = thread % WARP, warp = thread / WARP, g = lane / 4, t = lane % 4;
    lane_places places = {};
    places.weights = pinned(
        swizzled<Shape::WEIGHT_PITCH>(warp * Shape::WARP_OUTPUTS + lane % MMA_M, lane / MMA_M));
    places.rows = pinned(Shape::FP4 ? swizzled<Shape::ROW_PITCH>(g, t)
                                    : swizzled<Shape::ROW_PITCH>(lane % MMA_N, lane / MMA_N));
    if (Shape::FP8) {
        places.scales = pinned(Shape::SCALES_AT + 2 * t * 4);
        places.weight_scale = pinned(Shape::SCALES_AT + (Shape::ROWS + warp) * 4);
    } else if (Shape::FP4) {
        places.scales = pinned(Shape::SCALES_AT + (warp * PANELS * MMA_M + g) * 8);
        places.scale_bytes = pinned(0x3210 + 0x1111 * (g * vectors % 4));
    }
    return places;
}

// Two of the stage's vectors for 16 matrix rows. With g = lane / 4, `words[i]` is word lane % 4 of
// vector 2 * `pair` + i / 2 in row g + 8 * (i % 2). For 16-bit weights that is mma's A operand.
template <typename Shape>
EPF_DEVICE void load_weights(uint32_t (&words)[4], uint32_t stage, const lane_places &places, int m,
                             int pair) {
    load_matrices(words, stage + moved<Shape::WEIGHT_PITCH>(places.weights, m * MMA_M, 2 * pair));
}

// Four vectors of row lane / 4. Beside MXFP4 weights a lane gets vector lane % 4 of them, and
// otherwise word lane % 4 of each.
template <typename Shape>
EPF_DEVICE void load_rows(uint32_t (&words)[4], uint32_t stage, const lane_places &places, int n,
                          int four) {
    uint32_t place = moved<Shape::ROW_PITCH>(places.rows, n * MMA_N, 4 * four) + Shape::ROWS_AT;
    if (Shape::FP4)
        load_shared(words, stage + place);
    else
        load_matrices(words, stage + place);
}

// Whether to go on to the `n`th 8 of the tile's rows. No load is issued ahead of a branch, so only
// MXFP4 tests every 8: with so few bytes to read, the tensor cores limit it from about 32 rows.
template <typename Shape>
EPF_DEVICE bool has_rows(int n, int rows) {
    return (Shape::FP4 ? n < 3 : n < 4 || n % 2) || n * MMA_N < rows;
}

template <typename Shape>
EPF_DEVICE void multiply_plain(tile_sums<Shape> &sums, uint32_t stage, const lane_places &places,
                               int rows, int slice) {
    uint32_t a[2][Shape::M_TILES][4], b[4];
#pragma unroll
    for (int m = 0; m < Shape::M_TILES; m++) {
        load_weights<Shape>(a[0][m], stage, places, m, 2 * slice);
        load_weights<Shape>(a[1][m], stage, places, m, 2 * slice + 1);
    }
#pragma unroll
    for (int n = 0; n < Shape::N_TILES && has_rows<Shape>(n, rows); n++) {
        load_rows<Shape>(b, stage, places, n, slice);
#pragma unroll
        for (int m = 0; m < Shape::M_TILES; m++) {
            mma_16x8x16<Shape::BF16>(sums[m][n], a[0][m], b);
            mma_16x8x16<Shape::BF16>(sums[m][n], a[1][m], b + 2);
        }
    }
}

// Both operands become fp16. A slice is half of a block, and is scaled on its own.
template <typename Shape>
EPF_DEVICE void multiply_fp8(tile_sums<Shape> &sums, uint32_t stage, const lane_places &places,
                             int rows, int slice) {
    uint32_t a[Shape::M_TILES][4][4], b[8], codes[4], row_scales[2];
    float weight_scale = load_shared_float(stage + places.weight_scale);
#pragma unroll
    for (int m = 0; m < Shape::M_TILES; m++) {
#pragma unroll
        for (int k = 0; k < 4; k += 2) {
            load_weights<Shape>(codes, stage, places, m, 2 * slice + k / 2);
#pragma unroll
            for (int i = 0; i < 4; i++)
                widen_fp8(codes[i], a[m][k + i / 2][i % 2], a[m][k + i / 2][i % 2 + 2]);
        }
    }
#pragma unroll
    for (int n = 0; n < Shape::N_TILES && has_rows<Shape>(n, rows); n++) {
        load_rows<Shape>(codes, stage, places, n, slice);
        load_shared(row_scales, stage + places.scales + n * MMA_N * 4);
#pragma unroll
        for (int k = 0; k < 4; k++)
            widen_fp8(codes[k], b[2 * k], b[2 * k + 1]);
#pragma unroll
        for (int m = 0; m < Shape::M_TILES; m++) {
            float partial[4] = {};
#pragma unroll
            for (int k = 0; k < 4; k++)
                mma_16x8x16<false>(partial, a[m][k], b + 2 * k);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float scale = __fmul_rn(weight_scale, epf_bits_float(row_scales[i % 2]));
                sums[m][n][i] = fmaf(partial[i], scale, sums[m][n][i]);
            }
        }
    }
}

// The two E2M1 codes of one byte, with their exponents in the lowest bits of the wider exponent.
// That gives their values, 0.5 included, times 2^-126 in bf16 and 2^-14 in fp16.
template <bool BF16>
EPF_DEVICE uint32_t widen_fp4(uint32_t codes, int byte) {
    // Each half gets its code in bits 4 to 7, and copies of the sign above them.
    uint32_t pair = permute_bytes(codes << 4, codes, 0xc480 + 0x1111 * byte);
    return BF16 ? pair << 2 & 0x81c081c0 : pair << 5 & 0x8e008e00;
}

// Two of a word's E8M0 scales as bf16. With SMALL they are below 128, and come out times 2^126.
template <bool SMALL>
EPF_DEVICE uint32_t widen_scales(uint32_t scales, int pair) {
    uint32_t factors = permute_bytes(scales, 0, 0x4140 + 0x202 * pair) << 7;
    if (SMALL)
        return factors + (126 << 7) * 0x10001;
    factors = max_bf16(factors, 0x00400040); // 0 stands for 2^-127
    return fma_bf16(factors, 0, factors);    // 255 stands for NaN, not infinity
}

// A vector is a block, and a lane takes 8 consecutive inputs of it. bf16 holds a scaled weight
// exactly, so SMALL, which saves a multiplication, changes no result. fp16 does not have the range,
// so there each block's sum is scaled in fp32.
template <typename Shape, bool SMALL>
EPF_DEVICE void multiply_fp4(tile_sums<Shape> &sums, uint32_t stage, const lane_places &places,
                             int rows, int slice, int vectors_left,
                             const uint32_t (&scales)[PANELS][2]) {
    constexpr bool BF16 = Shape::BF16;
    constexpr uint32_t TO_VALUE = BF16 ? 0x7e80 : 0x7400; // 2^126 and 2^14
    uint32_t codes[Shape::M_TILES][4], factors[Shape::M_TILES][2], a[Shape::M_TILES][2][4], b[4];
#pragma unroll
    for (int block = 0; block < 4; block++) {
        // Past a row's end the weights are zero, but the scales are the next row's, and may be NaN.
        // SMALL ones are not, and with few rows the test would cost more than it saves.
        if (block > 0 && !(SMALL && Shape::M_TILES == 1) && 4 * slice + block >= vectors_left)
            break;
#pragma unroll
        for (int m = 0; m < Shape::M_TILES; m++) {
            if (block % 2 == 0) {
                load_weights<Shape>(codes[m], stage, places, m, 2 * slice + block / 2);
                factors[m][0] = widen_scales<SMALL>(scales[slice + m][0], block / 2);
                factors[m][1] = widen_scales<SMALL>(scales[slice + m][1], block / 2);
            }
#pragma unroll
            for (int i = 0; i < 8; i++) {
                uint32_t pair = widen_fp4<BF16>(codes[m][block % 2 * 2 + i % 2], i / 2);
                if (!SMALL)
                    pair = scale_pair<BF16>(pair, TO_VALUE);
                if (BF16)
                    pair = scale_pair<true>(pair, factors[m][i % 2], block % 2);
                a[m][i / 4][i % 4] = pair;
            }
        }
#pragma unroll
        for (int n = 0; n < Shape::N_TILES && has_rows<Shape>(n, rows); n++) {
            load_rows<Shape>(b, stage, places, n, 4 * slice + block);
#pragma unroll
            for (int m = 0; m < Shape::M_TILES; m++) {
                float partial[4] = {};
                mma_16x8x16<BF16>(BF16 ? sums[m][n] : partial, a[m][0], b);
                mma_16x8x16<BF16>(BF16 ? sums[m][n] : partial, a[m][1], b + 2);
#pragma unroll
                for (int i = 0; i < 4 && !BF16; i++) {
                    uint32_t pair = factors[m][i / 2];
                    float scale = epf_bits_float(block % 2 ? pair & 0xffff0000 : pair << 16);
                    sums[m][n][i] = fmaf(partial[i], scale, sums[m][n][i]);
                }
            }
        }
    }
}

// `vectors_left` counts from this stage's first to the end of a matrix row.
template <typename Shape>
EPF_DEVICE void multiply_stage(tile_sums<Shape> &sums, uint32_t stage, const lane_places &places,
                               int rows, int vectors_left) {
    auto for_slices = [&](auto multiply) {
        multiply(0);
        if (Shape::SLICES > 1 && vectors_left > 4)
            multiply(1);
    };
    if constexpr (Shape::FP4) {
        // The four scales of each panel's rows lane / 4 and lane / 4 + 8.
        uint32_t scales[PANELS][2], words[2], any = 0;
#pragma unroll
        for (int i = 0; i < PANELS * 2; i++) {
            load_shared(words, stage + places.scales + i * 8 * sizeof words);
            any |= scales[i / 2][i % 2] = permute_bytes(words[0], words[1], places.scale_bytes);
        }
        if (Shape::BF16 && warp_all((any & 0x80808080) == 0)) {
            for_slices([&](int at) {
                multiply_fp4<Shape, true>(sums, stage, places, rows, at, vectors_left, scales);
            });
            return;
        }
        for_slices([&](int at) {
            multiply_fp4<Shape, false>(sums, stage, places, rows, at, vectors_left, scales);
        });
    } else if constexpr (Shape::FP8) {
        for_slices([&](int at) { multiply_fp8<Shape>(sums, stage, places, rows, at); });
    } else {
        for_slices([&](int at) { multiply_plain<Shape>(sums, stage, places, rows, at); });
    }
}

#endif
