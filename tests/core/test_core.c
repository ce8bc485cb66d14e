// Number formats, size-led structs and overlaps.
#include "check.h"
#include "core/fp8.h"
#include "core/overlap.h"
#include "core/status.h"

#include <math.h>
#include <string.h>

typedef struct format {
    float (*widen)(uint32_t code);
    uint32_t (*narrow)(float value);
    uint32_t largest_finite;
    uint32_t sign;
} format;

static float widen_fp16(uint32_t code) {
    return epf_fp16_to_float((uint16_t)code);
}

static uint32_t narrow_fp16(float value) {
    return epf_float_to_fp16(value);
}

static float widen_bf16(uint32_t code) {
    return epf_bf16_to_float((uint16_t)code);
}

static uint32_t narrow_bf16(float value) {
    return epf_float_to_bf16(value);
}

static float widen_fp8(uint32_t code) {
    return epf_fp8_to_float((uint8_t)code);
}

static uint32_t narrow_fp8(float value) {
    return epf_float_to_fp8(value);
}

static void check_rounding(format f) {
    for (uint32_t code = 0; code < f.largest_finite; code++) {
        float low = f.widen(code);
        float middle = (float)(((double)low + f.widen(code + 1)) / 2);
        CHECK(low < middle);
        CHECK(f.narrow(low) == code && f.narrow(-low) == (code | f.sign));
        CHECK(f.narrow(nextafterf(middle, 0)) == code);
        CHECK(f.narrow(middle) == code + (code & 1));
        CHECK(f.narrow(nextafterf(middle, INFINITY)) == code + 1);
    }
    CHECK(isnan(f.widen(f.narrow(NAN))));
}

static void every_code_rounds_to_nearest_even(void) {
    check_rounding((format){widen_fp16, narrow_fp16, 0x7bff, 0x8000});
    check_rounding((format){widen_bf16, narrow_bf16, 0x7f7f, 0x8000});
    check_rounding((format){widen_fp8, narrow_fp8, 0x7e, 0x80});
}

static void known_codes(void) {
    CHECK(widen_fp16(0x3c00) == 1 && widen_fp16(0x7bff) == 65504 && widen_fp16(1) == 0x1p-24f);
    CHECK(narrow_fp16(65520) == 0x7c00 && narrow_fp16(65519) == 0x7bff);
    CHECK(widen_fp8(0x38) == 1 && widen_fp8(0x7e) == 448 && widen_fp8(1) == 0x1p-9f);
    CHECK(narrow_fp8(1e9f) == 0x7e && narrow_fp8(-1e9f) == 0xfe);
    CHECK(narrow_fp8(INFINITY) == EPF_FP8_NAN && narrow_fp8(-INFINITY) == EPF_FP8_NAN);
}

static void fp8_scales(void) {
    CHECK(epf_fp8_block_scale(0, false).stored == 1e-4f * (1.0f / 448));
    CHECK(epf_fp8_block_scale(7, false).multiplier == 64);
    CHECK(epf_fp8_block_scale(448, true).stored == 1);
    CHECK(epf_fp8_block_scale(449, true).stored == 2);
    CHECK(epf_fp8_block_scale(449, true).multiplier == 0.5f);
    CHECK(epf_ue8m0(0.25f) == 125);
}

static void structs_of_other_versions(void) {
    size_t theirs[3] = {2 * sizeof(size_t), 7, 9};
    size_t ours[3] = {1, 1, 1};
    CHECK_OK(epf_read_struct(ours, sizeof ours, theirs, "args"));
    CHECK(ours[1] == 7 && ours[2] == 0);

    theirs[0] = sizeof theirs;
    CHECK_FAILS(epf_read_struct(ours, 2 * sizeof(size_t), theirs, "args"), EPF_ERROR_ARGUMENT,
                "does not know");
    theirs[2] = 0;
    CHECK_OK(epf_read_struct(ours, 2 * sizeof(size_t), theirs, "args"));

    theirs[0] = 0;
    CHECK_FAILS(epf_read_struct(ours, sizeof ours, theirs, "args"), EPF_ERROR_ARGUMENT,
                "args.size is 0");
    CHECK_FAILS(epf_read_struct(ours, sizeof ours, NULL, "args"), EPF_ERROR_ARGUMENT, "NULL");
}

