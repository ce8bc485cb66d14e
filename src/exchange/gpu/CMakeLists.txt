epflow_sources(CUDA
    backend.c gradients.cu launch.c maps.cu sends.cu
    ht/combine.cu ht/dispatch.cu ht/number.cu ht/open.cu ht/prepare.cu
    ll/launch.cu ll/whole.cu)
