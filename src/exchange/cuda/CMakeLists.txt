epflow_sources(CUDA
    backend.c bulk_combine.cu bulk_dispatch.cu bulk_number.cu bulk_open.cu bulk_prepare.cu
    fast_combine_receive.cu fast_combine_send.cu fast_dispatch_receive.cu fast_dispatch_send.cu
    gradients.cu maps.cu sends.cu)
