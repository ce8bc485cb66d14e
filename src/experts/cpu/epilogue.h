// What follows a product: the activation, and rounding to `dtype`. Both pass a NaN on.
#ifndef EPF_EXPERTS_CPU_EPILOGUE_H
#define EPF_EXPERTS_CPU_EPILOGUE_H

#include "experts/cpu/decode.h"
#include "experts/cpu/kernels.h"
#include "gate/cpu/score.h"

EPF_INLINE floats gated_activation(const epf_gating *gating, floats gate, floats up) {
    floats limit = all_floats(gating->limit);
    gate = min_floats(limit, gate);
    up = max_floats(-limit, min_floats(limit, up));
    floats slope = all_floats(gating->linear);
    // Zero times an infinite gate would be NaN.
    if (gating->cubic != 0)
        slope = multiply_add(gating->cubic * gate, gate, slope);
    return gate * sigmoid(gate * slope) * (up + gating->up_offset);
}

EPF_INLINE void activate(const epf_ffn *ffn, epf_block_sums *first, const epf_block_sums *second) {
    for (int at = 0; at < EPF_BLOCK_OUTPUTS; at += LANES) {
        floats result;
        if (ffn->interleaved) {
            const float *from =
                (2 * at < EPF_BLOCK_OUTPUTS ? first : second)->values + 2 * at % EPF_BLOCK_OUTPUTS;
            pair both = split(decode(FP32, (const char *)from));
            result = gated_activation(&ffn->gating, both.parts[0], both.parts[1]);
        } else if (ffn->gated) {
            result = gated_activation(&ffn->gating, load_floats(first->values + at),
                                      load_floats(second->values + at));
        } else {
            floats up = max_floats((floats){0}, load_floats(first->values + at));
            result = up * up;
        }
        store_floats(first->values + at, result);
    }
}

// Which NaN a sum keeps depends on the order of an instruction's operands, so all become one.
static floats with_one_nan(floats values) {
    return pick_floats(((ints)values & INT32_MAX) > 0x7f800000, (floats)all_ints(INT32_MAX),
                       values);
}

EPF_INLINE halves narrow(floats values, epf_dtype dtype) {
    if (dtype == EPF_BFLOAT16) {
        words bits = (words)values, rounded = bits + 0x7fffu + (bits >> 16 & 1u);
        rounded = (words)pick_ints((ints)bits == INT32_MAX, (ints)bits, (ints)rounded);
        return __builtin_convertvector(rounded >> 16, halves);
    }
#if LANES > 4
    return (halves)WIDE(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT);
#else
    return (halves){epf_float_to_fp16(values[0]), epf_float_to_fp16(values[1]),
                    epf_float_to_fp16(values[2]), epf_float_to_fp16(values[3])};
#endif
}

EPF_INLINE void store(epf_dtype dtype, const epf_block_sums *sums, int count, char *to) {
    union {
        floats wide[EPF_BLOCK_OUTPUTS / LANES];
        halves narrow[EPF_BLOCK_OUTPUTS / LANES];
    } rounded;
    for (int64_t at = 0; at < EPF_BLOCK_OUTPUTS / LANES; at++) {
        floats values = with_one_nan(load_floats(sums->values + at * LANES));
        if (dtype == EPF_FLOAT32)
            rounded.wide[at] = values;
        else
            rounded.narrow[at] = narrow(values, dtype);
    }
    memcpy(to, &rounded, (size_t)count * (size_t)epf_dtype_bytes(dtype));
}

#endif
