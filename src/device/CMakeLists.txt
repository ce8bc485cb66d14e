epflow_sources(CUDA cuda/runtime.c cuda/shareable.c)
