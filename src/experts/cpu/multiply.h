// The product of some rows with a block of weights, which are decoded in registers.
//
// Each output has one vector of partial sums. It takes the inputs in order, a vector at a time, and
// its lanes are added in a fixed tree at the end. Tiles and chunks only decide when that happens,
// so a row's bits do not depend on the other rows.
//
// A tile of rows is widened, a chunk of inputs at a time, into a panel that stays in the L1 cache.
// The block's weights pass by it as up to four streams, each through consecutive outputs.
#ifndef EPF_EXPERTS_CPU_MULTIPLY_H
#define EPF_EXPERTS_CPU_MULTIPLY_H

#include "experts/cpu/decode.h"
#include "experts/cpu/kernels.h"

// A tile's sums and weights fill the registers: 32 with AVX-512, and otherwise 16.
#define TILE_ROWS (LANES == 16 ? 12 : 10)
#define FOUR_STREAM_ROWS (LANES == 16 ? 4 : 1)
#define TWO_STREAM_ROWS (LANES == 16 ? 12 : 5)
#define MAX_STREAMS 4
#define PANEL_FLOATS 6144
#define PREFETCH_BYTES 1024
#define LINE_BYTES 64

// A chunk of inputs of a block's weights.
typedef struct chunk {
    const char *weights;
    int64_t stride;
    const uint8_t *scales; // MXFP4 only, as are the next two
    int64_t scale_stride;
    const epf_mxfp4_values *table;
    int outputs;
    int64_t pairs;
    int64_t prefetch; // bytes from a weight to one that its stream needs soon
    bool first;       // the sums begin at zero
} chunk;

typedef struct tile {
    pair panel[PANEL_FLOATS / PAIR]; // [pairs, rows]
    floats sums[EPF_BLOCK_OUTPUTS][TILE_ROWS];
} tile;

// Keeps the compiler from loading `values` anew for each use, which would make loads the limit.
SPECIALIZED floats in_register(floats values) {
#if LANES > 4
    __asm__("" : "+v"(values));
#endif
    return values;
}

// What the innermost loop keeps in registers.
typedef struct streams_state {
    const char *weights[MAX_STREAMS];
    const uint8_t *scales[MAX_STREAMS];
    floats sums[MAX_STREAMS][TILE_ROWS];
} streams_state;

SPECIALIZED void add_products(int rows, int streams, const pair *weights, const pair *inputs,
                              streams_state *state) {
    FOR_UNROLLED (part, 2)
        FOR_UNROLLED (row, rows) {
            floats input = inputs[row].parts[part];
            input = streams > 1 ? in_register(input) : input;
            FOR_UNROLLED (stream, streams)
                state->sums[stream][row] =
                    multiply_add(weights[stream].parts[part], input, state->sums[stream][row]);
        }
}

// Adds the products of `count` pairs, from pair `first`.
SPECIALIZED void add_pairs(encoding stored, int rows, int streams, int count, const chunk *from,
                           int64_t first, const pair *panel, streams_state *state) {
    FOR_UNROLLED (stream, streams)
        __builtin_prefetch(state->weights[stream] + first * bytes_of(stored, PAIR) +
                           from->prefetch);
    FOR_UNROLLED (nth, count) {
        pair decoded[MAX_STREAMS];
        uint64_t at = first + nth;
        FOR_UNROLLED (stream, streams) {
            const char *data = state->weights[stream] + at * bytes_of(stored, PAIR);
            decoded[stream] =
                stored == MXFP4
                    ? decode_mxfp4(
                          data, &from->table[state->scales[stream][at / (EPF_MXFP4_BLOCK / PAIR)]])
                    : decode(stored, data);
        }
        add_products(rows, streams, decoded, panel + at * rows, state);
    }
}

