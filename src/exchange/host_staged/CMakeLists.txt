epflow_sources(cpu.c messages.c network.c rounds.c batch.c CUDA cuda.cu)
