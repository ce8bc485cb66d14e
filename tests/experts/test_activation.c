// The activation alone and its gradient, against the reference.
#include "check.h"
#include "core/dtype.h"
#include "experts/activation/activation.h"
#include "reference/activation.h"
#include "support/device.h"
#include "support/random.h"

#include <math.h>
#include <stdlib.h>

#define GUARD_BYTES 4096
#define JUNK 0xff // NaN in every dtype

static const epf_dtype dtypes[] = {EPF_BFLOAT16, EPF_FLOAT16, EPF_FLOAT32};
static const epf_experts functions[] = {
    {.activation = EPF_ACTIVATION_SWIGLU},
    {.activation = EPF_ACTIVATION_SWIGLU, .interleaved = 1},
    {.activation = EPF_ACTIVATION_SWIGLU, .limit = 2},
    {.alpha = 1.702f, .limit = 7, .up_offset = 1, .interleaved = 1},
    {.activation = EPF_ACTIVATION_GEGLU},
    {.activation = EPF_ACTIVATION_GEGLU, .limit = 1.5f, .up_offset = -0.5f},
    {.activation = EPF_ACTIVATION_RELU2},
};

enum {
    INPUT,
    GRAD,
    OUTPUT,
    ARRAYS
};

typedef struct call {
    epf_experts experts;
    int64_t rows;
    int32_t end;
    bool backward;
    int shifts[ARRAYS]; // in elements, from an aligned address
} call;

// An array between guards, on the host and on the back end.
typedef struct array {
    char *host, *device;
    size_t bytes, start; // of all of it, and up to the first element
} array;

static epf_experts experts_of(epf_experts function, epf_dtype dtype, int64_t width) {
    function.size = sizeof function, function.backend = test_backend;
    function.dtype = dtype, function.intermediate = (int32_t)width;
    return function;
}

static bool is_gated(const epf_experts *experts) {
    return experts->activation != EPF_ACTIVATION_RELU2;
}

static array array_create(epf_dtype dtype, int64_t elements, int shift) {
    size_t element = (size_t)epf_dtype_bytes(dtype), start = GUARD_BYTES + (size_t)shift * element;
    size_t bytes = start + (size_t)elements * element + GUARD_BYTES;
    array made = {device_alloc(EPF_BACKEND_CPU, bytes), device_alloc(test_backend, bytes), bytes,
                  start};
    memset(made.host, JUNK, bytes);
    return made;
}

// Mostly ordinary values, and some at the limits, at zero, far out, or NaN.
static float random_input(const epf_experts *experts, uint64_t *seed) {
    switch (random_between(seed, 0, 39)) {
    case 0:
        return experts->limit;
    case 1:
        return -experts->limit;
    case 2:
        return 0;
    case 3:
        return random_float(seed, -120, 120);
    case 4:
        return random_between(seed, 0, 9) ? random_float(seed, -0.01f, 0.01f) : NAN;
    default:
        return random_float(seed, -9, 9);
    }
}

// Beside the rounding of the result there is fp32's error, which follows `scale`, the size of the
// terms, and not the result: a derivative's terms cancel.
static void check_value(const call *c, const array *output, int64_t at, double wanted,
                        double scale) {
    const epf_experts *e = &c->experts;
    double got = epf_load_float(output->host + output->start, e->dtype, at);
    double rounding = e->dtype == EPF_BFLOAT16 ? 0x1p-8 : e->dtype == EPF_FLOAT16 ? 0x1p-11 : 0;
    double subnormal = e->dtype == EPF_FLOAT16 ? 0x1p-25 : 0;
    double bound = rounding * fabs(wanted) + 1e-6 * fabs(wanted) + 1e-6 * scale + subnormal;
    CHECK_THAT(isnan(wanted) ? isnan(got) : fabs(got - wanted) <= bound,
               "%s, activation %d, limit %g, interleaved %d, %s, I %d, %d of %d rows: element %d "
               "is %.9g, not %.9g",
               c->backward ? "backward" : "forward", e->activation, e->limit, (int)e->interleaved,
               epf_dtype_name(e->dtype), e->intermediate, c->end, (int)c->rows, (int)at, got,
               wanted);
}

static void check_element(const call *c, const array *arrays, int64_t at) {
    const epf_experts *e = &c->experts;
    const void *input = arrays[INPUT].host + arrays[INPUT].start;
    int64_t width = e->intermediate;
    int64_t gate_at = e->interleaved ? 2 * at : is_gated(e) ? at + at / width * width : at;
    int64_t up_at = gate_at + (e->interleaved ? 1 : is_gated(e) ? width : 0);
    double gate = epf_load_float(input, e->dtype, gate_at);
    double up = epf_load_float(input, e->dtype, up_at);
    double scale = is_gated(e) ? fabs(up) + fabsf(e->up_offset) : 0;
    activation_point point = reference_activation(e, gate, up);
    if (!c->backward) {
        check_value(c, &arrays[OUTPUT], at, point.value, scale);
        return;
    }
    double grad = epf_load_float(arrays[GRAD].host + arrays[GRAD].start, e->dtype, at);
    check_value(c, &arrays[OUTPUT], up_at, grad * point.by_up, fabs(grad));
    // One minus the sigmoid is off by a few units of 2^-24, and is multiplied by up to 45.
    if (is_gated(e))
        check_value(c, &arrays[OUTPUT], gate_at, grad * point.by_gate,
                    isnan(scale) ? 0 : 8 * fabs(grad) * scale);
}

static bool is_junk(const char *from, const char *to) {
    while (from < to && (uint8_t)*from == JUNK)
        from++;
    return from == to;
}