// Adds the products of two pairs, from pair `first`.
SPECIALIZED void add_fp8_pairs(int rows, int streams, const chunk *from, int64_t first,
                               const pair *panel, streams_state *state) {
    words codes[MAX_STREAMS];
    pair decoded[MAX_STREAMS];
    FOR_UNROLLED (stream, streams) {
        __builtin_prefetch(state->weights[stream] + first * PAIR + from->prefetch);
        codes[stream] = (words)load_floats(state->weights[stream] + first * PAIR);
    }
#if LANES > 4
    // Of weights scaled so that a block's largest is 448, all but a few in 10,000 are normal.
    if (__builtin_expect(are_normal_fp8(codes, streams), 1)) {
        FOR_UNROLLED (nth, 2) {
            FOR_UNROLLED (stream, streams)
                decoded[stream] = decode_normal_fp8(codes[stream], nth);
            add_products(rows, streams, decoded, panel + (first + nth) * rows, state);
        }
        return;
    }
#endif
    FOR_UNROLLED (nth, 2) {
        FOR_UNROLLED (stream, streams)
            decoded[stream] = decode_fp8(codes[stream], nth);
        add_products(rows, streams, decoded, panel + (first + nth) * rows, state);
    }
}

// Adds a chunk's products for the outputs `output`, `output` + `spacing`, and so on.
SPECIALIZED void add_streams(encoding stored, int rows, int streams, const chunk *from, int output,
                             int spacing, tile *to) {
    streams_state state;
    FOR_UNROLLED (stream, streams) {
        // Outputs past the last repeat it.
        int64_t read = epf_min(output + stream * spacing, from->outputs - 1);
        state.weights[stream] = from->weights + read * from->stride;
        if (stored == MXFP4) {
            state.scales[stream] = from->scales + read * from->scale_stride;
            __builtin_prefetch(state.scales[stream] + 2 * from->scale_stride);
            __builtin_prefetch(state.scales[stream] + 2 * from->scale_stride + LINE_BYTES);
        }
        FOR_UNROLLED (row, rows)
            state.sums[stream][row] =
                from->first ? (floats){0} : to->sums[output + stream * spacing][row];
    }
    if (stored == FP8) {
        for (int64_t at = 0; at < from->pairs; at += 2)
            add_fp8_pairs(rows, streams, from, at, to->panel, &state);
    } else {
        // With few rows the prefetches are a good part of the work, so one serves several pairs.
        const int step =
            rows > 2 ? 1 : (int)epf_min(epf_div_up(LINE_BYTES, bytes_of(stored, PAIR)), 4);
        int64_t at = 0;
        for (; at + step <= from->pairs; at += step)
            add_pairs(stored, rows, streams, step, from, at, to->panel, &state);
        for (; step > 1 && at < from->pairs; at++)
            add_pairs(stored, rows, streams, 1, from, at, to->panel, &state);
    }
    FOR_UNROLLED (stream, streams)
        FOR_UNROLLED (row, rows)
            to->sums[output + stream * spacing][row] = state.sums[stream][row];
}

SPECIALIZED void add_chunk_as(encoding stored, int rows, const chunk *from, tile *to) {
    const int streams = rows <= FOUR_STREAM_ROWS ? 4 : rows <= TWO_STREAM_ROWS ? 2 : 1;
    // Whole vectors of outputs, for add_lanes.
    int spacing = (int)epf_round_up(from->outputs, LANES) / streams;
    for (int output = 0; output < spacing; output++)
        add_streams(stored, rows, streams, from, output, spacing, to);
}

#define ROWS_CASE(count)                                                                           \
    case count:                                                                                    \
        add_chunk_as(stored, count, from, to);                                                     \
        break

SPECIALIZED void add_chunk_of(encoding stored, int rows, const chunk *from, tile *to) {
    switch (rows) {
        ROWS_CASE(1);
        ROWS_CASE(2);
        ROWS_CASE(3);
        ROWS_CASE(4);
        ROWS_CASE(5);
        ROWS_CASE(6);
        ROWS_CASE(7);
        ROWS_CASE(8);
        ROWS_CASE(9);
        ROWS_CASE(10);
#if TILE_ROWS > 10
        ROWS_CASE(11);
        ROWS_CASE(12);
#endif
    }
}

// `from` is a copy, so that the compiler knows that no store changes it.
static __attribute__((noinline)) void add_chunk(encoding stored, int rows, chunk from, tile *to) {
    switch (stored) {
    case FP32:
        add_chunk_of(FP32, rows, &from, to);
        break;
    case FP16:
        add_chunk_of(FP16, rows, &from, to);
        break;
    case BF16:
        add_chunk_of(BF16, rows, &from, to);
        break;
    case FP8:
        add_chunk_of(FP8, rows, &from, to);
        break;
    case MXFP4:
        add_chunk_of(MXFP4, rows, &from, to);
        break;
    }
}

