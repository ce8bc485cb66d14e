#include "support/experts.h"

#include "experts/problem.h"
#include "support/device.h"
#include "support/parallel.h"
#include "support/random.h"

#include <math.h>

// Weights are drawn from a table, two bytes at a time, which fills gigabytes in a second.
#define TABLE_BITS 12
#define CHUNK_PAIRS (1 << 20)
#define FP8_DEVIATION 128.0f
#define MXFP4_DEVIATION 2.93f // of the 16 codes

enum {
    WEIGHTS,
    SCALES,
    BIAS,
    PARTS
};

// One of the two products' arrays, and the bytes of each for one expert.
typedef struct matrix {
    const void **arrays[PARTS];
    int64_t bytes[PARTS];
    int64_t inputs;
} matrix;

static matrix matrix_of(epf_experts *e, bool down) {
    int64_t halves = e->activation == EPF_ACTIVATION_RELU2 ? 1 : 2;
    int64_t outputs = down ? e->hidden : halves * e->intermediate;
    int64_t inputs = down ? e->intermediate : e->hidden, count = outputs * inputs;
    int64_t element = epf_dtype_bytes(e->dtype);
    const int64_t weights[] = {count * element, count, count / 2};
    const int64_t scales[] = {0, count / EPF_FP8_BLOCK / EPF_FP8_BLOCK * 4,
                              count / EPF_MXFP4_BLOCK};
    return (matrix){{down ? &e->down : &e->gate_up, down ? &e->down_scales : &e->gate_up_scales,
                     down ? &e->down_bias : &e->gate_up_bias},
                    {weights[e->format], scales[e->format], outputs * element},
                    inputs};
}

// Variance 1, and nearly normal.
static float random_normal(uint64_t *state) {
    return random_float(state, -1, 1) + random_float(state, -1, 1) + random_float(state, -1, 1);
}

typedef struct filling {
    uint16_t table[1 << TABLE_BITS];
    uint16_t *pairs;
    int64_t count;
    uint64_t seed;
    int threads;
} filling;

static void fill_share(void *context, int thread) {
    const filling *f = context;
    for (int64_t chunk = thread; chunk * CHUNK_PAIRS < f->count; chunk += f->threads) {
        uint64_t state = f->seed + (uint64_t)chunk;
        int64_t end = epf_min((chunk + 1) * CHUNK_PAIRS, f->count);
        state = random_bits(&state);
        for (int64_t at = chunk * CHUNK_PAIRS; at < end;) {
            uint64_t bits = random_bits(&state);
            for (int draw = 0; draw < 64 / TABLE_BITS && at < end; draw++, bits >>= TABLE_BITS)
                f->pairs[at++] = f->table[bits % (1 << TABLE_BITS)];
        }
    }
}

static void fill_from_table(filling *f, void *array, int64_t bytes, uint64_t *state) {
    f->pairs = array;
    f->count = bytes / 2;
    f->seed = random_bits(state);
    f->threads = (int)epf_min(usable_cores(), 1 + f->count / CHUNK_PAIRS);
    run_threads(f->threads, fill_share, f);
}

static void fill_normal(void *array, epf_dtype dtype, int64_t count, float deviation,
                        uint64_t *state) {
    for (int64_t at = 0; at < count; at++)
        epf_store_float(array, dtype, at, random_normal(state) * deviation);
}

static void fill_weights(const epf_experts *e, void *weights, int64_t bytes, float deviation,
                         uint64_t *state) {
    filling f;
    uint8_t *codes = (uint8_t *)f.table;
    if (e->format == EPF_WEIGHTS_PLAIN && e->dtype == EPF_FLOAT32) {
        fill_normal(weights, e->dtype, bytes / 4, deviation, state);
        return;
    }
    if (e->format == EPF_WEIGHTS_PLAIN)
        fill_normal(f.table, e->dtype, EPF_COUNT_OF(f.table), deviation, state);
    else
        for (size_t at = 0; at < sizeof f.table; at++)
            codes[at] = e->format == EPF_WEIGHTS_MXFP4
                            ? (uint8_t)random_bits(state)
                            : epf_float_to_fp8(random_normal(state) * FP8_DEVIATION);
    fill_from_table(&f, weights, bytes, state);
}

