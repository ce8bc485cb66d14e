// Inline PTX. A function added here needs its forms in hip/intrinsics.cuh and in the emulator.
#ifdef __HIP__
#include "device/hip/intrinsics.cuh"
#elif !defined(EPF_DEVICE_PTX_CUH)
#define EPF_DEVICE_PTX_CUH

#include "core/fp8.h"
#include "device/warp.cuh"

#define EPF_NVCC_VERSION (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)

// ---- Words that blocks pass each other, at the GPU's scope ----

// These two are relaxed.
EPF_DEVICE void post_word(int32_t *address, int32_t value) {
    asm volatile("st.relaxed.gpu.global.s32 [%0], %1;" ::"l"(address), "r"(value));
}

EPF_DEVICE int32_t poll_word(const int32_t *address) {
    int32_t value;
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

// A counter that orders other memory too.
EPF_DEVICE void add_release(int32_t *counter, int32_t amount) {
    asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

EPF_DEVICE int32_t poll_acquire(const int32_t *counter) {
    int32_t value;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

// ---- Barriers for a block whose warps reach them in different code ----

EPF_DEVICE void block_barrier() {
    asm volatile("barrier.sync 0;" ::: "memory");
}

EPF_DEVICE bool block_barrier_and(bool vote) {
    uint32_t all;
    asm volatile("{ .reg .pred vote; setp.ne.u32 vote, %1, 0; barrier.red.and.pred vote, 0, vote;"
                 "  selp.u32 %0, 1, 0, vote; }"
                 : "=r"(all)
                 : "r"((uint32_t)vote)
                 : "memory");
    return all;
}

// ---- Arithmetic ----

// These three are within 2 units in the last place, and treat subnormal numbers as zero.
EPF_DEVICE float fast_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

EPF_DEVICE float fast_reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

EPF_DEVICE float fast_sqrt(float value) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// Unlike fminf and fmaxf, this passes a NaN on.
EPF_DEVICE float clamp_keeping_nan(float value, float low, float high) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(low));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(high));
    return value;
}

// The bits of what an addition or a product has just given, which for any NaN are 0x7fffffff.
EPF_DEVICE uint32_t bits_of_result(float result) {
    return __float_as_uint(result);
}

// max(a + b, c), where the sum wraps. One instruction from Hopper on.
EPF_DEVICE unsigned add_then_max(unsigned a, unsigned b, unsigned c) {
    return __viaddmax_u32(a, b, c);
}

// ---- Pairs of narrow numbers, the first in the low half. All round to nearest even. ----

EPF_DEVICE uint32_t pack_bf16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

EPF_DEVICE uint32_t pack_fp16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

EPF_DEVICE float2 unpack_fp16(uint32_t pair) {
    float2 values;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
}

// Ada has the conversions of FP8 too, but CUDA 12.0 allows them only from Hopper on.
#define EPF_CONVERTS_FP8 (__CUDA_ARCH__ >= (EPF_NVCC_VERSION >= 1201 ? 890 : 900))

// E4M3, saturating.
EPF_DEVICE uint32_t pack_fp8(float low, float high) {
#if EPF_CONVERTS_FP8
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return epf_float_to_fp8(low) | (uint32_t)epf_float_to_fp8(high) << 8;
#endif
}

EPF_DEVICE float2 unpack_fp8(uint16_t pair) {
#if EPF_CONVERTS_FP8
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    return unpack_fp16(halves);
#else
    return {epf_fp8_to_float((uint8_t)pair), epf_fp8_to_float((uint8_t)(pair >> 8))};
#endif
}

// ---- Memory and ordering ----

// Flags are in global memory, and shared with other GPUs and the host: all at system scope.

EPF_DEVICE uint64_t load_relaxed(const uint64_t *flag) {
    uint64_t value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    return value;
}

EPF_DEVICE uint32_t load_relaxed(const uint32_t *flag) {
    uint32_t value;
    asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

EPF_DEVICE uint64_t load_acquire(const uint64_t *flag) {
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    return value;
}

EPF_DEVICE void store_relaxed(uint64_t *flag, uint64_t value) {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

// Makes this thread's later relaxed stores release all that it has written, or has seen written
// through a barrier.
EPF_DEVICE void release_fence() {
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

// Acquires a flag that this thread has already seen with `load_relaxed`, which unlike an acquiring
// load lets the thread go on while it is under way.
EPF_DEVICE void acquire_seen(const uint64_t *flag) {
#if __CUDA_ARCH__ >= 900 && EPF_NVCC_VERSION >= 1300
    (void)flag;
    asm volatile("fence.acquire.sys;" ::: "memory");
#else
    (void)load_acquire(flag);
#endif
}

// A hint.
EPF_DEVICE void prefetch_line_to_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Keeps the compiler from folding later offsets into the sum that made `pointer`.
template <typename T>
EPF_DEVICE T *opaque_pointer(T *pointer) {
    asm("" : "+l"(pointer));
    return pointer;
}

EPF_DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

// The same address in shared memory, held in a register. The compiler would otherwise work it out
// at each use from a special register, which is slow to read. Every lane must call it.
EPF_DEVICE void *pin_shared(void *pointer) {
    return __cvta_shared_to_generic(warp_shuffle(shared_address(pointer) + lane_id(), 0));
}

// For the second-level cache. What is `read_once` is the first to leave it.
EPF_DEVICE uint64_t cache_policy(bool read_once) {
    uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    return read_once ? first : normal;
}

// For global memory that is read once, and would only push tables out of the first-level cache.
EPF_DEVICE uint4 load_once(const void *address) {
    uint4 value;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(address));
    return value;
}

// The same, for memory that nothing reads again: it is also the first to leave the second-level
// cache.
EPF_DEVICE uint4 load_last(const void *address) {
    uint4 value;
    uint64_t policy = cache_policy(true);
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(address), "l"(policy));
    return value;
}

EPF_DEVICE uint4 load_cached(const void *address) {
    uint4 value;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(address));
    return value;
}

