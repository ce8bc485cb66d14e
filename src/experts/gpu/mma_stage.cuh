// The mma kernels' tiles, and the copies that fill a stage of their pipeline.
//
// Weights are mma's A operand and rows its B operand, so few rows waste little. A warp takes 16 or
// 32 rows of the matrix, and all of the tile's rows. A slice is 64 bytes of each matrix row, and a
// panel is a slice of 16 matrix rows. In every step, each warp multiplies two panels.
#ifndef EPF_EXPERTS_GPU_MMA_STAGE_CUH
#define EPF_EXPERTS_GPU_MMA_STAGE_CUH

#include "device/mma.cuh"
#include "experts/gpu/plan.h"

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int SHARED_BYTES = 99 * 1024; // the most that sm_89 and sm_120 give a block
constexpr int MOST_STAGES = 5;
constexpr int MMA_M = 16, MMA_N = 8;
constexpr int VECTOR_BYTES = 16, SLICE_BYTES = 64, PANELS = 2;
// The most rows of a tile. Widening weights takes registers, which leaves fewer for sums.
template <epf_weight_format FORMAT>
constexpr int TILE_ROWS = FORMAT == EPF_WEIGHTS_PLAIN ? 64 : 48;

constexpr __host__ __device__ int weight_bits(epf_weight_format format) {
    return format == EPF_WEIGHTS_PLAIN ? 16 : format == EPF_WEIGHTS_FP8_BLOCK ? 8 : 4;
}

// A product, as a kernel receives it.
struct mma_product {
    epf_ffn ffn; // with this product's input and output
    epf_matrices matrices;
    int vectors; // of a matrix row; with MXFP4 also its blocks
    bool activates;
    bool in_halves; // the gate's outputs come first, and then those of up
};

// A warp's first matrix row, counted through all experts, and how many are left from there in the
// matrix, or in its half. That may be 0 or less, and is a multiple of 8; with scales, of 32.
struct matrix_rows {
    int64_t first;
    int left;
};

struct mma_tile {
    epf_chunk chunk;  // or a part of one
    int m_tiles;      // of each warp
    int index;        // among the tiles that share these rows
    matrix_rows mine; // this warp's
    // threadIdx.x, pinned. The compiler would otherwise hold the addresses of all tile shapes in
    // registers from one tile to the next.
    unsigned thread;
};

// In halves, the first four warps take the gate's outputs and the others the same ones of up.
EPF_DEVICE matrix_rows rows_of_warp(const mma_product &product, const mma_tile &tile, int warp) {
    int warps = WARPS >> product.in_halves, outputs = product.matrices.outputs >> product.in_halves;
    int first = (tile.index * warps + (warp & (warps - 1))) * tile.m_tiles * MMA_M;
    int64_t matrix = (int64_t)tile.chunk.expert * product.matrices.outputs;
    return {matrix + (warp < warps ? first : outputs + first), outputs - first};
}

template <epf_weight_format FORMAT_, bool BF16_, int M_TILES_, int N_TILES_>
struct tile_shape {
    static constexpr epf_weight_format FORMAT = FORMAT_;
    static constexpr bool BF16 = BF16_; // of mma's operands
    static constexpr bool FP8 = FORMAT == EPF_WEIGHTS_FP8_BLOCK, FP4 = FORMAT == EPF_WEIGHTS_MXFP4;
    static constexpr int M_TILES = M_TILES_, N_TILES = N_TILES_, SLICES = PANELS / M_TILES;
    static constexpr int WARP_OUTPUTS = M_TILES * MMA_M, ROWS = N_TILES * MMA_N;
    static constexpr int WEIGHT_BITS = weight_bits(FORMAT), INPUT_BITS = FP8 ? 8 : 16;

    // A stage holds weights, rows and scales. A pitch is the bytes of one row in it.
    static constexpr int WEIGHT_PITCH = SLICES * SLICE_BYTES;
    static constexpr int ROW_PITCH = WEIGHT_PITCH * INPUT_BITS / WEIGHT_BITS;
    static constexpr int ROWS_AT = WARPS * WARP_OUTPUTS * WEIGHT_PITCH;
    // FP8: a float for each row, then one for each warp. MXFP4: 8 bytes for each row of each
    // panel.
    static constexpr int SCALES_AT = ROWS_AT + ROWS * ROW_PITCH;
    static constexpr int SCALE_BYTES = FP4 ? WARPS * PANELS * MMA_M * 8 : FP8 ? 256 : 0;
    static constexpr int STAGE_BYTES = SCALES_AT + SCALE_BYTES;
    static constexpr int FITTING = SHARED_BYTES / STAGE_BYTES;
    static constexpr int STAGES = FITTING < MOST_STAGES ? FITTING : MOST_STAGES;
    static_assert(STAGES >= 2 && STAGE_BYTES % 128 == 0);
};

// Where a row's `vector`th 16 bytes lie, such that loads meet no bank conflicts. ldmatrix reads one
// vector of 8 rows at a time; the longer rows beside MXFP4 weights are read as 4 vectors of 2 rows.
// The pattern repeats every 8 rows.
template <int PITCH>
EPF_DEVICE uint32_t swizzled(unsigned row, unsigned vector) {
    unsigned flip = PITCH == 64 ? row / 2 % 4 : PITCH == 128 ? row % 8 : row % 2 * 4;
    return row * PITCH + (vector ^ flip) * VECTOR_BYTES;
}

