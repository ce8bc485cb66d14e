// A checked conversion, and the rules that both back ends read it by.
#ifndef EPF_CONVERT_CONVERSION_H
#define EPF_CONVERT_CONVERSION_H

#include "core/dtype.h"

#include <epflow/convert.h>

typedef enum epf_direction {
    EPF_LISTS_TO_DENSE,
    EPF_DENSE_TO_LISTS,
    EPF_GATHER_FROM_DENSE,
    EPF_DIRECTIONS
} epf_direction;

// With `local_ids`, the API layer leaves `first_expert` 0 and `experts` equal to `columns`, so
// kernels need not know of it. It also fills in every default.
typedef epf_convert_args epf_conversion;

#define EPF_NO_COLUMN (-1)

EPF_INLINE int epf_bitmap_bytes(const epf_conversion *call) {
    return (call->columns + 7) / 8;
}

EPF_INLINE int64_t epf_listed_id(const epf_conversion *call, int64_t token, int k) {
    return epf_load_id(call->ids, call->ids_dtype, token * call->ids_stride + k);
}

EPF_INLINE float epf_listed_weight(const epf_conversion *call, int64_t token, int k) {
    return call->weights ? call->weights[token * call->weights_stride + k] : 1.0f;
}

EPF_INLINE bool epf_is_bad_id(const epf_conversion *call, int64_t id) {
    return id < EPF_NO_EXPERT || id >= call->experts;
}

EPF_INLINE int epf_column_of(const epf_conversion *call, int64_t id) {
    uint64_t column = (uint64_t)id - (uint64_t)call->first_expert;
    return column < (uint64_t)call->columns ? (int)column : EPF_NO_COLUMN;
}

EPF_INLINE float epf_dense_value(const epf_conversion *call, int64_t token, int column) {
    if (column == EPF_NO_COLUMN)
        return 0.0f;
    return call->probabilities ? call->probabilities[token * call->probabilities_stride + column]
                               : 1.0f;
}

// Makes `column`, which may be EPF_NO_COLUMN, the token's choice number k.
EPF_INLINE void epf_list_choice(const epf_conversion *call, int64_t token, int k, int column) {
    epf_store_id(call->ids, call->ids_dtype, token * call->ids_stride + k,
                 column == EPF_NO_COLUMN ? EPF_NO_EXPERT : call->first_expert + column);
    if (call->weights)
        call->weights[token * call->weights_stride + k] = epf_dense_value(call, token, column);
}

// Bit i tells whether byte i is non-zero. The sum carries any low bit of a byte into its top one,
// and the product lines the top bits up in the highest byte.
EPF_INLINE unsigned epf_nonzero_bytes(uint64_t bytes) {
    const uint64_t low = 0x7f7f7f7f7f7f7f7fu;
    return (unsigned)(((((bytes & low) + low) | bytes) & ~low) * 0x0002040810204081u >> 56);
}

// A bit for each chosen one of the eight columns from 8 * `octet` on, of which one at least exists.
EPF_INLINE unsigned epf_chosen_octet(const epf_conversion *call, int64_t token, int octet) {
    int count = (int)epf_min(call->columns - 8 * octet, 8);
    if (call->bitmap)
        return call->bitmap[token * call->bitmap_stride + octet] & ((1u << count) - 1);
    const uint8_t *bytes = call->map + token * call->map_stride + 8 * (int64_t)octet;
    if (count == 8 && (uintptr_t)bytes % 8 == 0) {
        uint64_t word;
        memcpy(&word, __builtin_assume_aligned(bytes, 8), sizeof word);
        return epf_nonzero_bytes(word);
    }
    unsigned bits = 0;
    for (int at = 0; at < count; at++)
        bits |= (unsigned)(bytes[at] != 0) << at;
    return bits;
}

EPF_BEGIN_C
epf_status epf_convert_cpu(epf_direction direction, const epf_conversion *given);
// On the current device. Takes T above 0.
epf_status epf_convert_cuda(epf_direction direction, const epf_conversion *call, epf_stream stream);
epf_status epf_convert_cuda_preload(void);
EPF_END_C

#endif
