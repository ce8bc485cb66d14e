#include "exchange/gpu/launch.h"

static epf_status launch(const void *kernel, const epf_step *step, int64_t blocks,
                         size_t shared_bytes, const void *const *arguments, epf_stream stream,
                         bool pdl) {
    epf_launch_config config = {epf_max(epf_min(blocks, step->blocks), 1), EPF_BLOCK_THREADS,
                                (int)shared_bytes, .pdl = pdl};
    return epf_gpu_launch("a kernel of the exchange", kernel, config, arguments, stream);
}

epf_status epf_launch(const void *kernel, const epf_step *step, int64_t blocks, size_t shared_bytes,
                      const void *const *arguments, epf_stream stream) {
    return launch(kernel, step, blocks, shared_bytes, arguments, stream, false);
}

epf_status epf_launch_pdl(const void *kernel, const epf_step *step, int64_t blocks,
                          size_t shared_bytes, const void *const *arguments, epf_stream stream) {
    return launch(kernel, step, blocks, shared_bytes, arguments, stream, step->uses_pdl);
}

epf_status epf_launch_cooperative(const void *kernel, const epf_step *step, int rows,
                                  size_t shared_bytes, const void *const *arguments,
                                  epf_stream stream) {
    epf_launch_config config = {step->blocks,     EPF_BLOCK_THREADS,     (int)shared_bytes,
                                .blocks_y = rows, .pdl = step->uses_pdl, .cooperative = true};
    return epf_gpu_launch("a kernel of the exchange", kernel, config, arguments, stream);
}