static void fill_scales(const epf_experts *e, void *scales, int64_t bytes, float deviation,
                        uint64_t *state) {
    if (e->format == EPF_WEIGHTS_FP8_BLOCK) {
        for (int64_t at = 0; at < bytes / 4; at++)
            ((float *)scales)[at] = deviation / FP8_DEVIATION * random_float(state, 0.4f, 1.6f);
        return;
    }
    filling f;
    int middle = 127 + ilogbf(deviation / MXFP4_DEVIATION);
    for (size_t at = 0; at < sizeof f.table; at++)
        ((uint8_t *)f.table)[at] = (uint8_t)random_between(state, middle - 1, middle + 1);
    fill_from_table(&f, scales, bytes, state);
}

epf_experts random_experts(epf_experts shape, bool biased, uint64_t seed) {
    shape.size = sizeof shape;
    shape.backend = EPF_BACKEND_CPU;
    for (int down = 0; down < 2; down++) {
        matrix m = matrix_of(&shape, down);
        float deviation = 1 / sqrtf((float)m.inputs);
        for (int part = 0; part < PARTS; part++) {
            int64_t bytes = m.bytes[part] * shape.count;
            *m.arrays[part] = NULL;
            if (m.bytes[part] == 0 || (part == BIAS && !biased))
                continue;
            void *array = device_alloc(EPF_BACKEND_CPU, (size_t)bytes);
            *m.arrays[part] = array;
            if (part == WEIGHTS)
                fill_weights(&shape, array, bytes, deviation, &seed);
            else if (part == SCALES)
                fill_scales(&shape, array, bytes, deviation, &seed);
            else
                fill_normal(array, shape.dtype, bytes / epf_dtype_bytes(shape.dtype), 0.5f, &seed);
        }
    }
    return shape;
}

epf_experts copy_experts(const epf_experts *from, const int32_t *ids, int32_t count,
                         epf_backend backend, epf_stream stream) {
    epf_backend copier = backend == EPF_BACKEND_CPU ? from->backend : backend;
    epf_experts copy = *from;
    copy.backend = backend;
    copy.count = count;
    for (int down = 0; down < 2; down++) {
        matrix m = matrix_of(&copy, down);
        for (int part = 0; part < PARTS; part++) {
            const char *source = *m.arrays[part];
            size_t bytes = (size_t)m.bytes[part];
            if (!source)
                continue;
            char *array = device_alloc(backend, bytes * count);
            *m.arrays[part] = array;
            if (!ids)
                device_copy(copier, array, source, bytes * count, stream);
            for (int at = 0; ids && at < count; at++)
                device_copy(copier, array + at * bytes, source + ids[at] * bytes, bytes, stream);
        }
    }
    return copy;
}

void free_experts(const epf_experts *experts) {
    epf_experts copy = *experts;
    for (int down = 0; down < 2; down++)
        for (int part = 0; part < PARTS; part++)
            device_free(copy.backend, (void *)*matrix_of(&copy, down).arrays[part]);
}

int64_t expert_bytes(const epf_experts *experts) {
    epf_experts copy = *experts;
    int64_t bytes = 0;
    for (int down = 0; down < 2; down++) {
        matrix m = matrix_of(&copy, down);
        for (int part = 0; part < PARTS; part++)
            bytes += *m.arrays[part] ? m.bytes[part] : 0;
    }
    return bytes;
}

void random_rows(void *rows, epf_dtype dtype, int64_t count, int64_t hidden, uint64_t seed) {
    for (int64_t row = 0; row < count; row++)
        for (int64_t at = 0; at < hidden; at += EPF_FP8_BLOCK)
            fill_normal((char *)rows + (row * hidden + at) * epf_dtype_bytes(dtype), dtype,
                        epf_min(EPF_FP8_BLOCK, hidden - at), random_float(&seed, 0.4f, 1.6f),
                        &seed);
}
