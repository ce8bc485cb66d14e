epflow_sources(device.c CUDA cuda/driver.c cuda/runtime.c cuda/shareable.c)
