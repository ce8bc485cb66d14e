// A solver's phases, from one source: plain loops in C, and the work of one block in a kernel.
//
// All of a block's threads call a phase, with the same arguments, and its loop gives each a share
// of the iterations. Those meet only in integer sums, minima and maxima, which no order changes. A
// barrier comes between a phase and any that reads what it wrote.
#ifndef EPF_BALANCE_SOLVE_PHASES_H
#define EPF_BALANCE_SOLVE_PHASES_H

#include "core/common.h"

#ifdef EPF_DEVICE
#include "device/warp.cuh"

#define EPF_PHASE EPF_DEVICE
// Such a loop runs once or twice, so unrolling it would only add code.
// NOLINTBEGIN(bugprone-macro-parentheses): a declaration takes none.
#define EPF_FOR_EACH(index, count)                                                                 \
    _Pragma("unroll 1") for (int index = threadIdx.x; index < (count); index += blockDim.x)

EPF_PHASE void epf_barrier(void) {
    __syncthreads();
}

EPF_PHASE bool epf_barrier_or(bool vote) {
    return __syncthreads_or(vote);
}

EPF_PHASE void epf_add_to(int32_t *word, int32_t value) {
    atomicAdd(word, value);
}

EPF_PHASE void epf_lower_to(int32_t *word, int32_t value) {
    atomicMin(word, value);
}

EPF_PHASE void epf_raise_to(int32_t *word, int32_t value) {
    atomicMax(word, value);
}

// Of words that are not negative. Each warp finds it alone, which needs no barrier.
EPF_PHASE int32_t epf_largest(const int32_t *words, int count) {
    int32_t largest = 0;
#pragma unroll 1
    for (int at = lane_id(); at < count; at += WARP)
        largest = max(largest, words[at]);
    return (int32_t)warp_max((unsigned)largest);
}
#else
#define EPF_PHASE EPF_INLINE
#define EPF_FOR_EACH(index, count) for (int index = 0; index < (count); index++)
// NOLINTEND(bugprone-macro-parentheses)

EPF_PHASE void epf_barrier(void) {}

EPF_PHASE bool epf_barrier_or(bool vote) {
    return vote;
}

EPF_PHASE void epf_add_to(int32_t *word, int32_t value) {
    *word += value;
}

EPF_PHASE void epf_lower_to(int32_t *word, int32_t value) {
    *word = value < *word ? value : *word;
}

EPF_PHASE void epf_raise_to(int32_t *word, int32_t value) {
    *word = value > *word ? value : *word;
}

EPF_PHASE int32_t epf_largest(const int32_t *words, int count) {
    int32_t largest = 0;
    for (int at = 0; at < count; at++)
        epf_raise_to(&largest, words[at]);
    return largest;
}
#endif

EPF_PHASE void epf_fill_shared(int32_t *words, int count, int32_t value) {
    EPF_FOR_EACH (at, count)
        words[at] = value;
}

#endif
