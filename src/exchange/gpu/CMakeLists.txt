epflow_sources(CUDA
    backend.c gradients.cu launch.c maps.cu sends.cu
    ht/combine.cu ht/dispatch.cu ht/number.cu ht/open.cu ht/prepare.cu
    ll/combine_receive.cu ll/combine_send.cu ll/dispatch_receive.cu ll/dispatch_send.cu)
