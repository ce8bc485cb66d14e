// ptx.cuh for AMD GPUs. That file says what each function does.
#ifndef EPF_DEVICE_HIP_INTRINSICS_CUH
#define EPF_DEVICE_HIP_INTRINSICS_CUH

#include "device/hip/clock.h"
#include "device/hip/fp8.h"
#include "device/warp.cuh"

// The compiler gives each ordering and scope the cache controls of the memory model. gfx942 has an
// L2 cache on each of its dies, so even the GPU's own scope needs some.
template <int ORDER, int SCOPE, typename T>
EPF_DEVICE T load_flag(const T *flag) {
    T value = __hip_atomic_load(flag, ORDER, SCOPE);
    epf_hip_forget_memory();
    return value;
}

// ---- Words that blocks pass each other, at the GPU's scope ----

EPF_DEVICE void post_word(int32_t *address, int32_t value) {
    __hip_atomic_store(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

EPF_DEVICE int32_t poll_word(const int32_t *address) {
    return load_flag<__ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT>(address);
}

EPF_DEVICE void add_release(int32_t *counter, int32_t amount) {
    __threadfence();
    __hip_atomic_fetch_add(counter, amount, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

EPF_DEVICE int32_t poll_acquire(const int32_t *counter) {
    return load_flag<__ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT>(counter);
}

// ---- Barriers for a block whose warps reach them in different code ----

EPF_DEVICE void block_barrier() {
    __syncthreads();
}

EPF_DEVICE bool block_barrier_and(bool vote) {
    return __syncthreads_and(vote);
}

// ---- Arithmetic ----

// v_exp_f32, v_rcp_f32 and v_sqrt_f32 are within 1 unit in the last place, and flush subnormals.
EPF_DEVICE float fast_exp2(float value) {
    return __builtin_amdgcn_exp2f(value);
}

EPF_DEVICE float fast_reciprocal(float value) {
    return __builtin_amdgcn_rcpf(value);
}

EPF_DEVICE float fast_sqrt(float value) {
    return __builtin_amdgcn_sqrtf(value);
}

EPF_DEVICE float clamp_keeping_nan(float value, float low, float high) {
    return value < low ? low : value > high ? high : value;
}

// These GPUs keep the sign and payload of a NaN.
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

EPF_DEVICE uint32_t narrow_to_fp16(float value) {
    // Otherwise the compiler may join this to the product before it, and round once for both.
    asm("" : "+v"(value));
    uint32_t bits = __builtin_bit_cast(uint16_t, (_Float16)value);
    return value != value ? EPF_NAN_16 : bits;
}

EPF_DEVICE uint32_t pack_fp16(float low, float high) {
    return narrow_to_fp16(low) | narrow_to_fp16(high) << 16;
}

EPF_DEVICE float2 unpack_fp16(uint32_t pair) {
    return {(float)__builtin_bit_cast(_Float16, (uint16_t)pair),
            (float)__builtin_bit_cast(_Float16, (uint16_t)(pair >> 16))};
}

EPF_DEVICE uint32_t pack_fp8(float low, float high) {
    return epf_hip_float_to_fp8(low) | epf_hip_float_to_fp8(high) << 8;
}

EPF_DEVICE float2 unpack_fp8(uint16_t pair) {
    return {epf_hip_fp8_to_float(pair), epf_hip_fp8_to_float(pair >> 8)};
}

// ---- Memory and ordering. While a kernel runs, system scope holds only in fine-grained or
// uncached memory, which is all that runtime.c and shareable.c allocate. ----

EPF_DEVICE uint64_t load_relaxed(const uint64_t *flag) {
    return load_flag<__ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM>(flag);
}

EPF_DEVICE uint32_t load_relaxed(const uint32_t *flag) {
    return load_flag<__ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM>(flag);
}

EPF_DEVICE uint64_t load_acquire(const uint64_t *flag) {
    return load_flag<__ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM>(flag);
}

EPF_DEVICE void store_relaxed(uint64_t *flag, uint64_t value) {
    __hip_atomic_store(flag, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

EPF_DEVICE void release_fence() {
    __threadfence_system();
}

EPF_DEVICE void acquire_seen(const uint64_t *) {
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
    epf_hip_forget_memory();
}

// Hints for the caches are left out.
EPF_DEVICE void prefetch_line_to_l2(const void *) {}

EPF_DEVICE void prefetch_to_l2(const void *, int, uint64_t = 0) {}

EPF_DEVICE uint64_t cache_policy(bool) {
    return 0;
}

template <typename T>
EPF_DEVICE T *opaque_pointer(T *pointer) {
    return pointer;
}

EPF_DEVICE void *pin_shared(void *pointer) {
    return pointer;
}

// Like the PTX, these take any type's memory, and only global memory.
typedef uint32_t four_words __attribute__((ext_vector_type(4), may_alias));
typedef __attribute__((address_space(1))) four_words *global_words;

EPF_DEVICE uint4 load_cached(const void *address) {
    four_words words = *(global_words)(uintptr_t)address;
    return {words.x, words.y, words.z, words.w};
}

EPF_DEVICE uint4 load_once(const void *address) {
    return load_cached(address);
}

EPF_DEVICE uint4 load_last(const void *address) {
    return load_cached(address);
}

EPF_DEVICE void store_once(void *address, uint4 value) {
    *(global_words)(uintptr_t)address = four_words{value.x, value.y, value.z, value.w};
}

// ---- TMA. As before Hopper, no launch reaches it, since epf_gpu_compiled_for gives 0. ----

EPF_DEVICE void tma_fence() {}

EPF_DEVICE void mbarrier_init(uint64_t *, int = 1) {}

EPF_DEVICE void tma_load(void *, const void *, int, uint64_t *) {}

EPF_DEVICE bool mbarrier_try_wait(uint64_t *, int) {
    return true;
}

EPF_DEVICE void tma_store(void *, const void *, int) {}

EPF_DEVICE void tma_store_wait_read() {}

EPF_DEVICE void tma_store_wait() {}

// ---- Dependent launch. A kernel begins only once the one before it has ended. ----

EPF_DEVICE void grid_dependency_wait() {}

EPF_DEVICE void launch_dependents() {}

// ---- Time ----

EPF_DEVICE uint64_t now_ns() {
    return __builtin_amdgcn_s_memrealtime() * (1000000 / EPF_HIP_CLOCK_KHZ);
}

// s_sleep takes only a constant, in units of 64 cycles.
EPF_DEVICE void sleep_ns(unsigned duration) {
    for (uint64_t began = now_ns(); now_ns() - began < duration;)
        __builtin_amdgcn_s_sleep(2);
}

#endif
