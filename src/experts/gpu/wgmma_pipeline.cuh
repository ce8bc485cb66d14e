// What the warps of the Hopper kernel share: its arguments, its tiles and its shared memory.
//
// A tile is one chunk of rows times 256 rows of a matrix, over all of k. Those come as two halves
// of 128: with a gate, the gate's and up's for the same 128 columns of the hidden rows.
#ifndef EPF_EXPERTS_GPU_WGMMA_PIPELINE_CUH
#define EPF_EXPERTS_GPU_WGMMA_PIPELINE_CUH

#include "device/wgmma.cuh"
#include "experts/gpu/plan.h"

constexpr int TILE_OUTPUTS = EPF_TILE_OUTPUTS, HALF_OUTPUTS = TILE_OUTPUTS / 2;
constexpr int STAGE_BYTES = 128; // of each row
constexpr int STAGES = 4;
constexpr int BOX_ROWS = 16; // of a chunk, in one load
constexpr int MATH_THREADS = 2 * WARPGROUP, BLOCK_THREADS = MATH_THREADS + WARPGROUP;
// More than the tiles that can have a stage loaded, since nothing tells when a slot has been read.
constexpr int TILE_SLOTS = 2 * STAGES;

struct product {
    epf_tensor_map weights; // [experts][halves][outputs][inputs]
    epf_tensor_map rows;
    epf_matrices matrices;
    bool gated;
    int32_t tiles;  // of a chunk
    int32_t stages; // of a tile
    int32_t width;  // of its results' rows
    char *results;
    int64_t results_stride;
};

struct wgmma_args {
    product products[2];
    epf_ffn ffn;
    epf_ffn_plan plan;
};

struct tile {
    epf_chunk chunk;
    int32_t chunk_index;
    int32_t product; // -1: no tile is left
    int32_t index;   // among the chunk's tiles of that product
};

struct pipeline {
    char weights[STAGES][TILE_OUTPUTS * STAGE_BYTES];
    char rows[STAGES][EPF_CHUNK_ROWS * STAGE_BYTES];
    uint4 results[EPF_CHUNK_ROWS][HALF_OUTPUTS / 8];
    float row_scales[STAGES][EPF_CHUNK_ROWS];
    float weight_scales[STAGES][2];
    tile tiles[TILE_SLOTS];
    // A stage is `full` once both loading warps' copies have landed, and `empty` once all math
    // warps have read it. The weights' warp arrives at `announced` after writing a tile's slot.
    uint64_t full[STAGES], empty[STAGES], announced[TILE_SLOTS];
};

EPF_DEVICE pipeline *shared_pipeline() {
    extern __shared__ __align__(1024) char dynamic_shared_memory[];
    return (pipeline *)dynamic_shared_memory;
}

// A place in a ring of SLOTS mbarriers.
template <int SLOTS>
struct ring_cursor {
    int slot, parity;

    __device__ void advance() {
        slot = slot + 1 == SLOTS ? 0 : slot + 1;
        parity ^= slot == 0;
    }
};

EPF_DEVICE tile await_tile(ring_cursor<TILE_SLOTS> *next) {
    pipeline *shared = shared_pipeline();
    mbarrier_wait(&shared->announced[next->slot], next->parity);
    tile work = shared->tiles[next->slot];
    next->advance();
    return work;
}

// The first column of the results that one half of a tile's weights goes into.
EPF_DEVICE int first_column(const product *of, const tile &work, int half) {
    return (of->gated ? work.index : 2 * work.index + half) * HALF_OUTPUTS;
}

// The row of the matrix that gives one of those columns.
EPF_DEVICE int matrix_row(const product *of, bool interleaved, int half, int column) {
    return !of->gated ? column : interleaved ? 2 * column + half : half * of->width + column;
}

#endif
