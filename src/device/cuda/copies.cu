#include "device/cuda/copies.h"

#include "device/device.h"

epf_status epf_cuda_copy(void *to, const void *from, size_t bytes) {
    epf_device unopened = {EPF_BACKEND_CUDA};
    return epf_device_copy(&unopened, to, from, bytes);
}

// Steps use a kernel's loads and stores, and a copy engine may take another path to a peer.
static __global__ void copy_word(epf_word_copy copy) {
    *copy.to = *copy.from;
}

epf_status epf_cuda_copy_words(const epf_word_copy *copies, int count) {
    epf_stream stream = NULL;
    epf_status status = epf_gpu_create_stream(false, &stream);
    for (int at = 0; status == EPF_OK && at < count; at++)
        status = launch_kernel("the trial of peer access", copy_word, {1, 1}, stream, copies[at]);
    if (status == EPF_OK)
        status = epf_gpu_synchronize(stream);
    epf_gpu_destroy_stream(stream);
    return status;
}
