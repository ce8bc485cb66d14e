epflow_sources(cpu.c letters.c network.c rounds.c shipping.c CUDA cuda.cu)
