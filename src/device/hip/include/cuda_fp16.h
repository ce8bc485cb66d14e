// The part of CUDA's header that the kernels use.
#ifndef EPF_DEVICE_HIP_CUDA_FP16_H
#define EPF_DEVICE_HIP_CUDA_FP16_H

#define __ushort_as_half(bits) __builtin_bit_cast(_Float16, bits)
#define __half2float(value) ((float)(value))

#endif
