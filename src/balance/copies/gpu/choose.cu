// The choice of a step's copies, in one block.
#include "balance/copies/choose.h"
#include "balance/copies/copier.h"

constexpr int THREADS = 512;

static __global__ void __launch_bounds__(THREADS, 1)
    choose_copies(const __grid_constant__ epf_copy_choice choice) {
    __shared__ epf_choice_scratch scratch;
    epf_choose_copies(&choice, &scratch);
}

epf_status epf_choose_copies_cuda(const epf_copy_choice *choice, epf_stream stream) {
    return launch_kernel("the choice of copies", choose_copies, {1, THREADS}, stream, *choice);
}

epf_status epf_choose_copies_cuda_preload(void) {
    const void *kernels[] = {(const void *)choose_copies};
    return epf_gpu_preload(EPF_KERNEL_LIST(kernels), 0);
}