// `place`, moved on by constants whose bits its own row and vector do not have. Most of the move
// becomes an instruction's offset.
template <int PITCH>
EPF_DEVICE uint32_t moved(uint32_t place, unsigned rows, unsigned vectors) {
    uint32_t move = swizzled<PITCH>(rows, vectors);
    return (place ^ move % 128) + move / 128 * 128;
}

// The same value, held in a register. The compiler would otherwise work it out from the thread's
// index in every step. Every lane must call it.
EPF_DEVICE uint32_t pinned(uint32_t value) {
    return warp_shuffle(value, lane_id());
}

// One thread's share in copying up to ROWS rows, PITCH bytes of each at a step, to `at` in a stage.
template <int PITCH, int ROWS, int COPIERS>
struct row_copier {
    static constexpr int VECTORS = PITCH / VECTOR_BYTES, PASS_ROWS = COPIERS / VECTORS;
    const char *source;
    int64_t pass_stride;
    uint32_t place;
    int rows_left, vectors_left;

    __device__ row_copier(unsigned thread, int at, const char *first, int64_t stride, int rows,
                          int vectors) {
        unsigned row = thread % COPIERS / VECTORS, vector = thread % VECTORS;
        source = first + row * stride + vector * VECTOR_BYTES;
        pass_stride = stride * PASS_ROWS;
        place = pinned(at + swizzled<PITCH>(row, vector));
        rows_left = pinned(min(rows, ROWS) - row);
        vectors_left = rows > 0 ? vectors - vector : 0;
    }

    // Zeros follow a row's end. Rows that do not exist keep what they held, which reaches only
    // sums that are not stored. With `all_or_none`, all ROWS exist if one does.
    __device__ void copy_step(uint32_t stage, bool all_or_none) {
#pragma unroll
        for (int pass = 0; pass * PASS_ROWS < ROWS; pass++) {
            if (all_or_none || pass * PASS_ROWS < rows_left)
                copy_async_16(stage + moved<PITCH>(place, pass * PASS_ROWS, 0),
                              source + pass * pass_stride, vectors_left > 0);
        }
        source += PITCH;
        vectors_left -= VECTORS;
    }
};

template <typename Shape, epf_weight_format = Shape::FORMAT>
struct scale_copier {
    __device__ scale_copier(const mma_product &, const mma_tile &) {}
    __device__ void copy_step(uint32_t, int) {}
};

// The first threads copy a row's scale each. A warp's matrix rows lie in one block of 128, so the
// next threads copy a weight scale for one warp each.
template <typename Shape>
struct scale_copier<Shape, EPF_WEIGHTS_FP8_BLOCK> {
    const float *source = nullptr;
    int64_t stride = 1;
    uint32_t place;

    __device__ scale_copier(const mma_product &product, const mma_tile &tile)
        : place(pinned(Shape::SCALES_AT + tile.thread * 4)) {
        const epf_chunk &chunk = tile.chunk;
        const epf_matrices &matrices = product.matrices;
        if ((int)tile.thread < chunk.rows) {
            source = epf_input_scales_of(&product.ffn, chunk.expert, {chunk.first - chunk.nth, 0},
                                         chunk.nth + tile.thread);
            stride = product.ffn.scale_column_stride;
        } else if (unsigned warp = tile.thread - Shape::ROWS; warp < WARPS) {
            matrix_rows theirs = rows_of_warp(product, tile, warp);
            if (theirs.left > 0)
                source = (const float *)matrices.scales +
                         theirs.first / EPF_FP8_BLOCK * (matrices.inputs / EPF_FP8_BLOCK);
        }
    }

    __device__ void copy_step(uint32_t stage, int step) {
        int block = step / (EPF_FP8_BLOCK / Shape::WEIGHT_PITCH);
        if (source)
            copy_async_4(stage + place, source + block * stride);
    }
};

// A panel's row has four scales, at any address, so two lanes copy the two aligned words around
// them. Every fourth matrix row starts at an aligned word, so no word crosses the array's ends.
template <typename Shape>
struct scale_copier<Shape, EPF_WEIGHTS_MXFP4> {
    const char *source;
    uint32_t place;
    int blocks, bytes_left;

    __device__ scale_copier(const mma_product &product, const mma_tile &tile)
        : place(pinned(Shape::SCALES_AT +
                       (tile.thread / WARP * PANELS * WARP + tile.thread % WARP) * 4)),
          blocks(product.vectors) {
        int row = tile.thread % WARP / 2, start = tile.thread % WARP % 2 * 4 - (row * blocks & 3);
        source = product.matrices.scales + (tile.mine.first + row) * blocks + start;
        bytes_left = tile.mine.left > 0 ? blocks - start : 0;
    }

    __device__ void copy_step(uint32_t stage, int) {
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            int along = panel / Shape::M_TILES * 4, down = panel % Shape::M_TILES * MMA_M;
            copy_async_4(stage + place + panel * WARP * 4, source + down * blocks + along,
                         bytes_left > along);
        }
        source += Shape::SLICES * 4;
        bytes_left -= Shape::SLICES * 4;
    }
};

#endif
