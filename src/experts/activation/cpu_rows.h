// The activation and its gradient over some rows, LANES elements at a time.
#ifndef EPF_EXPERTS_ACTIVATION_CPU_ROWS_H
#define EPF_EXPERTS_ACTIVATION_CPU_ROWS_H

#include "experts/activation/activation.h"
#include "experts/cpu/epilogue.h"

// Both take `count` elements from element `at`; a row's last vector may have fewer than LANES.
SPECIALIZED floats load_elements(epf_dtype dtype, const void *array, int64_t at, int64_t count) {
    int64_t bytes = epf_dtype_bytes(dtype);
    char loaded[sizeof(floats)] = {0};
    const char *from = (const char *)array + at * bytes;
    if (count < LANES)
        from = memcpy(loaded, from, (size_t)(count * bytes));
    return dtype == EPF_FLOAT32 ? load_floats(from) : load_halves(from, dtype);
}

SPECIALIZED void store_elements(epf_dtype dtype, void *array, int64_t at, int64_t count,
                                floats values) {
    if (dtype == EPF_FLOAT32) {
        memcpy((float *)array + at, &values, (size_t)count * sizeof(float));
        return;
    }
    halves rounded = narrow(with_one_nan(values), dtype);
    memcpy((uint16_t *)array + at, &rounded, (size_t)count * sizeof(uint16_t));
}

// The inverse of `split`.
SPECIALIZED pair interleave(pair both) {
    floats a = both.parts[0], b = both.parts[1];
#if LANES == 16
    ints order = lane_numbers() / 2 + lane_numbers() % 2 * LANES;
    return (pair){{_mm512_permutex2var_ps(a, (__m512i)order, b),
                   _mm512_permutex2var_ps(a, (__m512i)(order + LANES / 2), b)}};
#elif LANES == 8
    floats low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    return (pair){
        {_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31)}};
#else
    return (pair){{{a[0], b[0], a[1], b[1]}, {a[2], b[2], a[3], b[3]}}};
#endif
}

// The gradients of the gate and of the up value.
SPECIALIZED pair gated_gradients(const epf_gating *gating, floats gate, floats up, floats grad) {
    floats limit = all_floats(gating->limit), zero = {0};
    ints gate_is_cut = gate > limit, up_is_cut = -minus_magnitude(up) > limit;
    gate = min_floats(limit, gate);
    up = max_floats(-limit, min_floats(limit, up)) + gating->up_offset;
    floats square = gating->cubic != 0 ? gating->cubic * gate * gate : zero;
    floats share = sigmoid(gate * (gating->linear + square)), activated = gate * share;
    floats derivative = multiply_add(activated * (1 - share), gating->linear + 3 * square, share);
    return (pair){{pick_floats(gate_is_cut, zero, grad * up * derivative),
                   pick_floats(up_is_cut, zero, grad * activated)}};
}

// `count` elements of a row of the activation, from `column`.
SPECIALIZED void activate_vector(epf_dtype dtype, const epf_activation_pass *pass, int64_t row,
                                 int64_t column, int64_t count) {
    const epf_activation_args *args = &pass->args;
    int64_t at = row * pass->width + column;
    floats zero = {0}, grad = args->grad ? load_elements(dtype, args->grad, at, count) : zero;
    if (!pass->gated) {
        floats up = load_elements(dtype, args->input, at, count);
        floats result = args->grad ? 2 * up * grad : up * up;
        store_elements(dtype, args->output, at, count, pick_floats(up <= 0, zero, result));
        return;
    }
    // The inputs are two runs of elements: gates and ups, or if interleaved, some of both in each.
    int64_t first = pass->interleaved ? 2 * at : at + row * pass->width;
    int64_t first_count = pass->interleaved ? epf_min(2 * count, LANES) : count;
    int64_t second = first + (pass->interleaved ? first_count : pass->width);
    int64_t second_count = 2 * count - first_count;
    pair both = {{load_elements(dtype, args->input, first, first_count),
                  load_elements(dtype, args->input, second, second_count)}};
    both = pass->interleaved ? split(both) : both;
    if (!args->grad) {
        store_elements(dtype, args->output, at, count,
                       gated_activation(&pass->gating, both.parts[0], both.parts[1]));
        return;
    }
    both = gated_gradients(&pass->gating, both.parts[0], both.parts[1], grad);
    both = pass->interleaved ? interleave(both) : both;
    store_elements(dtype, args->output, first, first_count, both.parts[0]);
    store_elements(dtype, args->output, second, second_count, both.parts[1]);
}

// `pass` is a copy, so that the compiler knows that no store changes it.
SPECIALIZED void activate_rows_of(epf_dtype dtype, epf_activation_pass pass, int64_t first,
                                  int64_t count) {
    int64_t whole = pass.width / LANES * LANES;
    for (int64_t row = first; row < first + count; row++) {
        for (int64_t column = 0; column < whole; column += LANES)
            activate_vector(dtype, &pass, row, column, LANES);
        if (whole < pass.width)
            activate_vector(dtype, &pass, row, whole, pass.width % LANES);
    }
}

static void activate_rows(const epf_activation_pass *pass, int64_t first, int64_t count) {
    if (pass->dtype == EPF_BFLOAT16)
        activate_rows_of(EPF_BFLOAT16, *pass, first, count);
    else if (pass->dtype == EPF_FLOAT16)
        activate_rows_of(EPF_FLOAT16, *pass, first, count);
    else
        activate_rows_of(EPF_FLOAT32, *pass, first, count);
}

#endif
