// What the kernels use of CUDA's header of this name.
#ifndef EPF_TESTS_EMULATED_CUDA_FP16_H
#define EPF_TESTS_EMULATED_CUDA_FP16_H

#include "core/dtype.h"

struct __half {
    unsigned short bits;
};

EPF_DEVICE __half __ushort_as_half(unsigned short bits) {
    return {bits};
}

EPF_DEVICE float __half2float(__half value) {
    return epf_fp16_to_float(value.bits);
}

#endif
