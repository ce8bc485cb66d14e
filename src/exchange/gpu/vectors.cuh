// Rows as vectors of 16 bytes. Rows that are not ALIGNED, or end within a vector, take a slow path
// that reads zeros past the end and writes nothing there.
#ifndef EPF_EXCHANGE_GPU_VECTORS_CUH
#define EPF_EXCHANGE_GPU_VECTORS_CUH

#include "device/vector.cuh"
#include "exchange/gpu/block.cuh"

EPF_COLD_CALL uint4 load_ragged(const char *address, int bytes_left) {
    if (bytes_left >= VECTOR && (uintptr_t)address % VECTOR == 0)
        return *(const uint4 *)address;
    uint32_t words[4] = {};
#pragma unroll
    for (int at = 0; at < VECTOR; at++)
        if (at < bytes_left)
            words[at / 4] |= (uint32_t)(uint8_t)address[at] << at % 4 * 8;
    return {words[0], words[1], words[2], words[3]};
}

EPF_COLD_CALL void store_ragged(char *address, int bytes_left, uint4 value) {
    if (bytes_left >= VECTOR && (uintptr_t)address % VECTOR == 0) {
        *(uint4 *)address = value;
        return;
    }
    const uint32_t words[4] = {value.x, value.y, value.z, value.w};
#pragma unroll
    for (int at = 0; at < VECTOR; at++)
        if (at < bytes_left)
            address[at] = (char)(words[at / 4] >> at % 4 * 8);
}

enum reading {
    READ_ONCE,
    READ_LAST,  // nothing will read the row again
    READ_HALVES // each load uses half of a sector
};

// These two reach the row's vector at `offset + beyond`. Kept apart, a constant `beyond` becomes
// part of the instruction, and a lane's vectors share one address.
template <bool ALIGNED, reading READING = READ_ONCE>
EPF_DEVICE uint4 load_vector(const char *row, int offset, int beyond, int row_bytes) {
    const char *address = opaque_pointer(row + offset) + beyond;
    if (beyond >= row_bytes - offset)
        return {};
    if (!ALIGNED)
        return load_ragged(address, row_bytes - offset - beyond);
    if (READING == READ_HALVES)
        return load_cached(address);
    return READING == READ_LAST ? load_last(address) : load_once(address);
}

template <bool ALIGNED>
EPF_DEVICE void store_vector(char *row, int offset, int beyond, int row_bytes, uint4 value) {
    char *address = opaque_pointer(row + offset) + beyond;
    if (beyond >= row_bytes - offset)
        return;
    if (ALIGNED)
        store_once(address, value);
    else
        store_ragged(address, row_bytes - offset - beyond, value);
}

template <bool ALIGNED>
EPF_COLD void warp_zero_row(char *row, int row_bytes) {
    FOR_EVERY (offset, lane_id() * VECTOR, row_bytes, WARP_VECTOR)
        store_vector<ALIGNED>(row, offset, 0, row_bytes, {});
}

#endif
