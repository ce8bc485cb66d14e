// Quantising a block of 128 values, which 16 neighbouring lanes hold, as EPF_QUANTIZE_FP8 does.
#ifndef EPF_EXPERTS_GPU_QUANTIZE_CUH
#define EPF_EXPERTS_GPU_QUANTIZE_CUH

#include "device/vector.cuh"

constexpr int LANE_VALUES = 8, BLOCK_LANES = EPF_FP8_BLOCK / LANE_VALUES;

struct quantized_values {
    uint2 codes;
    float scale;
};

// Every lane of the warp calls it.
template <epf_dtype DTYPE>
EPF_DEVICE quantized_values quantize_values(uint4 vector) {
    float values[LANE_VALUES];
    unpack<DTYPE>(vector, values);
    epf_fp8_scale scale = find_block_scale<LANE_VALUES>(values, false);
    return {{pack_fp8(values, scale.multiplier), pack_fp8(values + 4, scale.multiplier)},
            scale.stored};
}

#endif