static int64_t below(uint64_t *seed, int limit) {
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return (int64_t)(*seed >> 33) % limit;
}

static void mark(char *bytes, const epf_region *region, char bit) {
    for (int64_t at = 0; at < region->counts[0] * region->counts[1] * region->counts[2]; at++) {
        int64_t offset = (int64_t)region->begin, rest = at;
        for (int dim = 0; dim < EPF_REGION_DIMS; rest /= region->counts[dim++])
            offset += rest % region->counts[dim] * region->strides[dim];
        for (int64_t byte = 0; byte < region->bytes; byte++)
            bytes[offset + byte] = (char)(bytes[offset + byte] | bit);
    }
}

static void overlaps_are_found_exactly(void) {
    uint64_t seed = 1;
    int refused = 0, trials = 20000;
    for (int trial = 0; trial < trials; trial++) {
        char bytes[512] = {0};
        epf_regions regions = {0};
        for (int nth = 0; nth < 2; nth++) {
            epf_region region = {.name = "array", .use = nth ? EPF_INPUT : EPF_OUTPUT};
            region.begin = 1 + (uintptr_t)below(&seed, 60);
            region.bytes = 1 + below(&seed, 4);
            for (int dim = 0; dim < EPF_REGION_DIMS; dim++) {
                region.counts[dim] = below(&seed, 8) ? 1 + below(&seed, 4) : 0;
                region.strides[dim] = below(&seed, 40);
            }
            mark(bytes, &region, (char)(1 << nth));
            epf_add_region(&regions, &region);
        }
        bool shared = memchr(bytes, 3, sizeof bytes);
        CHECK_THAT((epf_require_apart(&regions) != EPF_OK) == shared, "trial %d", trial);
        refused += shared;
    }
    CHECK(refused > trials / 10 && refused < trials - trials / 10);
}

// Of an output [4, 2] at column `shift` of an input [4, `columns`], both with a stride of 8.
static bool passes(unsigned output, unsigned input, int shift, int columns) {
    static float cells[64];
    epf_regions regions = {0};
    epf_add_matrix(&regions, "output", output, cells + 8 + shift, 4, 2, sizeof *cells, 8);
    epf_add_matrix(&regions, "input", input, cells + 8, 4, columns, sizeof *cells, 8);
    return epf_require_apart(&regions) == EPF_OK;
}

static void some_overlaps_are_harmless(void) {
    CHECK(!passes(EPF_OUTPUT, EPF_STAGE_1, 0, 2) && passes(EPF_INPUT, EPF_INPUT, 0, 2));
    CHECK(passes(EPF_STAGE_2 | EPF_WRITTEN, EPF_STAGE_1, 0, 2));
    unsigned output = EPF_OUTPUT | EPF_ELEMENTWISE, input = EPF_INPUT | EPF_ELEMENTWISE;
    CHECK(passes(output, input, 0, 2) && !passes(output, output, 0, 2));
    CHECK(!passes(output, input, 1, 2) && !passes(output, input, 8, 2));
    output = EPF_OUTPUT | EPF_ROWWISE, input = EPF_INPUT | EPF_ROWWISE;
    CHECK(passes(output, input, 6, 8) && passes(output, input, -1, 7));
    CHECK(!passes(output, input, 7, 8) && !passes(output, input, -1, 8));
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(every_code_rounds_to_nearest_even),
        CASE(known_codes),
        CASE(fp8_scales),
        CASE(structs_of_other_versions),
        CASE(overlaps_are_found_exactly),
        CASE(some_overlaps_are_harmless),
    };
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
