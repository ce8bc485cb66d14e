epflow_sources(device.c CUDA cuda/runtime.c cuda/shareable.c)
