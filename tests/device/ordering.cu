// A kernel for each ordered access, whose instructions amd_code.py compares with the memory model.
#include "device/ptx.cuh"

extern "C" __global__ void probe_release(uint64_t *flag, uint64_t *row) {
    row[threadIdx.x] = 1;
    block_barrier();
    release_fence();
    store_relaxed(flag, 1);
}

extern "C" __global__ void probe_acquire(const uint64_t *flag, const uint64_t *row, uint64_t *out) {
    while (!load_acquire(flag)) {
    }
    *out = *row;
}

extern "C" __global__ void probe_acquire_seen(const uint64_t *flag, const uint64_t *row,
                                              uint64_t *out) {
    while (!load_relaxed(flag)) {
    }
    acquire_seen(flag);
    *out = *row;
}

extern "C" __global__ void probe_between_blocks(int32_t *word) {
    post_word(word, poll_word(word + 1));
}
