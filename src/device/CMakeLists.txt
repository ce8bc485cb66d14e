epflow_sources(CUDA runtime.c)
