// The copies with which peer access is tried, for epf_gpu_memory.
#ifndef EPF_DEVICE_CUDA_COPIES_H
#define EPF_DEVICE_CUDA_COPIES_H

#include "device/shareable.h"

EPF_BEGIN_C
epf_status epf_cuda_copy(void *to, const void *from, size_t bytes);
epf_status epf_cuda_copy_words(const epf_word_copy *copies, int count);
EPF_END_C

#endif
