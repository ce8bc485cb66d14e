// Takes the place of src/device/ptx.cuh, which says what each function does. The emulated GPU has
// compute capability 8.0.
#ifndef EPF_DEVICE_PTX_CUH
#define EPF_DEVICE_PTX_CUH

#include "core/fp8.h"
#include "device/warp.cuh"

#include <float.h>

template <typename T>
EMULATED_INLINE T *require_aligned(T *address) {
    if ((uintptr_t)address % sizeof(T))
        emulated_fail("an access of %zu bytes at %p is not aligned", sizeof(T), address);
    return address;
}

template <typename T>
EPF_DEVICE T poll_flag(const T *flag) {
    emulated_poll();
    return __atomic_load_n(require_aligned(flag), __ATOMIC_ACQUIRE);
}

template <typename T>
EPF_DEVICE void store_flag(T *flag, T value) {
    __atomic_store_n(require_aligned(flag), value, __ATOMIC_RELEASE);
    emulated_signal();
}

// ---- Words that blocks pass each other ----

EPF_DEVICE void post_word(int32_t *address, int32_t value) {
    store_flag(address, value);
}

EPF_DEVICE int32_t poll_word(const int32_t *address) {
    return poll_flag(address);
}

EPF_DEVICE void add_release(int32_t *counter, int32_t amount) {
    __atomic_fetch_add(counter, amount, __ATOMIC_RELEASE);
    emulated_signal();
}

EPF_DEVICE int32_t poll_acquire(const int32_t *counter) {
    return poll_flag(counter);
}

// ---- Barriers ----

EPF_DEVICE void block_barrier() {
    __syncthreads();
}

EPF_DEVICE bool block_barrier_and(bool vote) {
    return __syncthreads_and(vote);
}

// ---- Arithmetic ----

EPF_DEVICE float flush_subnormal(float value) {
    return fabsf(value) < FLT_MIN ? copysignf(0, value) : value;
}

EPF_DEVICE float fast_exp2(float value) {
    return flush_subnormal(exp2f(value));
}

EPF_DEVICE float fast_reciprocal(float value) {
    return flush_subnormal(1 / flush_subnormal(value));
}

EPF_DEVICE float fast_sqrt(float value) {
    return sqrtf(flush_subnormal(value));
}

EPF_DEVICE float clamp_keeping_nan(float value, float low, float high) {
    return value < low ? low : value > high ? high : value;
}

// The processor keeps the sign and payload of a NaN.
EPF_DEVICE uint32_t bits_of_result(float result) {
    return result != result ? 0x7fffffff : __float_as_uint(result);
}

EPF_DEVICE unsigned add_then_max(unsigned a, unsigned b, unsigned c) {
    return max(a + b, c);
}

// ---- Pairs of narrow numbers ----

EPF_DEVICE uint32_t pack_bf16(float low, float high) {
    return epf_float_to_bf16(low) | (uint32_t)epf_float_to_bf16(high) << 16;
}

EPF_DEVICE uint32_t pack_fp16(float low, float high) {
    return epf_float_to_fp16(low) | (uint32_t)epf_float_to_fp16(high) << 16;
}

EPF_DEVICE float2 unpack_fp16(uint32_t pair) {
    return {epf_fp16_to_float((uint16_t)pair), epf_fp16_to_float((uint16_t)(pair >> 16))};
}

EPF_DEVICE uint32_t pack_fp8(float low, float high) {
    return epf_float_to_fp8(low) | (uint32_t)epf_float_to_fp8(high) << 8;
}

EPF_DEVICE float2 unpack_fp8(uint16_t pair) {
    return {epf_fp8_to_float((uint8_t)pair), epf_fp8_to_float((uint8_t)(pair >> 8))};
}

// ---- Memory and ordering ----

EPF_DEVICE uint64_t load_relaxed(const uint64_t *flag) {
    return poll_flag(flag);
}

EPF_DEVICE uint32_t load_relaxed(const uint32_t *flag) {
    return poll_flag(flag);
}

EPF_DEVICE uint64_t load_acquire(const uint64_t *flag) {
    return poll_flag(flag);
}

EPF_DEVICE void store_relaxed(uint64_t *flag, uint64_t value) {
    store_flag(flag, value);
}

EPF_DEVICE void release_fence() {
    __threadfence_system();
}

EPF_DEVICE void acquire_seen(const uint64_t *flag) {
    (void)load_acquire(flag);
}

EPF_DEVICE void prefetch_line_to_l2(const void *) {}

template <typename T>
EMULATED_INLINE T *opaque_pointer(T *pointer) {
    return pointer;
}

EPF_DEVICE void *pin_shared(void *pointer) {
    return (void *)warp_shuffle((uintptr_t)pointer + lane_id(), 0);
}

EPF_DEVICE uint64_t cache_policy(bool read_once) {
    return read_once;
}

EPF_DEVICE uint4 load_cached(const void *address) {
    return *require_aligned((const uint4 *)address);
}

EPF_DEVICE uint4 load_once(const void *address) {
    return *require_aligned((const uint4 *)address);
}

EPF_DEVICE uint4 load_last(const void *address) {
    return *require_aligned((const uint4 *)address);
}

EPF_DEVICE void store_once(void *address, uint4 value) {
    *require_aligned((uint4 *)address) = value;
}

// ---- TMA ----

#define HOPPER_ONLY(type, name)                                                                    \
    template <typename... Arguments>                                                               \
    EPF_DEVICE type name(Arguments...) {                                                           \
        emulated_fail(#name " needs Hopper");                                                      \
    }
HOPPER_ONLY(void, tma_fence)
HOPPER_ONLY(void, mbarrier_init)
HOPPER_ONLY(void, tma_load)
HOPPER_ONLY(bool, mbarrier_try_wait)
HOPPER_ONLY(void, tma_store)
HOPPER_ONLY(void, tma_store_wait_read)
HOPPER_ONLY(void, tma_store_wait)
#undef HOPPER_ONLY

EPF_DEVICE void prefetch_to_l2(const void *, int, uint64_t = 0) {}

// ---- Dependent launch ----

EPF_DEVICE void grid_dependency_wait() {}

EPF_DEVICE void launch_dependents() {}

// ---- Time ----

EPF_DEVICE uint64_t now_ns() {
    emulated_poll();
    return emulated_now_ns();
}

EPF_DEVICE void sleep_ns(unsigned) {
    emulated_sleep();
}

#endif