EPF_DEVICE void store_once(void *address, uint4 value) {
    asm volatile("st.global.L1::no_allocate.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address),
                 "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

// ---- TMA (bulk asynchronous copies), from Hopper on; earlier GPUs must not reach it. Addresses
// and sizes are multiples of 16. It is ordered with other accesses only by `tma_fence`. ----

#if __CUDA_ARCH__ >= 900
#define EPF_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define EPF_HOPPER_ASM(...)
#endif

EPF_DEVICE void tma_fence() {
    EPF_HOPPER_ASM("fence.proxy.async;" ::: "memory");
}

// `mbarrier`, in shared memory, changes its phase after so many arrivals. A load is one.
EPF_DEVICE void mbarrier_init(uint64_t *mbarrier, int arrivals = 1) {
    EPF_HOPPER_ASM("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(mbarrier)),
                   "r"(arrivals)
                   : "memory");
}

// On sm_120 a load into a cluster's shared memory is a call into the driver, and one into the
// block's own is an instruction. The choice does not depend on the target, since compute_90 PTX
// runs there too.
#if EPF_NVCC_VERSION >= 1208
#define EPF_TMA_DESTINATION "shared::cta"
#else
#define EPF_TMA_DESTINATION "shared::cluster"
#endif

EPF_DEVICE void tma_load(void *shared, const void *global, int bytes, uint64_t *mbarrier) {
    EPF_HOPPER_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
                   "cp.async.bulk." EPF_TMA_DESTINATION ".global.mbarrier::complete_tx::bytes"
                   " [%0], [%1], %2, [%3];" ::"r"(shared_address(shared)),
                   "l"(global), "r"(bytes), "r"(shared_address(mbarrier))
                   : "memory");
}

// Whether the load has arrived that ends the phase of this parity.
EPF_DEVICE bool mbarrier_try_wait(uint64_t *mbarrier, int parity) {
    uint32_t arrived = 1;
    EPF_HOPPER_ASM("{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;"
                   "  selp.u32 %0, 1, 0, done; }"
                   : "=r"(arrived)
                   : "r"(shared_address(mbarrier)), "r"(parity)
                   : "memory");
    return arrived;
}

EPF_DEVICE void tma_store(void *global, const void *shared, int bytes) {
    EPF_HOPPER_ASM("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                   "cp.async.bulk.commit_group;" ::"l"(global),
                   "r"(shared_address(shared)), "r"(bytes)
                   : "memory");
}

// These wait for the calling thread's stores: to have read shared memory, and to be complete.
EPF_DEVICE void tma_store_wait_read() {
    EPF_HOPPER_ASM("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

EPF_DEVICE void tma_store_wait() {
    EPF_HOPPER_ASM("cp.async.bulk.wait_group 0;" ::: "memory");
}

// A hint, which holds up the calling warp for a moment with each lane that gives it.
EPF_DEVICE void prefetch_to_l2(const void *address, int bytes) {
    EPF_HOPPER_ASM("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

EPF_DEVICE void prefetch_to_l2(const void *address, int bytes, uint64_t policy) {
    EPF_HOPPER_ASM("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(address),
                   "r"(bytes), "l"(policy));
}

// ---- Dependent launch, from Hopper on ----

// Returns once the stream's earlier work is complete and its writes are visible: at once, unless
// this kernel is a programmatic dependent launch.
EPF_DEVICE void grid_dependency_wait() {
    EPF_HOPPER_ASM("griddepcontrol.wait;" ::: "memory");
}

// Lets the next kernel start, if it is such a launch, once all blocks have called this or ended.
EPF_DEVICE void launch_dependents() {
    EPF_HOPPER_ASM("griddepcontrol.launch_dependents;");
}

// ---- Time ----

EPF_DEVICE uint64_t now_ns() {
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

EPF_DEVICE void sleep_ns(unsigned duration) {
    __nanosleep(duration);
}

#endif
