// Small helpers that compile as C11, CUDA and HIP, so that all back ends share one definition.
#ifndef EPF_CORE_COMMON_H
#define EPF_CORE_COMMON_H

#include <epflow/core.h>

#if defined(__CUDACC__) || defined(__HIP__)
#define EPF_INLINE static __host__ __device__ __forceinline__
#define EPF_DEVICE static __device__ __forceinline__
#else
#define EPF_INLINE static inline __attribute__((unused))
#endif

// 1 where the back end EPF_BACKEND_CUDA runs on AMD GPUs.
#ifndef EPF_WITH_HIP
#define EPF_WITH_HIP 0
#endif

#ifdef __cplusplus
#define EPF_BEGIN_C extern "C" {
#define EPF_END_C }
#else
#define EPF_BEGIN_C
#define EPF_END_C
#endif

#define EPF_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

EPF_INLINE int64_t epf_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

EPF_INLINE int64_t epf_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

EPF_INLINE int64_t epf_div_up(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

EPF_INLINE int64_t epf_round_up(int64_t value, int64_t multiple) {
    return epf_div_up(value, multiple) * multiple;
}

// Where a rank's run begins, when `items` are dealt out in contiguous runs, the first
// `items % ranks` one longer. `rank` may be `ranks`, which gives `items`.
EPF_INLINE int epf_run_start(int items, int ranks, int rank) {
    return rank * (items / ranks) + (int)epf_min(rank, items % ranks);
}

#endif
