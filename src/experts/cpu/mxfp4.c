#include "experts/cpu/mxfp4.h"

#include "core/dtype.h"

#include <pthread.h>

#define NAN_SCALE 255

static epf_mxfp4_values table[NAN_SCALE + 1];

// In integers, so that the table does not depend on the first caller's floating-point environment.
static uint32_t magnitude_bits(int scale, int code) {
    if (scale == NAN_SCALE)
        return 0x7fc00000u;
    if (code == 0)
        return 0;
    // E2M1 has a bias of 1, and its one subnormal is 2^-1.
    int exponent = scale + code / 2 - 1;
    uint32_t mantissa = code > 1 && code % 2 ? 1u << 22 : 0;
    if (exponent <= 0)
        return (1u << 23 | mantissa) >> (1 - exponent);
    return exponent >= 255 ? 0x7f800000u : (uint32_t)exponent << 23 | mantissa;
}

static void fill_table(void) {
    for (int scale = 0; scale <= NAN_SCALE; scale++)
        for (int code = 0; code < 16; code++)
            table[scale].of_code[code] =
                epf_bits_float((uint32_t)(code / 8) << 31 | magnitude_bits(scale, code % 8));
}

const epf_mxfp4_values *epf_mxfp4_table(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_table);
    return table;
}
