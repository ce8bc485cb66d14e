// What nvcc gives every .cu file, for the host's C++ compiler. EPF_WARP is the number of lanes.
#ifndef EPF_TESTS_EMULATED_BUILTINS_CUH
#define EPF_TESTS_EMULATED_BUILTINS_CUH

#include "kernel.h"

#include <math.h>
#include <string.h>

#define __CUDACC__ 1
#define __CUDA_ARCH__ 800
#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
// A block stays on one thread of the host, which runs no other meanwhile. rewrite.sed turns an
// `extern` array into a pointer to the launch's dynamic shared memory.
#define __shared__ thread_local

#define EMULATED_INLINE static inline __attribute__((always_inline))

// ---- Kernels' addresses ----

template <typename... Parameters>
struct emulated_caller {
    template <size_t AT, typename... Rest>
    struct next {
        template <typename... Taken>
        EMULATED_INLINE void call(const void *kernel, const void *const *, const Taken &...taken) {
            ((void (*)(Parameters...))kernel)(taken...);
        }
    };

    template <size_t AT, typename First, typename... Rest>
    struct next<AT, First, Rest...> {
        template <typename... Taken>
        EMULATED_INLINE void call(const void *kernel, const void *const *arguments,
                                  const Taken &...taken) {
            next<AT + 1, Rest...>::call(kernel, arguments, taken..., *(const First *)arguments[AT]);
        }
    };

    // The launch has already copied the arguments, under the sanitizer's eyes.
    __attribute__((no_sanitize("address"))) static void call(const void *kernel,
                                                             const void *const *arguments) {
        next<0, Parameters...>::call(kernel, arguments);
    }
};

// A launch has only a kernel's address, but must copy its arguments and call it. So rewrite.sed
// leads each cast to `const void *` through this type, which registers a function's signature.
namespace {
struct emulated_address {
    typedef const void *address;
    address value;

    template <typename T>
    emulated_address(T other) : value((address)other) {}

    template <typename... Parameters>
    emulated_address(void (*kernel)(Parameters...)) : value((address)kernel) {
        static const emulated_signature signature = {emulated_caller<Parameters...>::call,
                                                     EPF_WARP,
                                                     sizeof...(Parameters),
                                                     {sizeof(Parameters)...}};
        emulated_register(value, &signature);
    }

    address operator+() const {
        return value;
    }
};
} // namespace

// ---- Vectors ----

#define EMULATED_VECTORS(name, type)                                                               \
    struct __align__(2 * sizeof(type)) name##2 {                                                   \
        type x, y;                                                                                 \
    };                                                                                             \
    struct __align__(4 * sizeof(type)) name##4 {                                                   \
        type x, y, z, w;                                                                           \
    };                                                                                             \
    EMULATED_INLINE name##2 make_##name##2(type x, type y) {                                       \
        return {x, y};                                                                             \
    }                                                                                              \
    EMULATED_INLINE name##4 make_##name##4(type x, type y, type z, type w) {                       \
        return {x, y, z, w};                                                                       \
    }
EMULATED_VECTORS(uchar, unsigned char)
EMULATED_VECTORS(short, short)
EMULATED_VECTORS(ushort, unsigned short)
EMULATED_VECTORS(int, int)
EMULATED_VECTORS(uint, unsigned)
EMULATED_VECTORS(float, float)

// ---- Arithmetic ----

// Of two floats, these ignore one that is NaN.
template <typename A, typename B>
EMULATED_INLINE auto min(A first, B second) -> decltype(first + second) {
    decltype(first + second) a = first, b = second;
    return a < b || b != b ? a : b;
}

template <typename A, typename B>
EMULATED_INLINE auto max(A first, B second) -> decltype(first + second) {
    decltype(first + second) a = first, b = second;
    return a > b || b != b ? a : b;
}

#define fminf(a, b) min<float, float>(a, b)
#define fmaxf(a, b) max<float, float>(a, b)

#define EMULATED_FUNCTION(type, name, parameters, result)                                          \
    EMULATED_INLINE type name parameters {                                                         \
        return result;                                                                             \
    }
EMULATED_FUNCTION(unsigned, __float_as_uint, (float x), __builtin_bit_cast(unsigned, x))
EMULATED_FUNCTION(int, __float_as_int, (float x), __builtin_bit_cast(int, x))
EMULATED_FUNCTION(float, __uint_as_float, (unsigned x), __builtin_bit_cast(float, x))
EMULATED_FUNCTION(float, __int_as_float, (int x), __builtin_bit_cast(float, x))
EMULATED_FUNCTION(float, __fadd_rn, (float a, float b), a + b)
EMULATED_FUNCTION(float, __fsub_rn, (float a, float b), a - b)
EMULATED_FUNCTION(float, __fmul_rn, (float a, float b), (a * b))
EMULATED_FUNCTION(float, __fdiv_rn, (float a, float b), a / b)
EMULATED_FUNCTION(float, __fmaf_rn, (float a, float b, float c), fmaf(a, b, c))
EMULATED_FUNCTION(int, __popc, (unsigned x), __builtin_popcount(x))
EMULATED_FUNCTION(int, __popcll, (unsigned long long x), __builtin_popcountll(x))
EMULATED_FUNCTION(int, __ffs, (int x), __builtin_ffs(x))
EMULATED_FUNCTION(int, __ffsll, (long long x), __builtin_ffsll(x))
EMULATED_FUNCTION(int, __clz, (int x), x ? __builtin_clz(x) : 32)
EMULATED_FUNCTION(int, __clzll, (long long x), x ? __builtin_clzll(x) : 64)
EMULATED_FUNCTION(unsigned, __umulhi, (unsigned a, unsigned b), ((uint64_t)a * b >> 32))
EMULATED_FUNCTION(uint64_t, __umul64hi, (uint64_t a, uint64_t b), ((__uint128_t)a * b >> 64))
EMULATED_FUNCTION(unsigned, __funnelshift_lc, (unsigned low, unsigned high, unsigned shift),
                  ((uint64_t)high << 32 | low) << min(shift, 32) >> 32)

