// The two warps that fill the Hopper kernel's stages. They are apart so that weights go on
// streaming while the second product's rows are awaited.
#ifndef EPF_EXPERTS_GPU_WGMMA_LOADS_CUH
#define EPF_EXPERTS_GPU_WGMMA_LOADS_CUH

#include "experts/gpu/wgmma_pipeline.cuh"

// Blocks take the tiles in order: the first product of `lead` chunks; then in turn the first
// product of the next chunk and the second of the earliest; then what is left of the second. So a
// tile waits only for tiles that running blocks hold, and the grid need not be resident together.
// `own_chunk` is chunk number `lane`, which saves the first tiles a dependent load.
EPF_DEVICE tile take_tile(const wgmma_args *args, int chunks, epf_chunk own_chunk) {
    int taken = lane_id() == 0 ? atomicAdd(args->plan.next_tile, 1) : 0;
    taken = warp_shuffle(taken, 0);
    int first = args->products[0].tiles, second = args->products[1].tiles;
    int lead = min(args->plan.lead, chunks), both = (chunks - lead) * (first + second);
    int chunk = 0, tiles = first;
    bool product = false;
    if (taken >= lead * first) {
        taken -= lead * first;
        product = taken >= both;
        taken -= product ? both : 0;
        chunk = product ? chunks - lead : lead;
        tiles = product ? second : first + second;
    }
    chunk += taken / tiles, taken %= tiles;
    if (!product && taken >= first)
        product = true, chunk -= lead, taken -= first;
    tile work = {{warp_shuffle(own_chunk.expert, chunk), warp_shuffle(own_chunk.first, chunk),
                  warp_shuffle(own_chunk.rows, chunk), warp_shuffle(own_chunk.nth, chunk)},
                 chunk,
                 chunk < chunks ? product : -1,
                 taken};
    if (chunk >= WARP && chunk < chunks)
        work.chunk = args->plan.chunks[chunk];
    return work;
}

EPF_DEVICE void load_weights(const wgmma_args *args) {
    pipeline *shared = shared_pipeline();
    ring_cursor<STAGES> stage = {0, 1};
    int chunks = *args->plan.chunk_count;
    epf_chunk own_chunk = args->plan.chunks[min(lane_id(), args->plan.most_chunks - 1)];
    for (ring_cursor<TILE_SLOTS> next = {};; next.advance()) {
        tile work = take_tile(args, chunks, own_chunk);
        if (lane_id() == 0) {
            shared->tiles[next.slot] = work;
            mbarrier_arrive(&shared->announced[next.slot]);
        }
        if (work.product < 0)
            return;
        const product *of = &args->products[work.product];
        bool read_once = work.chunk.nth == 0 && work.chunk.rows < EPF_CHUNK_ROWS;
        uint64_t policy = cache_policy(read_once);
        // Memory serves a row's neighbouring bytes faster if they are asked for together. That
        // delays every other stage, which only tiles with little to multiply can afford.
        bool in_pairs = read_once && work.chunk.rows <= EPF_CHUNK_ROWS / 2;
        int4 box = {0, first_column(of, work, 0), 0, work.chunk.expert};
        for (int k = 0; k < of->stages; k++, box.x += STAGE_BYTES, stage.advance()) {
            ring_cursor<STAGES> last = stage;
            if (in_pairs && k % 2 == 0 && k + 1 < of->stages)
                last.advance();
            mbarrier_wait(&shared->empty[stage.slot], stage.parity);
            mbarrier_wait(&shared->empty[last.slot], last.parity);
            if (lane_id() == 0) {
                mbarrier_expect(&shared->full[stage.slot], sizeof shared->weights[0]);
                load_box(shared->weights[stage.slot], &of->weights, &shared->full[stage.slot], box,
                         policy);
            }
            warp_sync();
        }
    }
}

// Where a tile's FP8 scales lie for its first stage, and the steps to other rows and stages.
struct tile_scales {
    const float *rows, *weights; // the latter of the half that has this lane's number
    int64_t row_stride, stage_stride;
};

EPF_DEVICE tile_scales find_scales(const wgmma_args *args, const tile &work) {
    const epf_ffn *ffn = &args->ffn;
    const product *of = &args->products[work.product];
    int half = lane_id() % 2, outputs = of->matrices.outputs;
    int row = min(matrix_row(of, false, half, first_column(of, work, half)), outputs - 1);
    int64_t block_row = ((int64_t)work.chunk.expert * outputs + row) / EPF_FP8_BLOCK;
    const float *weights = (const float *)of->matrices.scales + block_row * of->stages;
    if (work.product == 1)
        return {args->plan.hidden_scales + work.chunk.first, weights, 1, ffn->rows};
    epf_row_range range = {work.chunk.first - work.chunk.nth};
    return {epf_input_scales_of(ffn, work.chunk.expert, range, work.chunk.nth), weights,
            ffn->scale_row_stride, ffn->scale_column_stride};
}

// A box may bring rows past the chunk's end. They only reach sums that are never stored.
template <bool FP8>
EPF_DEVICE void load_rows(const wgmma_args *args) {
    pipeline *shared = shared_pipeline();
    ring_cursor<STAGES> stage = {0, 1};
    ring_cursor<TILE_SLOTS> next = {};
    for (tile work = await_tile(&next); work.product >= 0; work = await_tile(&next)) {
        const product *of = &args->products[work.product];
        int boxes = (work.chunk.rows + BOX_ROWS - 1) / BOX_ROWS;
        tile_scales scales = FP8 ? find_scales(args, work) : tile_scales{};
        if (work.product == 1) {
            // The math warps of any block release it, after storing a tile of these rows.
            while (poll_acquire(&args->plan.tiles_done[work.chunk_index]) <
                   args->products[0].tiles) {
            }
            tma_fence();
        }
        for (int k = 0; k < of->stages; k++, stage.advance()) {
            uint64_t *full = &shared->full[stage.slot];
            mbarrier_wait(&shared->empty[stage.slot], stage.parity);
            if (FP8) {
                for (int row = lane_id(); row < work.chunk.rows; row += WARP)
                    copy_word_async(&shared->row_scales[stage.slot][row],
                                    scales.rows + row * scales.row_stride);
                if (lane_id() < 2)
                    copy_word_async(&shared->weight_scales[stage.slot][lane_id()],
                                    scales.weights + k);
                mbarrier_arrive_after_copies(full);
                scales.rows += scales.stage_stride;
            }
            if (lane_id() == 0) {
                mbarrier_expect(full, boxes * BOX_ROWS * STAGE_BYTES);
                for (int row = 0; row < work.chunk.rows; row += BOX_ROWS)
                    load_box(shared->rows[stage.slot] + row * STAGE_BYTES, &of->rows, full,
                             k * STAGE_BYTES, work.chunk.first + row);
            }
            warp_sync();
        }
    }
}

#endif
