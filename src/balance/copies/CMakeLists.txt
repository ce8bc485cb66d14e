epflow_sources(calls.c cpu.c create.c CUDA gpu/choose.cu gpu/transfers.cu)
