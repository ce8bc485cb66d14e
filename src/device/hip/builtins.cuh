// What nvcc gives every .cu file, for HIP's compiler, which includes this first. Where HIP has a
// name with another meaning, or only in some releases, a macro puts ours in its place.
//
// "The memory model" is that of gfx942 in LLVM's "User Guide for AMDGPU Backend".
#ifndef EPF_DEVICE_HIP_BUILTINS_CUH
#define EPF_DEVICE_HIP_BUILTINS_CUH

#include <hip/hip_runtime.h>

#include <math.h>
#include <stdint.h>
#include <string.h>

// Both have waves of 64 lanes, barriers that count waves, and the clock of clock.h.
#if defined(__HIP_DEVICE_COMPILE__) && !defined(__gfx942__) && !defined(__gfx950__)
#error "The HIP back end is for gfx942 and gfx950"
#endif
#define EPF_WARP 64

#define EPF_BUILTIN static __device__ __forceinline__

// ---- Kernels ----

// HIP's second argument counts waves on a SIMD where CUDA's counts blocks on an SM, and could only
// force spills.
#undef __launch_bounds__
#define EPF_FIRST(first, ...) first
#define __launch_bounds__(...)                                                                     \
    __attribute__((amdgpu_flat_work_group_size(1, EPF_FIRST(__VA_ARGS__, 0))))

// Clang reads an argument in place unless its address reaches a call, and then copies all of it to
// every lane's scratch memory. So cold functions are inlined too.
#undef __grid_constant__
#define __grid_constant__
#undef __noinline__
#define __noinline__ __forceinline__

// ---- Vectors. HIP's are classes, in which {x} fills every element and not just the first. ----

template <typename T>
struct alignas(2 * sizeof(T)) epf_hip_two {
    T x, y;
};

template <typename T>
struct alignas(4 * sizeof(T)) epf_hip_four {
    T x, y, z, w;
};

#define float2 epf_hip_two<float>
#define float4 epf_hip_four<float>
#define int2 epf_hip_two<int>
#define int4 epf_hip_four<int>
#define uint2 epf_hip_two<unsigned>
#define uint4 epf_hip_four<unsigned>
#define make_uint4(...) (uint4{__VA_ARGS__})

// ---- Arithmetic ----

// HIP lacks CUDA's overloads for mixed types, and would compare (unsigned, int) as signed or as
// double. Of two floats, these ignore one that is NaN.
#define EPF_EXTREME(name, beats, of_floats)                                                        \
    template <typename A, typename B>                                                              \
    static __host__ __device__ __forceinline__ auto name(A first, B second) {                      \
        decltype(first + second) a = first, b = second;                                            \
        return a beats b ? a : b;                                                                  \
    }                                                                                              \
    static __host__ __device__ __forceinline__ float name(float a, float b) {                      \
        return of_floats(a, b);                                                                    \
    }
EPF_EXTREME(epf_hip_min, <, __builtin_fminf)
EPF_EXTREME(epf_hip_max, >, __builtin_fmaxf)
#undef EPF_EXTREME
#define min(...) epf_hip_min(__VA_ARGS__)
#define max(...) epf_hip_max(__VA_ARGS__)

// ---- Memory ----

template <typename T>
EPF_BUILTIN T epf_hip_load(const T *address) {
    return *address;
}

#define __ldg epf_hip_load
#define __ldcs epf_hip_load
#define __ldcg epf_hip_load

// Follows every acquire. The compiler sends a uniform load through the scalar cache, which no fence
// invalidates, unless something earlier in the kernel may have written that memory. A fence does
// not count as such, and this does.
EPF_BUILTIN void epf_hip_forget_memory() {
    asm volatile("" ::: "memory");
}

// Waits for all of the wave's accesses, and its write-backs of the L2 cache.
EPF_BUILTIN void epf_hip_drain() {
    asm volatile("s_waitcnt vmcnt(0) lgkmcnt(0)" ::: "memory");
}

// A release writes the L2 cache back, and must wait for that. Compilers without LLVM's fix 178316,
// Clang 22 among them, drop the wait where no other access is under way. The empty scope is the
// system's.
#define EPF_HIP_FENCE(scope)                                                                       \
    (__builtin_amdgcn_fence(__ATOMIC_RELEASE, scope), epf_hip_drain(),                             \
     __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, scope), epf_hip_forget_memory())

#define __threadfence() EPF_HIP_FENCE("agent")
#define __threadfence_system() EPF_HIP_FENCE("")

// ---- A block's barriers. s_barrier counts waves wherever they are in the code. ----

// The kernels let one thread's fence release what the others stored before a barrier. But a fence
// waits only for its own wave's stores, and HIP's barrier for none to global memory, so a flag
// could overtake a row on its way to a peer. Each wave therefore waits for its own here.
EPF_BUILTIN void epf_hip_barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    epf_hip_drain();
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

EPF_BUILTIN bool epf_hip_barrier_or(bool vote) {
    __shared__ uint32_t votes[1024 / EPF_WARP];
    unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, lane = thread % EPF_WARP;
    bool in_wave = __ballot(vote) != 0;
    if (lane == 0)
        votes[thread / EPF_WARP] = in_wave;
    epf_hip_barrier(); // Every wave has voted.
    bool in_block = __ballot(lane * EPF_WARP < blockDim.x * blockDim.y && votes[lane]) != 0;
    epf_hip_barrier(); // Every wave has read the votes.
    return in_block;
}

#define __syncthreads epf_hip_barrier
#define __syncthreads_or epf_hip_barrier_or
#define __syncthreads_and(vote) (!epf_hip_barrier_or(!(vote)))

// ---- A wave's collectives. All its lanes take part, in lockstep, so masks are dropped. ----

// Only holds the compiler back: a wave's accesses reach memory in their order.
EPF_BUILTIN void epf_hip_wave_sync() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// A turn for each distinct value.
EPF_BUILTIN uint64_t epf_hip_match(int value) {
    uint64_t own = 0;
    for (uint64_t left = ~UINT64_C(0); left;) {
        bool same = value == __builtin_amdgcn_readlane(value, __builtin_ctzll(left));
        uint64_t lanes = __ballot(same);
        own = same ? lanes : own;
        left &= ~lanes;
    }
    return own;
}

template <typename JOIN>
EPF_BUILTIN unsigned epf_hip_reduce(unsigned value, JOIN join) {
#pragma unroll
    for (int mask = EPF_WARP / 2; mask > 0; mask /= 2)
        value = join(value, __shfl_xor(value, mask));
    return value;
}

#define EPF_REDUCE(value, result)                                                                  \
    epf_hip_reduce(value, [](unsigned a, unsigned b) { return result; })

#define __syncwarp epf_hip_wave_sync
#define __ballot_sync(mask, vote) __ballot(vote)
#define __all_sync(mask, vote) (__ballot(!(vote)) == 0)
#define __match_any_sync(mask, value) epf_hip_match(value)
#define __shfl_sync(mask, value, lane) __shfl(value, lane)
#define __shfl_up_sync(mask, value, distance) __shfl_up(value, distance)
#define __shfl_xor_sync(mask, value, bits) __shfl_xor(value, bits)
#define __reduce_add_sync(mask, value) EPF_REDUCE(value, a + b)
#define __reduce_max_sync(mask, value) EPF_REDUCE(value, max(a, b))
#define __reduce_or_sync(mask, value) EPF_REDUCE(value, a | b)

#endif
