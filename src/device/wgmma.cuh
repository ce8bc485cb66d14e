// The PTX of Hopper's matrix pipelines: tensor loads, mbarriers and wgmma. Only for sm_90a.
#ifndef EPF_DEVICE_WGMMA_CUH
#define EPF_DEVICE_WGMMA_CUH

#include "device/gpu.h"
#include "device/ptx.cuh"

constexpr int WARPGROUP = 4 * WARP;

// Every warp of a warpgroup calls one of these, with the same count.
template <int COUNT>
EPF_DEVICE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
EPF_DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// ---- Synchronisation ----

// A barrier for the same THREADS threads of a block each time.
template <int THREADS>
EPF_DEVICE void partial_barrier() {
    asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}

// Releases the thread's accesses to shared memory.
EPF_DEVICE void mbarrier_arrive(uint64_t *mbarrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(mbarrier))
                 : "memory");
}

// Arrives, and holds the phase open until tensor loads have brought `bytes`.
EPF_DEVICE void mbarrier_expect(uint64_t *mbarrier, int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)),
        "r"(bytes)
        : "memory");
}

// For work of the same kernel, which waits for no peer. So it needs no deadline.
EPF_DEVICE void mbarrier_wait(uint64_t *mbarrier, int parity) {
    while (!mbarrier_try_wait(mbarrier, parity)) {
    }
}

// ---- Copies to shared memory ----

EPF_DEVICE void copy_word_async(void *shared, const void *global) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)),
                 "l"(global)
                 : "memory");
}

// The thread arrives once its earlier copy_word_async calls are complete.
EPF_DEVICE void mbarrier_arrive_after_copies(uint64_t *mbarrier) {
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(mbarrier))
        : "memory");
}

EPF_DEVICE void prefetch_tensor_map(const epf_tensor_map *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// These load the box that begins at the given coordinates, innermost first.

EPF_DEVICE void load_box(void *shared, const epf_tensor_map *map, uint64_t *mbarrier, int x,
                         int y) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4}], [%2];" ::"r"(shared_address(shared)),
                 "l"(map), "r"(shared_address(mbarrier)), "r"(x), "r"(y)
                 : "memory");
}

EPF_DEVICE void load_box(void *shared, const epf_tensor_map *map, uint64_t *mbarrier, int4 at,
                         uint64_t policy) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared_address(shared)),
        "l"(map), "r"(shared_address(mbarrier)), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
        "l"(policy)
        : "memory");
}

// Stores four 8 x 8 fragments of 16-bit numbers. Lane 8 * i + j gives the place of fragment i's row
// j, or if TRANSPOSED of its column j.
template <bool TRANSPOSED>
EPF_DEVICE void store_fragments(void *shared, uint4 fragments) {
#define EPF_STMATRIX(order)                                                                        \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" order                                             \
                 ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(shared)),              \
                 "r"(fragments.x), "r"(fragments.y), "r"(fragments.z), "r"(fragments.w)            \
                 : "memory")
    if (TRANSPOSED)
        EPF_STMATRIX(".trans");
    else
        EPF_STMATRIX("");
}

// ---- wgmma. Every thread of a warpgroup makes each call. ----

constexpr int WGMMA_ROWS = 64, WGMMA_BYTES = 32;

// Of rows of 128 bytes with the 128-byte swizzle, which begin at a multiple of 1,024. Adding
// n / 16 moves it by n bytes.
EPF_DEVICE uint64_t matrix_descriptor(const void *shared) {
    constexpr uint64_t SWIZZLE_128 = UINT64_C(1) << 62, GROUP_STRIDE = UINT64_C(1024 / 16) << 32;
    return SWIZZLE_128 | GROUP_STRIDE | (shared_address(shared) & 0x3ffff) >> 4;
}

EPF_DEVICE void wgmma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Waits for all of the warpgroup's products.
EPF_DEVICE void wgmma_end() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving a use of the sums across wgmma_begin or wgmma_end.
template <int COUNT>
EPF_DEVICE void pin_sums(float (&sums)[COUNT]) {
#pragma unroll
    for (int at = 0; at < COUNT; at++)
        asm volatile("" : "+f"(sums[at])::"memory");
}

// An instruction's text needs each of its registers by number.
#define EPF_TEXT_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define EPF_TEXT_16 EPF_TEXT_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define EPF_TEXT_32                                                                                \
    EPF_TEXT_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define EPF_TEXT_48                                                                                \
    EPF_TEXT_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define EPF_TEXT_64                                                                                \
    EPF_TEXT_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define EPF_EIGHT(at)                                                                              \
    "+f"(d[at]), "+f"(d[at + 1]), "+f"(d[at + 2]), "+f"(d[at + 3]), "+f"(d[at + 4]),               \
        "+f"(d[at + 5]), "+f"(d[at + 6]), "+f"(d[at + 7])
#define EPF_SUMS_8 EPF_EIGHT(0)
#define EPF_SUMS_16 EPF_SUMS_8, EPF_EIGHT(8)
#define EPF_SUMS_32 EPF_SUMS_16, EPF_EIGHT(16), EPF_EIGHT(24)
#define EPF_SUMS_48 EPF_SUMS_32, EPF_EIGHT(32), EPF_EIGHT(40)
#define EPF_SUMS_64 EPF_SUMS_48, EPF_EIGHT(48), EPF_EIGHT(56)
#define EPF_WGMMA(n, sums, left, right, flag, types, rest)                                         \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #flag ", 0;"                             \
                 "wgmma.mma_async.sync.aligned.m64n" #n types " {" EPF_TEXT_##sums                 \
                 "}, %" #left ", %" #right ", adds, 1, 1" rest "; }"                               \
                 : EPF_SUMS_##sums                                                                 \
                 : "l"(a), "l"(b), "r"((int)adds))
#define EPF_DEFINE_WGMMA(n, sums, left, right, flag)                                               \
    template <epf_dtype DTYPE>                                                                     \
    EPF_DEVICE void wgmma(float(&d)[sums], uint64_t a, uint64_t b, bool adds) {                    \
        if constexpr (DTYPE == EPF_BYTE)                                                           \
            EPF_WGMMA(n, sums, left, right, flag, "k32.f32.e4m3.e4m3", "");                        \
        else if constexpr (DTYPE == EPF_BFLOAT16)                                                  \
            EPF_WGMMA(n, sums, left, right, flag, "k16.f32.bf16.bf16", ", 0, 0");                  \
        else                                                                                       \
            EPF_WGMMA(n, sums, left, right, flag, "k16.f32.f16.f16", ", 0, 0");                    \
    }

// d [64, n] = a [64, k] x b [n, k], plus d if it `adds`, over WGMMA_BYTES of k. EPF_BYTE stands for
// FP8 E4M3. Of d, warp w has the rows from 16 * w on; a lane's d[4 * j + 2 * i + c] is at row 8 * i
// + lane / 4 of those, and column 8 * j + 2 * (lane % 4) + c.
EPF_DEFINE_WGMMA(16, 8, 8, 9, 10)
EPF_DEFINE_WGMMA(32, 16, 16, 17, 18)
EPF_DEFINE_WGMMA(64, 32, 32, 33, 34)
EPF_DEFINE_WGMMA(96, 48, 48, 49, 50)
EPF_DEFINE_WGMMA(128, 64, 64, 65, 66)

#endif
