epflow_sources(device.c
               CUDA cuda/context.c cuda/copies.cu cuda/driver.c cuda/runtime.c cuda/shareable.c)