// ---- Memory ----

template <typename T>
EMULATED_INLINE T __ldg(const T *address) {
    if ((uintptr_t)address % alignof(T))
        emulated_fail("a load of %zu bytes at %p is not aligned", sizeof(T), address);
    return *address;
}

#define __ldcs __ldg
#define __ldcg __ldg

// The host's threads and other processes see a kernel's memory too.
EMULATED_INLINE void __threadfence() {
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
}

#define __threadfence_block __threadfence
#define __threadfence_system __threadfence

#define EMULATED_ATOMIC(name, result)                                                              \
    template <typename T, typename V>                                                              \
    static T name(T *address, V given) {                                                           \
        emulated_atomic();                                                                         \
        T value = (T)given, old = *address, next;                                                  \
        do                                                                                         \
            next = (result);                                                                       \
        while (!__atomic_compare_exchange(address, &old, &next, false, __ATOMIC_RELAXED,           \
                                          __ATOMIC_RELAXED));                                      \
        return old;                                                                                \
    }
EMULATED_ATOMIC(atomicAdd, old + value)
EMULATED_ATOMIC(atomicSub, old - value)
EMULATED_ATOMIC(atomicMin, min(old, value))
EMULATED_ATOMIC(atomicMax, max(old, value))
EMULATED_ATOMIC(atomicAnd, (old & value))
EMULATED_ATOMIC(atomicOr, old | value)
EMULATED_ATOMIC(atomicXor, old ^ value)
EMULATED_ATOMIC(atomicExch, value)
EMULATED_ATOMIC(atomicInc, old >= value ? 0 : old + 1)

template <typename T, typename E, typename V>
static T atomicCAS(T *address, E expected, V value) {
    emulated_atomic();
    T old = (T)expected;
    __atomic_compare_exchange_n(address, &old, (T)value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return old;
}

// ---- Collectives ----

EMULATED_FUNCTION(void, __syncthreads, (), (void)emulated_barrier(EMULATED_BARRIER, false))
EMULATED_FUNCTION(int, __syncthreads_and, (int vote),
                  !emulated_barrier(EMULATED_BARRIER_AND, !vote))
EMULATED_FUNCTION(int, __syncthreads_or, (int vote), !!emulated_barrier(EMULATED_BARRIER_OR, vote))
EMULATED_FUNCTION(int, __syncthreads_count, (int vote),
                  emulated_barrier(EMULATED_BARRIER_COUNT, vote))

EMULATED_FUNCTION(void, __syncwarp, (uint64_t mask = UINT64_MAX),
                  (void)emulated_warp_collective(EMULATED_WARP_SYNC, mask, 0, 0))
EMULATED_FUNCTION(uint64_t, __ballot_sync, (uint64_t mask, int vote),
                  emulated_warp_collective(EMULATED_BALLOT, mask, vote != 0, 0))
EMULATED_FUNCTION(int, __any_sync, (uint64_t mask, int vote), __ballot_sync(mask, vote) != 0)
EMULATED_FUNCTION(int, __all_sync, (uint64_t mask, int vote), __ballot_sync(mask, !vote) == 0)
EMULATED_FUNCTION(uint64_t, __match_any_sync, (uint64_t mask, uint64_t value),
                  emulated_warp_collective(EMULATED_MATCH, mask, value, 0))

#define EMULATED_SHUFFLE_AS(name, kind)                                                            \
    template <typename T>                                                                          \
    EMULATED_INLINE T name(uint64_t mask, T value, int operand) {                                  \
        return (T)emulated_warp_collective(kind, mask, (uint64_t)value, operand);                  \
    }                                                                                              \
    EMULATED_FUNCTION(float, name, (uint64_t mask, float value, int operand),                      \
                      __uint_as_float(name(mask, __float_as_uint(value), operand)))                \
    EMULATED_FUNCTION(                                                                             \
        double, name, (uint64_t mask, double value, int operand),                                  \
        __builtin_bit_cast(double, name(mask, __builtin_bit_cast(uint64_t, value), operand)))
EMULATED_SHUFFLE_AS(__shfl_sync, EMULATED_SHUFFLE)
EMULATED_SHUFFLE_AS(__shfl_up_sync, EMULATED_SHUFFLE_UP)
EMULATED_SHUFFLE_AS(__shfl_down_sync, EMULATED_SHUFFLE_DOWN)
EMULATED_SHUFFLE_AS(__shfl_xor_sync, EMULATED_SHUFFLE_XOR)

#define EMULATED_REDUCE_AS(name, kind)                                                             \
    EMULATED_FUNCTION(int, name, (uint64_t mask, int value),                                       \
                      (int)emulated_warp_collective(kind, mask, value, 0))                         \
    EMULATED_FUNCTION(unsigned, name, (uint64_t mask, unsigned value),                             \
                      (unsigned)emulated_warp_collective(kind, mask, value, 0))
EMULATED_REDUCE_AS(__reduce_add_sync, EMULATED_REDUCE_ADD)
EMULATED_REDUCE_AS(__reduce_min_sync, EMULATED_REDUCE_MIN)
EMULATED_REDUCE_AS(__reduce_max_sync, EMULATED_REDUCE_MAX)
EMULATED_REDUCE_AS(__reduce_and_sync, EMULATED_REDUCE_AND)
EMULATED_REDUCE_AS(__reduce_or_sync, EMULATED_REDUCE_OR)

#endif
