// The PTX whose form depends on the compiler's release or on the target.
#include "device/mma.cuh"

__global__ void convert_fp8(const float *values, uint32_t *words) {
    widen_fp8(pack_fp8(values[0], values[1]), words[0], words[1]);
}

__global__ void load_in_bulk(const char *global, int bytes) {
    extern __shared__ uint64_t shared[];
    tma_load(shared + 2, global, bytes, shared);
}