// What stays the same for a call of multiply.
typedef struct product {
    encoding weights, rows;
    int64_t inputs;
    const float *fp8_scales; // the block's, one for each EPF_FP8_BLOCK inputs
    chunk whole;
} product;

SPECIALIZED void pack_row(encoding stored, bool to_split, const char *row, int64_t pairs, int rows,
                          pair *to) {
    for (int64_t at = 0; at < pairs; at++) {
        pair values = decode(stored, row + at * bytes_of(stored, PAIR));
        to[at * rows] = to_split && !is_split(stored) ? split(values) : values;
    }
}

// The panel takes the weights' scales too, which saves a multiplication for every weight.
static void pack_fp8_row(const product *self, const epf_input_rows *rows, int row, int64_t begin,
                         int64_t pairs, pair *to) {
    const char *codes = rows->data + row * rows->stride + begin;
    const float *scales = rows->scales + row * rows->scale_row_stride;
    for (int64_t at = 0, block = begin / EPF_FP8_BLOCK; at < pairs; block++) {
        float scale = scales[block * rows->scale_column_stride] * self->fp8_scales[block] *
                      (FP8_DIVISOR * FP8_DIVISOR);
        for (int64_t end = at + EPF_FP8_BLOCK / PAIR; at < end; at += 2) {
            words both = (words)load_floats(codes + at * PAIR);
            FOR_UNROLLED (nth, 2) {
                pair values = decode_fp8(both, nth);
                to[(at + nth) * rows->count] =
                    (pair){{values.parts[0] * scale, values.parts[1] * scale}};
            }
        }
    }
}

// Fills the panel from input `begin`, in the order in which the weights are decoded.
static void pack_panel(const product *self, const epf_input_rows *rows, int64_t begin,
                       int64_t pairs, pair *panel) {
    for (int row = 0; row < rows->count; row++) {
        const char *data = rows->data + row * rows->stride + bytes_of(self->rows, begin);
        if (self->rows == FP8)
            pack_fp8_row(self, rows, row, begin, pairs, panel + row);
        else if (self->rows == BF16)
            pack_row(BF16, true, data, pairs, rows->count, panel + row);
        else if (self->rows == FP16)
            pack_row(FP16, is_split(self->weights), data, pairs, rows->count, panel + row);
        else
            pack_row(FP32, is_split(self->weights), data, pairs, rows->count, panel + row);
    }
}

// The inputs past the last whole pair, which only plain weights have, go through padded copies.
static __attribute__((noinline)) void add_tail(const product *self, const epf_input_rows *rows,
                                               int64_t begin, tile *to) {
    char weights[EPF_BLOCK_OUTPUTS][sizeof(pair)] = {0}, inputs[TILE_ROWS][sizeof(pair)] = {0};
    int64_t offset = bytes_of(self->weights, begin);
    size_t bytes = (size_t)bytes_of(self->weights, self->inputs - begin);
    for (int output = 0; output < self->whole.outputs; output++)
        memcpy(weights[output], self->whole.weights + output * self->whole.stride + offset, bytes);
    for (int row = 0; row < rows->count; row++) {
        memcpy(inputs[row], rows->data + row * rows->stride + offset, bytes);
        to->panel[row] = decode(self->rows, inputs[row]);
    }
    chunk tail = {.weights = (const char *)weights,
                  .stride = sizeof(pair),
                  .outputs = self->whole.outputs,
                  .pairs = 1,
                  .first = begin == 0};
    add_chunk(self->weights, rows->count, tail, to);
}

