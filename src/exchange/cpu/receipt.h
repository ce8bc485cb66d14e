// A receipt's arrays are all optional.
#ifndef EPF_EXCHANGE_CPU_RECEIPT_H
#define EPF_EXCHANGE_CPU_RECEIPT_H

#include "core/common.h"

static inline void epf_store_if_given(int32_t *array, int64_t index, int32_t value) {
    if (array)
        array[index] = value;
}

static inline void epf_fill_if_given(int32_t *array, int64_t begin, int64_t end, int32_t value) {
    for (int64_t index = begin; array && index < end; index++)
        array[index] = value;
}

#endif