static void run(call c, uint64_t *seed) {
    epf_dtype dtype = c.experts.dtype;
    int64_t width = c.experts.intermediate, inputs = (1 + is_gated(&c.experts)) * width;
    int64_t columns[ARRAYS] = {inputs, width, c.backward ? inputs : width};
    int64_t live = epf_min(epf_max(c.end, 0), c.rows);
    array arrays[ARRAYS];
    for (int nth = 0; nth < ARRAYS; nth++) {
        array *a = &arrays[nth];
        *a = array_create(dtype, c.rows * columns[nth], c.shifts[nth]);
        for (int64_t at = 0; nth != OUTPUT && at < c.rows * columns[nth]; at++)
            epf_store_float(a->host + a->start, dtype, at,
                            nth == GRAD ? random_float(seed, -2, 2)
                                        : random_input(&c.experts, seed));
        device_copy(test_backend, a->device, a->host, a->bytes, NULL);
    }
    int32_t *end = device_alloc(test_backend, sizeof *end);
    device_copy(test_backend, end, &c.end, sizeof *end, NULL);

    const array *output = &arrays[OUTPUT];
    epf_activation_args args = {.rows = c.rows,
                                .end = end,
                                .input = arrays[INPUT].device + arrays[INPUT].start,
                                .grad =
                                    c.backward ? arrays[GRAD].device + arrays[GRAD].start : NULL,
                                .output = output->device + output->start};
    CHECK_OK(epf_activate(&c.experts, &args, NULL));
    device_copy(test_backend, output->host, output->device, output->bytes, NULL);
    for (int64_t at = 0; at < live * width; at++)
        check_element(&c, arrays, at);
    const char *first = output->host + output->start;
    CHECK(is_junk(output->host, first));
    CHECK(is_junk(first + live * columns[OUTPUT] * epf_dtype_bytes(dtype),
                  output->host + output->bytes));

    device_free(test_backend, end);
    for (int nth = 0; nth < ARRAYS; nth++) {
        free(arrays[nth].host);
        device_free(test_backend, arrays[nth].device);
    }
}

static void run_both_passes(call c, uint64_t *seed) {
    run(c, seed);
    c.backward = true;
    run(c, seed);
}

static void every_function(void) {
    static const int widths[] = {1, 21, 44, 96};
    uint64_t seed = 1;
    for (size_t function = 0; function < EPF_COUNT_OF(functions); function++)
        for (size_t dtype = 0; dtype < EPF_COUNT_OF(dtypes); dtype++)
            for (size_t width = 0; width < EPF_COUNT_OF(widths); width++) {
                epf_experts experts = experts_of(functions[function], dtypes[dtype], widths[width]);
                run_both_passes((call){.experts = experts, .rows = 40, .end = 37}, &seed);
            }
}

static void random_shapes(void) {
    uint64_t seed = 2;
    for (int nth = 0; nth < 150; nth++) {
        epf_experts function = functions[random_bits(&seed) % EPF_COUNT_OF(functions)];
        epf_dtype dtype = dtypes[random_bits(&seed) % EPF_COUNT_OF(dtypes)];
        int64_t width = random_between(&seed, 0, 70) * (nth % 3 ? 8 : 1);
        call c = {.experts = experts_of(function, dtype, width)};
        c.rows = random_between(&seed, 0, 50);
        c.end = (int32_t)random_between(&seed, -3, c.rows + 9);
        if (nth % 2)
            c.shifts[random_between(&seed, 0, ARRAYS - 1)] = (int)random_between(&seed, 1, 7);
        run_both_passes(c, &seed);
    }
}

// Enough for several threads, and for a GPU's blocks to loop, with vectors and without.
static void many_rows(void) {
    uint64_t seed = 3;
    bool on_gpu = test_backend == EPF_BACKEND_CUDA;
    call aligned = {.experts = experts_of(functions[0], EPF_FLOAT32, 768), .rows = 600};
    call odd = {.experts = experts_of(functions[3], EPF_BFLOAT16, 1023), .rows = 600};
    if (on_gpu)
        aligned.rows = 11500, odd.rows = 2200;
    aligned.end = (int32_t)aligned.rows - 5, odd.end = INT32_MAX;
    run_both_passes(aligned, &seed);
    run_both_passes(odd, &seed);
}

#define CHECK_REFUSED(change, words)                                                               \
    do {                                                                                           \
        epf_experts experts = experts_of(functions[0], EPF_BFLOAT16, 8);                           \
        epf_activation_args args = {2, (int32_t *)memory, memory + 64, NULL, memory + 128, 0};     \
        change;                                                                                    \
        CHECK_FAILS(epf_activate(&experts, &args, NULL), EPF_ERROR_ARGUMENT, words);               \
    } while (0)

static void refusals(void) {
    char *memory = device_alloc(test_backend, 256);
    CHECK_REFUSED(experts.dtype = EPF_INT32, "experts.dtype is int32");
    CHECK_REFUSED(experts.intermediate = -1, "experts.intermediate is -1");
    CHECK_REFUSED(experts.limit = -1, "limit is -1");
    CHECK_REFUSED(args.rows = -1, "rows is -1");
    CHECK_REFUSED(args.threads = -1, "threads is -1");
    CHECK_REFUSED(args.end = NULL, "end is NULL");
    CHECK_REFUSED(args.input = NULL, "input is NULL");
    CHECK_REFUSED(args.output = NULL, "output is NULL");
    CHECK_REFUSED(args.grad = memory + 17, "grad is at");
    CHECK_REFUSED(args.output = memory + 96, "overlaps");
    CHECK_REFUSED(args.grad = memory + 160, "overlaps");
    device_free(test_backend, memory);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(every_function), CASE(random_shapes), CASE(many_rows),
                                      CASE(refusals)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