static void multiply_tile(const product *self, const epf_input_rows *rows, tile *to) {
    int64_t end = self->inputs / PAIR * PAIR;
    int64_t longest = (int64_t)(PANEL_FLOATS / EPF_FP8_BLOCK / rows->count) * EPF_FP8_BLOCK;
    int64_t chunks = epf_div_up(self->inputs, longest);
    int64_t length = epf_round_up(epf_div_up(self->inputs, chunks), EPF_FP8_BLOCK);
    chunk part = self->whole;
    // A stream is contiguous only if one chunk has all inputs. Otherwise it goes on in the same
    // chunk of the next output.
    part.prefetch = chunks == 1
                        ? PREFETCH_BYTES
                        : epf_div_up(PREFETCH_BYTES, bytes_of(self->weights, length)) * part.stride;
    for (int64_t begin = 0; begin < end; begin += length) {
        part.weights = self->whole.weights + bytes_of(self->weights, begin);
        if (self->weights == MXFP4)
            part.scales = self->whole.scales + begin / EPF_MXFP4_BLOCK;
        part.pairs = epf_min(length, end - begin) / PAIR;
        part.first = begin == 0;
        pack_panel(self, rows, begin, part.pairs, to->panel);
        add_chunk(self->weights, rows->count, part, to);
    }
    if (end < self->inputs)
        add_tail(self, rows, end, to);
}

// Lane i gets the total of a row's partial sums for output `first` + i.
static floats add_lanes(const tile *from, int row, int first) {
    floats sums[LANES];
    FOR_UNROLLED (at, LANES)
        sums[at] = from->sums[first + at][row];
    FOR_UNROLLED (level, __builtin_ctz(LANES)) {
        int distance = LANES / 2 >> level;
        ints upper = (lane_numbers() & distance) != 0;
        FOR_UNROLLED (at, distance) {
            floats kept = pick_floats(upper, sums[at + distance], sums[at]);
            floats given = pick_floats(upper, sums[at], sums[at + distance]);
            sums[at] = kept + (floats)swap_lanes((ints)given, distance);
        }
    }
    return sums[0];
}

// `first` counts the outputs of all experts.
static product describe_product(const epf_ffn *ffn, const epf_matrices *matrices, int64_t first,
                                int outputs) {
    product self = {.weights = encoding_of(ffn->dtype),
                    .rows = encoding_of(ffn->dtype),
                    .inputs = matrices->inputs,
                    .whole.outputs = outputs};
    if (ffn->format == EPF_WEIGHTS_FP8_BLOCK) {
        self.weights = self.rows = FP8;
        self.fp8_scales =
            (const float *)matrices->scales + first / EPF_FP8_BLOCK * (self.inputs / EPF_FP8_BLOCK);
    } else if (ffn->format == EPF_WEIGHTS_MXFP4) {
        self.weights = MXFP4;
        self.whole.scale_stride = self.inputs / EPF_MXFP4_BLOCK;
        self.whole.scales = (const uint8_t *)matrices->scales + first * self.whole.scale_stride;
        self.whole.table = epf_mxfp4_table();
    }
    self.whole.stride = bytes_of(self.weights, self.inputs);
    self.whole.weights = matrices->weights + first * self.whole.stride;
    return self;
}

static void multiply(const epf_ffn *ffn, const epf_matrices *matrices, int expert, int first,
                     const epf_input_rows *rows, epf_block_sums *sums) {
    int outputs = (int)epf_min(EPF_BLOCK_OUTPUTS, matrices->outputs - first);
    int64_t first_of_all = (int64_t)expert * matrices->outputs + first;
    product self = describe_product(ffn, matrices, first_of_all, outputs);
    epf_block_sums bias = {0};
    for (int at = 0; matrices->bias && at < outputs; at++)
        bias.values[at] = epf_load_float(matrices->bias, ffn->dtype, first_of_all + at);

    tile scratch;
    int tiles = (int)epf_div_up(rows->count, TILE_ROWS);
    epf_input_rows some = *rows;
    for (int nth = 0; nth < tiles; nth++) {
        int begin = epf_run_start(rows->count, tiles, nth);
        some.count = epf_run_start(rows->count, tiles, nth + 1) - begin;
        some.data = rows->data + begin * rows->stride;
        if (self.rows == FP8)
            some.scales = rows->scales + begin * rows->scale_row_stride;
        multiply_tile(&self, &some, &scratch);
        for (int row = 0; row < some.count; row++)
            for (int at = 0; at < EPF_BLOCK_OUTPUTS; at += LANES) {
                floats total = at < outputs ? add_lanes(&scratch, row, at) : (floats){0};
                store_floats(sums[begin + row].values + at, total + load_floats(bias.values + at));
            }
    }
}

#endif
