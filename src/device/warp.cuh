// A warp's width, sets of its lanes, and its collectives.
#ifndef EPF_DEVICE_WARP_CUH
#define EPF_DEVICE_WARP_CUH

#include "core/common.h"

// HIP and the emulator also compile the kernels for 64 lanes.
#ifndef EPF_WARP
#define EPF_WARP 32
#endif
constexpr int WARP = EPF_WARP;

// A set of a warp's lanes, with a bit for each.
#if EPF_WARP == 64
typedef uint64_t lane_mask;
#else
typedef uint32_t lane_mask;
#endif
constexpr lane_mask ALL_LANES = ~lane_mask(0);

EPF_DEVICE int lane_id() {
    return threadIdx.x % WARP;
}

EPF_DEVICE int warp_id() {
    return threadIdx.x / WARP;
}

// `lane` is less than WARP.
EPF_DEVICE lane_mask lanes_below(int lane = lane_id()) {
    return (lane_mask(1) << lane) - 1;
}

EPF_DEVICE int count_lanes(lane_mask lanes) {
    return WARP == 64 ? __popcll(lanes) : __popc((uint32_t)lanes);
}

// -1 if there is none.
EPF_DEVICE int lowest_lane(lane_mask lanes) {
    return (WARP == 64 ? __ffsll((long long)lanes) : __ffs((int)lanes)) - 1;
}

// -1 if there is none.
EPF_DEVICE int highest_lane(lane_mask lanes) {
    return WARP - 1 - (WARP == 64 ? __clzll((long long)lanes) : __clz((int)lanes));
}

// ---- Collectives. Every lane of the warp must make each call. ----

// warp_id, in a form that the compiler knows to be the same in all lanes. Warp primitives in a
// branch on it need no check for divergence.
EPF_DEVICE int uniform_warp_id() {
#ifdef __HIP__
    return __builtin_amdgcn_readfirstlane(warp_id());
#else
    return __shfl_sync(ALL_LANES, warp_id(), 0);
#endif
}

EPF_DEVICE void warp_sync() {
    __syncwarp();
}

EPF_DEVICE lane_mask warp_ballot(bool vote) {
    return __ballot_sync(ALL_LANES, vote);
}

EPF_DEVICE bool warp_all(bool vote) {
    return __all_sync(ALL_LANES, vote);
}

template <typename T>
EPF_DEVICE T warp_shuffle_up(T value, int distance) {
    return __shfl_up_sync(ALL_LANES, value, distance);
}

// The lanes that hold the same value as this one.
EPF_DEVICE lane_mask warp_match(int value) {
    return __match_any_sync(ALL_LANES, value);
}

template <typename T>
EPF_DEVICE T warp_shuffle(T value, int lane) {
    return __shfl_sync(ALL_LANES, value, lane);
}

template <typename T>
EPF_DEVICE T warp_shuffle_xor(T value, int mask) {
    return __shfl_xor_sync(ALL_LANES, value, mask);
}

EPF_DEVICE unsigned warp_max(unsigned value) {
    return __reduce_max_sync(ALL_LANES, value);
}

EPF_DEVICE unsigned warp_or(unsigned value) {
    return __reduce_or_sync(ALL_LANES, value);
}

EPF_DEVICE unsigned warp_total(unsigned value) {
    return __reduce_add_sync(ALL_LANES, value);
}

EPF_DEVICE float warp_sum(float value) {
#pragma unroll
    for (int mask = WARP / 2; mask > 0; mask /= 2)
        value += warp_shuffle_xor(value, mask);
    return value;
}

template <typename T>
EPF_DEVICE T warp_inclusive_sum(T value) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        T below = warp_shuffle_up(value, distance);
        if (lane_id() >= distance)
            value += below;
    }
    return value;
}

#endif
